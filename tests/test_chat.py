"""Talking to stages and exports, against transformers."""

import json
import subprocess
import sys

import pytest
import torch
import transformers

import workbench as wb
from tests import tiny

TURNS = [{"role": role, "content": text} for role, text in (("user", "a"), ("assistant", "b"), ("user", "c"))]


@pytest.fixture(scope="module")
def talkers(llama):
    (result,) = wb.Study(llama).add("float")
    return result, result.export("xnnpack", context=64, prefill=16)


def in_transformers(folder, turns, limit):
    tokenizer = tiny.make_tokenizer()
    tokens = torch.tensor([tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)])
    written = transformers.AutoModelForCausalLM.from_pretrained(folder).generate(tokens, max_new_tokens=limit)
    return tokenizer.decode(written[0, tokens.shape[1] :], skip_special_tokens=True)


@pytest.mark.parametrize("which", [0, 1], ids=["stage", "export"])
def test_messages_streaming_sampling_and_the_reason(which, talkers, llama):
    talker, pieces = talkers[which], []
    reply = talker.generate(TURNS, max_tokens=8)
    assert (reply, reply.reason) == (in_transformers(llama, TURNS, 8), "max_tokens")
    streamed = talker.generate(TURNS, max_tokens=100, stream=pieces.append)
    assert ("".join(pieces), len(pieces) > 3, streamed.reason) == (streamed, True, "context")
    with talker.chat(temperature=2.0, seed=3, max_tokens=6) as talk:
        first = talk.send("a")
        talk.reset()
        assert talk.send("a") == first == talkers[0].generate("a", temperature=2.0, seed=3, max_tokens=6)
    assert first != talkers[0].generate("a", temperature=2.0, seed=4, max_tokens=6)


def test_an_end_token_is_the_reason(tmp_path):
    model = tiny.make_model(num_hidden_layers=1)
    model.generation_config.eos_token_id = list(range(tiny.VOCABULARY))
    reply = wb.Study(tiny.save(model, tmp_path)).add("int8")[0].generate("a")
    assert (reply, reply.reason) == ("", "end_token")


def test_the_command_keeps_the_turns(talkers, llama):
    command = [sys.executable, "-m", "workbench", "chat", talkers[1].folder, "--max-tokens", "3", "--json"]
    done = subprocess.run(command, input="a\n\nc\n/reset\nc\n/quit\nd\n", capture_output=True, text=True, check=True)
    first, second, third = (row["text"] for row in json.loads(done.stdout))
    turns = [TURNS[0], {"role": "assistant", "content": first.strip()}, TURNS[2]]
    assert [first, second, third] == [in_transformers(llama, each, 3) for each in (turns[:1], turns, turns[2:])]


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        (TURNS[:2], {}, "must end with a turn for the model"),
        ([{"content": "a"}], {}, "neither text nor a chat"),
        (TURNS, {"chat": False}, "need a chat template"),
        ("a", {"temprature": 1}, "Did you mean 'temperature'"),
        ("a", {"top_p": 0}, "top_p"),
        ("a b " * 64, {}, "context is full"),
    ],
)
def test_bad_input(prompt, options, message, talkers):
    for talker in talkers:
        with pytest.raises(wb.UserError, match=message):
            talker.generate(prompt, **options)


def test_side_by_side(study):
    (result,) = study.add({"int2": wb.Recipe(weights=wb.Int(2))})
    view = result.side_by_side("<i>a", max_tokens=6)
    assert list(view.answers.values()) == [result.generate("<i>a", each, max_tokens=6) for each in ("float", "convert")]
    assert ("<mark>" in view._repr_html_(), "<i>" in view._repr_html_()) == (True, False)

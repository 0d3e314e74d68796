import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb

PREFIXES = ["", "I 00:00:04.436699 executorch:stats.h:108] ", "10-09 23:30:04.187  4242  4242 I ExecuTorch: "]


def report(prefill=200, decode=4000, sampling=19, first_token=None):
    """The JSON and the lines of one run of 14 + 50 tokens. Times are in ms."""
    start = 1_760_000_002_500
    first_token = start + prefill if first_token is None else first_token
    stamps = {
        "prompt_tokens": 14,
        "generated_tokens": 50,
        "model_load_start_ms": start - 2500,
        "model_load_end_ms": start,
        "inference_start_ms": start,
        "inference_end_ms": start + prefill + decode,
        "prompt_eval_end_ms": start + prefill,
        "first_token_ms": first_token,
        "aggregate_sampling_time_ms": sampling,
        "SCALING_FACTOR_UNITS_PER_SECOND": 1000,
    }
    times = {
        "Model Load Time": 2500,
        "Total inference time": prefill + decode,
        "\tPrompt evaluation": prefill,
        "\tGenerated 50 tokens": decode,
        "Time to first generated token": first_token - start,
        "Sampling time over 64 tokens": sampling,
    }
    lines = ["\tPrompt Tokens: 14    Generated Tokens: 50"]
    lines += [f"\t{label}:\t\t{ms / 1000:f} (seconds)\t\t Rate: \t1.0 (tokens/second)" for label, ms in times.items()]
    return f"and so on.PyTorchObserver {json.dumps(stamps, separators=(',', ':'))}", lines


@given(
    st.lists(st.tuples(st.integers(1, 10**5), st.integers(20, 10**6)), min_size=1, max_size=4),
    st.sampled_from(["before", "after", "at the end", "alone", "absent"]),
    st.sampled_from(PREFIXES),
    st.sampled_from(["\n", "\r\n"]),
)
def test_each_run_is_read_once_however_the_two_streams_mix(times, place, prefix, newline):
    log, last = [], []
    for index, (one_line, lines) in enumerate(report(*each) for each in times):
        log.append(f"RSS after finishing text generation: {index + 1}00.0 MiB (0 if unsupported)")
        log += {"before": [one_line, *lines], "after": [*lines, one_line], "alone": [one_line]}.get(place, lines)
        last += [one_line] * (place == "at the end")
    rows = wb.read_logs(newline.join(prefix + line for line in log + last)).rows
    assert [row["prefill_tok_s"] for row in rows] == pytest.approx([14000 / prefill for prefill, _ in times])
    assert [row["decode_tok_s"] for row in rows] == pytest.approx([50000 / decode for _, decode in times])
    assert [row["peak_mb"] for row in rows] == pytest.approx([104.8576 * (n + 1) for n in range(len(times))])
    assert not any(row["flags"] for row in rows)


@given(st.integers(0, 900), st.integers(0, 900), st.text(max_size=40))
def test_a_garbled_log_gives_rows_or_a_message(start, stop, noise):
    one_line, lines = report()
    log = "\n".join([one_line, *lines])
    try:
        found = wb.read_logs(f"{log[:start]}{noise}{log[stop:]}\n")
    except wb.UserError as error:
        assert "no PyTorchObserver line" in str(error)
    else:
        assert all(row["decode_tok_s"] is None or row["decode_tok_s"] > 0 for row in found.rows)
        assert "pasted log" in found._repr_html_()


def test_impossible_values_are_flagged_and_left_out():
    one_line, lines = report(sampling=549_246_500_843, first_token=0)
    for text in (one_line, "\n".join(lines), "\n".join([one_line, *lines])):
        (row,) = wb.read_logs(text).rows
        assert (row["sampling_ms"], row["first_token_ms"], row["decode_tok_s"]) == (None, None, 12.5)
        assert "sampling time, 17 years" in row["flags"]
    assert wb.read_logs(report(sampling=5000)[0]).rows[0]["sampling_ms"] is None  # longer than the run


def test_a_long_log_shows_its_first_runs_and_the_means_of_all():
    found = wb.read_logs("\n".join([report(decode=5000)[0]] * 100 + [report(decode=2500, sampling=-1)[0]] * 100))
    assert (len(found.rows), str(found).count("14 + 50")) == (200, 100)
    assert "pasted log 1 200 100 70.00 15.00 (14.30 to 15.70)" in " ".join(str(found).split())


def test_a_line_that_was_cut_short_gives_no_wrong_figure():
    one_line, _ = report()
    (whole,) = wb.read_logs(one_line).rows
    for end in range(one_line.index("model_load_start"), len(one_line)):
        (row,) = wb.read_logs(one_line[:end]).rows
        assert all(value in (None, whole[name]) for name, value in row.items())
    assert row["decode_tok_s"] == whole["decode_tok_s"] > 0  # all but the last brace still gives the figures


def test_before_and_after_from_the_command_line(tmp_path):
    (tmp_path / "<b>.log").write_bytes(b"\xe2\x80" + report(decode=50_000)[0].encode())
    (tmp_path / "empty.log").touch()

    def run(*arguments):
        command = [sys.executable, "-m", "workbench", "logs", *arguments]
        return subprocess.run(command, input=report(decode=5000)[0], capture_output=True, text=True, cwd=tmp_path)

    assert [row["decode_tok_s"] for row in json.loads(run("<b>.log", "-", "--json").stdout)] == [1, 10]
    assert "Decode goes from 1 to 10 tokens/s: 10.00x." in " ".join(run("<b>.log", "-").stdout.split())
    assert run("empty.log").returncode == run("absent.log").returncode == 2
    page = wb.read_logs(tmp_path / "<b>.log", report()[0])._repr_html_()
    assert ("<b>" in page, "&lt;b&gt;.log" in page) == (False, True)

"""Files and folders, as people have them."""

import bz2
import gzip
import lzma

import pytest

import workbench as wb
from tests.texts import write
from workbench.data import files, sources


def texts(model, source, **options):
    return [row["text"] for row in wb.preview(model, source, **options).rows]


def folder_of(folder, contents):
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


@pytest.mark.parametrize(
    ("name", "content", "want"),
    [
        ("a.jsonl.gz", gzip.compress('\ufeff{"text": "grün"}\r\n\r\n{"text": "b"}'.encode(), mtime=0), ["grün", "b"]),
        ("a.csv.bz2", bz2.compress(b"id;text\n1;a\n2;b\n"), ["a", "b"]),
        ("a.md.xz", lzma.compress(b"# A\r\n\r\nb"), ["# A\n\nb"]),
        ("a.csv", b'sep=;\r\nid;text\r\n1;"a\r\nb ""c""" \r\n;\r\n2;12" wide;\r\n', ['a\nb "c" ', '12" wide']),
        ("a.tsv", b'id\ttext\n1\t"def f():\n\treturn"\n', ["def f():\n\treturn"]),
        ("a.json", b'{"text": "a"}\n{\n"text": "b"} {"text": "c"}', ["a", "b", "c"]),
        (
            "a.jsonl",
            b'[{"role": "user", "content": "q"}, {"role": "bot", "content": "a"}]',
            ["[user]q</s>[assistant]a</s>"],
        ),
    ],
)
def test_files(llama, tmp_path, name, content, want):
    assert texts(llama, folder_of(tmp_path, {name: content}) / name) == want


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", b'id\ttext\n1\t"It is late.\n2\tShe said "no".\n', "line 2 opens a quote"),
        ("a.tsv", b'id\ttext\n1\t"It is late.\n2\tIt is 12"\n', "line 2 opens a quote"),
        ("a.csv", b'id,text\n1,a\n2,"never closed\n3,c\n', "line 3 opens a quote"),
        ("a.csv", b"id,text\n1,a\n2,b, and c\n", "line 3 has 3 cells"),
        ("a.csv", "id,text\n1,a\n".encode("utf-16"), "not UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b",}\n', "starts on line 3"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": 5}\n', r"Row 2 \(line 3\) of a.jsonl"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n', mtime=0)[:-9], "Check that it is whole"),
        ("a.parquet", b"PAR1 and no more", "as Parquet"),
    ],
)
def test_faults_are_named_with_their_line(llama, tmp_path, name, content, message):
    with pytest.raises(wb.UserError, match=message):
        texts(llama, folder_of(tmp_path, {name: content}) / name)


def test_the_size_limit_holds_for_what_a_file_unpacks_to(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_DATA_MB", 1)
    with pytest.raises(wb.UserError, match="unpacks to over 1 MB"):
        texts(llama, folder_of(tmp_path, {"a.txt.gz": gzip.compress(b"a" * 1_000_001)}) / "a.txt.gz")


def test_each_file_of_a_folder_is_a_document_whatever_its_name(llama, tmp_path):
    names = ["README.md", "blood-test.txt", "dev/setup.md", "faq.txt", "test.txt", "train-times.txt"]
    folder_of(tmp_path, {name: f"{name}\n\nmore" for name in names} | {"logo.png": b"\x89", ".git/a.txt": "hidden"})
    found = wb.preview(llama, tmp_path)
    assert [row["text"] for row in found.rows] == [f"{name}\n\nmore" for name in names]
    assert found.notes == ["These files were not read: logo.png."]


def test_a_folder_can_mix_formats(llama, tmp_path):
    contents = {"a.jsonl": '{"text": "a"}', "blood-test.csv": "text\nb\nc", "d.md": "d", "README.md": "About."}
    assert texts(llama, folder_of(tmp_path, contents)) == ["a", "b", "c", "d"]


def test_a_folder_in_the_hubs_layout_is_read_row_by_row_and_other_files_are_named(llama, tmp_path):
    write(tmp_path / "train.jsonl", [{"text": "1951-12-25"}, {"question": "q", "answer": "a"}])
    write(tmp_path / "test.jsonl", [{"text": "held out"}])
    write(tmp_path / "statistics.json", [{"rows": 3}])
    assert texts(llama, tmp_path) == ["1951-12-25", "[user]q</s>[assistant]a</s>"]
    assert texts(llama, tmp_path, split="test") == ["held out"]
    assert wb.preview(llama, tmp_path).notes == ["These files were not read: statistics.json."]


def test_text_in_the_hubs_layout(llama, tmp_path):
    assert texts(llama, folder_of(tmp_path / "lines", {"train.txt": "a\nb", "test.txt": "c"})) == ["a", "b"]
    assert texts(llama, folder_of(tmp_path / "files", {"train/x.txt": "a\nb", "test/y.txt": "c"})) == ["a\nb"]


def test_sampling_is_told(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "MAX_ROWS", 3)
    file = write(tmp_path / "a.jsonl", [{"text": str(number)} for number in range(9)])
    assert (texts(llama, file), texts(llama, tmp_path)) == (["0", "4", "8"], ["0", "1", "2"])
    assert wb.preview(llama, file).notes == ["Only 3 evenly spaced rows of 9 were read."]
    assert wb.preview(llama, tmp_path).notes == ["Only the first 3 rows were read."]
    task = write(tmp_path / "task.jsonl", [{"question": "q", "choices": ["x", "y"], "answer": "A"}] * 9)
    assert wb.preview(llama, task, task=True).notes == ["Only 3 evenly spaced rows of 9 were read."]

import json
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kgen.errors import InputError
from kgen.media.datasets import dataset
from kgen.media.datasets.dataset import read_dataset


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return directory


def read_captions(directory):
    return {
        example.name: (example.caption, example.source, example.repeats)
        for example in read_dataset(directory).examples
    }


def test_caption_precedence_is_sidecar_metadata_directory(tmp_path):
    rows = [
        {"file_name": "10_a cat/2.jpg", "text": "overruled"},
        {"file_name": ".\\10_a cat\\10.jpg", "caption": "listed"},
        {"file_name": "gone.jpg", "text": "lost"},
    ]
    write_files(tmp_path, {
        "10_a cat/2.jpg": "", "10_a cat/2.txt": "beside", "10_a cat/10.jpg": "",
        "10_a cat/more/3.png": "", "10_a cat/more/3.txt": " \n", "2024_trip/4.webp": "",
        "5.png": "", "5.png.caption": "long name",
        "metadata.jsonl": "\n".join(map(json.dumps, rows)),
        "b/6.png": "", "b/metadata.csv": '\ufefffile_name;Text\r\n6.png;"one; two"\r\n;\r\n',
    })  # fmt: skip
    assert list(read_captions(tmp_path).items()) == [
        ("5.png", ("long name", "sidecar", 1)),
        ("10_a cat/2.jpg", ("beside", "sidecar", 10)),
        ("10_a cat/10.jpg", ("listed", "metadata", 10)),
        ("10_a cat/more/3.png", ("a cat", "folder", 10)),
        ("2024_trip/4.webp", (None, None, 1)),
        ("b/6.png", ("one; two", "metadata", 1)),
    ]
    parsed_dataset = read_dataset(tmp_path)
    assert parsed_dataset.format_summary().endswith("1 without a caption; 33 with repeats")
    assert parsed_dataset.format_skipped() == [
        "skipped metadata.jsonl's row for 10_a cat/2.jpg: its image has another caption, which "
        "takes precedence",
        "skipped metadata.jsonl's row for gone.jpg: matches no image",
    ]
    assert read_captions(tmp_path / "10_a cat")["10.jpg"] == ("a cat", "folder", 1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_captions_tolerate_encodings_and_name_case(tmp_path, encoding):
    text = "a café,\r\nat  night\r\n".encode(encoding)
    write_files(tmp_path, {"Cafe\u0301.JPG": "", "café.TXT": text, "._Cafe\u0301.JPG": ""})
    assert list(read_captions(tmp_path).values()) == [("a café,\nat night", "sidecar", 1)]


def test_skipped_files_are_reported_with_reason(tmp_path):
    write_files(tmp_path, {
        "a.png": "", "a-masklabel.png": "", "b.png": "", "b.txt": "café".encode("cp1252"),
        "c.txt": "alone", "d.mp4": "", ".git/e.png": "", "0_off/f.png": "",
    })  # fmt: skip
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "g.png").symlink_to("nowhere")
    os.mkfifo(tmp_path / "h.png")
    parsed_dataset = read_dataset(tmp_path)
    reasons = {entry.name: entry.reason for entry in parsed_dataset.skipped}
    assert [example.name for example in parsed_dataset.examples] == ["a.png"]
    assert reasons["b.png"] == "b.txt is not Unicode text; save it as UTF-8"
    assert reasons.keys() == {
        "a-masklabel.png", "b.png", "c.txt", "d.mp4", ".git", "0_off/f.png", "loop/",
        "g.png", "h.png",
    }  # fmt: skip


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.txt": ""}, "has no usable images"),
        ({"0_a/a.png": ""}, "0 repeats"),
        ({"a.png": "", "metadata.jsonl": '\n{"file_name": '}, "metadata.jsonl, line 2"),
        ({"a.png": "", "metadata.jsonl": '{"text": "a"}'}, "should have a file_name"),
        ({"a.png": "", "metadata.jsonl": '{"file_name": "a.png", "x": "a"}'}, "has no captions"),
        ({"a.png": "", "metadata.csv": "file_name,text\na.png,one, two"}, "line 2: put quotes"),
        ({f"{n}.png": "" for n in range(5)}, "past the limit of 4 files"),
    ],
)
def test_unusable_directory_is_rejected(tmp_path, monkeypatch, files, message):
    monkeypatch.setattr(dataset, "MAX_FILES", 4)
    with pytest.raises(InputError, match=message):
        read_dataset(write_files(tmp_path, files))


FILE_NAMES = st.tuples(
    st.sampled_from(["", "2_x/", "0_y/", "z/"]),
    st.sampled_from(["a", "A", "b", "a.png", ".a"]),
    st.sampled_from([".png", ".JPG", ".txt", ".caption", ".npz"]),
).map("".join)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(names=st.sets(FILE_NAMES, max_size=12))
def test_every_file_is_used_or_listed(tmp_path_factory, names):
    directory = write_files(
        tmp_path_factory.mktemp("set"), {name: name for name in {*names, "one.png"}}
    )
    parsed_dataset = read_dataset(directory)
    used_names = {
        text for example in parsed_dataset.examples for text in (example.name, example.caption)
    }
    missing = names - used_names - {entry.name for entry in parsed_dataset.skipped}
    assert all(name.startswith("0_y/") and name.endswith((".txt", ".caption")) for name in missing)

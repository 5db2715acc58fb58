import random
from pathlib import Path

import pytest
from PIL import Image

from kgen.errors import InputError
from kgen.media.frame_directory import is_unfinished, list_frame_files, scan_frame_directory
from tests.video_helpers import create_pan_frames, read_frame_directory, write_frame_directory


def create_files(names):
    (directory := Path("frames")).mkdir()
    for name in names:
        (directory / name).touch()
    return directory


@pytest.mark.parametrize(
    ("frames", "skipped"),
    [
        ("1.png 1.25.png 1.5.png 1.75.png 2.png 10.png", ""),
        ("f_0.05.png f_0.1.png f_0.25.png f_1.0.png", ""),
        ("v1.8.png v1.9.png v1.10.png v1.11.png", ""),
        ("1.png 2.jpg 3.PNG", ""),
        ("00001-907-a fox.png|00002-11-a mask.png|00003-5-a fox.png", ""),
        ("apple.png banana.png cherry2.png", ""),
        ("lake.png lake-2.png lake-3.png", ""),
        ("depth_1.png depth_2.png depth_3.png", ""),
        ("depth_1.png depth_2.png depth_3.png", "sheet.png"),
        ("masked_1.png masked_2.png", "cover.jpg"),
        ("2023_000.png 2023_001.png", "2023_depth_000.png 2023_depth_001.png"),
        ("frame_000000.png frame_000001.png", "a-overview.jpg"),
        ("frame_000000.png frame_000001.png", "sheet-1.png sheet-2.png"),
        ("frame_000000.png", "overview.png"),
    ],
)
def test_frames_sort_numerically_and_skipped_images_are_reported(frames, skipped):
    expected = frames.split("|" if "|" in frames else " ")
    paths, notes = scan_frame_directory(create_files([*expected, *skipped.split()]))
    assert [path.name for path in paths] == expected
    assert len(notes) == bool(skipped) and all(name in notes[0] for name in skipped.split())


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("left_{}.png", "right_{}.png"),
        ("{}.png", "{}.jpg"),
        ("{}.png", "{:03}.png"),
        ("{}_a.png", "{}_b.png"),
    ],
)
def test_two_sequences_are_rejected(first, second):
    directory = create_files(name.format(n) for name in (first, second) for n in range(1, 6))
    with pytest.raises(InputError, match="holds 2 frame sequences") as exception_info:
        list_frame_files(directory)
    assert first.format(1) in str(exception_info.value) and second.format(1) in str(
        exception_info.value
    )


def test_consecutive_sequences_are_reported():
    names = [f"take{take}_{index}.png" for take in (1, 2) for index in range(2)]
    paths, (note,) = scan_frame_directory(create_files(names))
    assert [path.name for path in paths] == names
    assert "take1_0.png, take1_1.png; take2_0.png, take2_1.png" in note


@pytest.mark.parametrize("template", ["{}", "{:g}", "t={:.3f}s", "shot2_{:07.2f}"])
def test_random_times_sort_by_value(template):
    times = sorted(item / 4 for item in random.Random(template).sample(range(500), 40))
    names = [f"{template.format(time)}.png" for time in times]
    assert [path.name for path in list_frame_files(create_files(names))] == names


def test_unfinished_render_raises_and_contact_sheet_is_skipped(kgen):
    write_frame_directory(create_pan_frames(4))
    Path("frames/shot 4.png").write_bytes(b"damaged")
    kgen("upscale frames -m lanczos -o unfinished/", code=2)
    Image.new("RGB", (8, 8)).save("unfinished/all.png")
    outcome = kgen("upscale unfinished -m lanczos -o out/", code=2)
    assert "unfinished render, cut short after frame 2" in outcome.err
    assert "skipped: all.png" in outcome.err and read_frame_directory("out").shape[1:] == (
        192,
        256,
        3,
    )


@pytest.mark.parametrize(("name", "expected"), [("state.json", True), ("notes.txt", False)])
def test_only_kgens_own_checkpoint_marks_a_directory_as_unfinished(name, expected):
    (checkpoint := create_files([]) / ".resume").mkdir()
    (checkpoint / name).touch()
    assert is_unfinished(checkpoint.parent) == expected

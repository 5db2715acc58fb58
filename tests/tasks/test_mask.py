"""`kgen mask`, and `--select` and `--mask` on inpaint and vid2vid."""
# ruff: noqa: F811

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageFilter

from benchmarks.simulated_gpu import simulate_gpu
from kgen.generate import inpaint
from kgen.generate.mask_ops import compute_distance, remove_specks, render_mask
from kgen.generate.matting import create_cutout
from kgen.tasks import frame_stream, video_masks
from tests.selection_models import OBJECT_COLOR, color_selection, grounding_dino, sam2  # noqa: F401
from tests.support import get_max_pixel_difference, write_rows
from tests.video_helpers import (
    create_pan_frames,
    encode_frames,
    read_frame_directory,
    read_frames,
    set_stdin,
    write_frame_directory,
)

SAMPLING = "'a red canyon' -m mini -s 1 --steps 2"


def draw_object(pixels, left, top, side=12):
    pixels = pixels.copy()
    pixels[top : top + side, left : left + side] = OBJECT_COLOR
    return pixels


def is_object(pixels):
    return (np.asarray(pixels) == OBJECT_COLOR).all(-1)


def compute_distances(regions):
    return np.stack([compute_distance(region) for region in regions])


@pytest.fixture
def frames(home):
    """Write frames/, in which one object appears in frame 2 and another in frame 4."""
    frames = create_pan_frames(6, step=1)
    for index in range(2, 6):
        frames[index] = draw_object(frames[index], 3 * index, 4)
    for index in range(4, 6):
        frames[index] = draw_object(frames[index], 50 - index, 30)
    write_frame_directory(frames)
    encode_frames(frames, "-c:v ffv1 -pix_fmt bgr0 video.mkv", fps=8)
    return np.stack(frames)


def interrupt_mask_at_frame(monkeypatch, frame_index):
    monkeypatch.setattr(frame_stream, "CHECKPOINT_INTERVAL_SECONDS", 0)
    emit_frame, pending_indices = frame_stream.FrameStream.emit_frame, {frame_index}

    def emit_or_interrupt(self, index, *arguments, **options):
        if index in pending_indices:
            pending_indices.clear()
            raise KeyboardInterrupt
        emit_frame(self, index, *arguments, **options)

    monkeypatch.setattr(frame_stream.FrameStream, "emit_frame", emit_or_interrupt)


def test_mask_has_every_match(kgen, frames, color_selection):
    command = f"mask 'frames/shot 6.png' squares {color_selection}"
    mask = kgen(command).image
    assert mask.mode == "L" and (np.asarray(mask) == 255 * is_object(frames[5])).all()
    assert (np.asarray(kgen(command, "--invert-mask").image) == 255 - np.asarray(mask)).all()
    boxed = kgen(f"{command} --box 15,4,12,12 --cutout -o cutout.png").image
    assert boxed.getpixel((20, 10)) == (*OBJECT_COLOR, 255) and boxed.getpixel((5, 40)) == (0,) * 4


def test_a_video_cutout_has_a_default_format_with_alpha(kgen, frames, color_selection):
    result = kgen(f"mask video.mkv squares {color_selection} --cutout")
    path = Path(result.out.strip())
    assert path.suffix == ".webm" and "transparen" not in result.err
    kgen(f"upscale {path} -m lanczos --scale 1 -o copy/")
    alpha = np.asarray(Image.open("copy/frame_000005.png").getchannel("A"))
    assert alpha[10, 20] > 240 and alpha[40, 5] < 15


@pytest.mark.parametrize(
    "command",
    [
        "mask photo.png squares -o out/a.png",
        "mask plain.mp4 squares -o out/a.mp4",
        "mask plain.mp4 squares --invert-mask -o out/",
        f"inpaint photo.png {SAMPLING} --select squares -o out/a.png",
        f"vid2vid plain.mp4 {SAMPLING} --select squares -o out/a.mp4",
    ],
)
def test_no_match_fails_and_writes_nothing(kgen, photo, color_selection, command):
    encode_frames(create_pan_frames(3), "plain.mp4")
    assert "matches 'squares'" in kgen(f"{command} {color_selection}", code=1).err
    assert not list(Path("out").rglob("*"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("mask photo.png", "needs a description"),
        ("mask photo.png ' , '", "TEXT: should name what to select"),
        ("mask photo.png машина", "reads only English"),
        ("mask photo.png --box 1,2,3", "--box: '1,2,3' should be X,Y,W,H"),
        ("mask photo.png --box 1,2,0,4", "at least 1 pixel"),
        ("mask photo.png --point 128,5", "outside the 128x64 input"),
        ("mask photo.png --point 1,1 --detector detr", "--detector needs a description"),
        ("mask photo.png cup --detector other", "is not a supported detector"),
        ("mask photo.png cup --segmenter other", "is not a SAM 2 model"),
        ("mask photo.png cup --fps 8", "an image has no frame rate"),
        ("inpaint photo.png fog -m mini --select cup --mask photo.png", "not both"),
        ("vid2vid frames fog -m mini --invert-mask", "needs --mask or --select"),
        ("vid2vid frames fog -m mini --mask photo.png", "one aspect ratio"),
        ("vid2vid frames fog -m mini --mask short", "has 2 frames but the video has 6"),
        ("vid2vid frames fog -m mini --mask 'short/shot 1.png'", "the mask is empty"),
    ],
)
def test_invalid_jobs_are_rejected_before_any_download(kgen, photo, arguments, message):
    for directory, count in (("frames", 6), ("short", 2)):
        write_frame_directory(np.zeros((count, 48, 64), np.uint8), directory)
    Path("other").mkdir()
    Path("other/config.json").write_text('{"architectures": ["BertModel"]}')
    assert message in kgen(arguments, code=2).err


def test_a_batch_row_equals_its_command_and_replays(kgen, photo, sam2):
    command = f"mask photo.png --box 10,8,60,40 --point 100,30 --segmenter {sam2}"
    expected = kgen(f"{command} -o a.png").image
    assert 0 < np.mean(expected) < 255
    row = {"task": "mask", "image": "photo.png", "box": [10, 8, 60, 40], "point": [[100, 30]]}
    write_rows(
        row | {"segmenter": str(sam2), "output": "b.png"},
        {"task": "inpaint", "image": "photo.png", "mask": "b.png", "prompt": "fog", "steps": 1},
    )
    assert len(kgen("batch rows.jsonl -m mini --json").records) == 2
    assert get_max_pixel_difference(Image.open("b.png"), expected) == 0
    replayed_row = json.loads(kgen("info a.png --json").out) | {
        "segmenter": str(sam2),
        "output": "c.png",
    }
    write_rows(replayed_row)
    assert get_max_pixel_difference(kgen("batch rows.jsonl").image, expected) == 0


@pytest.mark.parametrize("interrupted_index", [1, 5])
def test_tracking_finds_late_objects_and_resumes(
    kgen, frames, color_selection, monkeypatch, interrupted_index
):
    command = f"mask video.mkv squares {color_selection} -o masks/"
    interrupt_mask_at_frame(monkeypatch, interrupted_index)
    kgen(command, code=130)
    assert f"resuming after {interrupted_index} of 6" in kgen(command, "--resume").err
    assert (read_frames("masks")[..., 0] == 255 * is_object(frames)).all()


def test_resuming_restores_the_tracker_exactly(kgen, frames, sam2, monkeypatch):
    command = f"mask frames --box 8,8,30,30 --point 50,20 --segmenter {sam2}"
    kgen(f"{command} -o whole/")
    interrupt_mask_at_frame(monkeypatch, 3)
    kgen(f"{command} -o resumed/", code=130)
    kgen(f"{command} -o resumed/ --resume")
    assert 0 < read_frames("whole")[3:].mean() < 255
    assert get_max_pixel_difference(read_frames("resumed"), read_frames("whole")) == 0


def test_a_cut_drops_the_detected_objects(kgen, color_selection):
    """At 24 fps the detector is not due at the cut, and the new object is in another row."""
    shots = create_pan_frames(2), [255 - frame[::-1] for frame in create_pan_frames(2)]
    frames = [
        draw_object(f, 9, top) for shot, top in zip(shots, (4, 30), strict=True) for f in shot
    ]
    write_frame_directory(frames)
    kgen(f"mask frames squares {color_selection} -o masks/")
    assert (read_frames("masks")[..., 0] == 255 * is_object(frames)).all()


def test_inpaint_repairs_each_match_in_its_own_crop(kgen, photo, color_selection, monkeypatch):
    source = draw_object(draw_object(np.asarray(photo.resize((256, 128))), 20, 20), 200, 90)
    Image.fromarray(source).save("objects.png")
    crop_sizes, get_working_size = [], inpaint.get_working_size

    def record_crop(window, *arguments):
        crop_sizes.append(window)
        return get_working_size(window, *arguments)

    monkeypatch.setattr(inpaint, "get_working_size", record_crop)
    command = f"inpaint objects.png {SAMPLING} --select squares {color_selection} --control depth"
    result = kgen(command)
    assert crop_sizes == [(64, 64)] * 2 and "2 objects match" in result.err
    is_changed = (np.asarray(result.image) != source).any(-1)
    assert is_changed[is_object(source)].all()
    # The selection grows by 2 pixels. The feather is a square of 16 pixels, enlarged 4 times.
    assert compute_distance(is_object(source))[is_changed].max() <= 2 + 5 * 2**0.5


def test_vid2vid_changes_only_the_feathered_mask(kgen, frames, color_selection, monkeypatch):
    command = f"vid2vid video.mkv {SAMPLING} --scale 1"
    kgen(f"{command} -o whole/")
    kgen(f"mask video.mkv squares {color_selection} -o mask.mp4")
    interrupt_mask_at_frame(monkeypatch, 3)
    kgen(f"{command} --select squares {color_selection} -o selected/", code=130)
    kgen(f"{command} --select squares {color_selection} -o selected/ --resume")
    kgen(f"{command} --mask mask.mp4 -o masked/")
    whole, selected, masked = map(read_frame_directory, ("whole", "selected", "masked"))
    distance = compute_distances(is_object(frames))
    is_outside = distance >= video_masks.MIN_FEATHER_PIXELS
    assert (selected[is_outside] == frames[is_outside]).all()
    assert (selected[distance == 0] == whole[distance == 0]).all()
    assert get_max_pixel_difference(masked[is_outside], frames[is_outside]) == 0
    assert get_max_pixel_difference(masked[distance == 0], whole[distance == 0]) == 0


def test_worker_reads_a_mask_for_a_piped_video(kgen, frames, in_process_worker, monkeypatch):
    objects = is_object(frames)
    write_frame_directory(255 * objects.astype(np.uint8), "masks")
    Image.fromarray(objects[5]).resize((128, 96)).save("still.png")
    for flags, regions in (("masks", objects), ("still.png --invert-mask", ~objects[[5] * 6])):
        set_stdin(monkeypatch, encode_frames(frames, "-c:v png -f image2pipe -"))
        kgen(f"vid2vid - {SAMPLING} --scale 1 --mask {flags} -o out/ --force")
        is_changed = (read_frame_directory("out") != frames).any(-1)
        assert is_changed[regions].mean() > 0.9
        assert compute_distances(regions)[is_changed].max() <= 3


def test_models_run_on_a_gpu(kgen, frames, sam2, grounding_dino):
    command = f"mask video.mkv cup --fps 4 --detector {grounding_dino} --segmenter {sam2}"
    kgen(f"{command} -o cpu/")
    with simulate_gpu():
        kgen(f"{command} -o gpu/ --device cuda --precision fp32")
    assert np.mean(read_frames("cpu") != read_frames("gpu")) < 0.01


def test_cutout_recovers_alpha_and_leaves_no_background_color():
    square = Image.new("L", (768, 96))
    square.paste(255, (20, 20, 76, 76))
    alpha = square.filter(ImageFilter.BoxBlur(1))
    red, green = (Image.new("RGB", square.size, color) for color in ("red", "lime"))
    cutout = np.asarray(create_cutout(Image.composite(red, green, alpha), square), int)
    assert np.abs(cutout[48, :, 3] - np.asarray(alpha)[48]).max() < 25
    assert (cutout[..., 1] * cutout[..., 3] / 255).max() < 32
    assert not cutout[cutout[..., 3] == 0].any()


def test_specks_and_gaps_between_objects_are_removed():
    left, right = np.full((2, 64, 64), -5, np.float32)
    left[8:40, 8:30] = right[8:40, 31:50] = 5
    expected = np.zeros((64, 64))
    expected[8:40, 8:50] = 255
    left[60, 60], left[20, 20] = 5, -5
    assert (
        np.asarray(render_mask([remove_specks(left), right, right], (64, 64))) == expected
    ).all()

from pathlib import Path

import pytest
from PIL import Image

from kgen.tasks import edit, references
from tests.flow_models import FLAGS, load_reference_pipeline, run_reference_pipeline
from tests.support import get_max_pixel_difference, write_rows


def test_klein_is_default_and_other_models_are_rejected(kgen, photo):
    (plan,) = kgen("edit photo.png winter --dry-run --json").records
    assert (plan["model"], plan["size"], plan["steps"]) == ("flux2-klein", "128x64", 4)
    assert "mini cannot edit" in kgen("edit photo.png winter -m mini", code=2).err


@pytest.mark.parametrize("size", [(101, 61), (16, 300)])
def test_output_has_input_size(kgen, klein, photo, size):
    photo.resize(size).save("odd.png")
    assert kgen("edit odd.png winter --steps 1 -m", klein).image.size == size


def test_large_image_is_downscaled_as_in_diffusers(kgen, klein, photo, monkeypatch):
    photo.resize((1600, 1200)).save("large.jpg")
    outcome = kgen("edit large.jpg winter --dry-run --json")
    assert outcome.records[0]["size"] == "1168x880" and "edited at 1168x880" in outcome.err
    monkeypatch.setattr(edit, "MAX_REFERENCE_PIXELS", 100 * 100)
    monkeypatch.setattr(references, "MAX_REFERENCE_PIXELS", 100 * 100)
    pipeline = load_reference_pipeline("Flux2Klein", klein)
    downscaled = pipeline.image_processor._resize_to_target_area(Image.open("large.jpg"), 100 * 100)
    expected = run_reference_pipeline(pipeline, image=downscaled, num_inference_steps=4)
    assert get_max_pixel_difference(kgen(f"edit large.jpg {FLAGS} -m", klein).image, expected) <= 1


def test_references_resolve_relative_to_batch_file(kgen, klein, photo):
    Path("rows").mkdir()
    photo.rotate(180).save("rows/other.png")
    row = {"task": "edit", "image": "../photo.png", "prompt": "winter", "seed": 1, "steps": 1}
    rows = row | {"reference": "other.png"}, row | {"reference": ["other.png"] * 2}
    write_rows(*rows, path="rows/a.jsonl")
    one_reference, two_references = map(
        Image.open, kgen("batch rows/a.jsonl -o out/ -m", klein).out.split()
    )
    cli_result = kgen("edit photo.png winter -s 1 --steps 1 --reference rows/other.png -m", klein)
    assert (
        get_max_pixel_difference(one_reference, cli_result.image) == 0
        and get_max_pixel_difference(one_reference, two_references) > 2
    )
    assert kgen("info --json", cli_result.out.strip()).records[0]["reference"] == ["./other.png"]


def test_the_worker_edits_too(kgen, klein, photo, in_process_worker):
    command = "edit photo.png winter -s 1 --steps 1 --reference photo.png --keep-warm"
    assert (
        get_max_pixel_difference(
            *(kgen(command, duration, "-m", klein).image for duration in ("1m", 0))
        )
        == 0
    )


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--reference absent.png", "absent.png"),
        ("--reference photo.png " * 10, "9"),
        ("--reference - --reference -", "standard input"),
    ],
)
def test_bad_references(kgen, photo, flags, cause):
    assert cause in kgen(f"edit photo.png winter {flags}", code=2).err

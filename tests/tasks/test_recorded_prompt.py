"""Tests that img2img takes the prompt of its input, and that upscale keeps it."""

import io
import json
import sys
from pathlib import Path

import pytest
from PIL import PngImagePlugin

from kgen.storage.replay import read_metadata
from tests.support import write_rows

GENERATE = "txt2img -m mini -s 1 --steps 1 --size 32x32"


def save_with_text(image, **texts):
    chunks = PngImagePlugin.PngInfo()
    for key, text in texts.items():
        chunks.add_text(key, text)
    image.save("a.png", pnginfo=chunks)


def plan_prompts(kgen, arguments):
    (row,) = kgen(f"refine {arguments} --dry-run --json").records
    return row["prompt"], row.get("negative")


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp"])
def test_the_record_survives_two_upscales(kgen, suffix):
    kgen(f"{GENERATE} '{{hills|hills}} at noon' --negative fog -o a.{suffix}")
    kgen(f"upscale a.{suffix} -m lanczos -o b.{suffix}")
    kgen(f"upscale b.{suffix} -m lanczos -o c.{suffix}")
    metadata = read_metadata(Path(f"c.{suffix}"))
    assert metadata["job"]["task"] == "upscale"
    assert metadata["origin"] == read_metadata(Path(f"a.{suffix}"))
    assert plan_prompts(kgen, f"c.{suffix}") == ("hills at noon", "fog")
    assert plan_prompts(kgen, f"c.{suffix} --negative rain") == ("hills at noon", "rain")
    assert plan_prompts(kgen, f"c.{suffix} ''") == ("", None)
    assert not kgen(f"upscale a.{suffix} -m lanczos --no-metadata").image.info.keys() & {"kgen"}


def test_the_text_encoder_reads_what_it_read_for_the_source(kgen, monkeypatch):
    command = f"{GENERATE} '(hills) {{a|b}} __c__' --literal --style oil-painting --json -o a.png"
    (source,) = kgen(command).records
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(Path("a.png").read_bytes())))
    assert kgen("img2img - -m mini --steps 1 --json").records[0]["read"] == source["read"]


def test_a_web_ui_prompt_is_used_without_its_lora_tags(kgen, photo):
    parameters = "a (cup:1.2) <lora:absent:1>\nNegative prompt: blur\nSteps: 20, Seed: 1"
    save_with_text(photo, parameters=parameters)
    assert kgen("upscale a.png -m lanczos -o b.png").image.info["parameters"] == parameters
    assert plan_prompts(kgen, "b.png") == ("a (cup:1.2)", "blur")


def test_a_batch_row_takes_the_prompt_of_an_earlier_row(kgen):
    write_rows(
        {"prompt": "hills", "size": "32x32", "output": "a.png"},
        {"task": "img2img", "image": "a.png"},
    )
    command = "batch rows.jsonl -m mini --steps 1 --json"
    assert [row["prompt"] for row in kgen(command).records] == ["hills", "hills"]
    assert all(row["skipped"] for row in kgen(command).records)


@pytest.mark.parametrize("metadata", ["", "{", "[]", json.dumps({"read": [{"prompt": 3}]})])
def test_an_image_without_a_usable_record_needs_a_prompt(kgen, photo, metadata):
    save_with_text(photo, kgen=metadata)
    assert "give a prompt" in kgen("refine a.png", code=2).err
    assert "origin" not in kgen("upscale a.png -m lanczos").image.info["kgen"]

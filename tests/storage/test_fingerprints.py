"""Tests that resume, replay, metadata and caches identify files by content digest."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import pytest
from PIL import Image

from kgen.api import make
from kgen.errors import InputError
from kgen.models.catalog import BUILT_IN_DIRECTORY
from kgen.models.checkpoints import digests
from tests.model_files import create_lora_layers, write_lora, write_single_file
from tests.support import interrupt_at_frame, modify_weights, read_video_frames

SMALL_JOB_FLAGS = "--steps 1 --size 16x16"
ANIMATE_COMMAND = f"animate r.yaml {SMALL_JOB_FLAGS} --depth flat"
LORA_PATH = Path("ink.safetensors")


@pytest.fixture(autouse=True)
def recipe_file(home):
    Path("r.yaml").write_text("model: mini\nscenes: [{prompt: hills, seconds: 0.125}]")


@pytest.fixture
def run_interrupted(kgen, monkeypatch):
    """Return a function that runs a command and interrupts it after two frames."""

    def run_command(command):
        with monkeypatch.context() as patched:
            interrupt_at_frame(patched, 2)
            kgen(command, code=130)

    return run_command


def test_a_cached_digest_survives_a_rename_but_not_a_modification(monkeypatch):
    hash_calls = []
    original_hash = digests.compute_sha256

    def record_hash_call(*arguments):
        hash_calls.append(arguments)
        return original_hash(*arguments)

    monkeypatch.setattr(digests, "compute_sha256", record_hash_call)
    monkeypatch.setattr(digests, "MIN_CACHED_BYTES", 0)
    monkeypatch.setattr(digests, "TIMESTAMP_RESOLUTION_SECONDS", 0)
    Path("a").mkdir()
    Path("a/x").write_bytes(b"one")
    original_digest = digests.hash_path(Path("a/x"))
    Path("a").rename("b")
    file = Path("b/x")
    assert digests.hash_path(file) == original_digest and len(hash_calls) == 1
    original_stat = file.stat()
    while file.stat().st_ctime_ns == original_stat.st_ctime_ns:
        file.write_bytes(b"two")
        # Restore the mtime, as `cp -p` does.
        os.utime(file, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert digests.hash_path(file) == hashlib.sha256(b"two").hexdigest()


def test_the_prompt_cache_is_keyed_by_content_not_path_or_mtime(kgen, loaded_components):
    shutil.copytree(BUILT_IN_DIRECTORY, "tune", copy_function=shutil.copy)
    for model in ("mini", "./tune"):
        kgen(f"txt2img a {SMALL_JOB_FLAGS} -m {model}")
    assert loaded_components.count("text_encoder") == 1
    file = Path("tune/text_encoder/model.safetensors")
    original_stat = file.stat()
    file.write_bytes(file.read_bytes()[:-2] + b"\1\1")
    os.utime(file, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    kgen(f"txt2img a {SMALL_JOB_FLAGS} -m ./tune")
    assert loaded_components.count("text_encoder") == 2


def test_resuming_requires_the_same_weights_and_an_intact_checkpoint(kgen, run_interrupted):
    for version in ("v1", "v2", "copy"):
        shutil.copytree(BUILT_IN_DIRECTORY, f"{version}/tune")
    weights = Path("v2/tune/vae/diffusion_pytorch_model.safetensors")
    modify_weights(weights, lambda tensors: next(iter(tensors.values())).add_(1))
    lora_bytes = write_lora(create_lora_layers(BUILT_IN_DIRECTORY), LORA_PATH, "peft").read_bytes()
    command = f"{ANIMATE_COMMAND} -o a.mp4 --resume --lora {LORA_PATH} -m "
    run_interrupted(command + "v1/tune")
    assert "model changed" in kgen(command + "v2/tune", code=2).err
    write_lora(create_lora_layers(BUILT_IN_DIRECTORY, seed=1), LORA_PATH, "peft")
    assert "lora changed" in kgen(command + "v1/tune", code=2).err
    LORA_PATH.write_bytes(lora_bytes)
    checkpoint_path = Path("a.mp4.resume/key-1.state")
    state = checkpoint_path.read_bytes()
    checkpoint_path.write_bytes(state[:-200] + bytes(200))
    assert "key-1.state is missing or damaged" in kgen(command + "v1/tune", code=2).err
    checkpoint_path.write_bytes(state)
    assert "resuming after 2" in kgen(command + "copy/tune").err


def test_resuming_a_forced_render_overwrites_only_the_original_file(kgen, run_interrupted):
    Path("b.mp4").write_text("old")
    run_interrupted(f"{ANIMATE_COMMAND} -o b.mp4 --force")
    Path("b.mp4").write_text("new")
    assert "b.mp4 exists" in kgen(f"{ANIMATE_COMMAND} -o b.mp4 --resume", code=2).err
    Path("b.mp4").write_text("old")
    assert kgen(f"{ANIMATE_COMMAND} -o b.mp4 --resume").out == "b.mp4\n"
    assert len(read_video_frames("b.mp4")) == 3


def test_resume_finds_a_numbered_video_after_its_predecessor_is_deleted(kgen, run_interrupted):
    Path("r.mp4").touch()
    run_interrupted(ANIMATE_COMMAND)
    Path("r.mp4").unlink()
    outcome = kgen(f"{ANIMATE_COMMAND} --resume")
    assert outcome.out == "r-2.mp4\n" and "resuming after 2" in outcome.err
    assert "starts from the beginning" in kgen(f"{ANIMATE_COMMAND} --resume -o c.mp4").err


def test_replay_verifies_the_input_image_digest(kgen, photo, monkeypatch):
    Path("in").mkdir()
    Path("photo.png").rename("in/a.png")
    kgen(f"img2img in/a.png lake -m mini {SMALL_JOB_FLAGS} -o out/a.png")
    monkeypatch.chdir("out")
    (row,) = kgen("info a.png --json").records
    Path("again.jsonl").write_text(json.dumps(row))
    assert "a.png is not the image" in kgen("batch again.jsonl", code=2).err
    with pytest.raises(InputError, match="not the image"):
        make(**row)
    Path("again.jsonl").write_text(json.dumps(row | {"image": "../in/a.png"}))
    assert Path(kgen("batch again.jsonl").out.strip()).read_bytes() == Path("a.png").read_bytes()


@pytest.mark.parametrize(
    ("output", "info_paths"), [("a.gif", ["a.gif"]), ("a/", ["a/", "a/frame_000002.png"])]
)
def test_a_random_seed_is_printed_and_recorded(kgen, output, info_paths):
    outcome = kgen(f"{ANIMATE_COMMAND} -o {output} --json")
    seed = outcome.records[0]["seed"]
    assert f"the seed is {seed}" in outcome.err
    rows = kgen("info --json", *info_paths).records
    assert [row["seed"] for row in rows] == [seed] * len(info_paths)
    if output == "a.gif":
        with Image.open(output) as gif:
            assert (gif.n_frames, gif.info["loop"], len(read_video_frames(output))) == (3, 0, 3)


def test_an_image_named_like_a_frame_does_not_inherit_metadata(kgen):
    kgen(f"txt2img a -m mini {SMALL_JOB_FLAGS} -o frame_000000.png")
    without_metadata = kgen(
        f"txt2img b -m mini {SMALL_JOB_FLAGS} -o frame_000001.png --no-metadata"
    )
    assert (
        "the seed is" in without_metadata.err
        and "no record" in kgen("info frame_000001.png", code=2).err
    )


def test_webui_metadata_has_model_and_lora_hashes(kgen, stable_diffusion_factory):
    model = write_single_file(stable_diffusion_factory("base"), Path("tune.safetensors"))
    lora_bytes = write_lora(
        create_lora_layers(stable_diffusion_factory("base")), Path("in,k.safetensors"), "peft"
    ).read_bytes()
    text = kgen(f"txt2img a {SMALL_JOB_FLAGS} --lora in,k.safetensors -m", model).image.info[
        "parameters"
    ]
    tensors = lora_bytes[8 + int.from_bytes(lora_bytes[:8], "little") :]
    assert f"Model hash: {hashlib.sha256(model.read_bytes()).hexdigest()[:10]}, Model: " in text
    assert f'Lora hashes: "ink: {hashlib.sha256(tensors).hexdigest()[:12]}", Version' in text

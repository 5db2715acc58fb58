"""Textual inversions: parity with diffusers, and the ways to reference one."""

import json
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from kgen.models.catalog import BUILT_IN_DIRECTORY
from kgen.models.text_encoders.clip import CHUNK_TOKENS, split_tokens
from kgen.recipes.prompts.language import map_non_latin_spans
from tests.reference_pipelines import load_reference_pipeline, run_reference_pipeline
from tests.support import (
    create_generator,
    get_max_pixel_difference,
    interrupt_at_frame,
    load_model_family,
    write_rows,
)

SMALL_JOB_FLAGS = "-m mini -s 3 --steps 2 --size 32x32 --force"


def write_embedding(path, seed=0, vector_count=3):
    tensors = {
        name: torch.randn(vector_count, width, generator=create_generator(seed))
        for name, width in (("clip_l", 32), ("clip_g", 48))
    }
    Path(path).parent.mkdir(exist_ok=True)
    save_file(tensors, path)
    return tensors


def test_sdxl_matches_diffusers(kgen):
    tensors, pipeline = (
        write_embedding("ink.safetensors"),
        load_reference_pipeline("StableDiffusionXL", BUILT_IN_DIRECTORY),
    )
    for key, suffix in (("clip_l", ""), ("clip_g", "_2")):
        components = {
            component: getattr(pipeline, component + suffix)
            for component in ("tokenizer", "text_encoder")
        }
        pipeline.load_textual_inversion({"emb": tensors[key]}, token="<ink>", **components)
    flags = "-m mini -s 3 --steps 3 --guidance 5 --sampler euler --size 64x64"
    actual = kgen(
        f"txt2img 'a embedding:ink, lake' --negative 'fog Ink' --embedding ink.safetensors {flags}"
    ).image

    def run_reference(token):
        prompts = {"prompt": f"a {token}, lake", "negative_prompt": f"fog {token}"}
        return run_reference_pipeline(
            pipeline, **prompts, num_inference_steps=3, width=64, height=64
        )

    assert get_max_pixel_difference(actual, run_reference("<ink>")) <= 1
    assert get_max_pixel_difference(actual, run_reference("ink")) > 10


def test_sd15_matches_diffusers_in_each_format(kgen, stable_diffusion_factory):
    directory, vectors = (
        stable_diffusion_factory("sd15"),
        torch.randn(2, 128, generator=create_generator(0)),
    )
    web_ui = {"string_to_param": {"*": torch.nn.Parameter(vectors)}, "name": "ink", "step": 9}
    torch.save(web_ui, "ink.pt")
    torch.save({"<ink>": vectors}, "learned_embeds.bin", _use_new_zipfile_serialization=False)
    save_file({"emb_params": vectors}, "INK.SAFETENSORS")
    pipeline = load_reference_pipeline("StableDiffusion", directory)
    pipeline.load_textual_inversion("ink.pt", token="<ink>")
    expected = run_reference_pipeline(
        pipeline, prompt="a <ink> lake", num_inference_steps=2, width=32, height=32
    )
    flags = f"-m {directory} -s 3 --steps 2 --guidance 5 --sampler euler --size 32x32 --embedding"
    for token, file in (
        ("ink", "ink.pt"),
        ("<ink>", "learned_embeds.bin"),
        ("ink", "INK.SAFETENSORS"),
    ):
        assert (
            get_max_pixel_difference(
                kgen(f"txt2img 'a {token} lake' {flags} {file}").image, expected
            )
            <= 1
        )
    assert (
        get_max_pixel_difference(kgen(f"txt2img 'a inky lake' {flags} ink.pt").image, expected) > 10
    )


def test_embedding_copied_from_a_token_matches_that_token(kgen, sdxl, refiner):
    """Cover weights, a refiner, and an encoder that pools at the highest token id like SDXL's."""
    model = load_model_family(sdxl)
    token = json.loads((sdxl / "tokenizer/vocab.json").read_text("utf-8"))["fog</w>"]
    embedding_tables = (
        model.model_manager.get_module(component).get_input_embeddings().weight
        for component in model.text_encoder_components
    )
    save_file(
        {k: t[[token]] for k, t in zip(("clip_l", "clip_g"), embedding_tables, strict=False)},
        "x.safetensors",
    )
    flags = f"{SMALL_JOB_FLAGS} -m {sdxl} --embedding x.safetensors"
    actual = kgen(f"txt2img 'a (embedding:x.safetensors:1.5) lake' {flags}").image
    plain = kgen(f"txt2img 'a (fog:1.5) lake' {flags}")
    assert get_max_pixel_difference(actual, plain.image) == 0
    assert "x does nothing" in plain.err
    kgen(f"txt2img x {flags} --refiner {refiner} --refiner-from 0.5")


def test_tag_is_confined_to_the_directory_and_identified_by_content(kgen, monkeypatch):
    write_embedding("mine/hills.safetensors")
    write_embedding("outside.safetensors")
    monkeypatch.setenv("KGEN_EMBEDDING_DIR", "mine")
    assert "has no embedding" in kgen(f"txt2img embedding:../outside {SMALL_JOB_FLAGS}", code=2).err
    tagged = kgen(f"txt2img 'embedding:hills hills' {SMALL_JOB_FLAGS}")
    assert "does not know" not in tagged.err
    assert get_max_pixel_difference(
        tagged.image, kgen(f"txt2img 'hills hills' {SMALL_JOB_FLAGS} --embedding hills").image
    )
    literal = kgen(f"txt2img embedding:hills --literal {SMALL_JOB_FLAGS} --embedding hills")
    assert "hills does nothing" in literal.err

    write_rows({"prompt": "embedding:hills", "output": "row.png"})
    batch_command = "batch rows.jsonl -m mini -s 3 --steps 2 --size 32x32"
    original_image = kgen(batch_command).image
    Path("film.yaml").write_text("scenes: [{prompt: 'embedding:hills', seconds: 1}]")
    animate_command = "animate film.yaml -m mini --size 32x32 --steps 3 --fps 4 -o frames/"
    interrupt_at_frame(monkeypatch, 2)
    kgen(animate_command, code=130)
    write_embedding("mine/hills.safetensors", seed=1)
    assert get_max_pixel_difference(kgen(f"{batch_command} --update").image, original_image) > 10
    assert "embedding" in kgen(f"{animate_command} --resume", code=2).err


def test_metadata_omits_the_directory_and_replays(kgen):
    write_embedding("private/ink.safetensors")
    original_image = kgen(
        f"txt2img ink {SMALL_JOB_FLAGS} --embedding private/ink.safetensors -o private/a.png"
    ).image
    assert b"private" not in Path("private/a.png").read_bytes()
    Path("again.jsonl").write_text(kgen("info private/a.png --json").out)
    assert get_max_pixel_difference(kgen("batch again.jsonl").image, original_image) == 0


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"emb_params": torch.ones(2, 32)}, "other text encoders"),
        ({"clip_l": torch.ones(2, 768), "clip_g": torch.ones(2, 1280)}, "other text encoders"),
        ({"a.lora_up": torch.ones(2, 2), "a.lora_down": torch.ones(2, 2)}, "no textual inversion"),
        ({"emb_params": torch.ones(76, 32)}, "75 vectors"),
    ],
)
def test_incompatible_files_are_rejected(kgen, tensors, message):
    save_file(tensors, "x.safetensors")
    assert message in kgen(f"txt2img x {SMALL_JOB_FLAGS} --embedding x.safetensors", code=2).err


def test_other_families_and_unsafe_pickles_are_rejected(kgen):
    assert "--embedding is for" in kgen("txt2img embedding:x -m z-image --dry-run", code=2).err
    torch.save({"string_to_param": Path("x")}, "x.pt")
    assert "unsafe" in kgen(f"txt2img x {SMALL_JOB_FLAGS} --embedding x.pt", code=2).err


def test_translation_skips_embedding_tags():
    assert map_non_latin_spans("ab embedding:тушь cd", str.upper, True) == "AB embedding:тушь CD"


@given(st.lists(st.tuples(st.booleans(), st.integers(1, CHUNK_TOKENS)), max_size=8))
def test_chunking_never_splits_a_textual_inversion(runs):
    token_ids = [
        -n if is_embedding else n for is_embedding, count in runs for n in range(1, count + 1)
    ]
    chunks = split_tokens(token_ids, comma_id=60)
    assert [token_id for chunk in chunks for token_id in chunk] == token_ids
    assert all(len(chunk) <= CHUNK_TOKENS and (not chunk or chunk[0] >= -1) for chunk in chunks)

"""Compares Kandinsky 6 and Wan with diffusers on tiny checkpoints."""

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from kgen.models.families.kandinsky6 import Kandinsky6
from kgen.models.families.wan import Wan
from tests.flow_models import (
    MIN_MISMATCH_DIFFERENCE,
    create_peft_key_formatter,
    load_reference_pipeline,
    load_transformer_weights,
    write_lora,
)
from tests.mock_devices import force_disk_offload
from tests.support import get_max_pixel_difference, load_model_family
from tests.video_models import FLAGS, read_frame_directory, run_reference_video_pipeline

SIZE = 64, 32


@pytest.fixture
def first_frame(photo):
    image = photo.resize(SIZE)
    image.save("first.png")
    return image


@pytest.fixture
def decoded_audio(monkeypatch):
    waveforms, decode_audio = [], Kandinsky6.decode_audio
    monkeypatch.setattr(
        Kandinsky6,
        "decode_audio",
        lambda *args: waveforms.append(decode_audio(*args)) or waveforms[-1],
    )
    return waveforms


def generate_frames(kgen, model, frame_count, *flags, image=None):
    task = "img2vid first.png" if image else "txt2vid"
    kgen(f"{task} {FLAGS} --size 64x32 -o a/ --force -m", model, "--frames", frame_count, *flags)
    return read_frame_directory("a")


@pytest.mark.parametrize(
    ("kind", "frames", "has_init_image"),
    [("distilled", 29, False), ("distilled", 17, True), ("guided", 9, False), ("guided", 1, True)],
)
def test_kandinsky_6_frames_and_audio_match_diffusers(
    kgen, video_model_factory, first_frame, decoded_audio, kind, frames, has_init_image
):
    directory, image = video_model_factory(kind), first_frame if has_init_image else None
    guidance = 1 if kind == "distilled" else 5
    expected = run_reference_video_pipeline(
        load_reference_pipeline("Kandinsky6TI2VA", directory, variant="fp16"), SIZE, frames,
        image=image, guidance_scale=guidance, max_sequence_length=160,
    )  # fmt: skip
    assert (
        get_max_pixel_difference(
            generate_frames(kgen, directory, frames, image=image), expected.frames[0]
        )
        <= 1
    )
    waveform = expected.audio[0]
    assert waveform.std() > 0.02 and (waveform.abs() < 1).float().mean() > 0.5
    assert (decoded_audio[0].samples - waveform).abs().max() < 1 / 255


def run_reference_wan(directory, frame_count, image=None, pipeline=None, shift=None, **options):
    """Run diffusers with the Wan authors' defaults, which differ from its own for two experts."""
    pipeline = pipeline or load_reference_pipeline("WanImageToVideo" if image else "Wan", directory)
    defaults = {"guidance_scale": 5}
    if pipeline.transformer_2:
        shift = shift or (5 if image else 12)
        defaults = (
            {"guidance_scale": 3.5} if image else {"guidance_scale": 4, "guidance_scale_2": 3}
        )
    if shift:
        scheduler = pipeline.scheduler
        pipeline.scheduler = scheduler.from_config(scheduler.config, flow_shift=shift)
    options = defaults | options | ({"image": image} if image else {})
    video = run_reference_video_pipeline(
        pipeline,
        SIZE,
        frame_count,
        negative_prompt=Wan.default_negative_prompt,
        output_type="pil",
        **options,
    )
    return video.frames[0]


@pytest.mark.parametrize(
    ("kind", "has_init_image"), [("TI2V", False), ("TI2V", True), ("T2V", False), ("I2V", True)]
)
def test_wan_frames_match_diffusers(kgen, video_model_factory, first_frame, kind, has_init_image):
    directory, image = video_model_factory(kind), first_frame if has_init_image else None
    expected = run_reference_wan(directory, 13, image)
    assert (
        get_max_pixel_difference(generate_frames(kgen, directory, 13, image=image), expected) <= 1
    )


@pytest.mark.parametrize("shift", [3, 5])  # 3 is also the published scheduler's placeholder
def test_shift_and_guidance_apply_to_both_experts(kgen, video_model_factory, shift):
    directory = video_model_factory("T2V")
    expected = run_reference_wan(directory, 1, shift=shift, guidance_scale=2, guidance_scale_2=2)
    assert (
        get_max_pixel_difference(
            generate_frames(kgen, directory, 1, "--guidance", 2, "--shift", shift), expected
        )
        <= 1
    )
    assert (
        get_max_pixel_difference(generate_frames(kgen, directory, 1, "--guidance", 2), expected)
        > MIN_MISMATCH_DIFFERENCE
    )


def test_kandinsky_6_takes_a_shift(kgen, video_model_factory):
    pipeline = load_reference_pipeline(
        "Kandinsky6TI2VA", directory := video_model_factory("distilled"), variant="fp16"
    )
    pipeline.scheduler = pipeline.scheduler.from_config(pipeline.scheduler.config, shift=1.5)
    expected = run_reference_video_pipeline(
        pipeline, SIZE, 1, guidance_scale=1, max_sequence_length=160
    ).frames[0]
    assert (
        get_max_pixel_difference(generate_frames(kgen, directory, 1, "--shift", 1.5), expected) <= 1
    )
    assert (
        get_max_pixel_difference(generate_frames(kgen, directory, 1), expected)
        > MIN_MISMATCH_DIFFERENCE
    )


def test_wan_cleans_a_prompt_as_its_authors_do(video_model_factory):
    model = load_model_family(video_model_factory("TI2V"))
    assert model._tokenize_prompt("“fox”，ﬁne &amp;amp; itâ€™s") == model._tokenize_prompt(
        '"fox",fine & it\'s'
    )


@pytest.mark.parametrize("kind", ["guided", "TI2V"])
def test_checkpoints_are_sensitive_to_each_input(
    kgen, video_model_factory, first_frame, decoded_audio, kind
):
    directory = video_model_factory(kind)
    baseline = generate_frames(kgen, directory, 5)[-1]
    assert (
        get_max_pixel_difference(
            generate_frames(kgen, directory, 5, "--negative", "the sea")[-1], baseline
        )
        > MIN_MISMATCH_DIFFERENCE
    )
    assert (
        get_max_pixel_difference(
            generate_frames(kgen, directory, 5, "--style", "anime")[-1], baseline
        )
        > MIN_MISMATCH_DIFFERENCE
    )
    assert (
        get_max_pixel_difference(
            generate_frames(kgen, directory, 5, image=first_frame)[-1], baseline
        )
        > MIN_MISMATCH_DIFFERENCE
    )
    assert all(
        (other.samples - decoded_audio[0].samples).abs().max() > MIN_MISMATCH_DIFFERENCE / 255
        for other in decoded_audio[1:]
    )


def test_wan_accepts_loras_with_original_key_names(kgen, video_model_factory):
    directory = video_model_factory("TI2V")
    attention = {k: v for k, v in load_transformer_weights(directory).items() if ".attn" in k}
    write_lora(attention, "ours.safetensors", create_peft_key_formatter("transformer"))
    renamed = {}
    for key, value in load_file("ours.safetensors").items():
        for diffusers_name, original_name in {
            "transformer.": "diffusion_model.", "attn1": "self_attn", "attn2": "cross_attn",
            "to_out.0": "o", "to_": "",
        }.items():  # fmt: skip
            key = key.replace(diffusers_name, original_name)
        renamed[key] = value
    save_file(renamed, "theirs.safetensors")
    pipeline = load_reference_pipeline("Wan", directory)
    pipeline.load_lora_weights("ours.safetensors")
    expected = run_reference_wan(directory, 5, pipeline=pipeline)
    assert (
        get_max_pixel_difference(generate_frames(kgen, directory, 5), expected)
        > MIN_MISMATCH_DIFFERENCE
    )
    for file in ("ours.safetensors", "theirs.safetensors"):
        assert (
            get_max_pixel_difference(generate_frames(kgen, directory, 5, "--lora", file), expected)
            <= 1
        )


@pytest.mark.parametrize(
    ("name", "experts"),
    [("high_noise_model", [0]), ("Wan22-LOW", [1]), ("flowers", [0, 1]), ("lownoise-v2", [1])],
)
def test_lora_file_name_selects_expert(kgen, video_model_factory, name, experts):
    directory = video_model_factory("T2V")
    attention = {k: v for k, v in load_transformer_weights(directory).items() if ".attn" in k}
    write_lora(attention, file := f"{name}.safetensors", create_peft_key_formatter("transformer"))
    pipeline = load_reference_pipeline("Wan", directory)
    for expert in experts:
        pipeline.load_lora_weights(file, f"a{expert}", load_into_transformer_2=bool(expert))
    expected = run_reference_wan(directory, 1, pipeline=pipeline)
    assert (
        get_max_pixel_difference(generate_frames(kgen, directory, 1, "--lora", file), expected) <= 1
    )


@pytest.mark.parametrize("kind", ["distilled", "TI2V"])
def test_bf16_offloading_matches_resident_output(
    kgen, video_model_factory, first_frame, monkeypatch, kind
):
    """Offloading must not cast the layers that diffusers keeps in fp32."""
    resident = generate_frames(
        kgen, video_model_factory(kind), 5, "--precision", "bf16", image=first_frame
    )
    force_disk_offload(monkeypatch, resident_fraction=0.5)
    offloaded = generate_frames(
        kgen, video_model_factory(kind), 5, "--precision", "bf16", image=first_frame
    )
    assert np.array_equal(resident, offloaded)

"""What kgen adds to a stock pipeline: exact sizes, records, resuming, animation and memory."""

import shutil
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from diffusers import FluxPipeline
from PIL import Image
from safetensors.torch import save_file

from benchmarks.quality import stock_parity
from benchmarks.simulated_gpu import simulate_gpu
from kgen.api import make
from kgen.core.types import PromptPair
from kgen.generate.end_to_end import create_image_pipeline
from kgen.models.families.stock import StockPipelineFamily
from kgen.models.stock import planning
from kgen.models.stock.signatures import read_signature
from kgen.tasks import frame_stream
from tests.support import (
    create_generator,
    get_max_pixel_difference,
    load_model_family,
    modify_weights,
    read_video_frames,
    write_rows,
)
from tests.video_helpers import create_pan_frames, read_frame_directory, write_frame_directory

FLAGS = "-s 3 --steps 2 --pipeline-arg max_sequence_length=16"
LTX2_FLAGS = f"{FLAGS} --pipeline-arg spatio_temporal_guidance_blocks=[0]"


@pytest.fixture
def flux(stock_model_factory):
    return stock_model_factory("Flux")


@pytest.mark.parametrize(
    ("command", "size"),
    [("txt2img a --size 50x34", (50, 34)), ("outpaint photo.png a --up 3", (128, 67))],
)
def test_an_image_has_the_exact_size(kgen, flux, photo, command, size):
    assert kgen(f"{command} {FLAGS} -m {flux}").image.size == size


def test_inpainting_keeps_the_pixels_away_from_the_mask(kgen, flux, photo):
    mask = Image.new("L", photo.size)
    mask.paste(255, (0, 0, 32, 64))
    mask.save("mask.png")
    result = np.asarray(kgen(f"inpaint photo.png a --mask mask.png {FLAGS} -m {flux}").image)
    assert np.array_equal(result[:, 48:], np.asarray(photo)[:, 48:])
    assert not np.array_equal(result[:, :32], np.asarray(photo)[:, :32])


def test_a_record_replays_with_its_pipeline_arguments(kgen, flux, in_process_worker):
    shutil.copytree(flux, "model")
    command = f"txt2img a {FLAGS} --size 32x32 -m model"
    original = kgen(f"{command} --pipeline-arg guidance_scale=9 -o a.png").image
    assert get_max_pixel_difference(original, kgen(command).image) > 1
    Path("again.jsonl").write_text(kgen("info --json a.png").out)
    assert get_max_pixel_difference(original, kgen("batch again.jsonl -o b.png").image) == 0


def test_shift_changes_the_schedule_as_in_diffusers(kgen, flux):
    stock = stock_parity.load_stock_pipeline("Flux", flux)
    scheduler = type(stock.scheduler)(shift=7)
    (expected,) = FluxPipeline(**stock.components | {"scheduler": scheduler})(
        "a", width=32, height=32, num_inference_steps=2, max_sequence_length=16,
        generator=create_generator(3),
    ).images  # fmt: skip
    result = kgen(f"txt2img a {FLAGS} --size 32x32 -m {flux} --shift 7").image
    assert get_max_pixel_difference(result, expected) <= 1


def test_a_batch_loads_each_component_once(kgen, flux, photo, loaded_components):
    write_rows(
        {"prompt": "a", "size": "32x32"},
        {"prompt": "b", "size": "32x32"},
        {"prompt": "c", "task": "img2img", "image": "photo.png"},
    )
    assert len(kgen(f"batch rows.jsonl {FLAGS} -m {flux}").out.splitlines()) == 3
    assert sorted(loaded_components) == ["text_encoder", "text_encoder_2", "transformer", "vae"]


@pytest.mark.parametrize("name", ["Flux", "PixArtSigma"])  # PixArt has no `callback_on_step_end`.
def test_progress_counts_each_step_and_the_callback_cancels(stock_model_factory, name):
    job = {"prompt": "a", "model": str(stock_model_factory(name)), "size": "32x32", "steps": 3}
    job["pipeline_arg"] = {"use_resolution_binning": False} if name != "Flux" else None
    steps = []

    def cancel_at_second_step(event):
        if getattr(event, "unit", None) == "steps":
            steps.append((event.done, event.total))
            if len(steps) == 2:
                raise LookupError("cancelled")

    with pytest.raises(LookupError, match="cancelled"):
        make(**job, output="a.png", on_event=cancel_at_second_step)
    assert steps == [(1, 3), (2, 3)] and not Path("a.png").exists()


def test_a_pipelines_own_rejection_is_an_input_error(kgen, flux):
    command = f"txt2img a --size 32x32 -m {flux} --pipeline-arg max_sequence_length=9999"
    assert "`max_sequence_length` cannot be greater" in kgen(command, code=2).err


def test_a_video_has_the_exact_size_and_length_and_stereo_audio(kgen, stock_model_factory):
    model = stock_model_factory("LTX2")
    kgen(f"txt2vid a {LTX2_FLAGS} --size 40x24 --frames 6 -m {model} -o a.mp4")
    assert read_video_frames("a.mp4").shape == (6, 24, 40, 3)
    with av.open("a.mp4") as container:
        samples = np.hstack([frame.to_ndarray() for frame in container.decode(audio=0)])
    assert len(samples) == 2 and np.abs(samples[0] - samples[1]).max() > 0.01


def test_a_video_resumes_from_the_start_of_its_shot(kgen, stock_model_factory, monkeypatch):
    monkeypatch.setattr(frame_stream, "CHECKPOINT_INTERVAL_SECONDS", 0)
    model = stock_model_factory("LTX")
    monkeypatch.setattr(planning, "MAX_SINGLE_SHOT_FRAMES", 9)
    monkeypatch.setitem(read_signature("LTXPipeline").parameters, "num_frames", 9)
    command = f"txt2vid a {FLAGS} --size 32x32 --frames 12 -m {model} -o"
    kgen(command, "whole.mp4")
    tasks, run_model = [], StockPipelineFamily._run_model

    def interrupt_second_shot(self, request, report_step):
        tasks.append(request.task)
        if len(tasks) == 2:
            report_step()
            torch.rand(1, generator=request.generator)
            raise KeyboardInterrupt
        return run_model(self, request, report_step)

    monkeypatch.setattr(StockPipelineFamily, "_run_model", interrupt_second_shot)
    kgen(command, "a.mp4", code=130)
    kgen(command, "a.mp4", "--resume")
    assert tasks == ["txt2vid", "img2vid", "img2vid"]
    assert Path("a.mp4").read_bytes() == Path("whole.mp4").read_bytes()


def test_animate_and_vid2vid_encode_their_prompt_once(kgen, flux, monkeypatch):
    prompts, encode = [], FluxPipeline._get_t5_prompt_embeds
    monkeypatch.setattr(
        "diffusers.FluxImg2ImgPipeline._get_t5_prompt_embeds",
        lambda self, prompt, **options: prompts.append(prompt) or encode(self, prompt, **options),
    )
    Path("a.yaml").write_text(
        "{depth: mini, fps: 4, scenes: [{prompt: fog, seconds: 1, camera: zoom-in}]}"
    )
    kgen(f"animate a.yaml {FLAGS} --size 32x32 -m {flux} -o animation/")
    write_frame_directory(create_pan_frames(3, size=(32, 32)))
    kgen(f"vid2vid frames sea {FLAGS} -m {flux} -o converted/")
    assert [len(read_frame_directory(name)) for name in ("animation", "converted")] == [4, 3]
    assert prompts in ([["sea"]], [["fog"], ["sea"]])


@pytest.mark.parametrize("name", ["Flux", "QwenImage"])
def test_img2img_takes_the_given_noise_and_keeps_the_noisy_latents(stock_model_factory, name):
    family = load_model_family(stock_model_factory(name))
    pipeline = create_image_pipeline(
        family, prompts=PromptPair("a"), sampler="default", steps=4, guidance_scale=1
    )
    pixels = torch.rand(1, 3, 32, 32, generator=create_generator(0)).round() * 2 - 1
    noise = torch.randn(1, 16, 4, 4, generator=create_generator(1))

    @torch.inference_mode()
    def denoise_pixels(pixels, noise, postprocess=lambda result: result):
        return pipeline.denoise_with_noise(
            pixels, noise, strength=0.5, generator=create_generator(2), postprocess=postprocess
        )

    result, noise_change = denoise_pixels(pixels, noise)
    assert (denoise_pixels(pixels, -noise)[0] - result).abs().max() > 0.1
    assert (denoise_pixels(result, noise + noise_change)[0] - result).abs().max() < 2.5 / 255
    assert (denoise_pixels(result, noise)[0] - result).abs().max() > 0.1


def test_a_kohya_lora_equals_merging_it_by_hand(kgen, flux):
    generator, tensors = create_generator(0), {}
    for layer, rows in {"double_blocks_0_img_attn_qkv": 96, "single_blocks_0_linear1": 224}.items():
        tensors[f"lora_unet_{layer}.lora_down.weight"] = torch.randn(2, 32, generator=generator)
        tensors[f"lora_unet_{layer}.lora_up.weight"] = torch.randn(rows, 2, generator=generator) / 9
    save_file(tensors, "lora.safetensors")
    shutil.copytree(flux, "merged")
    qkv = ["to_q", "to_k", "to_v"]
    targets = {
        "double_blocks_0_img_attn_qkv": [f"transformer_blocks.0.attn.{name}" for name in qkv],
        "single_blocks_0_linear1": [
            f"single_transformer_blocks.0.{name}"
            for name in (*(f"attn.{n}" for n in qkv), "proj_mlp")
        ],
    }

    def merge_lora(weights):
        for layer, names in targets.items():
            up, down = (tensors[f"lora_unet_{layer}.lora_{role}.weight"] for role in ("up", "down"))
            deltas = (up @ down).split([len(weights[f"{name}.weight"]) for name in names])
            for name, delta in zip(names, deltas, strict=True):
                weights[f"{name}.weight"] = weights[f"{name}.weight"].float() + delta

    modify_weights(Path("merged/transformer/diffusion_pytorch_model.safetensors"), merge_lora)
    command = f"txt2img a {FLAGS} --size 32x32 -m"
    result = kgen(f"{command} {flux} --lora lora.safetensors").image
    assert get_max_pixel_difference(result, kgen(f"{command} merged").image) <= 1
    assert get_max_pixel_difference(result, kgen(f"{command} {flux}").image) > 1


@pytest.mark.parametrize("offload", ["host", "disk"])
def test_offloading_on_a_gpu_gives_the_same_image(
    kgen, stock_model_factory, photo, monkeypatch, loaded_components, offload
):
    monkeypatch.setattr("kgen.models.module_loader.MIN_OFFLOADED_PARAMETERS", 500)
    monkeypatch.setattr("kgen.models.memory_plan.count_offload_buffer_bytes", lambda *_, **__: 1)
    monkeypatch.setattr("kgen.models.loader.empty_device_cache", lambda _: None)
    model = stock_model_factory("QwenImage")
    command = f"img2img photo.png a -s 3 --steps 2 --size 32x32 --precision fp32 -m {model}"
    expected = kgen(f"{command} --device cpu").image
    with simulate_gpu():
        result = kgen(f"{command} --device cuda --offload {offload}").image
    assert get_max_pixel_difference(result, expected) <= 1
    assert {"text_encoder*", "transformer*"} <= set(loaded_components)


def test_edit_passes_its_references_after_the_image(kgen, stock_model_factory, photo, monkeypatch):
    calls = []

    def record_call(self, **arguments):
        calls.append([image.size for image in arguments["image"]])
        return ([photo.resize((40, 20))],)

    monkeypatch.setattr("diffusers.QwenImageEditPlusPipeline.__call__", record_call)
    photo.resize((32, 48)).save("other.png")
    model = stock_model_factory("QwenImageEditPlus")
    assert kgen(f"edit photo.png a --reference other.png -m {model}").image.size == photo.size
    assert calls == [[(128, 64), (32, 48)]]

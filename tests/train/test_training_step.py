"""Tests the training step, and the saved LoRA's effect in kgen and in diffusers."""

from dataclasses import replace
from pathlib import Path

import diffusers
import pytest
import torch
from PIL import Image
from safetensors.torch import load

from benchmarks.checkpoints.random_models import build_sdxl_unet
from kgen.errors import KgenError
from kgen.models.catalog import BUILT_IN_DIRECTORY
from kgen.models.families.factory import create_model_family
from kgen.models.loader import ModelManager
from kgen.recipes.loras import Lora
from kgen.recipes.runtime import RuntimeConfig
from kgen.train import memory
from kgen.train.adapter import count_lora_parameters, select_target_layers
from kgen.train.lora_file import _convert_to_ldm_name, serialize_lora
from kgen.train.loss import DDPMForwardProcess, FlowMatchingForwardProcess
from kgen.train.trainer import Trainer
from tests import flow_models
from tests.model_files import convert_unet_key_to_ldm
from tests.reference_pipelines import load_reference_pipeline
from tests.support import create_generator, get_max_pixel_difference, load_model_family
from tests.train.support import CAPTIONS, create_trainer, write_dataset

PIPELINES = {
    "mini": "StableDiffusionXL",
    "sd15": "StableDiffusion",
    "klein": "Flux2Klein",
    "z_image": "ZImage",
}


@pytest.fixture(autouse=True)
def dataset_images(home):
    write_dataset()


def create_perturbed_loop(trainer: Trainer):
    """Return the trainer's loop and adapter, with random nonzero LoRA up matrices."""
    loop, adapter = trainer.create_loop()
    for up in loop.parameters[1::2]:
        up.detach().copy_(0.1 * torch.randn(up.shape, generator=create_generator(up.numel())))
    return loop, adapter


def compute_gradient(trainer: Trainer):
    loop, _ = create_perturbed_loop(trainer)
    next(loop.run_steps(trainer.loss_fn))
    return torch.cat([weight.grad.flatten() for weight in loop.parameters])


@pytest.mark.parametrize("name", PIPELINES)
def test_saved_lora_matches_adapter_in_kgen_and_diffusers(
    kgen, request, stable_diffusion_factory, name
):
    unet_directories = {
        "mini": lambda: BUILT_IN_DIRECTORY,
        "sd15": lambda: stable_diffusion_factory("sd15"),
    }
    model_directory = (
        unet_directories[name]() if name in unet_directories else request.getfixturevalue(name)
    )
    trainer = create_trainer(model_directory, layers="all")
    loop, adapter = create_perturbed_loop(trainer)
    model = trainer.model
    next(loop.run_steps(trainer.loss_fn))
    # The text output of klein's last block is unused, so some parameters have zero gradient.
    assert sum(weight.grad.any() for weight in loop.parameters) > 0.9 * len(loop.parameters)
    Path("a.safetensors").write_bytes(
        serialize_lora(adapter.get_matrices(), trainer.plan, model, "a", 0)
    )

    checkpoint = replace(model.checkpoint, loras=(Lora("a.safetensors", 1, 1),))
    merged = create_model_family(checkpoint, ModelManager(RuntimeConfig(device="cpu")))
    denoiser, trained_denoiser = (
        item.model_manager.get_module(item.denoiser_component) for item in (merged, model)
    )
    for layer, (down, up) in adapter.get_matrices().items():
        weight_delta = (
            denoiser.get_submodule(layer).weight - trained_denoiser.get_submodule(layer).weight
        )
        expected = up.flatten(1) @ down.flatten(1)
        torch.testing.assert_close(weight_delta.flatten(1), expected, atol=1e-3, rtol=0)

    is_flow_matching = name not in unet_directories
    pipeline = (
        flow_models.load_reference_pipeline if is_flow_matching else load_reference_pipeline
    )(PIPELINES[name], model_directory)
    pipeline_kwargs = {"prompt": "dunes", "num_inference_steps": 2, "width": 64, "height": 64}
    pipeline_kwargs["guidance_scale"] = 0 if name == "z_image" else 1
    if not is_flow_matching:
        pipeline.scheduler = diffusers.EulerDiscreteScheduler.from_config(pipeline.scheduler.config)
    command = "txt2img dunes -s 3 --steps 2 --size 64x64 --guidance 1 --sampler euler --device cpu"
    actual_image = kgen(f"{command} --lora a.safetensors -m", model_directory).image
    assert (
        get_max_pixel_difference(
            actual_image, flow_models.run_reference_pipeline(pipeline, **pipeline_kwargs)
        )
        > flow_models.MIN_MISMATCH_DIFFERENCE
    )
    pipeline.load_lora_weights(load(Path("a.safetensors").read_bytes()))
    assert (
        get_max_pixel_difference(
            actual_image, flow_models.run_reference_pipeline(pipeline, **pipeline_kwargs)
        )
        <= 1
    )


def test_sdxl_default_layers_use_ldm_names():
    with torch.device("meta"):
        unet = build_sdxl_unet(True, False, 4)
    default_layers = select_target_layers(unet, "transformer")
    assert (len(default_layers), round(count_lora_parameters(default_layers, 16), -5)) == (
        722,
        42_600_000,
    )
    for name in select_target_layers(unet, "all"):
        assert _convert_to_ldm_name(name, unet.config) == convert_unet_key_to_ldm(name, [])


@pytest.mark.parametrize("prediction_type", ["epsilon", "v_prediction"])
def test_ddpm_forward_process_matches_diffusers(prediction_type):
    model = load_model_family("mini")
    clean_latents, noise = torch.randn(2, 3, 4, 8, 8, generator=create_generator(0))
    model.scheduler_config["prediction_type"] = prediction_type
    noisy_latents, timesteps, expected = DDPMForwardProcess(model)(
        clean_latents, noise, [0, 0.5, 0.9999]
    )
    reference_scheduler = diffusers.DDPMScheduler.from_config(model.scheduler_config)
    assert timesteps.tolist() == [0, 500, 999]
    torch.testing.assert_close(
        noisy_latents, reference_scheduler.add_noise(clean_latents, noise, timesteps)
    )
    velocity = reference_scheduler.get_velocity(clean_latents, noise, timesteps)
    torch.testing.assert_close(expected, noise if prediction_type == "epsilon" else velocity)


def test_flow_matching_target_recovers_clean_latents(z_image):
    model = load_model_family(z_image)
    clean_latents, noise = torch.randn(2, 1, 16, 8, 8, generator=create_generator(0))
    noisy_latents, timesteps, expected = FlowMatchingForwardProcess(model)(
        clean_latents, noise, [0.5]
    )
    # the median timestep, with shift 3
    assert float(timesteps) == pytest.approx(750, abs=5)
    torch.testing.assert_close(
        noisy_latents, torch.lerp(clean_latents, noise, float(timesteps) / 1000)
    )
    scheduler = model.create_scheduler("euler", 1, 1, clean_latents.shape)
    denoised = scheduler.step(expected, scheduler.timesteps[0], noise, create_generator(0))
    torch.testing.assert_close(denoised, clean_latents)


def test_unet_receives_per_image_caption_size_and_crop():
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (1000, 100), "red").save("pictures/d.JPG", exif=exif)
    trainer = create_trainer(batch_size=4, caption_dropout=0, resolution="64,128", steps=4)
    assert trainer.model.model_manager.total_resident_bytes == 0  # the encoders are freed
    trainer.create_loop()
    model = trainer.model
    unet_inputs = []
    model.model_manager.get_module(model.denoiser_component).register_forward_pre_hook(
        lambda _, __, kwargs: unet_inputs.extend(
            zip(
                kwargs["added_cond_kwargs"]["time_ids"],
                kwargs["encoder_hidden_states"],
                strict=True,
            )
        ),
        with_kwargs=True,
    )
    with torch.no_grad():
        list(trainer.loss_fn(1, 0))
        assert [64, 64] in [ids[4:].tolist() for ids, _ in unet_inputs]
        unet_inputs.clear()
        list(trainer.loss_fn(2, 0))
        prompt_embeds = [
            e["context"] for e in model.encode_prompts([CAPTIONS[0], r"a \(calm\) lake", ""])
        ]
    embeds_by_time_ids = {tuple(ids.tolist()): context for ids, context in unet_inputs}
    expected_time_ids = (
        (90, 90, 0, 0, 128, 128),
        (100, 100, 0, 0, 128, 128),
        (1000, 100, 192, 0, 256, 64),
    )
    assert (
        all(map(torch.equal, map(embeds_by_time_ids.get, expected_time_ids), prompt_embeds))
        and len(embeds_by_time_ids) == 4
    )


def test_caption_dropout_and_noise_offset_match_settings():
    loss_fn = create_trainer(caption_dropout=0.25, noise_offset=0.5).loss_fn
    elements = [element for step in range(200) for element in loss_fn.sample_batch(step)]
    assert sum(element.caption is None for element in elements) == pytest.approx(100, abs=25)
    assert not any(item.any() for item in loss_fn._latent_cache.read_prompt_embeds(None).values())
    means = torch.stack(
        [
            loss_fn._sample_noise(element, torch.Size([4, 16, 16])).mean((1, 2))
            for element in elements
        ]
    )
    assert means.std() == pytest.approx(0.5, abs=0.05)


def test_memory_optimizations_preserve_gradients(monkeypatch):
    """`run_denoiser` caches the prompt's keys and values, which checkpointing recomputes."""
    baseline_trainer = create_trainer(batch_size=3)
    expected = compute_gradient(baseline_trainer)
    default_plan = baseline_trainer.memory_plan
    assert not default_plan.gradient_checkpointing and default_plan.microbatch_size == 3
    for half_precision_weights in (False, True):
        constrained_plan = replace(
            default_plan,
            gradient_checkpointing=True,
            microbatch_size=1,
            half_precision_weights=half_precision_weights,
        )
        monkeypatch.setattr(
            "kgen.train.trainer.plan_memory",
            lambda *_, constrained_plan=constrained_plan, **__: constrained_plan,
        )
        trainer = create_trainer(batch_size=3)
        torch.testing.assert_close(compute_gradient(trainer), expected, atol=1e-5, rtol=0)
        unet = trainer.model.model_manager.get_module(trainer.model.denoiser_component)
        half_precision_count = sum(w.numel() for w in unet.parameters() if w.itemsize == 2)
        assert (
            unet.is_gradient_checkpointing
            and (half_precision_count > 3_000_000) == half_precision_weights
        )


@pytest.mark.parametrize("name", ["mini", "klein", "z_image"])
def test_activation_estimate_bounds_saved_tensors(request, name):
    model_directory = BUILT_IN_DIRECTORY if name == "mini" else request.getfixturevalue(name)
    for caption in Path("pictures").glob("*.txt") if name == "z_image" else ():
        caption.write_text("a lake " * 300)  # the estimate assumes the maximum length
    trainer = create_trainer(
        model_directory, resolution="256" if name == "mini" else "128", batch_size=1
    )
    saved_bytes = {}
    trainer.create_loop()
    denoiser = trainer.model.model_manager.get_module(trainer.model.denoiser_component)

    def record_saved_tensor(tensor):
        saved_bytes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_saved_tensor, lambda tensor: tensor):
        losses = list(trainer.loss_fn(0, 0))
    for weight in denoiser.parameters():
        saved_bytes.pop(weight.untyped_storage().data_ptr(), None)
    latent_pixels = (trainer.plan.resolution[0] // 8) ** 2
    estimated_bytes = 4 * memory.estimate_saved_activations(
        trainer.model.denoiser_component.build_empty_module(), latent_pixels
    )
    assert losses and 1 <= estimated_bytes / sum(saved_bytes.values()) < 1.6


def test_memory_plan_tries_microbatches_then_checkpointing_then_raises():
    trainer = create_trainer()
    model = trainer.model
    plan = replace(trainer.plan, resolution=(1024,))
    strategies = []
    model.model_manager.budget_bytes = 10**10
    for _ in range(4):
        memory_plan = memory.plan_memory(model, model.model_manager, plan, 2)
        strategies.append((memory_plan.gradient_checkpointing, memory_plan.microbatch_size))
        assert memory_plan.required_bytes <= model.model_manager.budget_bytes
        model.model_manager.budget_bytes = memory_plan.required_bytes - 1
    assert strategies == [(False, 2), (False, 1), (True, 2), (True, 1)]
    with pytest.raises(KgenError, match="more memory on cpu; lower --resolution"):
        memory.plan_memory(model, model.model_manager, plan, 2)

import json
import pickle
from dataclasses import replace
from pathlib import Path

import diffusers
import pytest
import torch
import transformers
from safetensors.torch import save_file

from kgen.models.catalog import MODELS, ModelSource
from kgen.models.checkpoints import single_file
from kgen.models.schedulers import DiffusionScheduler
from tests.model_files import (
    build_single_file_tensors,
    convert_vae_to_ldm,
    load_component_weights,
    write_single_file,
)
from tests.reference_pipelines import FLAGS, load_reference_pipeline, run_reference_pipeline
from tests.support import SHARED_DIRECTORY, get_max_pixel_difference, needs_reference_files

SMALL_JOB_FLAGS = f"{FLAGS} --sampler euler --size 64x64"
CHECKPOINT_PATH = Path("models/tune.safetensors")
BIG_G_PREFIX = "conditioner.embedders.1.model."


@pytest.mark.parametrize(
    ("kind", "command"),
    [
        ("base", f"txt2img {SMALL_JOB_FLAGS}"),
        ("sd15", f"txt2img {SMALL_JOB_FLAGS}"),
        ("refiner", f"refine photo.png {FLAGS}"),
        ("inpaint", f"img2img photo.png {FLAGS}"),
    ],
)
def test_single_file_matches_its_directory(kgen, stable_diffusion_factory, photo, kind, command):
    directory = stable_diffusion_factory(kind)
    actual = kgen(f"{command} -m", write_single_file(directory, CHECKPOINT_PATH))
    assert get_max_pixel_difference(actual.image, kgen(f"{command} -m", directory).image) == 0
    assert not actual.err


@pytest.mark.parametrize("negative", [None, "fog"])
def test_sd15_matches_diffusers(kgen, stable_diffusion_factory, photo, negative):
    directory = stable_diffusion_factory("sd15")
    flags = ["--negative", negative] if negative else []
    actual = kgen(f"txt2img {SMALL_JOB_FLAGS} -m", directory, *flags).image
    expected = run_reference_pipeline(
        load_reference_pipeline("StableDiffusion", directory),
        width=64,
        height=64,
        negative_prompt=negative,
    )
    assert get_max_pixel_difference(actual, expected) <= 1
    actual = kgen(f"img2img photo.png {FLAGS} -m", directory, *flags).image
    options = {"image": photo, "strength": 0.6, "negative_prompt": negative}
    assert (
        get_max_pixel_difference(
            actual,
            run_reference_pipeline(
                load_reference_pipeline("StableDiffusionImg2Img", directory), **options
            ),
        )
        <= 1
    )


@pytest.mark.parametrize(
    ("markers", "options"),
    [
        (["v_pred"], {}),
        (["v_pred", "ztsnr"], {"rescale_betas_zero_snr": True, "timestep_spacing": "trailing"}),
    ],
)
def test_v_prediction_markers(kgen, stable_diffusion_factory, markers, options):
    directory = stable_diffusion_factory("base")
    write_single_file(
        directory, CHECKPOINT_PATH, lambda t: t.update({m: torch.zeros(0) for m in markers})
    )
    pipeline = load_reference_pipeline("StableDiffusionXL", directory)
    pipeline.scheduler = diffusers.EulerDiscreteScheduler.from_config(
        pipeline.scheduler.config, prediction_type="v_prediction", **options
    )
    actual = kgen(f"txt2img {SMALL_JOB_FLAGS} -m {CHECKPOINT_PATH}").image
    assert (
        get_max_pixel_difference(actual, run_reference_pipeline(pipeline, width=64, height=64)) <= 1
    )


@pytest.mark.parametrize("sampler", MODELS["sdxl"].samplers)
def test_every_sampler_supports_zero_terminal_snr(kgen, stable_diffusion_factory, sampler):
    markers = {name: torch.zeros(0) for name in ("v_pred", "ztsnr")}
    write_single_file(
        stable_diffusion_factory("sd15"), CHECKPOINT_PATH, lambda tensors: tensors.update(markers)
    )
    image = kgen(
        f"txt2img fog --steps 4 --size 64x64 --sampler {sampler} -m {CHECKPOINT_PATH}"
    ).image
    assert len(image.getcolors(4096)) > 100


def test_alternative_and_leftover_keys_do_not_affect_output(kgen, stable_diffusion_factory):
    def modify_keys(tensors):
        projection = tensors.pop(f"{BIG_G_PREFIX}text_projection").T.contiguous()
        tensors[f"{BIG_G_PREFIX}text_projection.weight"] = projection
        clip = "conditioner.embedders.0.transformer.text_model."
        tensors[f"{clip}embeddings.position_ids"] = torch.arange(77)[None]
        for name in ("model_ema.decay", "sqrt_alphas_cumprod", "embedding_manager.table"):
            tensors[name] = torch.ones(3)

    actual = kgen(
        f"txt2img {SMALL_JOB_FLAGS} -m",
        write_single_file(stable_diffusion_factory("base"), CHECKPOINT_PATH, modify_keys),
    )
    assert (
        get_max_pixel_difference(
            actual.image,
            kgen(f"txt2img {SMALL_JOB_FLAGS} -m", stable_diffusion_factory("base")).image,
        )
        == 0
    )
    assert "1 tensors" in actual.err and "embedding_manager.table" in actual.err


@pytest.mark.parametrize(
    "name",
    [
        f"{BIG_G_PREFIX}text_projection",
        f"{BIG_G_PREFIX}ln_final.bias",
        "model.diffusion_model.out.2.bias",
        "model.diffusion_model.label_emb.0.2.bias",
        "model.diffusion_model.middle_block.1.proj_in.weight",
        "first_stage_model.post_quant_conv.bias",
    ],
)
def test_a_missing_weight_is_an_error(kgen, stable_diffusion_factory, name):
    write_single_file(
        stable_diffusion_factory("base"), CHECKPOINT_PATH, lambda tensors: tensors.pop(name)
    )
    assert "lacks" in kgen(f"txt2img {SMALL_JOB_FLAGS} -m {CHECKPOINT_PATH}", code=2).err


@pytest.mark.parametrize("name", ["scaled_fp8", "middle_block.1.proj_in.scale_weight"])
def test_a_weight_with_no_layer_is_an_error(kgen, stable_diffusion_factory, name):
    extra = {f"model.diffusion_model.{name}": torch.ones(2)}
    write_single_file(
        stable_diffusion_factory("base"), CHECKPOINT_PATH, lambda tensors: tensors.update(extra)
    )
    assert "layer" in kgen(f"txt2img {SMALL_JOB_FLAGS} -m {CHECKPOINT_PATH}", code=2).err


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["model.diffusion_model.double_blocks.0.img_attn.qkv.weight"], "Flux"),
        (["model.diffusion_model.joint_blocks.0.x_block.attn.qkv.weight"], "Stable Diffusion 3"),
        (["model.diffusion_model.out.0.bias", "cond_stage_model.model.ln_final.bias"], "sion 2"),
        (["model.diffusion_model.out.0.bias", "edm_mean"], "EDM"),
        (["model.diffusion_model.out.0.bias"], "without its text encoders"),
        (["lora_unet_conv_in.alpha"], "--lora"),
        (["decoder.mid.block_1.conv1.weight"], "--vae"),
        (["layers.0.weight"], "does not know"),
    ],
)
def test_error_identifies_other_architectures(kgen, names, expected):
    save_file({name: torch.ones(1) for name in names}, "other.safetensors")
    assert expected in kgen("txt2img fog -m other.safetensors", code=2).err


class SideEffectOnUnpickle:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


@pytest.mark.parametrize("flag", ["-m", "-m mini --vae", "-m mini --lora"])
@pytest.mark.parametrize("name", ["a.safetensors", "a.Safetensors", "a.ckpt"])
@pytest.mark.parametrize("dump", [torch.save, pickle.dump])
def test_a_pickle_is_never_opened(kgen, flag, name, dump):
    with Path(name).open("wb") as file:
        dump({"state_dict": SideEffectOnUnpickle()}, file)
    assert "is a pickle" in kgen(f"txt2img fog {flag} {name}", code=2).err
    assert not Path("sprung").exists()


def test_truncated_or_missing_file_is_rejected(kgen, stable_diffusion_factory):
    assert "no such file" in kgen(f"txt2img fog -m {CHECKPOINT_PATH}", code=2).err
    write_single_file(stable_diffusion_factory("sd15"), CHECKPOINT_PATH).write_bytes(
        CHECKPOINT_PATH.read_bytes()[:-100]
    )
    assert "download it again" in kgen(f"txt2img fog -m {CHECKPOINT_PATH}", code=2).err


def test_tokenizers_fall_back_to_the_base_model(kgen, stable_diffusion_factory, monkeypatch):
    directory = stable_diffusion_factory("sd15")
    write_single_file(directory, CHECKPOINT_PATH, tokenizers=False)
    assert (
        "tokenizer directory beside it"
        in kgen(f"txt2img {SMALL_JOB_FLAGS} -m {CHECKPOINT_PATH}", code=1).err
    )
    monkeypatch.setitem(MODELS, "sd15", replace(MODELS["sd15"], source=ModelSource(directory)))
    actual = kgen(f"txt2img {SMALL_JOB_FLAGS} -m {CHECKPOINT_PATH}").image
    assert get_max_pixel_difference(actual, kgen(f"txt2img {SMALL_JOB_FLAGS} -m sd15").image) == 0


def test_vae_flag_replaces_the_vae(kgen, stable_diffusion_factory, sdxl):
    vae_directory = stable_diffusion_factory("base") / "vae"
    save_file(convert_vae_to_ldm(load_component_weights(vae_directory)), "vae.safetensors")
    vae = diffusers.AutoencoderKL.from_pretrained(
        vae_directory, variant="fp16", dtype=torch.float32
    )
    expected = run_reference_pipeline(
        load_reference_pipeline("StableDiffusionXL", sdxl, vae=vae), width=64, height=64
    )
    for vae_argument in (
        vae_directory,
        vae_directory.parent,
        "vae.safetensors",
        write_single_file(vae_directory.parent, CHECKPOINT_PATH),
    ):
        assert (
            get_max_pixel_difference(
                kgen(f"txt2img {SMALL_JOB_FLAGS} -m", sdxl, "--vae", vae_argument).image, expected
            )
            <= 1
        )
    assert (
        get_max_pixel_difference(kgen(f"txt2img {SMALL_JOB_FLAGS} -m", sdxl).image, expected) > 10
    )
    assert "SDXL" in kgen("txt2img fog -m kandinsky3 --vae vae.safetensors", code=2).err


@pytest.mark.parametrize(
    ("name", "scheduler"),
    [("sdxl-lightning", "EulerDiscrete"), ("sdxl-turbo", "EulerAncestralDiscrete")],
)
def test_fast_variants_sample_as_published(kgen, sdxl, home, monkeypatch, name, scheduler):
    spec = replace(MODELS[name], source=ModelSource(sdxl))
    pipeline = load_reference_pipeline("StableDiffusionXL", sdxl)
    if spec.original_checkpoint:
        spec = replace(
            spec, original_checkpoint=spec.original_checkpoint._replace(source=ModelSource(home))
        )
        weights = load_component_weights(sdxl / "unet")
        weights["conv_out.weight"] = -weights["conv_out.weight"]
        save_file(weights, spec.original_checkpoint.denoiser)
        pipeline.unet.load_state_dict(weights)
    monkeypatch.setitem(MODELS, name, spec)
    pipeline.scheduler = getattr(diffusers, f"{scheduler}Scheduler").from_config(
        pipeline.scheduler.config, timestep_spacing="trailing"
    )
    actual = kgen(f"txt2img fog -s 3 --size 64x64 --device cpu -m {name}").image
    options = {"num_inference_steps": 4, "guidance_scale": 0, "width": 64, "height": 64}
    assert (
        get_max_pixel_difference(actual, run_reference_pipeline(pipeline, prompt="fog", **options))
        <= 1
    )
    assert DiffusionScheduler(spec.scheduler_overrides, spec.sampler, 4).timesteps.tolist() == [
        999,
        749,
        499,
        249,
    ]


@needs_reference_files
@pytest.mark.parametrize("name", ["sdxl-base", "sdxl-refiner", "sdxl-inpaint", "sd15"])
def test_configs_inferred_from_shapes_match_published_configs(monkeypatch, name):
    def build_module(component, config):
        if component in ("unet", "vae"):
            model_class = (
                diffusers.UNet2DConditionModel if component == "unet" else diffusers.AutoencoderKL
            )
            return model_class.from_config(config)
        model_class = "CLIPTextModelWithProjection" if component.endswith("2") else "CLIPTextModel"
        return getattr(transformers, model_class)(transformers.CLIPTextConfig(**config))

    def describe_layers(module):
        attributes = "heads", "num_heads", "num_groups", "eps"
        return [(n, [getattr(m, c, None) for c in attributes]) for n, m in module.named_modules()]

    components = "unet", "vae", "text_encoder", "text_encoder_2"
    paths = {
        component: SHARED_DIRECTORY / "configs" / name / component / "config.json"
        for component in components
    }
    with torch.device("meta"):
        reference_modules = {
            component: build_module(component, json.loads(path.read_bytes()))
            for component, path in paths.items()
            if path.exists()
        }
        tensors = build_single_file_tensors(
            *(
                reference_modules[component].state_dict() if component in reference_modules else {}
                for component in components
            )
        )
        shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        monkeypatch.setattr(single_file, "read_tensor_shapes", lambda _: shapes)
        assert single_file.identify_base_model(CHECKPOINT_PATH) == name.removesuffix(
            "-base"
        ).removesuffix("-inpaint")
        for component, module in reference_modules.items():
            actual = build_module(component, single_file.infer_config(CHECKPOINT_PATH, component))
            assert repr(actual) == repr(module)
            assert describe_layers(actual) == describe_layers(module)

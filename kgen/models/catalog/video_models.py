"""The video models."""

from dataclasses import replace
from typing import Any

from kgen.core.types import Size
from kgen.errors import InputError
from kgen.models.catalog.specs import (
    BaseModelDefaults,
    FamilySpec,
    LatentSpace,
    ModelSource,
    ModelSpec,
)
from kgen.models.catalog.video_spec import ActivationMemoryEstimate, VideoSpec

KANDINSKY_6 = FamilySpec(
    title="Kandinsky 6",
    class_path="kandinsky6.Kandinsky6",
    pipelines=("Kandinsky6TI2VA",),
    denoisers=("transformer",),
    latent_space=LatentSpace(16, 8, 4),
    half_dtype="bf16",
    supported_keys=("shift",),
    multilingual=True,
)
WAN = FamilySpec(
    title="Wan",
    class_path="wan.Wan",
    pipelines=("Wan", "WanImageToVideo"),
    denoisers=("transformer", "transformer_2"),
    latent_space=LatentSpace(48, 16, 4),
    half_dtype="bf16",
    supported_keys=("lora", "shift"),
    multilingual=True,
)


# These estimates are the full-size modules' peaks, in feature maps of their width, plus about 20%.


def _estimate_kandinsky_memory(width: int, decoder_width: int) -> ActivationMemoryEstimate:
    """A token covers 16×16 pixels of 4 frames, and 17 frames are decoded together."""
    return ActivationMemoryEstimate(
        19 * width / (16 * 16 * 4), 0, 5 * decoder_width, 17 * 6 * decoder_width
    )


def _estimate_wan_memory(
    width: int, decoder_width: int, vae_scale_factor: int
) -> ActivationMemoryEstimate:
    """At scale factor 16, an image adds per-token timesteps, and feature maps are half size."""
    values_per_pixel = width / ((2 * vae_scale_factor) ** 2 * 4)
    if vae_scale_factor == 8:
        return ActivationMemoryEstimate(
            17 * values_per_pixel,
            0,
            *(feature_map_count * decoder_width for feature_map_count in (47, 34, 40)),
        )
    return ActivationMemoryEstimate(
        17 * values_per_pixel,
        22 * values_per_pixel,
        *(feature_map_count * decoder_width / 4 for feature_map_count in (10, 66, 45)),
    )


_KANDINSKY_6 = ModelSpec(
    name="kandinsky6",
    family=KANDINSKY_6,
    source=ModelSource(
        "kandinskylab/Kandinsky-6.0-Lite-distill-5s-Diffusers",
        "4c487e8b4aeeb9059e5a77905aa2ddb59ec28f81",
    ),
    components=(
        *("scheduler", "tokenizer", "tokenizer_2", "text_encoder", "text_encoder_2"),
        *("vae", "audio_vae", "vocoder", "transformer"),
    ),
    size_multiple=16,
    steps=10,
    guidance=1,
    samplers=("euler",),
    sampler="euler",
    img2img_sampler="euler",
    video_sampler="euler",
    # Its position embeddings cover 128 tokens per side, and 47 seconds of audio.
    video_spec=VideoSpec(
        Size(864, 480), 24, 121, has_audio=True, max_side=2048, min_fps=3,
        memory_estimate=_estimate_kandinsky_memory(1792, 256), supports_guidance=False,
    ),
    base_model_defaults=BaseModelDefaults(
        "_class_name", ("FlowMatchEulerDiscreteScheduler",), steps=50, guidance=5
    ),
    force_zeros_for_empty_prompt=False,
    download_size="26.7 GB",
    license="MIT; audio VAE CC-BY-NC-4.0",
    description="Kandinsky 6 Lite, distilled to ten steps; video with audio",
)  # fmt: skip
_WAN = ModelSpec(
    name="wan",
    family=WAN,
    source=ModelSource(
        "Wan-AI/Wan2.2-TI2V-5B-Diffusers", "b8fff7315c768468a5333511427288870b2e9635"
    ),
    components=("scheduler", "tokenizer", "text_encoder", "vae", "transformer"),
    size_multiple=32,
    steps=50,
    guidance=5,
    samplers=("unipc", "euler"),
    sampler="unipc",
    img2img_sampler="unipc",
    video_sampler="unipc",
    video_spec=VideoSpec(
        Size(1280, 704), 24, 121, memory_estimate=_estimate_wan_memory(3072, 256, 16)
    ),
    force_zeros_for_empty_prompt=False,
    download_size="34.2 GB",
    license="Apache-2.0",
    description="Wan 2.2 TI2V-5B; video",
)

MODEL_SPECS = _KANDINSKY_6, _WAN

type Config = dict[str, Any]


def _configure_kandinsky_6(
    model: ModelSpec, index: Config, transformer: Config, vae: Config
) -> ModelSpec:
    assert model.video_spec
    video_spec = model.video_spec._replace(
        supports_img2vid=transformer.get("visual_token_type_num_embeddings", 0) >= 2,
        supports_guidance=model.guidance > 1,
        has_audio={"audio_vae", "vocoder"} <= set(model.components),
        memory_estimate=_estimate_kandinsky_memory(
            transformer["model_dim"], vae["block_out_channels"][1]
        ),
    )
    return replace(model, video_spec=video_spec)


def _configure_wan(model: ModelSpec, index: Config, transformer: Config, vae: Config) -> ModelSpec:
    if transformer.get("image_dim"):
        raise InputError(f"{model.name} needs an image encoder, as only Wan 2.1's do; use Wan 2.2")
    latent_space = LatentSpace(vae["z_dim"], vae.get("scale_factor_spatial") or 8, 4)
    memory_estimate = _estimate_wan_memory(
        transformer["num_attention_heads"] * transformer["attention_head_dim"],
        vae.get("decoder_base_dim") or vae["base_dim"],
        latent_space.vae_scale_factor,
    )
    if index.get("expand_timesteps") and model.video_spec:
        video_spec = model.video_spec._replace(memory_estimate=memory_estimate)
    else:
        # The first frame is passed as extra channels.
        has_image_channels = transformer["in_channels"] > latent_space.channels
        video_spec = VideoSpec(
            size=Size(832, 480),
            fps=16,
            frame_count=81,
            supports_img2vid=has_image_channels,
            supports_txt2vid=not has_image_channels,
            supports_end_image=has_image_channels,
            memory_estimate=memory_estimate,
        )
    model = replace(
        model,
        family=WAN._replace(latent_space=latent_space),
        size_multiple=2 * latent_space.vae_scale_factor,
        video_spec=video_spec,
    )
    if index.get("boundary_ratio") is None:
        return model
    # The authors' sample_shift and sample_guide_scale for A14B, from Wan2.2's wan/configs.
    if video_spec.supports_img2vid:
        video_spec, guidance = video_spec._replace(shift=5), 3.5
    else:
        video_spec, guidance = video_spec._replace(shift=12, low_noise_guidance=3), 4
    return replace(
        model,
        components=(*model.components, "transformer_2"),
        scheduler_overrides={"boundary_ratio": index["boundary_ratio"]},
        video_spec=video_spec,
        steps=40,
        guidance=guidance,
    )


# Each adapts a family's catalog entry to the configs of another directory or repository.
VARIANT_CONFIGURATORS = {KANDINSKY_6.title: _configure_kandinsky_6, WAN.title: _configure_wan}

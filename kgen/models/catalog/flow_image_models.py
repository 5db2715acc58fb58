"""The flow matching image models."""

from dataclasses import replace

from kgen.models.catalog.specs import (
    BaseModelDefaults,
    FamilySpec,
    LatentSpace,
    ModelSource,
    ModelSpec,
)

KLEIN = FamilySpec(
    title="FLUX.2 klein",
    class_path="flux2_klein.Klein",
    pipelines=("Flux2Klein",),
    denoisers=("transformer",),
    latent_space=LatentSpace(32, 8),
    half_dtype="bf16",
    supported_keys=("lora", "reference", "shift"),
    multilingual=True,
)
_KLEIN = ModelSpec(
    name="flux2-klein",
    family=KLEIN,
    source=ModelSource(
        "black-forest-labs/FLUX.2-klein-4B", "e7b7dc27f91deacad38e78976d1f2b499d76a294"
    ),
    components=("scheduler", "tokenizer", "text_encoder", "vae", "transformer"),
    size_multiple=16,
    steps=4,
    guidance=1,
    samplers=("euler",),
    sampler="euler",
    img2img_sampler="euler",
    video_sampler="euler",
    base_model_defaults=BaseModelDefaults("is_distilled", (False, None), steps=50, guidance=4),
    signature_tensors={
        f"single_stream_modulation.{layer}.weight": (9216, 3072) for layer in ("lin", "linear")
    },
    force_zeros_for_empty_prompt=False,
    download_size="16 GB",
    license="Apache-2.0",
    description="FLUX.2 klein 4B; four steps, and edits by instruction",
)
Z_IMAGE = KLEIN._replace(
    title="Z-Image",
    class_path="z_image.ZImage",
    pipelines=("ZImage",),
    latent_space=LatentSpace(16, 8),
    supported_keys=("lora", "shift"),
)
_Z_IMAGE = replace(
    _KLEIN,
    name="z-image",
    family=Z_IMAGE,
    source=ModelSource("Tongyi-MAI/Z-Image-Turbo", "f332072aa78be7aecdf3ee76d5c247082da564a6"),
    steps=8,
    base_model_defaults=BaseModelDefaults("shift", (6,), steps=50, guidance=5),
    signature_tensors={"cap_embedder.1.weight": (3840, 2560)},
    download_size="33 GB",
    description=(
        "Z-Image Turbo; eight steps, for photographs and for lettering in English and Chinese"
    ),
)

MODEL_SPECS = _KLEIN, _Z_IMAGE

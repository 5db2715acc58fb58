"""Sources of the auxiliary models, such as depth estimators, ControlNets and detectors."""

from kgen.models.catalog.specs import BUILT_IN_DIRECTORY, ModelSource

DEPTH_MODELS = {
    "midas": ModelSource("Intel/dpt-swinv2-tiny-256", "f7f350e1a10a5ea58671b68ab5f49dc18ec00483"),
    "midas-hybrid": ModelSource(
        "Intel/dpt-hybrid-midas", "11eaf7a1cf4bd70740697dbc216f98980c0aeb03"
    ),
    "midas-large": ModelSource("Intel/dpt-large"),
    "midas-small": ModelSource(
        "https://github.com/isl-org/MiDaS/releases/download/v2_1/midas_v21_small_256.pt",
        "70d6b9c891758c67f974a6097fb0c608c7ee67fb81ac3e5588847d5596d56fca",
    ),
    "depth-anything": ModelSource(
        "depth-anything/Depth-Anything-V2-Small-hf", "5426e4f0f36572d16453bbda7a8389317b1bef99"
    ),
    "mini": ModelSource(BUILT_IN_DIRECTORY / "depth"),
}
DETECTORS = {
    "grounding-dino": ModelSource(
        "IDEA-Research/grounding-dino-tiny", "a2bb814dd30d776dcf7e30523b00659f4f141c71"
    ),
    "detr": ModelSource("facebook/detr-resnet-50", "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b"),
}
SEGMENTERS = {
    "sam2": ModelSource("facebook/sam2.1-hiera-tiny", "de431c4043854a71d8101e17995dfe596bf101a5"),
}
_UNION = ModelSource("xinsir/controlnet-union-sdxl-1.0")
_UNION_PROMAX = _UNION._replace(
    revision="801a4a3fa3d4c936f4feea95b98607bc6726f80c",
    filename="diffusion_pytorch_model_promax.safetensors",
)
# The `num_control_type` of each union, so that planning rejects a missing mode before the download.
UNION_MODE_COUNTS = {_UNION: 6, _UNION_PROMAX: 8}
CONTROLNETS = {
    "union-sdxl": _UNION,
    "union-sdxl-promax": _UNION_PROMAX,
    "depth-sd15": ModelSource("lllyasviel/control_v11f1p_sd15_depth"),
    "edges-sd15": ModelSource("lllyasviel/control_v11p_sd15_canny"),
    "depth-mini": ModelSource(BUILT_IN_DIRECTORY / "control"),
}
_REAL_ESRGAN = "https://github.com/xinntao/Real-ESRGAN/releases/download"
UPSCALERS = {
    "real-esrgan": ModelSource(
        f"{_REAL_ESRGAN}/v0.1.0/RealESRGAN_x4plus.pth",
        "4fa0d38905f75ac06eb49a7951b426670021be3018265fd191d2125df9d682f1",
    ),
    "real-esrgan-small": ModelSource(
        f"{_REAL_ESRGAN}/v0.2.5.0/realesr-general-x4v3.pth",
        "8dc7edb9ac80ccdc30c3a5dca6616509367f05fbc184ad95b731f05bece96292",
    ),
}
CONTENT_FILTER = ModelSource(
    "Falconsai/nsfw_image_detection", "96cb0d0342c7afb80cab76ecc58b265fa44da256"
)
SIMILARITY = ModelSource(
    "google/siglip-base-patch16-224", "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed"
)
# The probe classifies the patch features of the SigLIP model above.
WATERMARK_PROBE = BUILT_IN_DIRECTORY.parent / "auxiliary" / "watermark_probe.safetensors"
CAPTIONER = ModelSource(
    "HuggingFaceTB/SmolVLM-256M-Instruct", "d039ab0d4b9311b617e8ffec1d06c8464364aeb3"
)
# Keyed by the first word of a character's Unicode name. The order is the precedence, because
# Japanese text also contains CJK characters.
TRANSLATORS = {
    script: ModelSource(f"Helsinki-NLP/opus-mt-{language}-en")
    for script, language in {
        "HIRAGANA": "ja",
        "KATAKANA": "ja",
        "HANGUL": "ko",
        "CJK": "zh",
        "CYRILLIC": "ru",
        "ARABIC": "ar",
        "OTHER": "mul",
    }.items()
}
# The auxiliary models, keyed by the names that `kgen pull` accepts.
AUXILIARY_SOURCES = (
    UPSCALERS
    | CONTROLNETS
    | DETECTORS
    | SEGMENTERS
    | {"safe": CONTENT_FILTER, "siglip": SIMILARITY, "smolvlm": CAPTIONER}
    | {
        f"translate-{str(source.location).split('-')[-2]}": source
        for source in TRANSLATORS.values()
    }
)

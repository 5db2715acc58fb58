"""The job metadata that images and videos carry, and image encoding."""

import io
import json
from typing import Any

from PIL import ExifTags, Image, PngImagePlugin

from kgen import __version__
from kgen.core.types import PromptPair
from kgen.errors import InputError
from kgen.media.images import flatten_alpha
from kgen.recipes.annotations import map_paths
from kgen.recipes.jobs import Job
from kgen.storage.fingerprints import SOURCES, Sources, get_basename

FORMAT = 2
IMAGE_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}
QUALITY = 95
JPEG_EXIF_BYTES = 65_533


def describe_job(job: Job) -> dict[str, Any]:
    """Return the job's values that are set, as JSON values."""
    return job.model_dump(mode="json", exclude_none=True)


def describe_prompts(prompts: PromptPair) -> dict[str, str | None]:
    return {"prompt": prompts.prompt, "negative": prompts.negative}


def build_metadata(
    job: Job, resolved_prompts: list[PromptPair], sources: Sources
) -> dict[str, Any]:
    """Build a file's metadata. Paths are reduced to base names, since images get shared."""
    return {
        "format": FORMAT,
        "kgen": __version__,
        "job": map_paths(type(job), describe_job(job), get_basename),
        "read": [describe_prompts(prompts) for prompts in resolved_prompts],
    } | ({SOURCES: sources} if sources else {})


def encode_image(
    image: Image.Image,
    suffix: str,
    metadata: dict[str, Any] | None = None,
    parameters: str | None = None,
) -> bytes:
    image_format, buffer = IMAGE_FORMATS[suffix.lower()], io.BytesIO()
    if image_format == "PNG":
        chunks = PngImagePlugin.PngInfo()
        chunks.add(b"sRGB", b"\0")
        if metadata:
            chunks.add_text("kgen", json.dumps(metadata))
        if parameters:
            chunks.add_text("parameters", parameters)
        image.save(buffer, image_format, pnginfo=chunks, compress_level=3)
    else:
        exif = Image.Exif()
        exif_ifd = exif.get_ifd(ExifTags.IFD.Exif)
        exif_ifd[ExifTags.Base.ColorSpace] = 1  # sRGB
        if metadata:
            exif[ExifTags.Base.ImageDescription] = json.dumps(metadata)
        if parameters:
            exif_ifd[ExifTags.Base.UserComment] = b"UNICODE\0" + parameters.encode("utf-16-be")
        if image_format == "JPEG" and len(exif.tobytes()) > JPEG_EXIF_BYTES:
            raise InputError("the prompt is too long for a JPEG; use .png, or --no-metadata")
        output_image = (
            image if image_format == "WEBP" and image.mode == "RGBA" else flatten_alpha(image)
        )
        output_image.save(buffer, image_format, exif=exif, quality=QUALITY, subsampling=0)
    return buffer.getvalue()

"""Carry an image's metadata through a task that has no prompt, such as `upscale`."""

from typing import Any

from PIL import Image

from kgen.tasks.recorded_prompt import ORIGIN, get_generation_metadata, get_parameters_text


def inherit_source_metadata(
    metadata: dict[str, Any], source_image: Image.Image
) -> tuple[dict[str, Any], str | None]:
    """Return `metadata` with that of `source_image` under `ORIGIN`, and its `parameters` text."""
    origin = get_generation_metadata(source_image)
    return metadata | ({ORIGIN: origin} if origin else {}), get_parameters_text(source_image)

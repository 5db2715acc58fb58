"""Read a job from the `parameters` text that most other tools write into their images."""

import json
import re
from typing import Any

from PIL import Image

from kgen.core.types import Size
from kgen.media.embedded_text import iter_parameter_texts
from kgen.recipes.importers.batch_file import normalize_row
from kgen.recipes.importers.webui import parse_parameters
from kgen.tasks.registry import DEFAULT_TASK, ROW_KEYS

_NUMERIC_KEYS = "steps", "guidance", "seed", "clip_skip", "refiner_from"
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,19})(\.[0-9]+)?")


def read_foreign_job(image: Image.Image) -> dict[str, Any] | None:
    if not (
        raw_values := next(filter(None, map(parse_parameters, iter_parameter_texts(image))), None)
    ):
        return None
    job = {"task": DEFAULT_TASK} | normalize_row(raw_values, ROW_KEYS)
    job.setdefault("size", str(Size(*image.size)))
    numeric_keys = (key for key in _NUMERIC_KEYS if _NUMBER.fullmatch(job.get(key, "")))
    return job | {key: json.loads(job[key]) for key in numeric_keys}

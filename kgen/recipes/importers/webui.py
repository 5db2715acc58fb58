"""Parsers for AUTOMATIC1111 web UI formats: `parameters` text, flag lines and API keys."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from kgen.core.types import normalize_name
from kgen.errors import InputError
from kgen.recipes.importers.key_aliases import REPEATABLE_KEYS, UNUSED_KEY, normalize_key
from kgen.recipes.importers.sampler_aliases import resolve_sampler_alias

# The keys that `convert_webui_keys` can consume.
WEBUI_KEYS = frozenset({
    "sampler_index", "scheduler", "schedule_type", "n_iter", "batch_size", "styles", "sd_model",
    "denoising_strength", "override_settings", "init_images",
})  # fmt: skip
NEGATIVE_PROMPT_LABEL = re.compile(r"\bNegative\s[Pp]rompt:|^(?i:negative prompt):", re.MULTILINE)
# Lines that the web UI's PNG Info tab and its extensions put after the settings.
TRAILER = re.compile(r"(Negative )?Template:|(postprocessing|extras)$|Postprocess ")

# The `parameters` settings that kgen reads. Extensions add others with arbitrary names.
_SUPPORTED_SETTINGS = {
    "steps", "sampler", "schedule_type", "scheduler", "guidance", "seed", "size", "model",
    "clip_skip", "denoising_strength", "refiner", "refiner_from",
}  # fmt: skip
_HEADING = re.compile(r"(?i)\A(parameters:?\n+)?((positive )?prompt:)?")
_STEPS = re.compile(r"\bSteps: *\d+")
_COMMON_KEY = (
    r"(?:Steps|Sampler|Schedule type|CFG [Ss]cale|Seed|Size|Model|Model hash|Clip skip): *"
)
_SETTINGS = re.compile(rf"\b{_COMMON_KEY}[^,\n]{{1,100}}, *(?:{_COMMON_KEY}|[\w -]{{2,40}}: )")
_QUOTED = r'"(?:\\.|[^\\"])*+"'
# Gallery sites add unquoted JSON values, which contain commas.
_PAIR = re.compile(
    rf"(?:^|,) *(\w[\w /+.-]{{0,60}}): *({_QUOTED}|[\[{{].*?(?=, [A-Z][\w ]{{0,60}}: |$)|[^,]*)"
)
_FLAG = re.compile(r"(?:^|(?<=\s))--([A-Za-z][\w-]*)(?:=|\s+|$)")
_QUOTED_VALUE = re.compile(rf"(?:{_QUOTED}|'[^']*+'|“[^“”]*+”)(?=\s+--|\s*$)")
_SPACINGS = {"sgm-uniform": "trailing", "simple": "trailing", "ddim": "leading"}
_CHECKPOINTS = {
    "sd_xl_base_1.0": "sdxl",
    "sd_xl_refiner_1.0": "sdxl-refiner",
    "v1-5-pruned": "sd15",
    "v1-5-pruned-emaonly": "sd15",
}


def find_settings_start(line: str) -> int | None:
    """Return the offset of `Steps: 20, Sampler: ...` in `line`, or None if it is absent."""
    line = line.replace("\xa0", " ")  # web pages use no-break spaces
    if not _STEPS.search(line):
        return None
    match = _SETTINGS.search(line)
    return match.start() if match else None


def _unquote_value(value: str) -> str:
    with suppress(ValueError):
        return json.loads(value) if value.startswith('"') else value.strip()
    return value


def _resolve_checkpoint_name(raw_name: object) -> str:
    """Return the model name for the web UI's `name.safetensors [hash]` format."""
    name = re.sub(r" \[\w+\]$", "", str(raw_name))
    return _CHECKPOINTS.get(name.removesuffix(".safetensors").removesuffix(".ckpt"), name)


def parse_parameters(text: str) -> dict[str, Any] | None:
    """Parse one `parameters` block into unnormalized keys; return None for a plain prompt."""
    lines = [line.strip() for line in text.strip().split("\n")]
    settings: dict[str, Any] = {}
    for index, line in reversed(list(enumerate(lines))):
        if (start := find_settings_start(line)) is not None:
            pairs = _PAIR.findall(line[start:].replace("\xa0", " "))
            settings = {key: _unquote_value(value) for key, value in pairs}
            lines[index:] = [line[:start]]
            break
    prompt, *negative = NEGATIVE_PROMPT_LABEL.split("\n".join(lines), 1)
    if not settings and not negative:
        return None
    prompts = {"prompt": _HEADING.sub("", prompt).strip()}
    if negative and negative[0].strip():
        prompts["negative"] = negative[0].strip()
    for key in settings.keys() & {"Model", "Refiner"}:
        settings[key] = _resolve_checkpoint_name(settings[key])
    supported_settings = {
        key: value
        for key, value in settings.items()
        if value and normalize_key(key) in _SUPPORTED_SETTINGS
    }
    unused_settings = {
        key: value for key, value in settings.items() if key not in supported_settings
    }
    return prompts | supported_settings | {UNUSED_KEY: unused_settings}


def parse_flags(line: str, keys: Collection[str]) -> dict[str, Any] | None:
    """Parse a line such as `--prompt "a lake" --steps 6`; return None for a plain prompt.

    The quotes and the leading `--prompt` are optional.
    """
    flag = _FLAG.search(line)
    if not flag or (
        flag.start() and not any(_get_flag_key(name) in keys for name in _FLAG.findall(line))
    ):
        return None
    values: dict[str, Any] = {"prompt": line[: flag.start()].strip()} if flag.start() else {}
    while flag:
        name = _get_flag_key(flag[1])
        quoted_match = _QUOTED_VALUE.match(line, flag.end())
        next_flag = _FLAG.search(line, quoted_match.end() if quoted_match else flag.end())
        value: Any = line[flag.end() : next_flag.start() if next_flag else None].strip()
        if quoted_match:
            value = value[1:-1].replace('\\"', '"')
        elif value.startswith('"') and value.count('"') % 2:
            raise InputError(f"--{flag[1]} lacks its closing quote")
        elif not value:
            value = not name.startswith("no_")
            name = name.removeprefix("no_")
        if name in values and name not in REPEATABLE_KEYS:
            raise InputError(f"{name} is given twice; keep one")
        values[name] = [*values.get(name, ()), value] if name in REPEATABLE_KEYS else value
        flag = next_flag
    return values


def _get_flag_key(flag: str) -> str:
    return "negative" if flag == "no" else normalize_key(flag)


def _convert_sampler_keys(values: dict[str, Any]) -> None:
    if "sampler_index" in values:
        values.setdefault("sampler", values.pop("sampler_index"))
    for key in values.keys() & {"scheduler", "schedule_type"}:
        schedule_type = normalize_name(str(values[key]))
        sampler = normalize_name(resolve_sampler_alias(str(values.get("sampler", ""))))
        if schedule_type in ("karras", "automatic") and sampler == "dpmpp-2m":
            values["sampler"] = "dpmpp-2m-karras"
        elif schedule_type in _SPACINGS:
            values.setdefault("spacing", _SPACINGS[schedule_type])
        elif schedule_type not in ("automatic", "uniform", "normal") and not (
            schedule_type == "karras" and sampler in ("dpmpp-2m-karras", "dpmpp-2m-sde")
        ):
            continue
        del values[key]


def convert_webui_keys(values: dict[str, Any]) -> dict[str, Any]:
    """Return `values` with web UI keys converted to job keys; other keys are unchanged."""
    values = dict(values)
    if values.get("init_images"):
        raise InputError("init_images: kgen takes an image as a file; give `task` and `image`")
    if isinstance(values.get("override_settings"), dict):
        overrides = dict(values.pop("override_settings"))
        for webui_key, row_key in (
            ("sd_model_checkpoint", "sd_model"),
            ("CLIP_stop_at_last_layers", "clip_skip"),
        ):
            if webui_key in overrides:
                values[row_key] = overrides.pop(webui_key)
        if overrides:
            values["override_settings"] = overrides
    if "sd_model" in values:
        values.setdefault("model", _resolve_checkpoint_name(values.pop("sd_model")))
    # Without an input image, `denoising_strength` belongs to the hires fix pass.
    if "denoising_strength" in values and "image" in values:
        values.setdefault("strength", values.pop("denoising_strength"))
    if styles := values.pop("styles", None):
        style, *extra_styles = styles if isinstance(styles, list) else [styles]
        if extra_styles:
            raise InputError("styles: a job has one style; join these into one of your own")
        values.setdefault("style", style)
    if "count" not in values and values.keys() & {"n_iter", "batch_size"}:
        try:
            values["count"] = int(values.pop("n_iter", 1)) * int(values.pop("batch_size", 1))
        except (TypeError, ValueError, OverflowError):
            raise InputError("n_iter and batch_size should be whole numbers") from None
    _convert_sampler_keys(values)
    return values

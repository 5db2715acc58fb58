"""Named prompt templates. User-defined styles extend and override the built-in ones."""

import os
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, lru_cache
from pathlib import Path
from typing import Annotated

import platformdirs
from pydantic import AfterValidator

from kgen.core.signatures import FileSignature, find_file_signature
from kgen.core.types import PromptPair, normalize_name, resolve_choice
from kgen.errors import InputError
from kgen.recipes.fields import FrozenModel, Text
from kgen.recipes.importers.batch_file import TABLE_SUFFIXES, parse_rows
from kgen.recipes.importers.key_aliases import UNUSED_KEY
from kgen.recipes.yaml_loader import YamlDocument, read_text, validate_as


class Style(FrozenModel):
    prompt: Text = "{prompt}"
    negative: Text | None = None

    def apply(self, prompts: PromptPair) -> PromptPair:
        prompt, negative = prompts
        template = self.prompt if "{prompt}" in self.prompt else "{prompt}, " + self.prompt
        if self.negative and "{prompt}" in self.negative:
            negative = self.negative.replace("{prompt}", negative or "").strip(" ,")
        elif self.negative:
            negative = f"{negative}, {self.negative}" if negative else self.negative
        return PromptPair(template.replace("{prompt}", prompt), negative)


def _parse_style_rows(text: str, path: Path) -> dict[str, Style]:
    """Parse the web UI's styles.csv or Fooocus's JSON list, with one named style per row."""
    table = {}
    for line, values in parse_rows(text, path, frozenset({"name", *Style.model_fields})):
        location = f"{path}, line {line}"
        if "name" not in values:
            raise InputError(f"{location}: a style needs a name, in a column called name")
        fields = {
            key: text for key, text in values.items() if text and key not in ("name", UNUSED_KEY)
        }
        table[normalize_name(str(values["name"]))] = validate_as(Style, fields, lambda _: location)  # noqa: B023
    return table


@lru_cache(maxsize=8)
def _read_styles(path: Path, _signature: FileSignature | None) -> dict[str, Style]:
    text = read_text(path)
    if path.suffix.lower() in TABLE_SUFFIXES or text.lstrip().startswith("["):
        return _parse_style_rows(text, path)
    document = YamlDocument(path)
    table = validate_as(dict[str, Style], document.values, document.format_location)
    return {normalize_name(name): style for name, style in table.items()}


_frozen_loader = ContextVar[Callable[[], Mapping[str, Style]] | None]("styles", default=None)


@contextmanager
def freeze_styles() -> Iterator[None]:
    """Look for the styles files at most once in this context, instead of at each use."""
    token = _frozen_loader.set(cache(lambda: dict(_find_styles())))
    try:
        yield
    finally:
        _frozen_loader.reset(token)


def load_styles() -> Mapping[str, Style]:
    return (_frozen_loader.get() or _find_styles)()


def _find_styles() -> Mapping[str, Style]:
    override = os.environ.get("KGEN_STYLES")
    config_directory = platformdirs.user_config_path("kgen")
    default_paths = filter(
        Path.exists, (config_directory / "styles.csv", config_directory / "styles.yaml")
    )
    user_styles = [
        _read_styles(path, find_file_signature(path))
        for path in ([Path(override)] if override else default_paths)
    ]
    return ChainMap(
        *reversed(user_styles), _read_styles(Path(__file__).with_name("styles.yaml"), None)
    )


StyleName = Annotated[
    str, AfterValidator(lambda name: resolve_choice(name, load_styles(), "style"))
]

"""The output paths of a batch's results, from `-o`, each row's `output`, and their templates."""

from collections import Counter
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from kgen.batch.items import BatchItem
from kgen.batch.rows import ParsedRow
from kgen.core.types import parse_path
from kgen.errors import InputError
from kgen.media.video_writer import FORMATS
from kgen.recipes.importers.key_aliases import ID_KEY, normalize_key
from kgen.recipes.jobs import Job
from kgen.runtime.video_runner import get_codec
from kgen.storage.metadata import IMAGE_FORMATS
from kgen.storage.paths import OutputTarget, create_slug, get_numbered_path, get_numbered_paths
from kgen.storage.templates import OutputTemplate, parse_output_template, parse_template
from kgen.storage.video_paths import VideoPaths, get_default_suffix


class OutputName(NamedTuple):
    path: str
    is_explicit: bool
    is_directory: bool = False

    def has_files(self) -> bool:
        files = VideoPaths(Path(self.path), self.is_directory)
        return bool(files.list_existing())


class OutputNamer:
    def __init__(self, output: OutputTarget) -> None:
        output, self._template = parse_output_template(output)
        self._output = output
        # A file name in `-o` overrides each row's `output`.
        self._overrides_rows = bool(self._template) and not output.to_directory
        if self._template:
            self.root_directory = self._template.literal_directory
        else:
            self.root_directory = output.path if output.to_directory else Path()
        self._root_prefix = _get_prefix(self.root_directory)
        self._parse_row_template = lru_cache(1024)(parse_template)
        self._result_counts = Counter[str | None]()  # Keyed by the row's template.
        self.used_fields: set[str] = set(self._template.fields if self._template else ())

    def _get_row_template(self, row: ParsedRow) -> OutputTemplate | None:
        if row.output is None or self._overrides_rows:
            return None
        return self._parse_row_template(row.output, self.root_directory)

    def get_fields(self, row: ParsedRow) -> frozenset[str]:
        """Return the template fields that the names of the row's results depend on."""
        templates = filter(None, (self._template, self._get_row_template(row)))
        return frozenset().union(*(template.fields for template in templates))

    def assign_indices(self, row: ParsedRow) -> None:
        """Number the results of the rows that share a template. Call this in the file's order."""
        if row.output is None and not self._template:
            return
        if template := self._get_row_template(row):
            self.used_fields |= template.fields
        key = template.text if template else None
        row.first_index = self._result_counts[key] + 1
        self._result_counts[key] += getattr(row.job, "count", 1)

    def get_name(
        self,
        row: ParsedRow,
        job: Job,
        *,
        index: int,
        get_fields: Callable[[], dict[str, Any]],
        get_default_stem: Callable[[], str],
    ) -> OutputName:
        """Return the name of the row's result `index`. `get_fields` describes that result's job."""
        suffix = (
            get_default_suffix(get_codec(job), job.requires_alpha) if job.produces_video else ".png"
        )
        if row.output is None and not self._template:
            return OutputName(self._root_prefix + get_default_stem() + suffix, is_explicit=False)
        directory, target = self.root_directory, row.output
        row_template = self._get_row_template(row)
        values = {}
        if self._template or row_template:
            columns = {normalize_key(key): cell for key, cell in (row.unused_values or {}).items()}
            values = get_fields() | columns | {ID_KEY: row.id, "index": row.first_index + index}
        if self._template and self._overrides_rows:
            directory, target = Path(), self._template.render_path(values, suffix)
        elif self._template:
            directory = parse_path(self._template.render_path(values, suffix))
        if row_template:
            target = row_template.render_path(values, suffix)
        path = directory / parse_path(target or "")
        if target and not target.endswith("/"):
            suffixes = FORMATS if job.produces_video else IMAGE_FORMATS
            if self._overrides_rows and path.suffix.lower() not in suffixes:
                raise InputError(
                    f"-o {self._output.target} should end in {', '.join(suffixes)} for this row; "
                    "with no suffix, each result gets its own"
                )
            OutputTarget(str(path)).get_file_path(suffixes)
            if not (self._overrides_rows or (row_template and row_template.fields)):
                path = get_numbered_path(path, index, getattr(row.job, "count", 1))
            return OutputName(str(path), is_explicit=True)
        if target and job.produces_video:
            return OutputName(str(path), is_explicit=True, is_directory=True)
        return OutputName(_get_prefix(path) + get_default_stem() + suffix, is_explicit=False)

    def number_items(self, items: list[BatchItem]) -> None:
        """Rename the items for `-o FILE`, which numbers the results, or for `-o -`."""
        output = self._output
        if output.target is None or output.to_directory or self._template:
            return
        video_count = sum(item.job.produces_video for item in items)
        if video_count and (video_count < len(items) or output.to_stdout):
            raise InputError(
                f"-o {output.target} cannot take this batch's videos; give a directory/"
            )
        if any(item.stage for item in items):
            raise InputError("rows read each other's output, so give -o a directory/")
        path = output.get_file_path(FORMATS if video_count else IMAGE_FORMATS)
        paths = get_numbered_paths(path, len(items)) if path else [output.path] * len(items)
        for item, item_path in zip(items, paths, strict=True):
            item.name = str(item_path)
            item.has_explicit_name = True
            item.is_directory = False


def _get_prefix(directory: Path) -> str:
    """Return what precedes a file's name in `str(directory / name)`."""
    return str(directory / "x").removesuffix("x")


def format_default_stem(title: str, digest: int) -> str:
    return f"{create_slug(title)}-{digest:010x}"

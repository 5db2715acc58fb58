"""Resolves the name in `__name__` to a word list: a text file, a key of a pack, or a glob of both.

A prompt may be untrusted, so a name resolves only to files in the wildcard directories.
"""

import fnmatch
import os
import re
import time
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache
from itertools import chain
from pathlib import Path
from typing import Literal, NamedTuple

from kgen.core.signatures import find_file_signature
from kgen.core.types import format_suggestion, parse_path
from kgen.errors import InputError
from kgen.recipes.config import get_config_path, get_setting
from kgen.recipes.lines import iter_nonblank_lines
from kgen.recipes.prompts.wildcard_packs import PACK_SUFFIXES, parse_pack
from kgen.recipes.prompts.wildcard_sampling import OptionPool
from kgen.recipes.prompts.wildcard_syntax import ESCAPE_HINT, Option, parse_option, remove_comments
from kgen.recipes.yaml_loader import read_text

MAX_FILE_BYTES = 20_000_000
# Counts the files that are read, plus one pointer per resolved entry.
MAX_TOTAL_BYTES = 500_000_000
# A library that has read more paths than this checks them for changes only at the interval, so that
# the cost of a batch row does not grow with the collection.
MAX_PATHS_CHECKED_PER_PROMPT = 16
CHECK_INTERVAL_SECONDS = 2

# A line that starts with a hex color is not a comment.
_COMMENT_LINE = re.compile(r"//|#(?![\da-fA-F]{6}\b)")
_GLOB_SYMBOL = re.compile(r"[*?\[]")


class ListSource(NamedTuple):
    """A text file, or one key of a pack."""

    name: str
    path: Path
    pack_options: tuple[Option, ...] | InputError | None = None


class WordList(NamedTuple):
    pool: OptionPool
    sources: tuple[ListSource, ...]
    kind: Literal["text", "pack", "glob"]


class _InvalidPack(NamedTuple):
    prefix: str  # The pack's directory, as a list name prefix.
    content: str  # The case-folded file stem and text.
    error: InputError

    def may_define(self, pattern: str) -> bool:
        literal = _GLOB_SYMBOL.split(pattern)[0]
        if not literal.startswith(self.prefix):
            return self.prefix.startswith(literal)
        return literal.removeprefix(self.prefix).partition("/")[0] in self.content


def _fold_name(name: str) -> str:
    """Case-fold `name` in NFC, since macOS stores accented file names decomposed."""
    return unicodedata.normalize("NFC", name).casefold()


class WildcardLibrary:
    """A lazily read snapshot of `directories`, of which an earlier one takes precedence."""

    def __init__(self, directories: tuple[Path, ...]) -> None:
        self._directories = directories
        self._signatures: dict[Path, tuple[int, ...] | None] = {}
        self._next_check_time = time.monotonic() + CHECK_INTERVAL_SECONDS
        self._byte_count = 0
        self._file_options: dict[Path, tuple[Option, ...]] = {}
        self._word_lists: dict[str, WordList] = {}
        self._invalid_packs: list[_InvalidPack] = []

    def is_current(self) -> bool:
        exceeds_path_limit = len(self._signatures) > MAX_PATHS_CHECKED_PER_PROMPT
        if exceeds_path_limit and time.monotonic() < self._next_check_time:
            return True
        is_current = all(
            find_file_signature(path) == signature for path, signature in self._signatures.items()
        )
        self._next_check_time = time.monotonic() + CHECK_INTERVAL_SECONDS
        return is_current

    def _watch_path(self, path: Path) -> None:
        self._signatures.setdefault(path, find_file_signature(path))

    def _count_bytes(self, byte_count: int) -> None:
        self._byte_count += byte_count
        if self._byte_count > MAX_TOTAL_BYTES:
            raise InputError(
                f"the word lists are past the limit of {MAX_TOTAL_BYTES / 1e6:g} MB in total"
            )

    def _read_file(self, path: Path) -> str:
        self._watch_path(path)
        text = read_text(path, MAX_FILE_BYTES)
        self._count_bytes(len(text))
        return text

    def _walk_files(self, directory: Path) -> Iterator[Path]:
        self._watch_path(directory)
        visited_directories = set()
        for parent, subdirectories, names in os.walk(directory, followlinks=True):
            real_path = os.path.realpath(parent)
            if real_path in visited_directories:  # Break symbolic link cycles.
                subdirectories.clear()
                continue
            visited_directories.add(real_path)
            self._watch_path(Path(parent))
            subdirectories[:] = sorted(name for name in subdirectories if name[0] != ".")
            yield from (Path(parent, name) for name in sorted(names) if name[0] != ".")

    def _read_pack(self, path: Path, prefix: str) -> list[ListSource]:
        text = ""
        try:
            text = self._read_file(path)
            lists = parse_pack(text, path)
            return [ListSource(prefix + name, path, options) for name, options in lists]
        except InputError as error:
            searchable_text = _fold_name(f"{path.stem} {text}")
            self._invalid_packs.append(_InvalidPack(_fold_name(prefix), searchable_text, error))
            return []

    @cached_property
    def _sources(self) -> dict[str, list[ListSource]]:
        """Sources by list name, sorted so that glob results are platform-independent."""
        sources: dict[str, list[ListSource]] = {}
        for directory in reversed(self._directories):
            directory_sources = defaultdict(list)
            for path in self._walk_files(directory):
                suffix = path.suffix.lower()
                relative_path = path.relative_to(directory).as_posix()
                if suffix == ".txt" and path.is_file():
                    name = relative_path.removesuffix(path.suffix)
                    directory_sources[name].append(ListSource(name, path))
                elif suffix in PACK_SUFFIXES and path.is_file():
                    for source in self._read_pack(path, relative_path.removesuffix(path.name)):
                        directory_sources[source.name].append(source)
            sources |= directory_sources
        return dict(sorted(sources.items()))

    @cached_property
    def _names_by_suffix(self) -> dict[str, list[str]]:
        """List names indexed by case-folded path suffix: `a/b` is under `a/b` and `b`."""
        names = defaultdict(list)
        for name in self._sources:
            parts = _fold_name(name).split("/")
            for index in range(len(parts)):
                names["/".join(parts[index:])].append(name)
        return dict(names)

    def _find_text_file(self, name: str) -> list[ListSource]:
        """Look up `name` as a text file path, which avoids a directory walk."""
        if ".." not in name and ":" not in name:
            for directory in self._directories:
                path = parse_path(directory / f"{name}.txt")
                self._watch_path(path)
                if path.is_file():
                    return [ListSource(name, path)]
        return []

    def _find_by_suffix(self, name: str) -> list[ListSource]:
        names = self._names_by_suffix.get(_fold_name(name), [])
        names = [candidate for candidate in names if candidate == name] or names
        names = [
            candidate for candidate in names if _fold_name(candidate) == _fold_name(name)
        ] or names
        names = [candidate for candidate in names if self._select_text_files(candidate)] or names
        if len(names) > 1:
            raise InputError(
                f"__{name}__ could be {' or '.join(names[:10])}; give its directory too, or "
                f"write __*/{name}__ for all of them"
            )
        return (self._select_text_files(names[0]) or self._sources[names[0]]) if names else []

    def _select_text_files(self, name: str) -> list[ListSource]:
        return [source for source in self._sources[name] if source.pack_options is None]

    def _find_by_glob(self, pattern: str) -> list[ListSource]:
        """Match `pattern` as Dynamic Prompts does: `*` matches slashes too.

        If nothing matches at the top level, the pattern is tried in subdirectories.
        """
        pattern = _fold_name(pattern)
        sources = self._sources
        for pack in self._invalid_packs:
            if pack.may_define(pattern):
                raise pack.error
        for candidate in (pattern, f"*/{pattern}"):
            matches = re.compile(fnmatch.translate(candidate)).match
            if names := [name for name in sources if matches(_fold_name(name))]:
                return [source for name in names for source in sources[name]]
        return []

    def _make_missing_error(self, name: str) -> InputError:
        if self._invalid_packs:
            packs = [pack for pack in self._invalid_packs if pack.may_define(_fold_name(name))]
            error = (packs or self._invalid_packs)[0].error
            return InputError(f"there is no word list __{name}__, and a pack is invalid: {error}")
        hint = format_suggestion(name, self._sources)
        prefix = f"{_fold_name(name)}/"
        if keys := [key for key in self._sources if _fold_name(key).startswith(prefix)]:
            hint = f"it holds lists such as __{keys[0]}__, and __{name}/*__ takes all of them"
        elif keys := [
            key for key, sources in self._sources.items() if sources[0].path.stem == name
        ]:
            hint = f"a pack's lists are named by their keys, as in __{keys[0]}__"
        elif not hint.endswith("?"):
            action = f"write {name}.txt there, one entry per line"
            action = "correct the pattern" if _GLOB_SYMBOL.search(name) else action
            hint = f"{action}, or set KGEN_WILDCARD_DIR"
        directories = " or ".join(map(str, self._directories))
        return InputError(
            f"there is no word list __{name}__ in {directories}; {hint} ({ESCAPE_HINT})"
        )

    def read_options(self, source: ListSource) -> Iterable[Option]:
        if isinstance(source.pack_options, InputError):
            raise source.pack_options
        if source.pack_options is not None:
            return source.pack_options
        if source.path not in self._file_options:
            lines = (line.text for line in iter_nonblank_lines(self._read_file(source.path)))
            entries = (remove_comments(line) for line in lines if not _COMMENT_LINE.match(line))
            self._file_options[source.path] = tuple(map(parse_option, entries))
        return self._file_options[source.path]

    def get_word_list(self, raw_name: str) -> WordList:
        if raw_name not in self._word_lists:
            name = re.sub(r"[\\/]+", "/", raw_name).strip("/").removeprefix("./")
            sources = self._find_text_file(name) or self._find_by_suffix(name)
            kind: Literal["text", "pack", "glob"] = "text"
            if sources and sources[0].pack_options is not None:
                kind = "pack"
            elif not sources and _GLOB_SYMBOL.search(name):
                sources = self._find_by_glob(name)
                kind = "glob"
            if not sources:
                raise self._make_missing_error(name)
            pool = OptionPool(chain.from_iterable(map(self.read_options, sources)))
            if not pool.options:
                raise InputError(f"__{name}__ is empty; add entries to {sources[0].path}")
            self._count_bytes(8 * len(pool.options))
            self._word_lists[raw_name] = WordList(pool, tuple(sources), kind)
        return self._word_lists[raw_name]


@lru_cache(maxsize=1)
def _open_library(directories: tuple[Path, ...]) -> WildcardLibrary:
    return WildcardLibrary(directories)


def discard_library() -> None:
    _open_library.cache_clear()


def get_library() -> WildcardLibrary:
    """Return the library of the configured directories, read again if a file has changed."""
    directories: tuple[Path, ...]
    if configured_directory := get_setting("wildcard_dir"):
        directories = (parse_path(configured_directory).absolute(),)
    else:
        directories = Path.cwd() / "wildcards", get_config_path().parent / "wildcards"
    if not _open_library(directories).is_current():
        discard_library()
    return _open_library(directories)

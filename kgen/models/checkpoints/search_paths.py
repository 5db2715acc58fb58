"""Find a file by name in a user-configured directory, without importing torch."""

import os
from pathlib import Path
from typing import NamedTuple

from kgen.core.types import format_suggestion, parse_path
from kgen.errors import InputError
from kgen.models.checkpoints.formats import check_format
from kgen.recipes.config import get_setting

# Metadata files that other model managers write.
_SIDECAR_SUFFIXES = ".txt", ".json", ".yaml", ".info"


class SearchPath(NamedTuple):
    label: str
    setting_key: str  # The config setting that names the directory.
    suffixes: tuple[str, ...]  # In order of preference.

    def find_file(self, name: str) -> Path:
        """Return the path of `name`, which is untrusted and matches only files in the directory."""
        if not (directory := get_setting(self.setting_key)):
            raise InputError(
                f"there is no {self.label} file {name}; to find one by name, set "
                f"KGEN_{self.setting_key.upper()} to its directory"
            )
        root = parse_path(directory)
        relative_name = name.removeprefix("./")
        explicit_suffixes = tuple(
            suffix for suffix in self.suffixes if relative_name.lower().endswith(suffix)
        )
        stem = relative_name[: -len(explicit_suffixes[0])] if explicit_suffixes else relative_name
        all_files = [
            Path(parent, file).relative_to(root)
            for parent, _, names in os.walk(root, followlinks=True)
            for file in names
        ]
        files = [file for file in all_files if file.suffix.lower() in self.suffixes]
        for suffix in explicit_suffixes or self.suffixes:
            candidates = [file for file in files if file.suffix.lower() == suffix]
            matches = [file for file in candidates if file.with_suffix("").as_posix() == stem]
            matches = matches or [file for file in candidates if file.stem == stem]
            if len(matches) > 1:
                alternatives = " or ".join(sorted(map(Path.as_posix, matches)))
                raise InputError(
                    f"the {self.label} {name} could be {alternatives}; name one with its directory"
                )
            if matches:
                return root / matches[0]
        for file in sorted(all_files):
            names = file.name, file.stem, file.as_posix(), file.with_suffix("").as_posix()
            if relative_name in names and file.suffix.lower() not in _SIDECAR_SUFFIXES:
                check_format(root / file)
                raise InputError(
                    f"{root} has {file}, but kgen finds only {', '.join(self.suffixes)} files there"
                )
        hint = format_suggestion(stem, [file.stem for file in files])
        message = f"{root} has no {self.label} {name}"
        raise InputError(f"{message}; {hint}" if hint.endswith("?") else message)

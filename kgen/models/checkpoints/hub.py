"""Locate a component's files and download only the required ones, without importing torch."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from kgen.errors import InputError
from kgen.models.catalog import ModelSource
from kgen.models.checkpoints.hub_download import (
    download_files,
    find_cached_file,
    list_repository_files,
)
from kgen.models.checkpoints.url_download import (
    DownloadCallback,
    download_url,
    get_download_path,
    is_url,
)

# In order of preference. fp16 files halve the download, and Kandinsky publishes no others.
_WEIGHT_FILE_PATTERNS = [
    re.compile(rf"(diffusion_pytorch_model|pytorch_model|model){variant}(-\d+-of-(\d+))?\.{suffix}")
    for variant, suffix in ((r"\.fp16", "safetensors"), ("", "safetensors"), ("", "bin"))
]
_VOCABULARY_FILES = (
    {"tokenizer.json"}, {"vocab.json", "merges.txt"}, {"spiece.model"}, {"tokenizer.model"},
    {"vocab.txt"}, {"sentencepiece.bpe.model"},
)  # fmt: skip
_CONFIG_FILES = (
    "config.json", "scheduler_config.json", "tokenizer_config.json", "guider_config.json",
    "preprocessor_config.json",
)  # fmt: skip
_METADATA_FILES = {
    "generation_config.json", "video_preprocessor_config.json",
    "processor_config.json", "chat_template.jinja", "chat_template.json", "added_tokens.json",
    "special_tokens_map.json", "source.spm", "target.spm", *_CONFIG_FILES,
    *(name for names in _VOCABULARY_FILES for name in names),
}  # fmt: skip


def select_weight_files(names: Collection[str]) -> list[str]:
    """Return the preferred complete set of weight shards in `names`, or an empty list."""
    for pattern in _WEIGHT_FILE_PATTERNS:
        shard_sets = defaultdict(list)
        for match in filter(None, map(pattern.fullmatch, sorted(names))):
            shard_sets[int(match[3] or 1), match[1]].append(match[0])
        for (shard_count, _), files in sorted(shard_sets.items()):
            if len(files) == shard_count:
                return files
    return []


class _FileSelection(NamedTuple):
    """Files to download. A directory counts as complete once it has `final_files`."""

    initial_files: list[str]
    final_files: list[str]


def _select_component_files(component: str, names: Collection[str]) -> _FileSelection | None:
    """Return the files to download for `component`, or None if a required file is missing."""
    metadata_files = _METADATA_FILES & set(names)
    if kind := re.search("scheduler|guider", component):
        config_name = f"{kind[0]}_config.json"
        final_files = [config_name]
    elif re.search("feature_extractor|(image|siglip)_processor", component):
        config_name = "preprocessor_config.json"
        final_files = [config_name]
    elif re.search("tokenizer|processor", component):
        # A tokenizer loads without its vocabulary, but then tokenizes every prompt incorrectly.
        config_name = "tokenizer_config.json"
        final_files = (
            [config_name]
            if any(vocabulary <= metadata_files for vocabulary in _VOCABULARY_FILES)
            else []
        )
    else:
        config_name = "config.json"
        final_files = select_weight_files(names)
    if not final_files or config_name not in names:
        return None
    if "-of-" in final_files[0]:
        metadata_files |= {
            name
            for name in names
            if ".index" in name and ("fp16" in name) == ("fp16" in final_files[0])
        }
    return _FileSelection(sorted(metadata_files - set(final_files)), final_files)


def list_file_names(directory: Path) -> list[str]:
    return [path.name for path in directory.glob("*") if path.is_file()]


def has_file(source: ModelSource, name: str) -> bool:
    return find_cached_file(source, name) is not None or (
        isinstance(source.location, str) and name in list_repository_files(source)
    )


def fetch_file(source: ModelSource, name: str, on_download: DownloadCallback | None = None) -> Path:
    if cached_path := find_cached_file(source, name):
        return cached_path
    if has_file(source, name):
        return download_files([(source, name)], on_download)[source, name]
    raise InputError(f"{source.location} has no {name}; is it a model in diffusers' layout?")


def find_local_component(source: ModelSource, component: str = "") -> Path | None:
    """Return the path that `fetch_component` would return, or None if it requires a download."""
    if source.filename:
        return find_cached_file(source, source.filename)
    if isinstance(source.location, Path):
        if source.location.is_file():
            return source.location
        directories = [source.location / component]
    elif is_url(source):
        download_path = get_download_path(source)
        return download_path if download_path.is_file() else None
    else:
        config_paths = (
            find_cached_file(source, str(PurePosixPath(component, name))) for name in _CONFIG_FILES
        )
        directories = [path.parent for path in config_paths if path]
    return next(
        (
            directory
            for directory in directories
            if _select_component_files(component, list_file_names(directory))
        ),
        None,
    )


def _select_hub_files(source: ModelSource, component: str) -> _FileSelection:
    subdirectory = PurePosixPath(component)
    selection = None
    if isinstance(source.location, str):
        paths = map(PurePosixPath, list_repository_files(source))
        selection = _select_component_files(
            component, [path.name for path in paths if path.parent == subdirectory]
        )
    if not selection:
        raise InputError(
            f"{source.location} lacks files of its {component or 'model'}; "
            "it needs its configuration and its weights or vocabulary"
        )
    return _FileSelection(*([str(subdirectory / name) for name in names] for names in selection))


def list_component_files(source: ModelSource, component: str) -> list[str]:
    """Return the names of the repository's files that make up `component`."""
    return [name for names in _select_hub_files(source, component) for name in names]


def fetch_components(
    sources: Mapping[str, ModelSource], on_download: DownloadCallback | None
) -> dict[str, Path]:
    """Download the missing components concurrently; return each one's directory or file."""
    local_paths = {
        component: find_local_component(source, component) for component, source in sources.items()
    }
    selections = {
        name: _select_hub_files(sources[name], name)
        for name, path in local_paths.items()
        if not path
    }
    initial_files = [
        (sources[name], file) for name in selections for file in selections[name].initial_files
    ]
    final_files = [
        (sources[name], file) for name in selections for file in selections[name].final_files
    ]
    files = (
        download_files(final_files, on_download, initial_files=initial_files) if selections else {}
    )
    return {
        name: path or files[sources[name], selections[name].final_files[0]].parent
        for name, path in local_paths.items()
    }


def fetch_component(
    source: ModelSource, component: str = "", on_download: DownloadCallback | None = None
) -> Path:
    """Return the path of one component or standalone model, downloading it if necessary."""
    if source.filename:
        return fetch_file(source, source.filename, on_download)
    if is_url(source):
        return find_local_component(source) or download_url(source, on_download)
    return fetch_components({component: source}, on_download)[component]

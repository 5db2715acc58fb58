"""List the files that a download would fetch, from repository listings alone."""

from collections.abc import Iterator
from typing import NamedTuple

from kgen.models.catalog import ModelSource, ModelSpec
from kgen.models.checkpoints.hub import find_local_component, list_component_files
from kgen.models.checkpoints.hub_download import find_cached_file, list_repository_files
from kgen.models.checkpoints.url_download import is_url


class MissingFile(NamedTuple):
    source: str  # A Hub repository or a URL.
    name: str
    byte_count: int | None  # None for a URL.


def _iter_missing_files(source: ModelSource, names: list[str]) -> Iterator[MissingFile]:
    for name in names:
        if not find_cached_file(source, name):
            yield MissingFile(str(source.location), name, list_repository_files(source).get(name))


def list_missing_component_files(source: ModelSource, component: str = "") -> list[MissingFile]:
    """Return the files that `fetch_component` would download."""
    if find_local_component(source, component):
        return []
    if is_url(source):
        return [MissingFile(str(source.location), str(source.location).rpartition("/")[2], None)]
    names = [source.filename] if source.filename else list_component_files(source, component)
    return list(_iter_missing_files(source, names))


def list_missing_model_files(model: ModelSpec) -> list[MissingFile]:
    """Return the files that `download_model` would download."""
    files: list[MissingFile] = []
    components = list(model.components)
    if checkpoint := model.original_checkpoint:
        denoiser, names = model.family.denoisers[0], checkpoint.get_files()
        components = [name for name in components if name != denoiser and name not in names]
        config_source = model.get_component_source(denoiser)
        files += _iter_missing_files(config_source, [f"{denoiser}/config.json"])
        files += _iter_missing_files(checkpoint.source, list(names.values()))
    for name in components:
        files += list_missing_component_files(model.get_component_source(name), name)
    return files

"""Resolve a model name or path to a spec, and a spec to local files, without importing torch."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kgen.core.types import format_suggestion, normalize_name, parse_path, resolve_choice
from kgen.errors import InputError, KgenError
from kgen.models.catalog import MODELS, PIPELINES, ModelSource, ModelSpec, OriginalCheckpoint
from kgen.models.catalog.specs import FamilySpec
from kgen.models.catalog.video_models import VARIANT_CONFIGURATORS
from kgen.models.checkpoints import single_file, transformer_file
from kgen.models.checkpoints.configs import (
    Config,
    complete_component_config,
    complete_config,
    get_config_name,
    read_json,
)
from kgen.models.checkpoints.embeddings import TextualInversion
from kgen.models.checkpoints.formats import check_format
from kgen.models.checkpoints.hub import (
    DownloadCallback,
    fetch_component,
    fetch_components,
    fetch_file,
    find_local_component,
    has_file,
    list_file_names,
    select_weight_files,
)
from kgen.models.checkpoints.hub_download import find_cached_file
from kgen.models.stock.planning import add_model_index, create_stock_spec, specialize_stock_model
from kgen.recipes.config import get_config_path, load_config
from kgen.recipes.jobs import DiffusionJob
from kgen.recipes.loras import Lora


def find_source(raw_value: str, sources: Mapping[str, ModelSource], kind: str) -> ModelSource:
    """Resolve `raw_value` as a catalog name, a local path or a Hub repository, in that order."""
    if normalize_name(raw_value) in sources:
        return sources[normalize_name(raw_value)]
    path = parse_path(raw_value)
    if raw_value and os.path.exists(path):  # noqa: PTH110
        check_format(path)
        return ModelSource(path.absolute())
    if path.suffix in (".safetensors", ".gguf", ".ckpt", ".pt"):
        raise InputError(f"cannot read {raw_value}: there is no such file")
    if re.fullmatch(r"\w+([.-]\w+)*/\w+([.-]\w+)*", raw_value, re.ASCII):
        return ModelSource(raw_value)
    hint = f"; {format_suggestion(normalize_name(raw_value), sources)}" if sources else ""
    raise InputError(f"{raw_value!r} is no {kind}, directory or hub repository{hint}")


@contextmanager
def add_error_hint(hint: str) -> Iterator[None]:
    """Append `hint` to the message of a download error."""
    try:
        yield
    except InputError:
        raise
    except KgenError as error:
        raise KgenError(f"{error}; {hint}") from None


_SUPPORTED_SCHEDULER_VALUES: dict[str, tuple[object, ...]] = {
    "prediction_type": ("epsilon", "v_prediction", "sample"),
    "beta_schedule": ("linear", "scaled_linear", "squaredcos_cap_v2"),
    "timestep_type": ("discrete",),
    "num_train_timesteps": (1000,),
}
_OFFLINE_HINT = "to work offline, use the built-in model with --model mini"
_TOKENIZER_HINT = "a single file has no vocabulary; go online once or put a {} directory beside it"


def _apply_scheduler_config(scheduler_config: dict[str, Any], model: ModelSpec) -> ModelSpec:
    """Select the sampler that `scheduler_config` requires, or reject an unsupported schedule."""
    # A flow-matching family reads its scheduler config itself.
    if "ddim" not in model.samplers:
        return model
    class_name = str(scheduler_config.get("_class_name", ""))
    unsupported_features = {
        class_name: re.search(
            "EDM|Flow|Cosine|Stochastic|Sde|KarrasVe|Wuerstchen|CogVideo", class_name
        ),
        **{key: scheduler_config.get(key) for key in ("use_flow_sigmas", "sigma_data")},
        **{
            f"{key} {scheduler_config.get(key)}": scheduler_config.get(key, supported_values[0])
            not in supported_values
            for key, supported_values in _SUPPORTED_SCHEDULER_VALUES.items()
        },
    }
    if cause := next(filter(unsupported_features.get, unsupported_features), None):
        raise InputError(
            f"{model.name} was trained on a noise schedule that kgen does not run ({cause}); "
            "choose another model"
        )
    if class_name == "LCMScheduler" and "lcm" in model.samplers:
        return replace(model, sampler="lcm", img2img_sampler="lcm", video_sampler="lcm", steps=4)
    # With zero terminal SNR, Karras sigmas would concentrate the steps in pure noise.
    if scheduler_config.get("rescale_betas_zero_snr") and "euler" in model.samplers:
        return replace(model, sampler="euler")
    return model


def _create_spec_for_transformer(path: Path, spec: ModelSpec, has_same_size: bool) -> ModelSpec:
    """Return a spec for a single-file transformer.

    The other components come from the model directory that contains `path`, or from the catalog.
    """
    parent_source = ModelSource(path.parent)
    if (path.parent / "model_index.json").exists():
        parent_spec = _create_spec_from_model_index(parent_source)
        if parent_spec.family == spec.family:
            spec = parent_spec
            has_same_size = True
    if not has_same_size:
        raise InputError(
            f"{path} is like {spec.name} but of another size, so it needs its own encoder and "
            "configuration; put it in the directory of the model that it was made from"
        )
    return replace(
        spec, name=str(path), original_checkpoint=OriginalCheckpoint(parent_source, path.name)
    )


def _create_spec_from_file(path: Path) -> ModelSpec:
    """Return a spec for a single-file checkpoint.

    The file has no tokenizers, so they come from sibling directories or from its base model.
    """
    if transformer_match := transformer_file.identify_transformer(path):
        return _create_spec_for_transformer(path, *transformer_match)
    spec = MODELS[single_file.identify_base_model(path)]
    parent_source = ModelSource(path.parent)
    tokenizer_sources = {
        name: parent_source if find_local_component(parent_source, name) else spec.source
        for name in spec.components
        if name.startswith("tokenizer")
    }
    if single_file.infer_config(path, "unet")["in_channels"] not in (4, 9):
        raise InputError(f"{path} takes inputs that kgen lacks, as InstructPix2Pix models do")
    model = replace(
        spec,
        name=str(path),
        source=ModelSource(path),
        component_sources=tokenizer_sources,
        inpainting_model=None,
    )
    return _apply_scheduler_config(single_file.infer_config(path, "scheduler"), model)


def _fetch_config(source: ModelSource, family: FamilySpec, component: str) -> Config:
    path = fetch_file(source, f"{component}/{get_config_name(component)}")
    return complete_component_config(read_json(path), family, component)


def _fetch_model_index(source: ModelSource) -> Config:
    try:
        path = fetch_file(source, "model_index.json")
    except InputError:
        if has_file(source, "modular_model_index.json"):
            raise InputError(
                f"{source.location} is a modular pipeline, which kgen does not run; "
                "use a repository that has a model_index.json"
            ) from None
        raise
    return read_json(path)


def _create_spec_from_model_index(source: ModelSource) -> ModelSpec:
    with add_error_hint(_OFFLINE_HINT):
        model_index = complete_config(_fetch_model_index(source))
        pipeline = str(model_index.get("_class_name", "an unnamed pipeline"))
        spec = PIPELINES.get(re.sub(r"(Img2Img|Inpaint)?Pipeline$", "", pipeline))
        if spec is None:
            return create_stock_spec(source, model_index)
        denoiser_config = _fetch_config(source, spec.family, spec.family.denoisers[0])
        if denoiser_config.get("image_dim"):  # The native family lacks Wan 2.1's image encoder.
            return create_stock_spec(source, model_index)
        scheduler_config = _fetch_config(source, spec.family, "scheduler")
    vae_scale_factor = spec.family.latent_space.vae_scale_factor
    model = replace(
        spec,
        name=str(source.location),
        source=source,
        components=tuple(name for name in spec.components if any(model_index.get(name) or ())),
        base_resolution=vae_scale_factor
        * (denoiser_config.get("sample_size") or spec.base_resolution // vae_scale_factor),
        force_zeros_for_empty_prompt=model_index.get(
            "force_zeros_for_empty_prompt", spec.force_zeros_for_empty_prompt
        ),
    )
    if (base_defaults := spec.base_model_defaults) and (model_index | scheduler_config).get(
        base_defaults.key
    ) in base_defaults.values:
        model = replace(model, steps=base_defaults.steps, guidance=base_defaults.guidance)
    if configure_variant := VARIANT_CONFIGURATORS.get(spec.family.title):
        with add_error_hint(_OFFLINE_HINT):
            vae_config = _fetch_config(source, spec.family, "vae")
        model = configure_variant(model, model_index, denoiser_config, vae_config)
    return _apply_scheduler_config(scheduler_config, model)


def apply_model_overrides(
    model: ModelSpec, clip_skip: int | None, spacing: str | None
) -> ModelSpec:
    """Return `model` with the `clip_skip` and `spacing` of a job or of the config file."""
    scheduler_overrides = (
        {**model.scheduler_overrides, "timestep_spacing": spacing}
        if spacing
        else model.scheduler_overrides
    )
    return replace(
        model, clip_skip=clip_skip or model.clip_skip, scheduler_overrides=scheduler_overrides
    )


def _resolve_base_model(raw_value: str) -> ModelSpec:
    if normalize_name(raw_value) in MODELS:
        return MODELS[normalize_name(raw_value)]
    source = find_source(raw_value, {name: model.source for name, model in MODELS.items()}, "model")
    location = source.location
    return (
        _create_spec_from_file(location)
        if isinstance(location, Path) and location.is_file()
        else _create_spec_from_model_index(source)
    )


def find_model(raw_value: str) -> ModelSpec:
    """Resolve `raw_value` as a user-defined model alias, or otherwise as in `find_source`."""
    alias = load_config().models.get(name := normalize_name(raw_value))
    if alias is None:
        return _resolve_base_model(raw_value)
    model = _resolve_base_model(alias.model or name)
    overrides = alias.model_dump(include={"steps", "guidance"}, exclude_none=True)
    if alias.side is not None:
        overrides["base_resolution"] = alias.side
    if alias.sampler:
        overrides["sampler"] = resolve_choice(
            alias.sampler, model.samplers, f"sampler for {name} called"
        )
    if overrides.get("sampler") == "lcm":  # An LCM works with no other sampler.
        overrides |= {"img2img_sampler": "lcm", "video_sampler": "lcm"}
    for key in ("clip_skip", "spacing"):
        if getattr(alias, key) and key not in model.family.supported_keys:
            raise InputError(f"{get_config_path()}: {name} takes no {key}")
    if alias.prediction:
        prediction_type = "v_prediction" if alias.prediction == "v" else alias.prediction
        overrides["scheduler_overrides"] = {
            **model.scheduler_overrides,
            "prediction_type": prediction_type,
        }
    return apply_model_overrides(
        replace(model, name=name, **overrides), alias.clip_skip, alias.spacing
    )


def specialize_model[J: DiffusionJob](job: J, model: ModelSpec) -> tuple[J, ModelSpec]:
    """Resolve the defaults and capabilities of `model` that depend on the job's task."""
    return specialize_stock_model(job, model) if model.pipeline else (job, model)


@dataclass(frozen=True)
class Checkpoint:
    """A downloaded model. `paths` maps each component to a directory or a single file."""

    model: ModelSpec
    paths: Mapping[str, Path]
    loras: tuple[Lora, ...] = ()
    fast: bool = False
    textual_inversions: tuple[TextualInversion, ...] = ()
    exact: bool = False

    def read_config(self, component: str) -> Config:
        """Return the component's config, with its class's default for each absent key."""
        if (path := self.paths[component]).is_file():
            stored_config = single_file.infer_config(path, component)
        else:
            stored_config = read_json(path / get_config_name(component))
        return complete_component_config(stored_config, self.model.family, component)


def find_vae(raw_value: str) -> ModelSource:
    """Resolve `--vae`. A pipeline directory resolves to its `vae` subdirectory."""
    source = find_source(raw_value, {}, "autoencoder")
    if isinstance(source.location, Path):
        if source.location.is_file():
            single_file.infer_config(source.location, "vae")
        elif (source.location / "model_index.json").exists():
            return ModelSource(source.location / "vae")
    return source


def check_has_vae(model: ModelSpec) -> None:
    """Raise InputError if `model` is a single-file checkpoint that was saved without a VAE."""
    if isinstance(path := model.source.location, Path) and path.is_file():
        single_file.infer_config(path, "vae")


def download_model(
    model: ModelSpec,
    on_download: DownloadCallback | None = None,
    vae: str | None = None,
) -> Checkpoint:
    paths = {"vae": fetch_component(find_vae(vae), "", on_download)} if vae else {}
    for name in (name for name in model.component_sources if name.startswith("tokenizer")):
        with add_error_hint(_TOKENIZER_HINT.format(name)):
            paths[name] = fetch_component(model.component_sources[name], name, on_download)
    with add_error_hint(_OFFLINE_HINT):
        if model.pipeline:
            # This small file comes first, so a gated repository fails before any large download.
            model_index = _fetch_model_index(model.source)
            model = add_model_index(model, model_index)
            for name in model.components:
                if model_index[name][1] == "ByT5Tokenizer":  # It has no vocabulary file.
                    paths[name] = fetch_file(model.source, f"{name}/tokenizer_config.json").parent
        if original_checkpoint := model.original_checkpoint:
            name = model.family.denoisers[0]
            paths[name] = fetch_file(model.get_component_source(name), f"{name}/config.json").parent
            for key, file in original_checkpoint.get_files().items():
                paths[key] = fetch_file(original_checkpoint.source, file, on_download)
        remaining_sources = {
            name: model.get_component_source(name) for name in model.components if name not in paths
        }
        paths |= fetch_components(remaining_sources, on_download)
    return Checkpoint(model, paths)


def get_disk_bytes(*paths: Path | None) -> int | None:
    """Return the total size of these files and component directories, or None if one is missing."""
    files: set[Path] = set()
    for path in paths:
        if path is None:
            return None
        names = list_file_names(path)
        files |= {path / name for name in select_weight_files(names) or names} or {path}
    return sum(file.stat().st_size for file in files)


def get_model_disk_bytes(model: ModelSpec) -> int | None:
    paths = {
        name: find_local_component(model.get_component_source(name), name)
        for name in model.components
    }
    if original_checkpoint := model.original_checkpoint:
        del paths[model.family.denoisers[0]]
        paths |= {
            key: find_cached_file(original_checkpoint.source, name)
            for key, name in original_checkpoint.get_files().items()
        }
    return get_disk_bytes(*paths.values())

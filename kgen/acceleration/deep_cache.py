"""DeepCache and cross-attention caching for the U-Net's forward passes over one image.

The prompt's keys and values are the same at every step, so they are computed once. `--fast` and
video frames also use an approximation that reuses the deep blocks' features in the following steps
(Ma et al. 2023, "DeepCache").
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from kgen.acceleration.cuda_graphs import map_tensors

MAX_CACHED_TIMESTEP = 800  # Above this timestep, features change too quickly to be reused.


class DeepCacheConfig(NamedTuple):
    """The limits on reusing the deep features of a full forward pass."""

    max_reuse_count: int  # Maximum number of steps that reuse one full pass.
    max_timestep_gap: float  # Maximum distance from the full pass, in timesteps.
    # Maximum distance to the first reuse, so that few-step models reuse nothing.
    max_first_gap: float = 1000
    # Timesteps that always run a full pass.
    full_timesteps: frozenset[float] = frozenset()
    # Below this timestep, each full pass but the first runs without CFG.
    min_guided_timestep: float = 0

    def allows_reuse(self, cached_timestep: float, reuse_count: int, timestep: float) -> bool:
        if timestep in self.full_timesteps:
            return False
        max_gap = (
            self.max_timestep_gap if reuse_count else min(self.max_timestep_gap, self.max_first_gap)
        )
        return (
            0 < cached_timestep - timestep <= max_gap
            and timestep < MAX_CACHED_TIMESTEP
            and reuse_count < self.max_reuse_count
        )


FAST_DEEP_CACHE = DeepCacheConfig(3, 150, max_first_gap=100)


@dataclass
class DeepCacheState:
    """The features that a full pass caches. Later passes may use only the last batch elements."""

    batch_size: int = 0
    deep_features: dict[int, Any] = field(default_factory=dict)
    controlnet_residuals: dict[str, Any] = field(default_factory=dict)  # From the last full pass.
    cached_timestep: float = 0
    reuse_count: int = 0

    def slice_batch(self, batch_size: int) -> "DeepCacheState":
        if batch_size == self.batch_size:
            return self
        return DeepCacheState(
            batch_size,
            *map_tensors(
                lambda tensor: tensor[-batch_size:], (self.deep_features, self.controlnet_residuals)
            ),
        )

    def reset_features(self, batch_size: int, timestep: float) -> None:
        """Discard the cached features before a full pass at `timestep`."""
        (
            self.batch_size,
            self.deep_features,
            self.controlnet_residuals,
            self.cached_timestep,
            self.reuse_count,
        ) = batch_size, {}, {}, timestep, 0


_cross_attention_projections: WeakKeyDictionary[nn.Module, list[nn.Module]] = WeakKeyDictionary()


def get_unet_blocks(unet: Any) -> list[nn.Module]:
    """Return the blocks from input to output. All but the first and the last are deep."""
    mid_block = getattr(unet, "mid_block", None)
    return [*unet.down_blocks, *([mid_block] if mid_block else []), *unet.up_blocks]


def _get_cross_attention_projections(unet: nn.Module) -> list[nn.Module]:
    if unet not in _cross_attention_projections:
        suffixes = "attn2.to_k", "attn2.to_v"
        _cross_attention_projections[unet] = [
            layer for name, layer in unet.named_modules() if name.endswith(suffixes)
        ]
    return _cross_attention_projections[unet]


@contextmanager
def _cache_outputs(layers: list[nn.Module], outputs: dict[int, Any]) -> Iterator[None]:
    """Make each layer return its entry in `outputs`, and run only if it has none."""

    def forward(index: int, original_forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if index not in outputs:
            outputs[index] = original_forward(*args, **kwargs)
        return outputs[index]

    # Offloading and compilation also set an instance-level `forward`.
    previous_forwards = [vars(layer).get("forward") for layer in layers]
    for index, layer in enumerate(layers):
        vars(layer)["forward"] = partial(forward, index, layer.forward)
    try:
        yield
    finally:
        for layer, previous_forward in zip(layers, previous_forwards, strict=True):
            del vars(layer)["forward"]
            if previous_forward:
                vars(layer)["forward"] = previous_forward


def _get_max_timestep(timestep: Tensor) -> float:
    """Training has one timestep per batch element."""
    return float(timestep.max() if timestep.ndim else timestep)


class CachedUNetRunner:
    """Runs a U-Net with fixed `model_kwargs` at decreasing timesteps."""

    def __init__(
        self,
        model_kwargs: dict[str, Any],
        config: DeepCacheConfig | None,
        compiled: bool,
        state: DeepCacheState | None = None,
        cross_attention_cache: dict[int, Any] | None = None,
    ) -> None:
        """`cross_attention_cache` may be shared by runners that have the same prompt embeddings."""
        self._model_kwargs, self._config, self._compiled = model_kwargs, config, compiled
        self._state = state or DeepCacheState()
        self._cross_attention_cache = {} if cross_attention_cache is None else cross_attention_cache

    def can_reuse_features(self, timestep: Tensor, batch_size: int) -> bool:
        """Return whether a pass at `timestep` would run only the first and the last block."""
        state = self._state
        return (
            self._config is not None
            and self._config.allows_reuse(
                state.cached_timestep, state.reuse_count, _get_max_timestep(timestep)
            )
            and batch_size <= state.batch_size
        )

    def __call__(
        self,
        unet: nn.Module,
        batch: Tensor,
        timestep: Tensor,
        run_captured: Callable[..., Any] | None = None,
        controlnet_residuals: dict[str, Any] | None = None,
    ) -> Tensor:
        """Return the prediction. `controlnet_residuals` stay in effect until the next full pass.

        `run_captured(key, function, *arguments)` runs the pass through a CUDA graph.
        """
        state = self._state
        if self.can_reuse_features(timestep, len(batch)):
            state.reuse_count += 1
        else:
            state.reset_features(len(batch), _get_max_timestep(timestep))
        state = state.slice_batch(len(batch))
        state.controlnet_residuals = controlnet_residuals or state.controlnet_residuals
        projections = (
            [] if self._compiled or run_captured else _get_cross_attention_projections(unet)
        )

        def run_unet(
            batch: Tensor, timestep: Tensor, model_kwargs: Any, cached_features: Any
        ) -> Any:
            """Return the prediction, and the deep features if they were computed."""
            deep_features = dict(cached_features)
            with (
                _cache_outputs(projections, self._cross_attention_cache),
                _cache_outputs(get_unet_blocks(unet)[1:-1] if self._config else [], deep_features),
            ):
                prediction = unet(batch, timestep, **model_kwargs, return_dict=False)[0]
            return prediction, {} if cached_features else deep_features

        arguments = (
            batch,
            timestep.to(batch.device, non_blocking=True),
            self._model_kwargs | state.controlnet_residuals,
            state.deep_features,
        )
        prediction, new_features = (
            run_captured(bool(self._config), run_unet, *arguments)
            if run_captured
            else run_unet(*arguments)
        )
        state.deep_features = new_features or state.deep_features
        return prediction

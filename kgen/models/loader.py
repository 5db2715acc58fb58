"""The model manager: which modules are loaded, and where.

A module is loaded on first use, and shared by all components with the same files. When memory is
short, the least recently used modules are evicted, and the denoiser last. A GPU's evicted modules
wait in RAM. If a module does not fit, some of its layers are offloaded, which gives the same result
more slowly.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils import _pytree as pytree

from kgen.acceleration.cuda_graphs import MAX_ACTIVATION_BYTES, CudaGraphCache
from kgen.core.stage_timer import measure_stage
from kgen.models.components import ComponentSpec, convert_load_errors
from kgen.models.devices import empty_device_cache, get_memory_budget
from kgen.models.hardware import get_host_budget
from kgen.models.memory_plan import (
    HEADROOM_BYTES,
    DeviceInfo,
    Placement,
    check_component_fits,
    place_component,
)
from kgen.models.module_loader import ModuleLoader
from kgen.models.weight_prefetch import count_file_bytes
from kgen.recipes.runtime import RuntimeConfig

# The estimated peak of a function without modules, as a multiple of the size of its arguments.
FUNCTION_ACTIVATION_MULTIPLIER = 30


class LoadedModule(NamedTuple):
    module: nn.Module
    placement: Placement


class ModelManager(ModuleLoader):
    def __init__(self, runtime_config: RuntimeConfig, is_persistent: bool = False) -> None:
        """A persistent manager serves many jobs, so it frees a module only by eviction."""
        super().__init__(runtime_config)
        self.is_persistent = is_persistent
        self.budget_bytes, self.memory_hint = get_memory_budget(
            self.device, runtime_config.max_memory
        )
        # Both are ordered from least to most recently used.
        self._resident: dict[ComponentSpec, LoadedModule] = {}
        self._evicted_to_host: dict[ComponentSpec, LoadedModule] = {}
        self._job_components: set[ComponentSpec] = set()
        self._cuda_graphs = CudaGraphCache(self.device, self.fallbacks)
        self._graphs_are_suspended = False

    def begin_job(self, on_note: Callable[[str], None] = lambda _: None) -> None:
        """Start a job. The modules of earlier jobs are now evicted first."""
        self._job_components.clear()
        self._graphs_are_suspended = False
        self._cuda_graphs.release_graphs(keep_persistent=True)
        self.fallbacks.begin_job(on_note)

    def end_job(self) -> None:
        self._prefetcher.discard_weights()
        self._compilation_cache.save_artifacts()

    def _describe_device(self, host_bytes: int = 0) -> DeviceInfo:
        return DeviceInfo(
            self.device.type, self.may_use_bf16, self.budget_bytes, self.memory_hint, host_bytes
        )

    def get_resident_bytes(self, component: ComponentSpec) -> int:
        return self.get_component_size(component).size_bytes

    def check_memory(self, component: ComponentSpec, activation_bytes: int = 0) -> None:
        """Raise, before loading, if `component` cannot run with `activation_bytes` to spare."""
        self._job_components.add(component)
        if not self._is_usable(component, activation_bytes):
            check_component_fits(
                self.get_component_size(component),
                activation_bytes,
                self._describe_device(),
                self.runtime_config.offload,
            )

    def get_available_bytes(self, *components: ComponentSpec) -> int:
        """Return the bytes that remain for activations while `components` are resident."""
        return self.budget_bytes - sum(
            self._resident[component].placement.device_bytes
            if component in self._resident
            else self.get_resident_bytes(component)
            for component in components
        )

    def get_job_components(self) -> list[ComponentSpec]:
        """Return the resident components that the current job will use again."""
        return [
            component
            for component in self._resident
            if component in self._job_components and component.role != "text"
        ]

    @property
    def total_resident_bytes(self) -> int:
        return sum(loaded.placement.device_bytes for loaded in list(self._resident.values()))

    def is_resident(self, component: ComponentSpec) -> bool:
        return component in self._resident

    def _is_usable(self, component: ComponentSpec, activation_bytes: int) -> bool:
        loaded = self._resident.get(component)
        return loaded is not None and (
            loaded.placement.device_bytes + activation_bytes <= self.budget_bytes
        )

    def prefetch_weights(self, component: ComponentSpec, beside: list[ComponentSpec]) -> None:
        """Start reading `component` onto the GPU, if it fits with the modules `beside` it."""
        if (
            self.device.type != "cuda"
            or self.runtime_config.offload not in ("auto", "none")
            or self.runtime_config.quantize in ("int8", "fp8")
            or component.load_converted_weights
            or not component.build_empty_module
            or any(path.suffix != ".safetensors" for path in component.weights.files)
            or self._list_variants(component)
        ):
            return
        # A weight that is cast or merged with a LoRA is held twice until the module is built.
        required_bytes = count_file_bytes(component) + self._prefetcher.pending_bytes
        required_bytes += sum(map(self.get_resident_bytes, (component, *beside))) + HEADROOM_BYTES
        if self.total_resident_bytes + required_bytes <= self.budget_bytes:
            self._prefetcher.start_reading(component)

    def get_module(
        self, component: ComponentSpec, activation_bytes: int = 0, reserved_bytes: int = 0
    ) -> Any:
        """Return the module, with `activation_bytes` free beside it. Call this for each use.

        It is loaded so that it can stay resident while other work needs `reserved_bytes`.
        """
        self.check_memory(component, activation_bytes)
        if self._is_usable(component, activation_bytes):
            loaded = self._resident.pop(component)
            self._evict_modules(loaded.placement.device_bytes + activation_bytes)
        else:
            with (
                measure_stage("load"),
                component.guard_files(),
                convert_load_errors(component.path),
                torch.inference_mode(False),
            ):
                loaded = self._obtain_module(component, activation_bytes, reserved_bytes)
        self._resident[component] = loaded
        return loaded.module

    def _list_variants(self, component: ComponentSpec) -> list[ComponentSpec]:
        """Return the loaded components that have the path and name of `component`."""
        loaded_components = *self._resident, *self._evicted_to_host
        return [other for other in loaded_components if other.location == component.location]

    def _plan_placement(self, component: ComponentSpec, reserved_bytes: int) -> Placement:
        host_bytes = 0
        if self.device.type == "cuda":
            host_bytes = get_host_budget() + sum(
                loaded.placement.device_bytes for loaded in self._evicted_to_host.values()
            )
        return place_component(
            self.get_component_size(component),
            reserved_bytes,
            self._describe_device(host_bytes),
            self.runtime_config.offload,
        )

    def _obtain_module(
        self, component: ComponentSpec, activation_bytes: int, reserved_bytes: int
    ) -> LoadedModule:
        """Reuse a module with the same weights, from RAM or with other LoRAs, or else load it."""
        reserved_bytes = max(activation_bytes, reserved_bytes)
        for variant in self._list_variants(component):
            if reused := self._reuse_module(variant, component, activation_bytes, reserved_bytes):
                return reused
            if variant.role != "text":
                self._release_cuda_graphs()
            empty_device_cache(self.device)
        placement = self._plan_placement(component, reserved_bytes)
        self._evict_modules(placement.device_bytes + activation_bytes)
        self._free_host_memory(placement.host_bytes)
        return LoadedModule(self._load_module(component, placement), placement)

    def _reuse_module(
        self,
        variant: ComponentSpec,
        component: ComponentSpec,
        activation_bytes: int,
        reserved_bytes: int,
    ) -> LoadedModule | None:
        """Remove `variant` from the manager, and return its module if it can serve `component`."""
        is_on_host = variant in self._evicted_to_host
        loaded = (self._evicted_to_host if is_on_host else self._resident).pop(variant)
        device_bytes = loaded.placement.device_bytes
        spare_bytes = reserved_bytes if is_on_host else activation_bytes
        if (
            not variant.has_same_weights(component)
            or device_bytes + spare_bytes > self.budget_bytes
        ):
            return None
        self._evict_modules(device_bytes + activation_bytes)
        if is_on_host:
            loaded.module.to(self.device)
        try:
            is_reusable = variant == component or self._swap_loras(loaded.module, component)
        except BaseException:
            self._release_cuda_graphs()  # They would keep the partly changed module alive.
            raise
        return loaded if is_reusable else None

    def run_captured(self, key: Hashable, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return `function(*arguments)`, through a CUDA graph once the call has repeated enough.

        Within a job, the result for one `key` must depend only on `arguments`. The function must
        not read a tensor on the host, copy one from it, or change its arguments.
        """
        leaves = pytree.tree_leaves(arguments)
        argument_bytes = sum(leaf.nbytes for leaf in leaves if isinstance(leaf, torch.Tensor))
        activation_bytes = FUNCTION_ACTIVATION_MULTIPLIER * argument_bytes
        if not self._has_memory_for_graph(activation_bytes):
            return function(*arguments)
        subject = str(key[0] if isinstance(key, tuple) else key)
        return self._cuda_graphs.run_function(
            subject, key, function, arguments, pool_bytes=2 * activation_bytes
        )

    def run_module_captured(
        self,
        component: ComponentSpec,
        key: Hashable,
        function: Callable[..., Any],
        *arguments: Any,
        activation_bytes: int = 0,
    ) -> Any:
        """Like `run_captured`, for a function that calls the module just got for `component`.

        A denoiser's graphs serve later jobs too, so `key` must hold whatever else changes them.
        """
        if not self.uses_cuda_graphs(component, activation_bytes):
            return function(*arguments)
        module = self._resident[component].module
        return self._cuda_graphs.run_function(
            type(module).__name__,
            (id(module), key),
            function,
            arguments,
            pool_bytes=2 * activation_bytes,
            is_persistent=component.role == "denoiser",
        )

    def uses_cuda_graphs(self, component: ComponentSpec, activation_bytes: int) -> bool:
        loaded = self._resident.get(component)
        return (
            loaded is not None
            and not loaded.placement.is_offloaded
            and self._has_memory_for_graph(activation_bytes)
        )

    def _has_memory_for_graph(self, activation_bytes: int) -> bool:
        if (
            not (self.device.type == "cuda" and self.runtime_config.cuda_graphs)
            or self._graphs_are_suspended
            or not torch.is_inference_mode_enabled()
            or activation_bytes > MAX_ACTIVATION_BYTES
        ):
            return False
        # A graph memory pool is more fragmented than eager allocations.
        pool_bytes = max(self._cuda_graphs.pool_bytes, 2 * activation_bytes)
        return self.total_resident_bytes + pool_bytes + activation_bytes <= self.budget_bytes

    def _release_cuda_graphs(self) -> None:
        """Call this before a module is freed or moved, since graphs hold its weights' addresses."""
        has_graphs = bool(self._cuda_graphs.pool_bytes)
        self._cuda_graphs.release_graphs()
        if has_graphs:
            empty_device_cache(self.device)

    def release_modules(self, *components: ComponentSpec) -> None:
        components = tuple(filter(self.is_resident, components))
        if any(component.role != "text" for component in components):
            self._release_cuda_graphs()
        freed_bytes = sum(
            self._resident.pop(component).placement.device_bytes for component in components
        )
        if freed_bytes > HEADROOM_BYTES / 10:
            empty_device_cache(self.device)

    def release_unless_persistent(self, *components: ComponentSpec) -> None:
        if not self.is_persistent:
            self.release_modules(*components)

    def unload_all(self) -> None:
        """Release everything and measure free memory again, after an out-of-memory error."""
        self._resident.clear()
        self._evicted_to_host.clear()
        self._prefetcher.discard_weights()
        self._cuda_graphs.release_graphs()
        empty_device_cache(self.device)
        self.budget_bytes, self.memory_hint = get_memory_budget(
            self.device, self.runtime_config.max_memory
        )

    def _free_host_memory(self, required_bytes: int) -> bool:
        """Drop evicted modules until RAM has `required_bytes`, and return whether it does."""
        while self._evicted_to_host and get_host_budget() < required_bytes:
            del self._evicted_to_host[next(iter(self._evicted_to_host))]
            empty_device_cache(self.device)
        return get_host_budget() >= required_bytes

    def _evict_module(self, component: ComponentSpec) -> None:
        placement = self._resident[component].placement
        if (
            self.device.type == "cuda"
            and not placement.is_offloaded
            and self._free_host_memory(placement.device_bytes)
        ):
            with torch.inference_mode(False):
                self._resident[component].module.cpu()
            self._evicted_to_host[component] = self._resident[component]
        self.release_modules(component)

    def _evict_modules(self, required_bytes: int) -> None:
        """Evict modules until `required_bytes` fit.

        The job's latest denoiser is evicted only if nothing else would suffice, and then first.
        """
        free_bytes = self.budget_bytes - self.total_resident_bytes - required_bytes
        pool_bytes = self._cuda_graphs.pool_bytes
        if self._prefetcher.pending_bytes + pool_bytes > free_bytes:
            self._prefetcher.discard_weights()
        if pool_bytes > max(free_bytes, 0):
            self._release_cuda_graphs()
            self._graphs_are_suspended = True  # They would be released again at each frame.
        denoisers = [other for other in self.get_job_components() if other.role == "denoiser"]
        for component in denoisers[-1:]:
            if self.get_available_bytes(component) < required_bytes:
                self._evict_module(component)
            else:
                self._resident[component] = self._resident.pop(component)
        while self._resident and required_bytes + self.total_resident_bytes > self.budget_bytes:
            self._evict_module(next(iter(self._resident)))

"""Build one module from its files, and apply its optimizations.

The order is fixed: load, merge LoRAs, quantize, offload, compile. `ModelManager` decides when and
where each module is loaded, and captures CUDA graphs last.
"""

from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from kgen.acceleration.attention import enable_cudnn_attention, enable_fused_attention
from kgen.acceleration.compilation import CompilationCache, compile_blocks
from kgen.acceleration.config import OptimizationConfig
from kgen.acceleration.cpu.attention import install_matmul_attention
from kgen.acceleration.cpu.int8 import quantize_layer, supports_int8
from kgen.acceleration.cpu.layer_selection import replace_large_layers
from kgen.acceleration.cpu.onednn_prepack import prepack_layer, supports_prepacking
from kgen.acceleration.cpu.rotary import install_complex_rope
from kgen.acceleration.fallbacks import FallbackRegistry
from kgen.acceleration.host_offload import OFFLOADABLE_LAYERS, offload_to_host
from kgen.acceleration.quantization import quantize_linear
from kgen.core.stage_timer import measure_stage
from kgen.errors import InputError
from kgen.models import memory_plan
from kgen.models.components import ComponentSpec
from kgen.models.devices import has_bf16, select_device
from kgen.models.hardware import get_host_budget
from kgen.models.lora.merging import LoraSet, LoraStateDict
from kgen.models.memory_plan import ComponentSize, Placement, Precision
from kgen.models.weight_prefetch import WeightPrefetcher
from kgen.recipes.runtime import RuntimeConfig

PRECISIONS: dict[Precision, torch.dtype] = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
}
# Copying more would take seconds, so the files are checked for changes instead.
MAX_MMAP_COPY_BYTES = 2_000_000_000
MIN_OFFLOADED_PARAMETERS = 20_000  # Offloading a smaller layer costs more than it saves.


class MergedLoras(NamedTuple):
    """What is needed to replace a loaded module's LoRAs in place."""

    weight_names: Collection[str]  # The weights that its current LoRAs changed.
    host_tensors: Mapping[Tensor, Tensor]  # The source of each parameter offloaded to RAM.


def _protect_mmapped_tensors(module: nn.Module, component: ComponentSpec) -> None:
    """Copy or guard memory-mapped tensors, which would change if their file were overwritten."""
    mapped_tensors = [
        tensor
        for tensor in (*module.parameters(), *module.buffers())
        if type(tensor) in (Tensor, nn.Parameter)
        and tensor.is_cpu
        and not tensor.untyped_storage().resizable()
        and not tensor.is_pinned()
    ]
    if sum(tensor.nbytes for tensor in mapped_tensors) > MAX_MMAP_COPY_BYTES:
        vars(module)["forward"] = component.without_loras().guard_files()(module.forward)
        return
    for tensor in mapped_tensors:
        tensor.data = tensor.data.clone()


def cast_parameters(module: nn.Module, dtype: torch.dtype) -> None:
    """Cast as diffusers does, leaving buffers and the class's `_keep_in_fp32_modules` in fp32."""
    fp32_modules: set[str] = set()
    if type(module).__module__.startswith("diffusers"):
        fp32_modules = set(getattr(module, "_keep_in_fp32_modules", None) or ())
    for name, parameter in module.named_parameters():
        parameter.data = parameter.data.to(
            torch.float32 if fp32_modules & set(name.split(".")) else dtype
        )


def _reject_mismatched_weights(
    component: ComponentSpec, problem: str, names: Collection[str]
) -> None:
    if names:
        raise InputError(
            f"{component.path} {problem} {len(names)} of its weights, such as {min(names)}; "
            "check that it is the right kind of model"
        )


def _build_empty_module(component: ComponentSpec, dtype: torch.dtype) -> nn.Module:
    """Build the module on the meta device, and check that its files have all of its weights."""
    from accelerate import init_empty_weights

    assert component.build_empty_module
    with init_empty_weights():
        module = component.build_empty_module().requires_grad_(False)
    cast_parameters(module, dtype)
    stored_counts, state_dict = component.weights.element_counts, module.state_dict()
    missing_names = [
        name
        for name, tensor in state_dict.items()
        if tensor.is_floating_point() and stored_counts.get(name) != tensor.numel()
    ]
    _reject_mismatched_weights(component, "lacks", missing_names)
    if component.load_converted_weights:
        surplus_names = stored_counts.keys() - state_dict.keys()
        _reject_mismatched_weights(component, "has no layer for", surplus_names)
    return module


class ModuleLoader:
    # Whether layers may be replaced by faster ones that do not support autograd.
    replaces_layers = True

    def __init__(self, runtime_config: RuntimeConfig) -> None:
        self.runtime_config, self.cache_directory = runtime_config, runtime_config.cache
        self.device = select_device(runtime_config.device)
        runtime_config.check_device_type(self.device.type)
        self.fallbacks = FallbackRegistry(self.device, self.cache_directory)
        self._compilation_cache = CompilationCache(self.device, self.cache_directory)
        self._prefetcher = WeightPrefetcher(self.device)
        # Sizes are queried at every forward pass.
        self._sizes: WeakKeyDictionary[ComponentSpec, ComponentSize] = WeakKeyDictionary()
        # A module is absent if its weights were quantized, or are read from disk.
        self._merged_loras: WeakKeyDictionary[nn.Module, MergedLoras] = WeakKeyDictionary()

    @cached_property
    def may_use_bf16(self) -> bool:
        return self.runtime_config.precision != "fp32" and has_bf16(self.device)

    def _select_precision(self, component: ComponentSpec) -> Precision:
        return memory_plan.select_precision(
            component.role,
            component.half_dtype,
            requested=self.runtime_config.precision,
            device_type=self.device.type,
            has_bf16=self.may_use_bf16,
            prefers_half=component.is_large or component.in_large_model or component.fast,
        )

    def get_dtype(self, component: ComponentSpec) -> torch.dtype:
        return PRECISIONS[self._select_precision(component)]

    def get_optimizations(self, component: ComponentSpec) -> OptimizationConfig:
        return OptimizationConfig.from_presets(
            self.runtime_config,
            self.device.type,
            component.fast,
            prefers_int8=self._converts_on_cpu(component) and supports_int8(self.device),
        )

    def _lacks_fused_attention(self, component: ComponentSpec) -> bool:
        is_bf16_on_cuda = self.device.type == "cuda" and self.get_dtype(component) == torch.bfloat16
        return is_bf16_on_cuda and not has_bf16(self.device)

    def _converts_on_cpu(self, component: ComponentSpec) -> bool:
        return (
            self.device.type == "cpu"
            and component.is_large
            and self.get_dtype(component) != torch.float16
        )

    def _get_quantization(self, component: ComponentSpec) -> str:
        """Return "none", "onednn" for an x86 CPU's int8 layers, or torchao's "int8" or "fp8"."""
        if component.role != "denoiser":
            return "none"
        quantization = self.get_optimizations(component).quantization
        has_onednn = supports_int8(self.device) and self.get_dtype(component) != torch.float16
        return "onednn" if quantization == "int8" and has_onednn else quantization

    def get_component_size(self, component: ComponentSpec) -> ComponentSize:
        if component not in self._sizes:
            element_counts = component.weights.element_counts
            precision = next(
                name for name, dtype in PRECISIONS.items() if dtype == self.get_dtype(component)
            )
            quantization = self._get_quantization(component)
            size_bytes = memory_plan.count_weight_bytes(
                element_counts,
                # oneDNN's layers are quantized after the module has been loaded in 16 bits.
                component.half_dtype if quantization == "onednn" else precision,
                is_quantized=quantization in ("int8", "fp8") and bool(component.build_empty_module),
            )
            buffer_bytes = memory_plan.count_offload_buffer_bytes(
                element_counts, has_loras=bool(component.loras)
            )
            self._sizes[component] = ComponentSize(
                name=component.name or component.path.name,
                role=component.role,
                size_bytes=size_bytes,
                min_bytes=min(size_bytes, buffer_bytes)
                if component.build_empty_module
                else size_bytes,
                quantized_bytes=component.weights.quantized_bytes,
            )
        return self._sizes[component]

    def _load_module(self, component: ComponentSpec, placement: Placement) -> nn.Module:
        if placement.is_offloaded:
            dtype = self._get_offloaded_dtype(component)
            module = self._load_with_offload(component, dtype, placement=placement)
        else:
            module = self._load_resident(component)
        module.eval().requires_grad_(False)
        _protect_mmapped_tensors(module, component)
        if self._lacks_fused_attention(component):
            enable_fused_attention(module)
        elif self.get_optimizations(component).attention_backend == "cudnn":
            enable_cudnn_attention(module)
        return module

    def _get_offloaded_dtype(self, component: ComponentSpec) -> torch.dtype:
        """A text encoder that is read from disk runs once, so it uses fp32, which cannot overflow.

        bf16 weights are used as stored instead, which takes a quarter of the time.
        """
        dtype = self.get_dtype(component)
        keeps_dtype = (
            component.role != "text"
            or self.runtime_config.offload == "host"
            or (component.half_dtype == "bf16" and dtype == torch.bfloat16)
        )
        return dtype if keeps_dtype else torch.float32

    def _load_resident(self, component: ComponentSpec) -> nn.Module:
        dtype, quantization = self.get_dtype(component), self._get_quantization(component)
        # `from_pretrained` would keep the whole file mapped beside the converted weights.
        loads_by_layer = (
            self._converts_on_cpu(component)
            or quantization != "none"
            or self._prefetcher.has_weights(component)
        )
        if component.load_converted_weights or (loads_by_layer and component.build_empty_module):
            # A large file stays memory-mapped in 16 bits until it is quantized.
            is_quantized_from_file = quantization == "onednn" and component.is_large
            module = self._load_with_offload(
                component, PRECISIONS[component.half_dtype] if is_quantized_from_file else dtype
            )
        else:
            module = self._load_pretrained(component).to(self.device)
            loras = LoraSet(component.loras, module, component.name)
            loras.merge_weights()
            self._merged_loras[module] = MergedLoras(loras.weight_names, {})
            for path, layer in module.named_modules():
                self._quantize_layer(component, path, layer)
        if quantization == "onednn":
            replace_large_layers(module, quantize_layer)
            cast_parameters(module, dtype)
        if quantization != "none":
            self._merged_loras.pop(module, None)

        optimizations = self.get_optimizations(component)
        # torch.compile cannot take oneDNN's prepacked weights as inputs.
        uses_compile = (
            optimizations.compile and component.role == "denoiser" and quantization != "onednn"
        )
        if self.device.type == "cpu":
            self._optimize_for_cpu(module, component, uses_compile)
        if optimizations.channels_last:
            for layer in module.modules():
                if isinstance(layer, nn.Conv2d):
                    layer.to(memory_format=torch.channels_last)
        if uses_compile:
            self._compilation_cache.load_artifacts(module)
            compile_blocks(module, self.fallbacks)
        return module

    def _quantize_layer(self, component: ComponentSpec, path: str, layer: nn.Module) -> None:
        if self._is_quantized_by_torchao(component, path, layer):
            assert isinstance(layer, nn.Linear)
            quantize_linear(layer, self._get_quantization(component), self.runtime_config.compile)

    def _is_quantized_by_torchao(
        self, component: ComponentSpec, path: str, layer: nn.Module
    ) -> bool:
        return (
            isinstance(layer, nn.Linear)
            and self.runtime_config.quantize in ("int8", "fp8")
            and memory_plan.is_quantizable_weight(f"{path}.weight", layer.weight.numel())
            and self._get_quantization(component) in ("int8", "fp8")
        )

    def _optimize_for_cpu(
        self, module: nn.Module, component: ComponentSpec, uses_compile: bool
    ) -> None:
        dtype, optimizations = self.get_dtype(component), self.get_optimizations(component)
        if component.role == "denoiser" and self.replaces_layers and not uses_compile:
            install_complex_rope(module)
            uses_torchao = self._get_quantization(component) in ("int8", "fp8")
            if component.is_large and supports_prepacking(dtype) and not uses_torchao:
                replace_large_layers(module, prepack_layer)
                if optimizations.attention_backend == "matmul" and dtype == torch.bfloat16:
                    install_matmul_attention(module)
        if component.role == "autoencoder" and dtype == torch.float32:
            from kgen.acceleration.cpu.upsampling import fuse_upsampling

            fuse_upsampling(module)

    def _load_pretrained(self, component: ComponentSpec) -> nn.Module:
        first_file = component.weights.files[0]
        with measure_stage("import"):
            module_class = component.get_class()
        module, loading_info = module_class.from_pretrained(
            first_file.parent,
            dtype=self.get_dtype(component),
            variant="fp16" if ".fp16" in first_file.name else None,
            use_safetensors=first_file.suffix == ".safetensors",
            local_files_only=True,
            # If this were unset, transformers would prompt on standard input.
            trust_remote_code=False,
            output_loading_info=True,
        )
        # DPT builds its first fusion layer with a branch that it never runs, and files omit it.
        missing_keys = [
            key for key in loading_info["missing_keys"] if "layers.0.residual_layer1" not in key
        ]
        _reject_mismatched_weights(component, "lacks", missing_keys)
        return module

    def _load_with_offload(
        self, component: ComponentSpec, dtype: torch.dtype, placement: Placement | None = None
    ) -> nn.Module:
        """Load layer by layer, filling the device and then RAM as far as `placement` allows."""
        from accelerate.hooks import AlignDevicesHook, add_hook_to_module
        from accelerate.utils import PrefixedDataset, set_module_tensor_to_device

        module = _build_empty_module(component, dtype)
        loras = LoraSet(component.loras, module, component.name)
        stored_weights = self._prefetcher.pop_weights(component) or component.weights.to_device(
            self.device
        )
        device_bytes = host_bytes = float("inf")
        if placement:
            device_bytes = placement.device_bytes - self.get_component_size(component).min_bytes
            host_bytes = placement.host_bytes if placement.disk_bytes else float("inf")
        # Quantized weights use memory best as stored, so they are dequantized at each call.
        is_dequantized_per_call = bool(placement and component.weights.quantized_bytes)
        if is_dequantized_per_call:
            stored_weights = component.weights.to_device(self.device, device_bytes, host_bytes)
            device_bytes = host_bytes = 0
        if not (placement and placement.host_bytes):
            host_bytes = 0
        weights = LoraStateDict(stored_weights, loras, self.device)

        host_layers, has_disk_layers = list[nn.Module](), False
        for path, layer in module.named_modules():
            prefix = f"{path}." if path else ""
            parameters = dict(layer.named_parameters(recurse=False))
            parameter_count = sum(map(torch.numel, parameters.values()))
            is_quantized = self._is_quantized_by_torchao(component, path, layer)
            layer_bytes = parameter_count * (1 if is_quantized else dtype.itemsize)
            device_bytes -= layer_bytes
            # nn.MultiheadAttention reads this layer's weights without calling it, so a hook would
            # not run.
            is_never_called = isinstance(layer, nn.modules.linear.NonDynamicallyQuantizableLinear)
            is_offloaded = (
                device_bytes < 0
                and parameter_count > MIN_OFFLOADED_PARAMETERS
                and not is_never_called
            )
            for name, _ in layer.named_buffers(recurse=False):
                value = weights.get(prefix + name)
                set_module_tensor_to_device(layer, name, self.device, value, clear_cache=False)
            if is_offloaded and layer_bytes > host_bytes:
                source = PrefixedDataset(weights, prefix)
                add_hook_to_module(layer, AlignDevicesHook(self.device, True, weights_map=source))
                vars(layer)["forward"] = component.guard_files()(layer.forward)
                has_disk_layers = True
                continue
            for name in parameters:
                value = weights[prefix + name]
                set_module_tensor_to_device(layer, name, self.device, value, clear_cache=False)
            self._quantize_layer(component, path, layer)
            if is_offloaded and isinstance(layer, OFFLOADABLE_LAYERS):
                host_bytes -= layer_bytes
                host_layers.append(layer.cpu())

        host_tensors = self._offload_to_host(module, host_layers) if host_layers else {}
        if not has_disk_layers and self._get_quantization(component) == "none":
            self._merged_loras[module] = MergedLoras(loras.weight_names, host_tensors)
        return module

    def _offload_to_host(self, module: nn.Module, layers: list[nn.Module]) -> dict[Tensor, Tensor]:
        parameters = [parameter for layer in layers for parameter in layer.parameters()]
        # torch rounds each pinned allocation up to a power of two, which may double its size.
        pin_weights = all(type(parameter) is nn.Parameter for parameter in parameters) and (
            sum(parameter.nbytes for parameter in parameters) <= get_host_budget()
        )
        return offload_to_host(
            module, layers, self.device, fallbacks=self.fallbacks, pin_weights=pin_weights
        )

    def _swap_loras(self, module: nn.Module, component: ComponentSpec) -> bool:
        """Give `module` the LoRAs of `component` in place, or return False if it must be reloaded.

        Each changed weight is computed again from its file, so the result equals a fresh load.
        """
        if (merged_loras := self._merged_loras.get(module)) is None:
            return False
        loras = LoraSet(component.loras, module, component.name)
        names = {*merged_loras.weight_names, *loras.weight_names}
        # transformers renames some keys as it loads a file.
        if not names <= component.weights.element_counts.keys():
            return False
        if merged_loras.host_tensors:
            torch.cuda.synchronize(self.device)  # A prefetch may still be reading them.
        weights = LoraStateDict(component.weights.to_device(self.device), loras, self.device)
        for name in names:
            parameter = module.get_parameter(name)
            value = weights[name].reshape(parameter.shape)
            if parameter.is_meta:
                layer: Any = module.get_submodule(name.removesuffix(".weight"))
                layer.pack_weight(value.to(parameter.dtype))
                continue
            if parameter in merged_loras.host_tensors:
                merged_loras.host_tensors[parameter].copy_(value)
            if self.device.type == "cpu":  # The old storage may be a memory map of the file.
                parameter.data = torch.empty_like(parameter.data)
            parameter.data.copy_(value)  # CUDA graphs hold this address.
        self._merged_loras[module] = merged_loras._replace(weight_names=loras.weight_names)
        return True

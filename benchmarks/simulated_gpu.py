"""A stand-in for an NVIDIA GPU that computes on the CPU, for what can be counted without one.

Tensors "on the GPU" are CPU tensors that report `cuda:0`. As on a real device, mixing them with
host tensors is an error, and so is a synchronization during graph capture. A graph replays exactly
the calls that it recorded, so a value that was wrongly frozen into it changes the result.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from importlib import import_module
from types import SimpleNamespace
from typing import Any
from unittest import mock
from weakref import WeakSet

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

GPU, CPU = torch.device("cuda:0"), torch.device("cpu")
# These read values on the host, or return a shape that depends on them.
_SYNCHRONIZING_FUNCTIONS = {
    "item", "tolist", "__bool__", "__float__", "__int__", "__index__", "equal", "allclose",
    "nonzero", "masked_select", "unique", "bincount", "is_nonzero", "__format__",
}  # fmt: skip
_ACCEPTS_HOST_TENSORS = {
    "__getitem__", "__setitem__", "__set__", "_has_compatible_shallow_copy_type", "expand_as",
    "view_as", "reshape_as", "_parse_to",
}  # fmt: skip
_TENSOR_ATTRIBUTES = {"T", "mT", "real", "imag"}
_MOVING_FUNCTIONS = {"to", "cpu", "cuda", "type_as"}


def _list_tensors(values: Any) -> list[Tensor]:
    if isinstance(values, Tensor):
        return [values]
    if isinstance(values, dict):
        values = list(values.values())
    if isinstance(values, list | tuple):
        return [tensor for value in values for tensor in _list_tensors(value)]
    return []


class OperatorCounter(TorchDispatchMode):
    """Counts operator calls that are neither views nor inside a graph."""

    def __init__(self, gpu: "SimulatedGpu") -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()
        self._gpu = gpu

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        outputs = func(*args, **kwargs or {})
        # `to` is listed as a view, since it returns its argument if there is nothing to do.
        is_copy = func.overloadpacket is torch.ops.aten.to and outputs is not args[0]
        if not self._gpu.is_replaying and (is_copy or not func.is_view):
            self.counts[func.overloadpacket.__name__] += 1
        return outputs


class _Graph:
    def __init__(self, gpu: "SimulatedGpu") -> None:
        self._gpu = gpu
        self.calls: list[tuple[Callable[..., Any], Any, Any, Any]] = []

    def capture_begin(self, *_: Any, **__: Any) -> None:
        self._gpu.capturing_graph = self

    def capture_end(self) -> None:
        self._gpu.capturing_graph = None

    def replay(self) -> None:
        self._gpu.replay_count += 1
        self._gpu.is_replaying = True
        replayed: dict[int, Tensor] = {}

        def get_replayed(tensor: Tensor) -> Tensor:
            return replayed.get(id(tensor), tensor)

        with torch._C.DisableTorchFunction():
            for function, args, kwargs, recorded_outputs in self.calls:
                args, kwargs = pytree.tree_map_only(Tensor, get_replayed, (args, kwargs))
                outputs = _list_tensors(function(*args, **kwargs))
                replayed |= zip(map(id, recorded_outputs), outputs, strict=True)
            for *_, recorded_outputs in self.calls:
                for tensor in recorded_outputs:
                    if tensor is not replayed[id(tensor)] and 0 not in tensor.stride():
                        tensor.copy_(replayed[id(tensor)])
        self._gpu.is_replaying = False


class SimulatedGpu(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.synchronizations: list[str] = []  # Waits for a value from the device.
        self.blocking_uploads = self.uploaded_bytes = self.replay_count = 0
        self.capturing_graph: _Graph | None = None
        self.is_replaying = False
        self._device_storages: WeakSet[torch.UntypedStorage] = WeakSet()
        self._pinned_storages: WeakSet[torch.UntypedStorage] = WeakSet()

    def _is_on_device(self, tensor: Tensor) -> bool:
        return type(tensor) in (Tensor, torch.nn.Parameter) and (
            tensor.untyped_storage() in self._device_storages
        )

    def record_synchronization(self, cause: str) -> None:
        if self.capturing_graph:
            raise RuntimeError(f"{cause} is not permitted when stream is capturing")
        self.synchronizations.append(cause)

    def _record_transfer(self, source: Tensor, to_device: bool, non_blocking: bool) -> None:
        if self.capturing_graph:
            raise RuntimeError("Cannot copy between CPU and CUDA tensors during graph capture")
        if to_device:
            self.uploaded_bytes += source.nbytes
            self.blocking_uploads += not non_blocking
        elif not non_blocking:
            self.record_synchronization("copy to the host")

    def pin_tensor(self, tensor: Tensor) -> Tensor:
        pinned_tensor = tensor.clone()
        self._pinned_storages.add(pinned_tensor.untyped_storage())
        return pinned_tensor

    def _call_function(self, function: Any, args: Any, kwargs: Any, on_device: bool) -> Any:
        outputs = function(*args, **kwargs)
        output_tensors = _list_tensors(outputs)
        if on_device:
            self._device_storages.update(tensor.untyped_storage() for tensor in output_tensors)
            if self.capturing_graph and (output_tensors or outputs is None):
                self.capturing_graph.calls.append((function, args, kwargs, output_tensors))
        return outputs

    def _move_tensor(self, name: str, tensor: Tensor, args: Any, kwargs: dict[str, Any]) -> Tensor:
        is_copy = kwargs.pop("copy", False)
        if args and isinstance(args[0], Tensor):
            device = GPU if self._is_on_device(args[0]) else args[0].device
            dtype, non_blocking, memory_format = args[0].dtype, False, None
        elif name == "to":
            device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
        else:
            device, dtype, non_blocking, memory_format = torch.device(name), None, False, None
        was_on_device = self._is_on_device(tensor)
        on_device = was_on_device if device is None else device.type == "cuda"
        if on_device != was_on_device:
            self._record_transfer(tensor, on_device, non_blocking)
        options = {
            "device": CPU if on_device else device,
            "dtype": dtype,
            "copy": is_copy or on_device != was_on_device,
            "memory_format": memory_format or torch.preserve_format,
        }
        return self._call_function(Tensor.to, (tensor,), options, on_device)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name == "__get__":
            answers = {"device": GPU, "is_cuda": True, "is_cpu": False}
            if func.__self__.__name__ in answers and self._is_on_device(args[0]):
                return answers[func.__self__.__name__]
            if func.__self__.__name__ in _TENSOR_ATTRIBUTES:
                return self._call_function(func, args, {}, self._is_on_device(args[0]))
            return func(*args)
        if name in _MOVING_FUNCTIONS:
            return self._move_tensor(name, args[0], args[1:], kwargs)
        if name == "pin_memory":
            return self.pin_tensor(args[0])
        if name == "is_pinned":
            return args[0].untyped_storage() in self._pinned_storages
        if name == "_parse_to":
            return func(*args, **kwargs)
        if kwargs.pop("pin_memory", False):
            return self.pin_tensor(func(*args, **kwargs))

        tensors = _list_tensors([args, kwargs])
        host_tensors = [tensor for tensor in tensors if not self._is_on_device(tensor)]
        on_device = len(host_tensors) < len(tensors)
        if name == "copy_" and on_device and host_tensors:
            on_device = self._is_on_device(args[0])
            self._record_transfer(args[1], on_device, kwargs.get("non_blocking", False))
        elif kwargs.get("device") is not None:
            on_device = torch.device(kwargs["device"]).type == "cuda"
            kwargs["device"] = CPU if on_device else kwargs["device"]
            if on_device and name in ("tensor", "as_tensor"):
                self._record_transfer(torch.as_tensor(args[0]), True, non_blocking=False)
                return self._call_function(lambda: func(*args, **kwargs).clone(), (), {}, True)
        elif on_device:
            self._check_device_call(name, args, tensors, host_tensors)
        return self._call_function(func, args, kwargs, on_device)

    def _check_device_call(
        self, name: str, args: Any, tensors: list[Tensor], host_tensors: list[Tensor]
    ) -> None:
        is_indexing = name in ("__getitem__", "__setitem__")
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if is_indexing and not self._is_on_device(args[0]):
            raise RuntimeError("indices should be on the same device as the indexed tensor")
        if name not in _ACCEPTS_HOST_TENSORS and any(tensor.ndim for tensor in host_tensors):
            raise RuntimeError(f"{name} expected all tensors to be on the same device")
        has_mask = is_indexing and any(
            index.dtype == torch.bool for index in _list_tensors(args[1])
        )
        if name in _SYNCHRONIZING_FUNCTIONS or has_mask:
            self.record_synchronization(name)
        elif name == "new_tensor" or (is_indexing and any(tensor.ndim for tensor in host_tensors)):
            self._record_transfer(tensors[-1], True, non_blocking=False)


@contextmanager
def simulate_gpu(free_gib: float = 24) -> Iterator[SimulatedGpu]:
    """Make torch report one GPU, which only the calling thread may use."""
    # These probe the real device as they are imported, and remember the answer.
    for module_name in ("diffusers.models.modeling_utils", "transformers.modeling_utils"):
        import_module(module_name)
    gpu = SimulatedGpu()

    def create_event(*_: Any, **__: Any) -> SimpleNamespace:
        return SimpleNamespace(
            record=lambda *_: None,
            query=lambda: True,
            synchronize=lambda: gpu.record_synchronization("event"),
        )

    def create_stream(*_: Any, **__: Any) -> Any:
        return mock.NonCallableMock(["synchronize", "record_event"], record_event=create_event)

    def load_file(path: Any, device: str) -> dict[str, Tensor]:
        from safetensors.torch import load_file

        with gpu:
            return {name: tensor.to(device) for name, tensor in load_file(path).items()}

    shared_stream = create_stream()
    replacements: dict[str, Any] = {
        "device_count": lambda: 1,
        "is_available": lambda: True,
        "current_device": lambda: 0,
        "get_device_capability": lambda *_: (9, 0),
        "get_device_name": lambda *_: "Simulated GPU",
        "get_arch_list": lambda: ["sm_90"],
        "mem_get_info": lambda *_: (int(free_gib * 2**30), int(free_gib * 2**30)),
        "is_bf16_supported": lambda *_, **__: True,
        "is_current_stream_capturing": lambda: gpu.capturing_graph is not None,
        "synchronize": lambda *_: gpu.record_synchronization("synchronize"),
        "graph_pool_handle": object,
        "CUDAGraph": lambda: _Graph(gpu),
        "Event": create_event,
        "Stream": create_stream,
        "current_stream": lambda *_: shared_stream,
        "stream": lambda _: nullcontext(),
    }
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(torch.cuda, **replacements))
        stack.enter_context(mock.patch.object(Tensor, "record_stream", lambda *_: None))
        stack.enter_context(mock.patch("kgen.models.weight_prefetch.load_file", load_file))
        yield stack.enter_context(gpu)

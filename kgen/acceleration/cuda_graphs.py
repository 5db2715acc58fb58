"""CUDA graphs: capture a function's kernels once, and replay them with one launch.

A fast GPU executes kernels faster than Python launches them. Replay runs the same kernels, so the
result is bit-identical, which is verified on other inputs than those of the capture.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree  # torch has no public name for it

from kgen.acceleration.fallbacks import FallbackRegistry

OPTIMIZATION_NAME = "CUDA graph capture"
# Capture and verification cost about three eager calls, which fewer calls than this would not
# recover. These calls also initialize cuBLAS and cuDNN, which capture forbids.
MIN_EAGER_CALLS = 10
MAX_GRAPHS = 64  # Later shapes run eagerly.
# With larger activations the kernels outlast their launches, so a graph would only cost memory.
MAX_ACTIVATION_BYTES = 3_000_000_000


@dataclass
class _CapturedGraph:
    graph: torch.cuda.CUDAGraph
    # Keeps alive the tensors that the function closes over, whose addresses the graph holds.
    function: Callable[..., Any]
    static_inputs: list[Tensor]
    static_outputs: Any
    is_verified: bool = False

    def replay_with(self, inputs: list[Tensor]) -> Any:
        torch._foreach_copy_(self.static_inputs, inputs)
        self.graph.replay()
        # Any later replay may overwrite the static outputs, since all graphs share one pool.
        return map_tensors(torch.clone, self.static_outputs)


def map_tensors(function: Callable[[Tensor], Tensor], values: Any) -> Any:
    return pytree.tree_map_only(Tensor, function, values)


def _list_tensors(values: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(values) if isinstance(leaf, Tensor)]


def _check_identical(actual: Any, expected: Any) -> None:
    for left, right in zip(_list_tensors(actual), _list_tensors(expected), strict=True):
        if not torch.allclose(left, right, rtol=0, atol=0, equal_nan=True):
            raise RuntimeError("a replay differed from the eager result")


class CudaGraphCache:
    def __init__(self, device: torch.device, fallbacks: FallbackRegistry) -> None:
        self.pool_bytes = 0  # The estimated size of the memory pool that the graphs retain.
        self._device, self._fallbacks = device, fallbacks
        self._graphs: dict[Hashable, _CapturedGraph] = {}
        self._call_counts: Counter[Hashable] = Counter()
        self._persistent_keys: set[Hashable] = set()
        self._pool: Any = None
        self._stream: Any = None  # The pool reuses memory only within one stream.

    def release_graphs(self, keep_persistent: bool = False) -> None:
        kept_keys = self._persistent_keys if keep_persistent else set()
        if len(kept_keys) > MAX_GRAPHS // 2:  # A long-lived worker has seen many shapes.
            kept_keys = set()
        self._graphs = {key: graph for key, graph in self._graphs.items() if key in kept_keys}
        self._call_counts = Counter({key: self._call_counts[key] for key in kept_keys})
        self._persistent_keys = kept_keys
        if not self._graphs:
            self.pool_bytes, self._pool = 0, None

    def run_function(
        self,
        subject: str,
        identity: Hashable,
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
        *,
        pool_bytes: int,
        is_persistent: bool = False,
    ) -> Any:
        """Return `function(*arguments)`, which for one `identity` depends only on `arguments`.

        A graph is released at the next job unless it `is_persistent`.
        """
        leaves, tree_spec = pytree.tree_flatten(arguments)
        inputs = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if (
            not inputs
            or not all(tensor.is_cuda for tensor in inputs)
            or self._fallbacks.is_disabled(OPTIMIZATION_NAME, subject)
        ):
            return function(*arguments)
        layouts = (
            (leaf.shape, leaf.dtype, leaf.stride()) if isinstance(leaf, Tensor) else leaf
            for leaf in leaves
        )
        key = subject, identity, str(tree_spec), *layouts
        if is_persistent:
            self._persistent_keys.add(key)
        captured_graph = self._graphs.get(key)
        if captured_graph and captured_graph.is_verified:
            return captured_graph.replay_with(inputs)

        self._call_counts[key] += 1
        outputs = function(*arguments)
        try:
            if captured_graph:
                _check_identical(captured_graph.replay_with(inputs), outputs)
                captured_graph.is_verified = True
            elif self._call_counts[key] >= MIN_EAGER_CALLS and len(self._graphs) < MAX_GRAPHS:
                self._graphs[key] = self._capture_graph(function, arguments)
                self.pool_bytes = max(self.pool_bytes, pool_bytes)
        # Captured library code can raise anything, and the eager call has just succeeded.
        except Exception as error:
            self._fallbacks.disable_optimization(OPTIMIZATION_NAME, subject, error)
            self.release_graphs()  # A failed capture leaves the pool in an unknown state.
        return outputs

    def _capture_graph(
        self, function: Callable[..., Any], arguments: tuple[Any, ...]
    ) -> _CapturedGraph:
        """`torch.cuda.graph` is not used, since it does not restore the stream after a failure."""
        graph, static_arguments = torch.cuda.CUDAGraph(), map_tensors(torch.clone, arguments)
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        self._stream = self._stream or torch.cuda.Stream(self._device)
        torch.cuda.synchronize(self._device)
        torch.cuda.empty_cache()  # The allocator cannot free cached blocks during capture.
        with torch.cuda.stream(self._stream):
            # Other threads save frames or serve worker clients meanwhile.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                static_outputs = function(*static_arguments)
            finally:
                graph.capture_end()
        return _CapturedGraph(graph, function, _list_tensors(static_arguments), static_outputs)

"""Which optimizations a model runs with. `--fast` and `--compile` are presets of these.

Those that preserve every bit are on by default, and verify themselves. Those that change bits are
opt-in, and are chosen by rule and never by timing, so that a seed stays reproducible.
"""

from dataclasses import dataclass
from typing import Literal, Self

from kgen.recipes.runtime import Offload, RuntimeConfig

# `--fast` disables CFG in this last fraction of the timesteps (Kynkäänniemi et al. 2024).
FAST_UNGUIDED_FRACTION = 1 / 3


@dataclass(frozen=True)
class OptimizationConfig:
    quantization: Literal["none", "int8", "fp8"]
    offload: Offload
    attention_backend: Literal["native", "cudnn", "matmul"]
    channels_last: bool
    compile: bool
    cuda_graphs: bool
    step_cache: bool  # DeepCache for a U-Net, and EasyCache for a guided flow model.
    unguided_fraction: float

    @classmethod
    def from_presets(
        cls, runtime_config: RuntimeConfig, device_type: str, fast: bool, prefers_int8: bool = False
    ) -> Self:
        """`prefers_int8` says that int8 is faster for this model on this device."""
        quantization = runtime_config.quantize or ("int8" if fast and prefers_int8 else "none")
        attention_backend: Literal["native", "cudnn", "matmul"] = "native"
        if fast and device_type == "cuda":
            attention_backend = "cudnn"
        elif fast and device_type == "cpu":
            attention_backend = "matmul"
        return cls(
            quantization=quantization,
            offload=runtime_config.offload,
            attention_backend=attention_backend,
            channels_last=device_type == "cpu" or (fast and device_type == "cuda"),
            compile=runtime_config.compile,
            cuda_graphs=device_type == "cuda" and runtime_config.cuda_graphs,
            step_cache=fast,
            unguided_fraction=FAST_UNGUIDED_FRACTION if fast else 0,
        )

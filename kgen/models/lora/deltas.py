"""Computes and applies one LoRA layer's weight delta. All arithmetic is in fp32.

LoHa and LoKr: Yeh et al. 2023, "Navigating Text-To-Image Customization". DoRA: Liu et al. 2024.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from kgen.models.checkpoints.lora_keys import RANK_ROLES

type Factors = Mapping[str, Tensor]  # Keyed by the roles that `lora_keys` defines.


def get_rank(factors: Factors) -> int | None:
    """Return the rank, or None if the delta is stored as a full matrix."""
    return next((len(factors[role]) for role in RANK_ROLES if role in factors), None)


def _multiply_factors(outer: Tensor, inner: Tensor, core: Tensor | None) -> Tensor:
    """Return `outer @ inner`, or with `core` the Tucker product, where `outer` is transposed."""
    if core is None:
        return outer.flatten(1) @ inner.flatten(1)
    return torch.einsum("ab...,ao,bi->oi...", core, outer, inner.flatten(1))


def _compose_lycoris_factor(factors: Factors, algorithm: str, factor_index: int) -> Tensor:
    name = f"{algorithm}_w{factor_index}"
    if name in factors:
        return factors[name]
    return _multiply_factors(
        factors[f"{name}_a"], factors[f"{name}_b"], factors.get(f"{algorithm}_t{factor_index}")
    )


def _compose_delta(factors: Factors) -> Tensor:
    if "diff" in factors:
        return factors["diff"]
    if "up" in factors:
        up, core = factors["up"].flatten(1), factors.get("mid")
        return _multiply_factors(up if core is None else up.T, factors["down"], core)
    if "hada_w1_a" in factors:
        return _compose_lycoris_factor(factors, "hada", 1) * _compose_lycoris_factor(
            factors, "hada", 2
        )
    left_factor, right_factor = (
        _compose_lycoris_factor(factors, "lokr", factor_index).flatten(1) for factor_index in (1, 2)
    )
    # This is the Kronecker product.
    return (left_factor[:, None, :, None] * right_factor[:, None]).flatten(0, 1).flatten(1)


class RowSelection(NamedTuple):
    """The chunks of a LoRA layer's rows that belong to one weight, in that weight's order."""

    chunk_indices: tuple[int, ...] = (0,)
    chunk_count: int = 1

    def select_rows(self, tensor: Tensor) -> Tensor:
        if self.chunk_count == 1:
            return tensor
        if len(tensor) % self.chunk_count:
            raise ValueError(f"its {len(tensor)} rows do not split into {self.chunk_count} chunks")
        chunks = tensor.chunk(self.chunk_count)
        return torch.cat([chunks[index] for index in self.chunk_indices])


@dataclass(frozen=True)
class WeightDelta:
    factors: Factors
    scale: float
    rows: RowSelection
    # For `has_input_magnitudes` on a fused layer: the column norms over all of its weights.
    fused_norm: Tensor | None = None

    @property
    def has_input_magnitudes(self) -> bool:
        """Whether the DoRA magnitudes are per input (LyCORIS) instead of per output (the paper)."""
        shape = self.factors["dora_scale"].shape if "dora_scale" in self.factors else ()
        return len(shape) > 1 and shape[0] == 1 and shape[1] > 1

    def _compute_delta(self, weight: Tensor) -> Tensor:
        factors = {role: factor.to(weight.device).float() for role, factor in self.factors.items()}
        delta = self.rows.select_rows(_compose_delta(factors))
        # Some writers drop a leading axis of size 1, as Wan's modulation tables have.
        if len(weight) not in (1, len(delta)) or delta.numel() != weight.numel():
            raise ValueError(f"it is {list(delta.shape)}, not {list(weight.shape)}")
        return delta.reshape(weight.shape)

    def _compute_norm(self, original: Tensor, delta: Tensor) -> Tensor:
        axes = [axis for axis in range(original.ndim) if axis != int(self.has_input_magnitudes)]
        direction = original.add(delta, alpha=self.scale)
        return torch.linalg.vector_norm(direction, dim=axes, keepdim=True)

    def compute_direction_norm(self, original: Tensor) -> Tensor:
        """Return the norms that a DoRA divides by, for this weight alone."""
        return self._compute_norm(original, self._compute_delta(original))

    def apply_to_weight(self, weight: Tensor, original: Tensor) -> Tensor:
        """Return `weight` plus the delta. As in peft, DoRA norms use the unmerged `original`."""
        delta = self._compute_delta(weight)
        merged_weight = weight.add(delta, alpha=self.scale)
        magnitude = self.factors.get("magnitude", self.factors.get("dora_scale"))
        if magnitude is None:
            return merged_weight
        magnitude = magnitude.to(weight.device).float()
        if not self.has_input_magnitudes:
            magnitude = self.rows.select_rows(magnitude.flatten())
        norm = self.fused_norm
        if norm is None:
            norm = self._compute_norm(original, delta)
        return merged_weight * (magnitude.reshape(norm.shape) / norm.clamp(min=1e-12))

"""Train `mini`'s modules with kgen's training loop, using Muon for hidden matrices and an EMA."""

import math
import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from kgen.train.loop import TrainingLoop, save_atomically, seed_everything

__all__ = ["DEVICE", "fit", "save_atomically", "seed_everything"]

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
CHECKPOINT_INTERVAL = 200
WARMUP_STEPS = 60


def _as_matrix(weight: Tensor) -> Tensor:
    """Flatten a convolution kernel to a matrix for Muon. For channels-last, this is a view."""
    return weight.permute(0, 2, 3, 1).flatten(1) if weight.ndim == 4 else weight


def _build_optimizers(model: nn.Module, learning_rate: float) -> list[torch.optim.Optimizer]:
    hidden_weights = [
        layer.weight
        for layer in model.modules()
        if isinstance(layer, nn.Linear | nn.Conv2d) and min(layer.weight.shape[:2]) >= 16
    ]
    matrices = [_as_matrix(weight.detach()) for weight in hidden_weights]
    other_parameters = [
        p for p in model.parameters() if all(p is not weight for weight in hidden_weights)
    ]

    def assign_matrix_gradients(*_: object) -> None:
        for matrix, weight in zip(matrices, hidden_weights, strict=True):
            matrix.grad = None if weight.grad is None else _as_matrix(weight.grad)

    muon = torch.optim.Muon(
        matrices, learning_rate, weight_decay=0.02, adjust_lr_fn="match_rms_adamw"
    )
    muon.register_step_pre_hook(assign_matrix_gradients)
    return [
        muon,
        torch.optim.AdamW(
            other_parameters, learning_rate, betas=(0.9, 0.99), weight_decay=0, fused=True
        ),
    ]


def fit(
    model: nn.Module,
    compute_loss: Callable[[float], Tensor],
    *,
    steps: int,
    learning_rate: float,
    checkpoint: Path,
    seed: int,
    max_seconds: float = math.inf,
) -> None:
    """Minimize `compute_loss(progress)` for progress in [0, 1], then load the EMA weights.

    Training resumes from `checkpoint` if it exists, and is shortened to finish within
    `max_seconds`.
    """
    model.to(DEVICE, memory_format=torch.channels_last)  # type: ignore[call-overload]
    model.train().requires_grad_()
    optimizers = _build_optimizers(model, learning_rate)
    ema_model = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(max(0, 1 - 60 / steps)))
    optimizers[-1].register_step_post_hook(lambda *_: ema_model.update_parameters(model))
    weights = list(model.parameters())
    loop = TrainingLoop(
        parameters=weights,
        optimizers=optimizers,
        stateful_objects=[model, ema_model],
        checkpoint_path=checkpoint,
        total_steps=steps,
        learning_rate=learning_rate,
        warmup_steps=WARMUP_STEPS,
        seed=seed,
    )
    loop.load_checkpoint()
    use_bf16 = DEVICE.type == "cuda" or torch.cpu.get_capabilities().get("avx512_bf16", False)

    def compute_losses(_step: int, progress: float) -> list[Tensor]:
        # At these short sequence lengths, the math backend trains faster than fused attention.
        with (
            torch.autocast(DEVICE.type, torch.bfloat16, enabled=use_bf16),
            sdpa_kernel(SDPBackend.MATH),
        ):
            return [compute_loss(progress)]

    def save_checkpoint(losses: list[float], start_time: float) -> None:
        loop.save_checkpoint()
        seconds_per_step = (time.monotonic() - start_time) / len(losses)
        print(
            f"{checkpoint.stem} {loop.completed_steps}/{steps}: loss {fmean(losses):.4f}, "
            f"{seconds_per_step:.2f} s/step",
            flush=True,
        )

    losses = list[float]()
    start_time = time.monotonic()
    for loss in loop.run_steps(compute_losses, max_seconds):
        if losses and loop.completed_steps % CHECKPOINT_INTERVAL == 0:
            save_checkpoint(losses, start_time)
            losses = []
            start_time = time.monotonic()
        losses.append(loss)
    if losses:
        save_checkpoint(losses, start_time)
    model.load_state_dict(ema_model.module.state_dict())
    model.eval().requires_grad_(False)

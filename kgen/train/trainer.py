"""Trains a LoRA in segments of steps, unloading all modules between segments."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean

import torch

from kgen.core.allocator import return_freed_memory, reuse_freed_memory
from kgen.errors import KgenError, is_out_of_memory
from kgen.models.checkpoints.checkpoint import Checkpoint
from kgen.models.devices import HEADROOM_BYTES, get_device_fallback_warning
from kgen.models.families.factory import create_model_family
from kgen.recipes.runtime import RuntimeConfig
from kgen.tasks.events import EventCallback, Note, Progress
from kgen.train.adapter import LoraAdapter
from kgen.train.distributed import ProcessGroup
from kgen.train.latent_cache import LatentCache
from kgen.train.loop import DivergenceError, TrainingLoop
from kgen.train.lora_file import serialize_lora
from kgen.train.loss import DenoisingLoss, check_not_inpainting_model
from kgen.train.memory import MemoryPlan, TrainingModelManager, plan_memory
from kgen.train.plan import TrainingPlan
from kgen.train.run_directory import TrainingRunDirectory

WARMUP_FRACTION = 0.05
MIN_CHECKPOINT_INTERVAL_SECONDS = 10
MAX_CHECKPOINT_TIME_FRACTION = 1 / 50
LOSS_WINDOW_SIZE = 50


def _describe_memory_plan(
    memory_plan: MemoryPlan, local_batch_size: int, device: torch.device
) -> str:
    required_gb = (memory_plan.required_bytes + HEADROOM_BYTES) / 1e9
    parts = [f"training on {device} in about {required_gb:.1f} GB"]
    if memory_plan.half_precision_weights:
        parts.append("frozen weights in 16 bits")
    if memory_plan.gradient_checkpointing:
        parts.append("gradient checkpointing")
    if memory_plan.microbatch_size < local_batch_size:
        parts.append(
            f"{memory_plan.microbatch_size} of a step's {local_batch_size} images at a time"
        )
    return ", ".join(parts)


class Trainer:
    def __init__(
        self,
        plan: TrainingPlan,
        checkpoint: Checkpoint,
        runtime_config: RuntimeConfig,
        run_directory: TrainingRunDirectory,
        process_group: ProcessGroup,
        on_event: EventCallback,
    ) -> None:
        """Check that training fits in memory, then encode the images and captions."""
        self.plan = plan
        self._run_directory = run_directory
        self._process_group = process_group
        self._on_event = on_event
        self.runtime_config = runtime_config.model_copy(
            update={"device": process_group.init_process_group(runtime_config.device)}
        )
        self._model_manager = model_manager = TrainingModelManager(self.runtime_config)
        self.model = model = create_model_family(checkpoint, model_manager)
        check_not_inpainting_model(model)
        local_batch_size = len(range(process_group.rank, plan.batch_size, process_group.world_size))
        self.memory_plan = plan_memory(model, model_manager, plan, batch_size=local_batch_size)
        if runtime_config.device == "auto" and (
            warning := get_device_fallback_warning(
                model_manager.device, model.denoiser_component.is_large
            )
        ):
            on_event(Note(warning))
        on_event(
            Note(_describe_memory_plan(self.memory_plan, local_batch_size, model_manager.device))
        )
        model_manager.limit_cuda_memory()
        self._tune_allocator()
        with self._add_error_hints():
            cache_path = run_directory.get_cache_directory(plan, checkpoint)
            latent_cache = LatentCache(
                plan,
                model,
                run_directory.resume_files,
                directory=cache_path,
                process_group=process_group,
                on_event=on_event,
            )
        self.loss_fn = DenoisingLoss(
            plan,
            latent_cache,
            model,
            process_group=process_group,
            microbatch_size=self.memory_plan.microbatch_size,
        )
        self._losses = deque[float](maxlen=LOSS_WINDOW_SIZE)
        self.completed_steps = 0

    @property
    def loss(self) -> float | None:
        """The moving average of the loss, since one step's loss depends mostly on its timesteps."""
        return fmean(self._losses) if self._losses else None

    def _tune_allocator(self) -> None:
        is_large_cpu_model = (
            self._model_manager.device.type == "cpu" and self.model.denoiser_component.is_large
        )
        (return_freed_memory if is_large_cpu_model else reuse_freed_memory)()

    @contextmanager
    def _add_error_hints(self) -> Iterator[None]:
        try:
            yield
        except DivergenceError as error:
            hint = (
                "the last valid checkpoint is kept; use --resume with a lower --learning-rate"
                if self._run_directory.state_path.exists()
                else "check the model's files, or try --precision fp32"
            )
            raise DivergenceError(f"{error}; {hint}") from None
        except (RuntimeError, MemoryError, OSError) as error:
            if not is_out_of_memory(error):
                raise
            raise KgenError(
                f"{self._model_manager.device} ran out of memory; add --resume, "
                "and set --max-memory "
                "below what is free"
            ) from None

    def create_loop(self) -> tuple[TrainingLoop, LoraAdapter]:
        """Load the denoiser, build the loop, and restore the checkpoint if it exists."""
        plan = self.plan
        model_manager = self._model_manager
        denoiser_component = self.model.denoiser_component
        self._tune_allocator()  # previews reconfigure it for inference
        adapter = model_manager.load_with_adapter(denoiser_component, plan, self.memory_plan)
        parameters = list(adapter.parameters())
        uses_fp16 = model_manager.get_dtype(denoiser_component) == torch.float16
        scaler = torch.amp.GradScaler(model_manager.device.type, enabled=uses_fp16)
        loop = TrainingLoop(
            parameters=parameters,
            optimizers=[
                torch.optim.AdamW(parameters, betas=(0.9, 0.99), weight_decay=0.01, fused=True)
            ],
            stateful_objects=[adapter, scaler],
            checkpoint_path=self._run_directory.state_path,
            total_steps=plan.steps,
            learning_rate=plan.learning_rate,
            warmup_steps=max(1, round(WARMUP_FRACTION * plan.steps)),
            seed=plan.settings.seed,
            process_group=self._process_group,
            scaler=scaler,
            publish_checkpoint=self._run_directory.publish_state,
        )
        loop.load_checkpoint()
        return loop, adapter

    def _train_segment(self, snapshot_steps: list[int]) -> bytes:
        loop, adapter = self.create_loop()
        if loop.completed_steps > self.completed_steps:
            self._on_event(
                Note(f"resuming after step {loop.completed_steps} of {loop.total_steps}")
            )
        # A run interrupted at a snapshot step repeats that snapshot, whose files may be missing.
        snapshot_step = next(
            snapshot_step
            for snapshot_step in snapshot_steps
            if snapshot_step >= loop.completed_steps
        )
        next_checkpoint_time = 0.0
        for loss in loop.run_steps(self.loss_fn):
            if loop.completed_steps == snapshot_step:
                break
            self._losses.append(loss)
            self._on_event(
                Progress(
                    "Training",
                    loop.completed_steps,
                    loop.total_steps,
                    f"steps, loss {self.loss:.4f}",
                )
            )
            if (start_time := time.monotonic()) >= next_checkpoint_time:
                loop.save_checkpoint()
                next_checkpoint_time = start_time + max(
                    MIN_CHECKPOINT_INTERVAL_SECONDS,
                    (time.monotonic() - start_time) / MAX_CHECKPOINT_TIME_FRACTION,
                )
        else:
            loop.check_final_loss(self.loss_fn)
        lora_bytes = serialize_lora(
            adapter.get_matrices(),
            self.plan,
            self.model,
            self._run_directory.lora_path.stem,
            snapshot_step,
        )
        loop.save_checkpoint()
        self.completed_steps = loop.completed_steps
        return lora_bytes

    def train_segments(self) -> Iterator[bytes]:
        """Train to each remaining snapshot step, and yield the LoRA as safetensors bytes."""
        while snapshot_steps := [
            snapshot_step
            for snapshot_step in self.plan.snapshot_steps
            if snapshot_step > self.completed_steps
        ]:
            with self._add_error_hints():
                lora_bytes = self._train_segment(snapshot_steps)
            self._model_manager.unload_all()
            yield lora_bytes
            self._process_group.barrier()
        self._process_group.destroy_process_group()

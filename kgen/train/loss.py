"""Batch sampling, the forward noising process and the denoising loss."""

import math
import random
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from itertools import batched
from statistics import NormalDist
from typing import NamedTuple, Protocol

import diffusers
import torch
from torch import Tensor

from kgen.core.types import Size
from kgen.errors import InputError
from kgen.models.families.base import Conditioning, ModelFamily
from kgen.models.families.flow_matching import FlowMatchingFamily
from kgen.models.text_encoders.prompt_cache import PromptEmbeds
from kgen.train.buckets import create_epoch_batches
from kgen.train.distributed import ProcessGroup
from kgen.train.latent_cache import CachedSample, LatentCache
from kgen.train.plan import TrainingPlan

# FLUX.2 klein's timestep shift depends on the step count. At 200 it matches the training shift.
FLOW_TIMESTEP_COUNT = 200


class NoisedBatch(NamedTuple):
    latents: Tensor
    timesteps: Tensor  # on the CPU
    target: Tensor


class ForwardProcess(Protocol):
    def __call__(self, clean_latents: Tensor, noise: Tensor, quantiles: list[float]) -> NoisedBatch:
        """Add `noise` to `clean_latents`, both (batch, channels, height, width).

        `quantiles` has one value in [0, 1) per batch element, which selects its timestep.
        """


class DDPMForwardProcess:
    """The DDPM forward process, with uniformly distributed timesteps (Ho et al. 2020)."""

    def __init__(self, model: ModelFamily) -> None:
        scheduler = diffusers.DDPMScheduler.from_config(model.scheduler_config)
        self._alphas_cumprod = scheduler.alphas_cumprod
        self._prediction_type = scheduler.config.prediction_type

    def __call__(self, clean_latents: Tensor, noise: Tensor, quantiles: list[float]) -> NoisedBatch:
        timesteps = torch.tensor(
            [int(quantile * len(self._alphas_cumprod)) for quantile in quantiles]
        )
        alpha_cumprod = self._alphas_cumprod[timesteps, None, None, None]
        alpha, sigma = alpha_cumprod.sqrt(), (1 - alpha_cumprod).sqrt()
        targets = {
            "epsilon": noise,
            "sample": clean_latents,
            "v_prediction": alpha * noise - sigma * clean_latents,
        }
        return NoisedBatch(
            alpha * clean_latents + sigma * noise, timesteps, targets[self._prediction_type]
        )


class FlowMatchingForwardProcess:
    """Logit-normal timesteps (Esser et al. 2024, section 3.1), with the scheduler's shift."""

    def __init__(self, model: ModelFamily) -> None:
        self._get_timesteps = lru_cache(
            lambda shape: model.create_scheduler(
                "euler", FLOW_TIMESTEP_COUNT, 1, shape
            ).timesteps.flip(0)
        )

    def __call__(self, clean_latents: Tensor, noise: Tensor, quantiles: list[float]) -> NoisedBatch:
        logits = torch.tensor([NormalDist().inv_cdf(max(quantile, 1e-9)) for quantile in quantiles])
        indices = (logits.sigmoid() * FLOW_TIMESTEP_COUNT).long().clamp(max=FLOW_TIMESTEP_COUNT - 1)
        timesteps = self._get_timesteps((1, *clean_latents.shape[1:]))[indices]
        noisy_latents = torch.lerp(clean_latents, noise, timesteps[:, None, None, None] / 1000)
        return NoisedBatch(noisy_latents, timesteps, noise - clean_latents)


def check_not_inpainting_model(model: ModelFamily) -> None:
    if model.has_inpaint_channels:
        raise InputError(f"{model.model.name} is for inpainting; train on the model it came from")


class BatchElement(NamedTuple):
    sample: CachedSample
    caption: str | None  # None under caption dropout
    quantile: float
    noise_seed: int


class DenoisingLoss:
    """Computes the MSE denoising loss of a training step, one microbatch at a time.

    A batch depends only on the step index, not on the microbatch size or the process count.
    """

    def __init__(
        self,
        plan: TrainingPlan,
        latent_cache: LatentCache,
        model: ModelFamily,
        process_group: ProcessGroup,
        microbatch_size: int,
    ) -> None:
        self._plan = plan
        self._latent_cache = latent_cache
        self._model = model
        self._process_group = process_group
        self._microbatch_size = microbatch_size
        self._forward_process: ForwardProcess = (
            FlowMatchingForwardProcess(model)
            if isinstance(model, FlowMatchingFamily)
            else DDPMForwardProcess(model)
        )
        self._repeats = [sample.example.repeats for sample in latent_cache.samples]
        self._steps_per_epoch = math.ceil(sum(self._repeats) / plan.batch_size)
        self._get_epoch_batches = lru_cache(maxsize=1)(self._create_epoch_batches)

    def _create_epoch_batches(self, epoch_index: int) -> list[tuple[int, ...]]:
        buckets = [sample.crops[-1].bucket for sample in self._latent_cache.samples]
        generator = random.Random(f"{self._plan.settings.seed} epoch {epoch_index}")
        return create_epoch_batches(
            buckets, self._repeats, batch_size=self._plan.batch_size, generator=generator
        )

    def sample_batch(self, step: int) -> list[BatchElement]:
        """Return the batch for `step`. Stratified timesteps reduce the gradient's variance."""
        epoch_index, batch_index = divmod(step, self._steps_per_epoch)
        samples = [
            self._latent_cache.samples[sample_index]
            for sample_index in self._get_epoch_batches(epoch_index)[batch_index]
        ]
        generator = random.Random(f"{self._plan.settings.seed} step {step}")
        # A separate generator, so that the number of caption lines changes no noise or timestep.
        caption_generator = random.Random(f"{self._plan.settings.seed} captions {step}")
        strata = generator.sample(range(len(samples)), len(samples))
        return [
            BatchElement(
                sample=sample,
                caption=None
                if generator.random() < self._plan.settings.caption_dropout
                else caption_generator.choice(sample.example.caption_lines),
                quantile=(index + generator.random()) / len(samples),
                noise_seed=generator.getrandbits(63),
            )
            for sample, index in zip(samples, strata, strict=True)
        ]

    def _sample_noise(self, element: BatchElement, shape: torch.Size) -> Tensor:
        """Sample Gaussian noise plus per-channel offset noise, which teaches overall brightness."""
        generator = torch.Generator().manual_seed(element.noise_seed)
        noise = torch.randn(shape, generator=generator)
        return noise + self._plan.noise_offset * torch.randn(shape[0], 1, 1, generator=generator)

    def _get_model_inputs(self, element: BatchElement, stage: int) -> PromptEmbeds:
        model_manager = self._model.model_manager
        dtype = model_manager.get_dtype(self._model.denoiser_component)
        prompt_embeds = {
            k: v.to(model_manager.device, dtype)
            for k, v in self._latent_cache.read_prompt_embeds(element.caption).items()
        }
        return prompt_embeds | {"framing": torch.tensor(element.sample.crops[stage].time_ids)}

    def compute_losses(self, elements: list[BatchElement], stage: int) -> Tensor:
        """Return the (batch,) mean squared errors of `elements`, which share one bucket."""
        clean_latents = torch.stack(
            [self._latent_cache.read_latents(element.sample, stage) for element in elements]
        )
        noise = torch.stack(
            [self._sample_noise(element, clean_latents.shape[1:]) for element in elements]
        )
        noised_batch = self._forward_process(
            clean_latents, noise, [element.quantile for element in elements]
        )
        device = self._model.model_manager.device
        dtype = self._model.model_manager.get_dtype(self._model.denoiser_component)
        model_inputs = [self._get_model_inputs(element, stage) for element in elements]
        conditioning = Conditioning(elements[0].sample.crops[stage].bucket)
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            prediction = self._model.run_denoiser(
                noised_batch.latents.to(device), noised_batch.timesteps, model_inputs, conditioning
            )
        return (prediction.float() - noised_batch.target.to(device)).square().mean((1, 2, 3))

    def __call__(self, step: int, _progress: float) -> Iterator[Tensor]:
        stage = self._plan.get_stage_index(step)
        by_bucket = defaultdict[Size, list[BatchElement]](list)
        for element in self.sample_batch(step)[
            self._process_group.rank :: self._process_group.world_size
        ]:
            by_bucket[element.sample.crops[stage].bucket].append(element)
        for elements in by_bucket.values():
            for microbatch in batched(elements, self._microbatch_size):
                yield self.compute_losses(list(microbatch), stage).sum() / self._plan.batch_size

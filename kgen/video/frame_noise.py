"""Each frame's random numbers, which depend only on the seed and the frame's index."""

from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from kgen.core.types import Size
from kgen.video.noise_warp import NoiseWarper


def create_frame_generator(seed: int, index: int) -> torch.Generator:
    """Return a frame's RNG. Frame 0 matches `txt2img`, and adjacent seeds share no noise."""
    state = np.random.SeedSequence([seed, index]).generate_state(1, np.uint64)
    return torch.Generator().manual_seed(int(state[0]) if index else seed)


def sample_frame_noise(
    noise_warper: NoiseWarper, size: Size, seed: int, index: int
) -> tuple[Tensor, torch.Generator]:
    """Return a frame's fresh noise field on the CPU, and its RNG for any further sampling."""
    generator = create_frame_generator(seed, index)
    return noise_warper.sample_field(size, generator), generator


class FrameNoisePrefetcher:
    """Samples the next keyframe's noise on a thread, assuming that the cadence stays the same."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._previous_index = 0
        self._prefetched: dict[object, Future[tuple[Tensor, torch.Generator]]] = {}

    def get_noise(
        self, noise_warper: NoiseWarper, size: Size, seed: int, index: int
    ) -> tuple[Tensor, torch.Generator]:
        """Return the same values as `sample_frame_noise`."""
        arguments = noise_warper, size, seed, index
        future = self._prefetched.get(arguments)
        result = future.result() if future else sample_frame_noise(*arguments)
        arguments = noise_warper, size, seed, index + max(index - self._previous_index, 1)
        self._prefetched = {arguments: self._thread.submit(sample_frame_noise, *arguments)}
        self._previous_index = index
        return result

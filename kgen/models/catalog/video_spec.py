"""The specification of a video model: its shot lengths and its activation memory."""

import itertools
from typing import NamedTuple

from kgen.core.types import MAX_SIDE_PIXELS, Size
from kgen.errors import KgenError

MIN_TILE_PIXELS = 192**2  # Minimum area of a video decoder's tile.
# The default guidance of both experts in an unfinished video that 0.4.0 wrote.
SHARED_EXPERT_GUIDANCE = 3.5


class ActivationMemoryEstimate(NamedTuple):
    """Peak activation counts (tensor elements, not bytes) per pixel."""

    denoising: float = 0  # Per frame of a shot.
    image_conditioning: float = 0  # Additional per frame, if the shot is conditioned on an image.
    encoding: float = 0
    decoding: float = 0  # Per pixel of a tile.
    # The causal decoder's feature cache, per pixel of the whole frame.
    decoder_cache: float = 0

    def estimate_denoising(self, size: Size, frame_count: int, has_init_image: bool) -> int:
        """Estimate one forward pass. Frame 0 and a conditioning image each count as four frames."""
        return round(
            (self.denoising + self.image_conditioning * has_init_image)
            * size.pixels
            * (frame_count + 7)
        )

    def estimate_decoding(self, size: Size, tile_pixels: int) -> int:
        return round(
            self.decoding * min(size.pixels, tile_pixels) + self.decoder_cache * size.pixels
        )


class ShotRange(NamedTuple):
    """The frames of a video that one shot contributes."""

    frames: range
    overlap: int  # Leading frames of the shot that the previous shot already output.


class VideoSpec(NamedTuple):
    size: Size  # The training resolution.
    fps: float
    frame_count: int  # The maximum length of a shot, and the default length of a video.
    supports_img2vid: bool = True
    supports_txt2vid: bool = True
    has_audio: bool = False
    max_side: int = MAX_SIDE_PIXELS
    min_fps: float = 1
    memory_estimate: ActivationMemoryEstimate = ActivationMemoryEstimate()
    supports_guidance: bool = True  # False if distillation has removed CFG.
    # The authors' shift, if the published scheduler config has a placeholder.
    shift: float | None = None
    # The second expert's default CFG scale, if it differs.
    low_noise_guidance: float | None = None
    supports_end_image: bool = False

    def split_into_shots(self, frame_count: int) -> list[ShotRange]:
        """Split `frame_count` into shots, each continuing from the last frame if the model can."""
        overlap = int(self.supports_img2vid)
        starts = [0, *range(self.frame_count, frame_count, self.frame_count - overlap)]
        return [
            ShotRange(range(start, end), overlap if start else 0)
            for start, end in itertools.pairwise([*starts, frame_count])
        ]

    def split_evenly(self, frame_count: int) -> list[ShotRange]:
        """Like `split_into_shots`, but the last shot is no shorter than the others."""
        shot_count = len(self.split_into_shots(frame_count))
        ends = [1 + (frame_count - 1) * (index + 1) // shot_count for index in range(shot_count)]
        return [
            ShotRange(range(start, end), 1 if start else 0)
            for start, end in itertools.pairwise([0, *ends])
        ]

    def check_memory(
        self,
        size: Size,
        frame_count: int,
        has_init_image: bool,
        size_multiple: int,
        available_values: float,
        hint: str,
    ) -> None:
        """Raise if the video needs more than `available_values`, suggesting a size that fits."""

        def fits_in_memory(size: Size, frame_count: int) -> bool:
            size = size.round_up(size_multiple)
            is_continued = self.supports_img2vid and frame_count > self.frame_count
            denoising_values = self.memory_estimate.estimate_denoising(
                size, min(frame_count, self.frame_count), has_init_image or is_continued
            )
            return (
                max(denoising_values, self.memory_estimate.estimate_decoding(size, MIN_TILE_PIXELS))
                <= available_values
            )

        if fits_in_memory(size, frame_count):
            return
        sides = range((max(size) - 1) // size_multiple * size_multiple, 0, -size_multiple)
        smaller_sizes = (size.scale_by(side / max(size)).round_up(size_multiple) for side in sides)
        shorter_lengths = range(min(frame_count, self.frame_count), 0, -1)
        options = [
            *itertools.islice(
                (
                    f"--size {candidate}"
                    for candidate in smaller_sizes
                    if fits_in_memory(candidate, frame_count)
                ),
                1,
            ),
            *itertools.islice(
                (
                    f"--frames {candidate}"
                    for candidate in shorter_lengths
                    if fits_in_memory(size, candidate)
                ),
                1,
            ),
        ]
        suggestion = f"{' or '.join(options)} would, or else " if options else ""
        raise KgenError(f"{frame_count} frames of {size} do not fit in memory; {suggestion}{hint}")

"""Preview the camera's path, frame by frame as the renderer follows it, without denoising.

Each frame samples a source image once, through coordinates that are warped with the camera, so it
does not blur. Outside the image, its mirror image stands in for what the model would generate.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from kgen.animate.closure import CLOSURE_BLEND_END, Closure
from kgen.animate.disparity import MIN_DISPARITY, smooth_disparity
from kgen.animate.renderer import SourceFrameFactory, accumulate_transforms
from kgen.animate.timeline import FrameParameters, Timeline
from kgen.generate.image_ops import get_tensor_size
from kgen.recipes.cameras import Velocity, compute_focal_length
from kgen.recipes.curves import smoothstep
from kgen.video.warp import compute_warp_field

CROSSFADE_SECONDS = 0.6
# The camera's travel, in units of the nearest object's distance, after which an image is too
# distorted to show motion. An undistorted copy then fades in, on the same path.
MAX_TRAVEL = 1.5


def _create_pixel_grid(reference: Tensor) -> Tensor:
    """Return each pixel's x and y, as 1×2×H×W."""
    axes = [torch.arange(side, device=reference.device) for side in get_tensor_size(reference)]
    return torch.stack(torch.meshgrid(axes, indexing="xy"))[None].to(reference.dtype)


class WarpedView(NamedTuple):
    """A source image as seen from the camera's current pose."""

    source_pixels: Tensor
    source_disparity: Tensor
    coordinates: Tensor  # The source's x and y at each pixel, 1×2×H×W.
    disparity: Tensor
    travel: float = 0

    @classmethod
    def from_source(cls, pixels: Tensor, disparity: Tensor) -> Self:
        return cls(pixels, disparity, _create_pixel_grid(pixels), disparity)

    def _sample_source(self, source: Tensor, mode: str) -> Tensor:
        (x, y), (width, height) = self.coordinates.unbind(1), get_tensor_size(source)
        grid = torch.stack([(2 * x + 1) / width - 1, (2 * y + 1) / height - 1], -1)
        return F.grid_sample(source, grid, mode, padding_mode="reflection", align_corners=False)

    def render_pixels(self) -> Tensor:
        return self._sample_source(self.source_pixels, "bicubic").clamp(-1, 1)

    def move_camera(self, frame: FrameParameters, timeline: Timeline) -> Self:
        """Return the view after one frame at `frame.velocity`."""
        (transform,) = accumulate_transforms([frame], timeline.fps, self.disparity)
        focal = compute_focal_length(get_tensor_size(self.disparity), timeline.fov_degrees)
        warp = compute_warp_field(self.disparity, transform, focal)
        # Warp the displacement, whose border padding extrapolates the coordinates linearly.
        displacement = self.coordinates - _create_pixel_grid(self.coordinates)
        coordinates = torch.cat([warp.x, warp.y], 1) + warp.resample_catmull_rom(displacement)
        speed = math.hypot(*frame.velocity[:3], 2 * math.radians(frame.velocity.orbit))
        view = self._replace(coordinates=coordinates, travel=self.travel + speed / timeline.fps)
        # The source's disparity stands in for the renderer's new depth estimate.
        disparity = smooth_disparity(
            warp.disparity.clamp(MIN_DISPARITY, 1),
            view._sample_source(self.source_disparity, "nearest"),
            1 / timeline.fps,
        )
        return view._replace(disparity=disparity)


@dataclass(frozen=True)
class PathPreviewer:
    timeline: Timeline
    create_source_frame: SourceFrameFactory
    # Generates an image of a frame's prompts. None if no diffusion model is loaded.
    generate_frame: SourceFrameFactory | None

    def render_shot(self, shot: range) -> Iterator[Tensor]:
        """Yield the shot's frames as 1×3×H×W pixels."""
        timeline, first_frame = self.timeline, self.timeline[shot.start]
        view = WarpedView.from_source(*self.create_source_frame(first_frame))
        yield view.source_pixels
        prompts = first_frame.prompts
        incoming_view: WarpedView | None = None
        crossfade_progress = 0.0
        closure_targets: dict[int, Tensor] = {}
        for frame in map(timeline.__getitem__, shot[1:]):
            view, closure = view.move_camera(frame, timeline), timeline.get_closure(frame.index)
            if closure and closure.target_index == frame.index:
                view, incoming_view = self._create_target_view(closure), None
                yield view.source_pixels
                continue
            pixels = view.render_pixels()
            if incoming_view:
                incoming_view = incoming_view.move_camera(frame, timeline)
                crossfade_progress += 1 / (CROSSFADE_SECONDS * timeline.fps)
                pixels = pixels.lerp(incoming_view.render_pixels(), smoothstep(crossfade_progress))
                if crossfade_progress >= 1:
                    view, incoming_view = incoming_view, None
            elif not closure:
                crossfade_progress = 0
                if self.generate_frame and frame.next_prompts != prompts:
                    prompts = frame.next_prompts
                    source = self.generate_frame(replace(frame, prompts=prompts))
                    incoming_view = WarpedView.from_source(*source)
                elif view.travel > MAX_TRAVEL:
                    incoming_view = WarpedView.from_source(
                        view.source_pixels, view.source_disparity
                    )
            if closure:
                if frame.index not in closure_targets:
                    closure_targets = dict(self._render_closure_targets(closure))
                weight = smoothstep(frame.closure_progress / CLOSURE_BLEND_END)
                pixels = pixels.lerp(closure_targets[frame.index].to(pixels), weight)
            yield pixels

    def _create_target_view(self, closure: Closure) -> WarpedView:
        frame = self.timeline.get_closure_target(closure)
        return WarpedView.from_source(*self.create_source_frame(frame))

    def _render_closure_targets(self, closure: Closure) -> Iterator[tuple[int, Tensor]]:
        """Yield the closure's image as seen from each of its frames, in fp16 on the CPU."""
        view, later_frame = self._create_target_view(closure), self.timeline[closure.target_index]
        for index in reversed(closure.frames):
            if index != closure.target_index:
                velocity = Velocity(*(-speed for speed in later_frame.velocity))
                view = view.move_camera(replace(later_frame, velocity=velocity), self.timeline)
                later_frame = self.timeline[index]
                yield index, view.render_pixels().half().cpu()

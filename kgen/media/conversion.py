"""Converts decoded frames to images: progressive, upright, in square pixels, and RGB. No torch.

Every property is taken from each frame, since any of them can change midstream.
"""

import itertools
import struct
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING, NamedTuple

from PIL import Image

from kgen.core.types import MAX_IMAGE_PIXELS, Size
from kgen.media.decoding import MIN_THREADED_PIXELS
from kgen.media.tone_mapping import get_gamut_filters, map_to_bt709

if TYPE_CHECKING:
    from av import VideoCodecContext, VideoFrame, VideoStream
    from av.filter import Graph

# The chroma siting is that of the ffmpeg command, which kgen encodes with. PyAV's default differs.
_SCALER_FLAGS = "flags=bicubic+accurate_rnd+full_chroma_int:in_chroma_loc=center"
_DEINTERLACE = "bwdif=mode=send_frame:deint=interlaced"
_UNSPECIFIED, _BT709 = 2, 1  # matrix coefficients of ITU-T H.273
_ASPECT_TOLERANCE = 0.02
# By the signs of a display matrix's entries a, b, c and d (ISO/IEC 14496-12, section 6.2.2).
_ORIENTATION_FILTERS: dict[tuple[int, ...], tuple[str, ...]] = {
    (-1, 0, 0, 1): ("hflip",),
    (1, 0, 0, -1): ("vflip",),
    (-1, 0, 0, -1): ("hflip", "vflip"),
    (0, 1, -1, 0): ("transpose=clock",),
    (0, -1, 1, 0): ("transpose=cclock",),
    (0, 1, 1, 0): ("transpose=cclock_flip",),
    (0, -1, -1, 0): ("transpose=clock_flip",),
}


@dataclass(frozen=True)
class Presentation:
    """How a stream is displayed, from its container and its first frame."""

    size: Size  # in square pixels; a later frame of another shape is letterboxed into it
    container_sample_aspect: Fraction | None  # only where it overrides the codec's
    crop: tuple[int, ...]  # top, bottom, left and right, in pixels
    is_bt601_by_default: bool  # at every size: y4m by convention, and VP8 by RFC 6386


class _FrameFormat(NamedTuple):
    """The frame properties that require a new filter graph when they change."""

    width: int
    height: int
    pixel_format: str
    colorspace: int
    color_range: int
    is_interlaced: bool
    orientation_filters: tuple[str, ...]
    gamut_filters: str


def _get_orientation_filters(frame: "VideoFrame") -> tuple[str, ...]:
    if not (side_data := frame.side_data.get("DISPLAYMATRIX")):
        return ()
    a, b, _, c, d, *_ = struct.unpack("9i", bytes(side_data))
    a, b, c, d = (a, 0, 0, d) if abs(a) >= abs(b) else (0, b, c, 0)  # the nearest right angle
    signs = tuple((entry > 0) - (entry < 0) for entry in (a, b, c, d))
    return _ORIENTATION_FILTERS.get(signs, ())


def get_presentation(
    stream: "VideoStream", decoder: "VideoCodecContext", frame: "VideoFrame"
) -> Presentation:
    """Return the display properties of `stream`, given its first decoded `frame`."""
    format_name = stream.container.format.name
    cropping = stream.codec_context.coded_side_data.get("frame_cropping", bytes(16))
    top, bottom, left, right = crop = struct.unpack("<4I", cropping[:16])
    width, height = frame.width - left - right, frame.height - top - bottom
    if min(width, height) < 1:
        width, height, crop = frame.width, frame.height, (0, 0, 0, 0)
    codec_aspect = Fraction(decoder.sample_aspect_ratio.num, decoder.sample_aspect_ratio.den or 1)
    aspect = Fraction(stream.sample_aspect_ratio.num, stream.sample_aspect_ratio.den or 1)
    if not aspect or format_name in ("mpegts", "mpeg"):  # These only copy one frame's ratio.
        aspect = codec_aspect
    stretch = float(aspect) or 1
    if any(name.startswith("transpose") for name in _get_orientation_filters(frame)):
        width, height, stretch = height, width, 1 / stretch
    if abs(stretch - 1) <= 0.01:  # resizing to even sides leaves pixels that are almost square
        stretch = 1
    size = Size(round(width * max(stretch, 1)), round(height / min(stretch, 1)))
    return Presentation(
        size=size.check_limits(MAX_IMAGE_PIXELS),
        container_sample_aspect=aspect if aspect != codec_aspect else None,
        crop=crop,
        is_bt601_by_default=format_name == "yuv4mpegpipe" or stream.codec_context.name == "vp8",
    )


def _get_fit_filter(size: Size) -> str:
    """Scale to fit inside `size`. Only the filter can see each frame's display aspect ratio."""
    width, height = size
    min_fraction = 1 - _ASPECT_TOLERANCE
    fitted_width = f"if(gte({height}*dar,{width * min_fraction - 1}),{width},ceil({height}*dar))"
    fitted_height = f"if(gte({width}/dar,{height * min_fraction - 1}),{height},ceil({width}/dar))"
    return f"scale=w={fitted_width}:h={fitted_height}:eval=frame:{_SCALER_FLAGS}"


def _build_graph(
    frame_format: _FrameFormat, presentation: Presentation, use_0_4_0_decoding: bool
) -> "Graph":
    from av.filter import Graph

    filters = [
        f"buffer=video_size={frame_format.width}x{frame_format.height}:time_base=1"
        f":pix_fmt={frame_format.pixel_format}:colorspace={frame_format.colorspace}"
        f":range={frame_format.color_range}"
    ]
    if aspect := presentation.container_sample_aspect:
        filters.append(f"setsar=sar={aspect}:max={max(aspect.as_integer_ratio())}")
    if any(presentation.crop):
        top, bottom, left, right = presentation.crop
        filters.append(f"crop=w=iw-{left + right}:h=ih-{top + bottom}:x={left}:y={top}")
    deinterlace = [_DEINTERLACE] if frame_format.is_interlaced else []
    if use_0_4_0_decoding:
        width, height = presentation.size
        filters += [*frame_format.orientation_filters, *deinterlace]
        filters.append(f"scale={width}:{height}:{_SCALER_FLAGS}")
    else:
        filters += [*deinterlace, *frame_format.orientation_filters]
        filters.append(_get_fit_filter(presentation.size))
    filters.append("format=gbrp16le" if frame_format.gamut_filters else "format=rgba")
    graph = Graph()
    if presentation.size.pixels < MIN_THREADED_PIXELS:
        graph.threads = 1
    nodes = [graph.add(*text.split("=", 1)) for text in [*filters, "buffersink"]]
    graph.link_nodes(*nodes).configure()
    return graph


def _tag_untagged_hd(frame: "VideoFrame") -> None:
    """Players assume BT.709 from 720p on, and libswscale assumes BT.601 at every size."""
    is_hd = max(frame.width, frame.height) >= 1280 or min(frame.width, frame.height) >= 720
    if is_hd and frame.colorspace == _UNSPECIFIED and not frame.format.is_rgb:
        frame.colorspace = _BT709


def _assign_formats(
    frames: Iterable["VideoFrame"], presentation: Presentation, use_0_4_0_decoding: bool
) -> Iterator[tuple[_FrameFormat, "VideoFrame"]]:
    is_interlaced = False
    orientation_filters: tuple[str, ...] = ()
    for index, frame in enumerate(frames):
        if not (use_0_4_0_decoding or presentation.is_bt601_by_default):
            _tag_untagged_hd(frame)
        # The deinterlacer stays once it is needed, and passes progressive frames through.
        if index == 0 or not use_0_4_0_decoding:
            is_interlaced |= frame.interlaced_frame
        if index == 0:
            orientation_filters = _get_orientation_filters(frame)
        frame.pts = index
        frame_format = _FrameFormat(
            width=frame.width,
            height=frame.height,
            pixel_format=frame.format.name,
            colorspace=frame.colorspace,
            color_range=frame.color_range,
            is_interlaced=is_interlaced,
            orientation_filters=orientation_filters,
            gamut_filters=get_gamut_filters(frame.color_primaries, frame.color_trc),
        )
        yield frame_format, frame


def _filter_frames(graph: "Graph", frames: Iterable["VideoFrame"]) -> Iterator["VideoFrame"]:
    for frame in itertools.chain(frames, [None]):
        graph.vpush(frame)
        with suppress(BlockingIOError, EOFError):
            while True:
                yield graph.vpull()


def _has_alpha(pixel_format: str) -> bool:
    from av import VideoFormat

    description = VideoFormat(pixel_format)
    return description.has_palette or any(
        component.is_alpha for component in description.components
    )


def _to_image(frame: "VideoFrame", has_alpha: bool) -> Image.Image:
    plane, size = frame.planes[0], (frame.width, frame.height)
    mode, raw_mode = ("RGBA", "RGBA") if has_alpha else ("RGB", "RGBX")
    image = Image.frombytes(mode, size, memoryview(plane), "raw", raw_mode, plane.line_size)
    if has_alpha and image.getchannel("A").getextrema()[0] == 255:
        return image.convert("RGB")
    return image


def _letterbox(image: Image.Image, size: Size) -> Image.Image:
    if image.size == size:
        return image
    canvas = Image.new(image.mode, size)
    canvas.paste(image, ((size.width - image.width) // 2, (size.height - image.height) // 2))
    return canvas


def convert_frames(
    frames: Iterable["VideoFrame"], presentation: Presentation, use_0_4_0_decoding: bool = False
) -> Generator[Image.Image]:
    """Yield an image for each frame: RGB, or RGBA if any pixel is transparent.

    `use_0_4_0_decoding` converts as kgen 0.4.0 did, for the unfinished videos that it wrote.
    """
    formatted_frames = _assign_formats(frames, presentation, use_0_4_0_decoding)
    for frame_format, group in itertools.groupby(formatted_frames, key=lambda pair: pair[0]):
        graph = _build_graph(frame_format, presentation, use_0_4_0_decoding)
        filtered_frames = _filter_frames(graph, (frame for _, frame in group))
        if frame_format.gamut_filters:
            images = map_to_bt709(filtered_frames, frame_format.gamut_filters)
        else:
            has_alpha = _has_alpha(frame_format.pixel_format)
            images = (_to_image(frame, has_alpha) for frame in filtered_frames)
        with closing(images):
            for image in images:
                yield _letterbox(image, presentation.size)

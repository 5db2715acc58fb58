"""Converts HDR and wide-gamut frames to BT.709 with the ffmpeg command: PyAV has no zscale."""

import itertools
import subprocess
import sys
import tempfile
from collections.abc import Generator, Iterable
from contextlib import suppress
from threading import Thread
from typing import IO, TYPE_CHECKING

import numpy as np
from PIL import Image

from kgen.core.types import Size
from kgen.errors import KgenError
from kgen.media.video_writer import (
    build_ffmpeg_command,
    convert_temporary_file_errors,
    get_detached_popen_kwargs,
)

if TYPE_CHECKING:
    from av import VideoFrame

# The keys are ITU-T H.273 code points.
_WIDE_PRIMARIES = {9: "bt2020", 11: "smpte431", 12: "smpte432"}
_HDR_TRANSFERS = {16: "smpte2084", 18: "arib-std-b67"}
# HDR reference white is 203 nits (ITU-R BT.2408). The Mobius curve compresses brighter values.
_TONE_MAP = (
    "zscale=t=linear:npl=203,format=gbrpf32le,zscale=p=bt709,"
    "tonemap=mobius:param=0.5:desat=0:peak=4.9,zscale=t=bt709"
)


def get_gamut_filters(color_primaries: int, color_trc: int) -> str:
    """Return the filters for `map_to_bt709`, or "" if the frame needs none."""
    if color_trc in _HDR_TRANSFERS:
        transfer, filters = _HDR_TRANSFERS[color_trc], _TONE_MAP
    elif color_primaries in _WIDE_PRIMARIES:
        transfer, filters = "bt709", "zscale=p=bt709"
    else:
        return ""
    primaries = _WIDE_PRIMARIES.get(color_primaries, "bt2020")
    tags = f"color_primaries={primaries}:color_trc={transfer}:colorspace=gbr:range=pc"
    return f"setparams={tags},{filters}"


def _write_frames(frames: Iterable["VideoFrame"], pipe: IO[bytes], errors: list[Exception]) -> None:
    try:
        with suppress(OSError), pipe:  # the reader reports an ffmpeg that has exited
            for frame in frames:
                for plane in frame.planes:
                    rows = np.frombuffer(plane, np.uint8).reshape(plane.height, plane.line_size)
                    pipe.write(np.ascontiguousarray(rows[:, : 2 * plane.width]).data)
    except Exception as error:
        errors.append(error)


def _run_filters(
    frames: Iterable["VideoFrame"], size: Size, filters: str
) -> Generator[Image.Image]:
    command = [
        *build_ffmpeg_command(),
        *f"-f rawvideo -pix_fmt gbrp16le -s {size} -threads 1 -i pipe:0".split(),
    ]
    command += ["-vf", f"{filters},format=rgba", "-threads", "1", "-f", "rawvideo", "pipe:1"]
    with convert_temporary_file_errors():
        log = tempfile.TemporaryFile()  # noqa: SIM115
    pipe, frame_bytes, errors = subprocess.PIPE, 4 * size.pixels, list[Exception]()
    process = subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=log, **get_detached_popen_kwargs()
    )
    assert process.stdout
    # Without daemon=True, an unfinished generator would block the interpreter's exit.
    writer = Thread(target=_write_frames, args=(frames, process.stdin, errors), daemon=True)
    with log, process.stdout:
        writer.start()
        try:
            while len(frame_data := process.stdout.read(frame_bytes)) == frame_bytes:
                yield Image.frombytes("RGB", size, frame_data, "raw", "RGBX")
            process.wait()
        finally:
            process.kill()
            process.wait()
            if not sys.is_finalizing():
                writer.join()
        if errors:
            raise errors[0]
        if process.returncode:
            log.seek(0)
            cause = log.readline().decode(errors="replace").strip()
            raise KgenError(
                f"{command[0]} cannot convert HDR or wide-gamut video ({cause}); set "
                "IMAGEIO_FFMPEG_EXE to an ffmpeg that has the zscale filter"
            )


def map_to_bt709(frames: Iterable["VideoFrame"], filters: str) -> Generator[Image.Image]:
    """Yield an RGB image for each of `frames`, whose pixel format is gbrp16le."""
    for size, group in itertools.groupby(frames, key=lambda frame: Size(frame.width, frame.height)):
        yield from _run_filters(group, size, filters)

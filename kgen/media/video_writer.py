"""Encodes video and decodes audio through an ffmpeg subprocess. Does not import torch."""

import errno
import itertools
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from kgen.core.types import Size
from kgen.errors import InputError, KgenError
from kgen.media.images import flatten_alpha
from kgen.media.subtitles import SubtitleTrack, format_subrip

# The flags alone would only label the video; the filter does the conversion.
_YUV_FILTER = (
    "scale=out_color_matrix={matrix}:out_range=tv:flags=bicubic+accurate_rnd+full_chroma_int,"
    "format={chroma},setparams=colorspace={matrix}:color_primaries=bt709:color_trc=bt709:range=tv"
)
# Use a palette per frame, because a global palette would buffer every frame in memory.
_GIF_FILTER = (
    "split[a][b];[a]palettegen=stats_mode=single[p];"
    "[b][p]paletteuse=new=1:dither=bayer:bayer_scale=4"
)
MAX_GIF_FPS = 50  # Browsers treat a frame delay below 0.02 s as 0.1 s.
# ffmpeg selects the nearest of these layouts. Opus rejects others, such as AC-3's 5.1(side).
_CHANNEL_LAYOUT_FILTER = "aformat=channel_layouts=mono|stereo|5.1|7.1"
_H264 = "-c:v libx264 -crf 16 -preset medium -c:a aac -b:a 192k"
FORMATS = {
    ".mp4": f"{_H264} -f mp4",
    ".mov": f"{_H264} -f mov",
    ".webm": "-c:v libvpx-vp9 -crf 22 -b:v 0 -row-mt 1 -cpu-used 4 -c:a libopus -f webm",
    ".gif": "-f gif",
    ".webp": "-c:v libwebp_anim -quality 90 -loop 0 -f webp",
    ".y4m": "-f yuv4mpegpipe",
}
_PRORES = "-c:v prores_ks -profile:v {} -vendor apl0 -c:a pcm_s24le -f mov"
AUDIO_SUFFIXES = (".mp4", ".mov", ".webm")
FRAGMENTABLE_SUFFIXES = (".mp4", ".mov")
# delay_moov keeps the edit lists that compensate for the delay of B-frames and AAC.
_FRAGMENT_OPTIONS = (
    "-movflags +empty_moov+delay_moov+default_base_moof -use_editlist 1 -frag_duration 1000000 "
    "-flush_packets 1"
)
SUBTITLE_ENCODERS = {".mp4": "mov_text", ".mov": "mov_text", ".webm": "webvtt"}
_ALPHA_SUFFIXES = (".webm", ".webp", ".gif")


def build_ffmpeg_command(log_level: str = "error") -> list[str]:
    from imageio_ffmpeg import get_ffmpeg_exe

    try:
        return [get_ffmpeg_exe(), "-hide_banner", "-nostdin", "-loglevel", log_level, "-y"]
    except RuntimeError:
        raise KgenError(
            "there is no ffmpeg; install it, or name it in IMAGEIO_FFMPEG_EXE"
        ) from None


def to_file_url(path: Path) -> str:
    """Return a `file:` URL, which ffmpeg cannot parse as an option or another protocol."""
    return f"file:{path.absolute()}"


@contextmanager
def convert_temporary_file_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        # gettempdir() itself raises if no candidate directory is writable, and lists them.
        directory = f" {tempfile.tempdir}" if tempfile.tempdir else ""
        raise KgenError(
            f"cannot write to the temporary directory{directory}: {error.strerror}; free some "
            "space there, or set TMPDIR to another directory"
        ) from None


def create_temporary_directory() -> tempfile.TemporaryDirectory[str]:
    with convert_temporary_file_errors():
        return tempfile.TemporaryDirectory()


class Tracks(NamedTuple):
    """The audio and subtitles of an input video."""

    languages: dict[int, str]  # Maps each audio stream's index to its language.
    start: float  # The timestamp of the first video frame, in seconds.
    subtitles: tuple[SubtitleTrack, ...] = ()


@dataclass(frozen=True)
class EncoderConfig:
    suffix: str
    size: Size
    fps: float
    frame_count: int
    audio: Path | None = None
    codec: str | None = None
    comment: str = ""
    tracks: Tracks | None = None  # If None, the first stream of `audio` plays from its start.
    transparent: bool = False
    # Whether the file is playable while it grows. It then has no subtitles until `remux_video`.
    is_fragmented: bool = False

    def iter_warnings(self) -> Iterator[str]:
        """Yield a warning for each property that the output format cannot preserve."""
        if self._drops_frames:
            yield f"browsers play a GIF at {MAX_GIF_FPS} fps at most, so some frames are left out"
        if self.transparent and not self.has_alpha:
            yield "transparent parts become white; use .webm, .webp, .gif, ProRes or a directory"

    @property
    def has_alpha(self) -> bool:
        return self.transparent and (self.suffix in _ALPHA_SUFFIXES or self.codec == "prores")

    @property
    def _drops_frames(self) -> bool:
        return self.suffix == ".gif" and self.fps > MAX_GIF_FPS

    def _build_video_filter(self) -> str:
        if self.suffix == ".gif":
            return (
                f"fps={MAX_GIF_FPS}:eof_action=pass,{_GIF_FILTER}"
                if self._drops_frames
                else _GIF_FILTER
            )
        if self.suffix == ".webp":
            return "format=bgra"  # libwebp converts it to the colors that browsers expect
        # 4:2:0 subsampling requires even dimensions, so odd sizes use 4:4:4 instead of being
        # resized.
        pixel_format = "yuv420p" if self.size == self.size.round_up(2) else "yuv444p"
        if self.codec == "prores":
            pixel_format = "yuva444p10le" if self.has_alpha else "yuv422p10le"
        elif self.has_alpha:
            pixel_format = "yuva420p"
        return _YUV_FILTER.format(
            # y4m has no color matrix tag, and its readers assume BT.601.
            matrix="smpte170m" if self.suffix == ".y4m" else "bt709",
            chroma=pixel_format,
        )

    def _build_audio_options(self) -> list[str]:
        filters = f"{_CHANNEL_LAYOUT_FILTER},apad,atrim=duration={self.frame_count / self.fps}"
        if not self.tracks:
            return f"-map 2:a:0 -af {filters}".split()
        arguments = ""
        for track_index, (stream, language) in enumerate(self.tracks.languages.items()):
            arguments += f" -map 2:{stream} -metadata:s:a:{track_index} language={language}"
        sync_filter = f"asetpts=PTS-({self.tracks.start})/TB,aresample=async=1:first_pts=0"
        return f"{arguments} -copyts -af {sync_filter},{filters}".split()

    def _write_subtitles(
        self, temporary_directory: Path, first_input: int
    ) -> tuple[list[str], list[str]]:
        """Write a SubRip file for each track, and return ffmpeg's input and output options."""
        inputs, options = list[str](), list[str]()
        if self.is_fragmented or not (self.tracks and self.suffix in SUBTITLE_ENCODERS):
            return inputs, options
        documents = [
            (track, document)
            for track in self.tracks.subtitles
            if (document := format_subrip(track.cues, self.frame_count / self.fps))
        ]
        for track_index, (track, document) in enumerate(documents):
            (path := temporary_directory / f"{track_index}.srt").write_text(document, "utf-8")
            inputs += ["-f", "srt", "-i", to_file_url(path)]
            options += ["-map", f"{first_input + track_index}:0"]
            options += [f"-c:s:{track_index}", SUBTITLE_ENCODERS[self.suffix]]
            options += [f"-metadata:s:s:{track_index}", f"language={track.language}"]
            options += [f"-disposition:s:{track_index}", track.disposition]
        return inputs, options

    def get_codec_options(self) -> list[str]:
        prores = _PRORES.format("4444" if self.has_alpha else "hq")
        return (prores if self.codec == "prores" else FORMATS[self.suffix]).split()

    def _get_audio_and_format_options(self) -> list[str]:
        options = self.get_codec_options()
        return options[options.index("-c:a") :]

    def build_arguments(
        self, temporary_directory: Path, encoded_video: Path | None = None
    ) -> list[str]:
        """Encode raw frames from standard input, or copy the video stream of `encoded_video`."""
        if encoded_video:
            arguments = ["-protocol_whitelist", "file", "-i", to_file_url(encoded_video)]
            codec_options = ["-c:v", "copy", *self._get_audio_and_format_options()]
        else:
            pixel_format = "rgba" if self.has_alpha else "rgb24"
            arguments = f"-f rawvideo -pix_fmt {pixel_format} -s {self.size}".split()
            arguments += ["-framerate", str(self.fps), "-i", "pipe:0"]
            codec_options = ["-vf", self._build_video_filter(), *self.get_codec_options()]
        if self.is_fragmented:
            codec_options += _FRAGMENT_OPTIONS.split()
        elif self.suffix in FRAGMENTABLE_SUFFIXES:
            codec_options += ["-movflags", "+faststart"]
        # The comment can be longer than a command line may be, so it goes in as a file.
        escaped_comment = re.sub(r"[=;#\\\n]", r"\\\g<0>", self.comment)
        (temporary_directory / "tags").write_text(
            f";FFMETADATA1\ncomment={escaped_comment}\n", "utf-8"
        )
        arguments += ["-f", "ffmetadata", "-i", to_file_url(temporary_directory / "tags")]
        # No chapters or tags are copied from a source, since they can name people and places.
        options = ["-map", "0:v", "-map_metadata", "1"]
        options += ["-map_chapters", "-1", "-map_metadata:s", "-1"]
        if self.audio and self.suffix in AUDIO_SUFFIXES:
            arguments += ["-protocol_whitelist", "file", "-i", to_file_url(self.audio)]
            options += self._build_audio_options()
        subtitle_inputs, subtitle_options = self._write_subtitles(
            temporary_directory, arguments.count("-i")
        )
        return [*arguments, *subtitle_inputs, *options, *subtitle_options, *codec_options]


def get_detached_popen_kwargs() -> dict[str, Any]:
    """Return Popen arguments that detach a process from Ctrl-C, so that it can finish its file."""
    if sys.platform == "win32":
        return {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    return {"start_new_session": True}


class VideoWriter:
    """Writes to a file, or to an open stream such as standard output."""

    def __init__(
        self, target: Path | IO[bytes], config: EncoderConfig, encoded_video: Path | None = None
    ) -> None:
        """With `encoded_video`, the frames are copied from that file, and none may be written."""
        self._temporary_directory, self._has_alpha = create_temporary_directory(), config.has_alpha
        with convert_temporary_file_errors():
            command = [
                *build_ffmpeg_command(),
                *config.build_arguments(Path(self._temporary_directory.name), encoded_video),
            ]
            self._log = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            self._process = subprocess.Popen(
                [*command, to_file_url(target) if isinstance(target, Path) else "pipe:1"],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL if isinstance(target, Path) else target,
                stderr=self._log,
                **get_detached_popen_kwargs(),
            )
        except OSError as error:
            raise KgenError(f"cannot start {command[0]}: {error.strerror}") from None

    def write(self, image: Image.Image) -> None:
        assert self._process.stdin
        image = image.convert("RGBA") if self._has_alpha else flatten_alpha(image)
        try:
            self._process.stdin.write(image.tobytes())
        except BrokenPipeError:
            self.close()
            raise KgenError("ffmpeg stopped before the last frame") from None

    def close(self) -> None:
        assert self._process.stdin
        if self._log.closed:
            return
        with suppress(BrokenPipeError):
            self._process.stdin.close()
        status = self._process.wait()
        with self._log, self._temporary_directory:
            self._log.seek(0)
            lines = self._log.read().decode(errors="replace").splitlines()
        if status and any("Broken pipe" in line for line in lines):
            raise BrokenPipeError(errno.EPIPE, "Broken pipe")
        if status:
            raise KgenError(f"ffmpeg failed: {lines[0] if lines else f'exit status {status}'}")


def remux_video(source: Path, destination: Path, config: EncoderConfig) -> None:
    """Write an unfragmented file with the frames of `source` and the other streams of `config`."""
    VideoWriter(destination, replace(config, is_fragmented=False), encoded_video=source).close()


def read_comment(path: Path) -> str:
    source = ["-protocol_whitelist", "file", "-format_whitelist", "mov,matroska", "-i"]
    command = [*build_ffmpeg_command(), *source, to_file_url(path), "-f", "ffmetadata", "pipe:1"]
    tags = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace").stdout
    match = re.search(r"^comment=(.*)$", tags, re.MULTILINE | re.IGNORECASE)
    return re.sub(r"\\(.)", r"\1", match[1]) if match else ""


def copy_without_metadata(path: Path, copy: Path) -> None:
    """Remux `path` to the MP4 file `copy` without its job metadata."""
    command = [
        *build_ffmpeg_command(),
        "-protocol_whitelist",
        "file",
        "-i",
        to_file_url(path),
        "-map_metadata",
        "-1",
    ]
    process = subprocess.run(
        [*command, "-c", "copy", "-f", "mp4", to_file_url(copy)], capture_output=True
    )
    if process.returncode:
        raise KgenError(
            f"ffmpeg cannot copy {path}: {process.stderr.decode(errors='replace').strip()}"
        )


def read_stereo_samples(
    path: Path, sample_rate: int, seconds: float
) -> Iterator[NDArray[np.float32]]:
    """Yield up to `seconds` of the first audio stream, as float32 (samples, 2) blocks."""
    command = [*build_ffmpeg_command(), "-protocol_whitelist", "file", "-i", to_file_url(path)]
    command += f"-map 0:a:0 -ac 2 -ar {sample_rate} -t {seconds} -f f32le pipe:1".split()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout
        while block := process.stdout.read(8 * sample_rate):
            yield np.frombuffer(block, "<f4").reshape(-1, 2)
    if process.returncode:
        raise InputError(f"{path} holds no audio that ffmpeg can read")


def _check_encoders_exist(config: EncoderConfig) -> None:
    """Report a missing encoder, for which ffmpeg itself only reports an unknown option."""
    command = [*build_ffmpeg_command(), "-encoders"]
    result = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")
    flags = ("-c:v", "-c:a") if config.audio else ("-c:v",)
    for flag, encoder in itertools.pairwise(config.get_codec_options()):
        if flag in flags and not result.returncode and encoder not in result.stdout.split():
            raise KgenError(
                f"{command[0]} has no {encoder} encoder, which {config.suffix} requires; choose "
                "another format, or set IMAGEIO_FFMPEG_EXE to an ffmpeg that has it"
            )


def check_encoder(config: EncoderConfig) -> None:
    """Encode one test frame, so that a missing codec or invalid audio fails before rendering."""
    with create_temporary_directory() as directory:
        writer = VideoWriter(Path(directory, "trial"), replace(config, frame_count=1))
        try:
            writer.write(Image.new("RGB", config.size))
            writer.close()
        except KgenError as error:
            _check_encoders_exist(config)
            if config.audio:
                check_encoder(replace(config, audio=None))
                raise InputError(
                    f"{config.audio} holds no audio that can go into {config.suffix} ({error})"
                ) from None
            raise KgenError(
                f"{error}; try another format, or name another ffmpeg in IMAGEIO_FFMPEG_EXE"
            ) from None

"""Text subtitles, from FFmpeg's decoded form (ASS events) to SubRip for the encoder."""

import itertools
import re
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple


class Cue(NamedTuple):
    start: float  # in seconds from the first video frame
    end: float
    text: str  # with SubRip's tags


class SubtitleTrack(NamedTuple):
    language: str
    disposition: str  # as ffmpeg's -disposition takes it
    cues: list[Cue]


def convert_ass_event(event: bytes) -> str:
    """Return the text of an ASS event, with its bold, italic and underline tags."""
    open_tags = list[str]()

    def convert_overrides(block: re.Match[str]) -> str:
        markup = ""
        for tag, state in re.findall(r"\\([biu](?=[01]\b)|r)([01]?)", block[0]):
            for closed_tag in [
                open_tag for open_tag in reversed(open_tags) if tag in (open_tag, "r")
            ]:
                open_tags.remove(closed_tag)  # \r resets every style
                markup += f"</{closed_tag}>"
            if tag != "r" and state == "1":
                open_tags.append(tag)
                markup += f"<{tag}>"
        return markup

    text = event.decode(errors="replace").split(",", 8)[-1]
    if re.search(r"\{[^{}]*\\p[1-9]", text):  # a vector drawing
        return ""
    text = re.sub(r"(?<!\\)\{[^{}]*\}", convert_overrides, text).replace(r"\h", "\xa0")
    return "\n".join(line for line in re.split(r"\\[Nn]|[\r\n]", text) if line.strip())


def scale_times(track: SubtitleTrack, factor: float) -> SubtitleTrack:
    return track._replace(cues=[Cue(c.start * factor, c.end * factor, c.text) for c in track.cues])


def _format_time(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    hours, minutes = divmod(minutes, 60)
    return f"{hours:02}:{minutes:02}:{milliseconds // 1000:02},{milliseconds % 1000:03}"


def _merge_overlaps(cues: Iterable[Cue]) -> Iterator[Cue]:
    """MP4 shows one cue at a time, so simultaneous cues become the lines of one."""
    pending_cues, active = deque(sorted(cues, key=lambda cue: cue.start)), list[Cue]()
    boundaries = sorted({seconds for cue in pending_cues for seconds in (cue.start, cue.end)})
    for start, end in itertools.pairwise(boundaries):
        active = [cue for cue in active if cue.end > start]
        while pending_cues and pending_cues[0].start <= start:
            active.append(pending_cues.popleft())
        if active and end - start >= 0.001:  # SubRip's resolution
            yield Cue(start, end, "\n".join(dict.fromkeys(cue.text for cue in active)))


def format_subrip(cues: Iterable[Cue], duration_seconds: float) -> str:
    """Return `cues` clipped to the video's duration, or "" if none is within it."""
    clipped_cues = (
        Cue(max(cue.start, 0), min(cue.end, duration_seconds), cue.text) for cue in cues
    )
    visible = _merge_overlaps(cue for cue in clipped_cues if cue.start < cue.end)
    return "".join(
        f"{number}\n{_format_time(cue.start)} --> {_format_time(cue.end)}\n{cue.text}\n\n"
        for number, cue in enumerate(visible, 1)
    )

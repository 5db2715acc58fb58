"""The video sink, which saves frames on other threads while the next ones are denoised."""

import json
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from PIL import Image

from kgen.core.types import PromptPair
from kgen.errors import KgenError
from kgen.media.contact_sheet import ContactSheet
from kgen.media.video_writer import (
    AUDIO_SUFFIXES,
    FRAGMENTABLE_SUFFIXES,
    EncoderConfig,
    VideoWriter,
    remux_video,
)
from kgen.storage.background_writer import BackgroundWriter
from kgen.storage.resume import ResumeStore, encode_frame
from kgen.storage.segment_cache import SegmentCache
from kgen.storage.video_workspace import PartialVideo
from kgen.tasks.events import (
    AudioChunk,
    Event,
    EventCallback,
    ImageFiltered,
    ImageGenerated,
    PromptsResolved,
    ResumeCheckpoint,
)

PNG_THREAD_COUNT = 4  # One thread compresses about 25 frames of 1280×704 per second.


@dataclass
class VideoSink:
    on_event: EventCallback
    encoder_config: EncoderConfig | None  # None for a directory of frames.
    partial: PartialVideo | None  # None for standard output
    resume_store: ResumeStore | None
    sheet: ContactSheet | None
    # None if metadata is disabled.
    build_metadata: Callable[[list[PromptPair]], dict[str, Any]] | None
    metadata: dict[str, Any] | None = None
    restored_count: int = 0  # Frames that an earlier run saved, and that are not yet encoded.
    segment_cache: SegmentCache | None = None
    frame_count: int = 0
    _writer: VideoWriter | None = None
    _queue: BackgroundWriter = field(default_factory=BackgroundWriter)
    _png_threads: ThreadPoolExecutor = field(
        default_factory=lambda: ThreadPoolExecutor(PNG_THREAD_COUNT)
    )
    _has_late_audio: bool = False  # Whether audio arrived after the encoder had started.

    def __call__(self, event: Event) -> None:
        match event:
            case PromptsResolved(prompts):
                self.metadata = self.build_metadata(prompts) if self.build_metadata else None
                if self.encoder_config and self.metadata:
                    self.encoder_config = replace(
                        self.encoder_config, comment=json.dumps(self.metadata)
                    )
            case AudioChunk(wav):
                if self.resume_store:
                    self._queue.submit(partial(self._add_audio, event), len(wav))
            case ImageGenerated(index, image):
                self._replay_saved_frames(index)
                self._submit_frame(index, image)
            case ResumeCheckpoint():
                self._submit_checkpoint(event)
            case ImageFiltered(index):
                raise KgenError(f"--safe refused frame {index}, so the video stops before it")
            case _:
                self.on_event(event)

    def _replay_saved_frames(self, end_index: int) -> None:
        """Encode resumed and cached frames before `end_index`, now that metadata and audio are
        known.
        """
        frame_count, self.restored_count = self.restored_count, 0
        for index in range(frame_count):
            self._queue.submit(partial(self._restore_frame, index))
        for event in self.segment_cache.replay_events(end_index) if self.segment_cache else ():
            if isinstance(event, ResumeCheckpoint):
                self._submit_checkpoint(event)
            else:
                self._submit_frame(*event)

    def finish_video(self) -> None:
        """Finish after the last event."""
        self._replay_saved_frames(sys.maxsize)
        self.close()
        if not (self.partial and self._writer):
            return
        config = self._get_config_with_audio()
        if config.is_fragmented or (self._has_late_audio and config.suffix in AUDIO_SUFFIXES):
            self.partial.rewrite_file(partial(remux_video, config=config))

    def _get_config_with_audio(self) -> EncoderConfig:
        """Return the encoder's config, with the audio that has been generated so far."""
        config = self.encoder_config
        assert config
        if self.resume_store and config.suffix in AUDIO_SUFFIXES:
            config = replace(config, audio=self.resume_store.join_audio() or config.audio)
        is_fragmented = self.partial is not None and config.suffix in FRAGMENTABLE_SUFFIXES
        return replace(config, is_fragmented=is_fragmented)

    def _add_audio(self, chunk: AudioChunk) -> None:
        assert self.resume_store
        self.resume_store.add_audio(chunk)
        self._has_late_audio = bool(self._writer)

    def _restore_frame(self, index: int) -> None:
        assert self.resume_store
        self._encode_frame(index, self.resume_store.read_frame(index))

    def _submit_frame(self, index: int, image: Image.Image) -> None:
        png = self._png_threads.submit(encode_frame, image) if self.resume_store else None
        self._queue.submit(
            partial(self._save_frame, index, image, png), 4 * image.width * image.height
        )

    def _save_frame(self, index: int, image: Image.Image, png: Future[bytes] | None) -> None:
        if self.resume_store and png:
            self.resume_store.add_frame(index, png.result())
        elif self.segment_cache:
            self.segment_cache.add_frame(index, image)
        self._encode_frame(index, image)

    def _submit_checkpoint(self, checkpoint: ResumeCheckpoint) -> None:
        for store in (self.segment_cache, self.resume_store):
            if store:
                self._queue.submit(partial(store.add_checkpoint, checkpoint), len(checkpoint.state))

    def _encode_frame(self, index: int, image: Image.Image) -> None:
        if self.sheet:
            self.sheet.add_frame(index, image)
        if self.encoder_config and not self._writer:
            config = self._get_config_with_audio()
            target = self.partial.create_empty() if self.partial else sys.stdout.buffer
            self._writer = VideoWriter(target, config)
        if self._writer:
            self._writer.write(image)
        self.frame_count = index + 1

    def close(self) -> None:
        try:
            self._queue.close()
        finally:
            self._png_threads.shutdown()
            if self._writer:
                self._writer.close()

"""Run a video plan, and preserve its completed frames on an error or a cancellation."""

import json
import time
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

from kgen.core.atomic import convert_write_errors, write_file
from kgen.core.ownership import FileStatus
from kgen.core.stage_timer import measure_stage
from kgen.errors import InputError, KgenError
from kgen.media.contact_sheet import ContactSheet
from kgen.media.gif import add_gif_comment
from kgen.media.images import read_image
from kgen.media.video_writer import AUDIO_SUFFIXES, SUBTITLE_ENCODERS, EncoderConfig, check_encoder
from kgen.recipes.jobs import Job
from kgen.runtime.cached_segments import (
    attach_segment_cache,
    get_environment_fingerprint,
    select_scene_executor,
)
from kgen.runtime.executor import Executor
from kgen.runtime.storyboard_runner import StoryboardRunner
from kgen.storage.fingerprints import hash_job_sources
from kgen.storage.inputs import check_not_inputs, hash_weights, list_input_ids
from kgen.storage.metadata import IMAGE_FORMATS, build_metadata, encode_image
from kgen.storage.paths import OutputTarget, check_writable, convert_closed_pipe
from kgen.storage.resume import (
    FRAME_PATTERN,
    STATE_FILE,
    ResumeStore,
    get_frame_path,
    read_saved_seed,
)
from kgen.storage.shot_directories import remove_shot_directories
from kgen.storage.video_paths import VideoPaths
from kgen.storage.video_sink import VideoSink
from kgen.storage.video_workspace import VideoWorkspace, lock_workspace
from kgen.tasks.base import ExecutionPlan
from kgen.tasks.events import Event, EventCallback, Note, PromptsResolved, Result
from kgen.tasks.registry import TASKS

MAX_ATTEMPTS = 3  # for a job whose weights are replaced while it waits for the engine


class _WeightsChangedError(KgenError):
    """The engine is about to load other weights than those that the job's digests describe."""


def with_saved_seed(job: Job, files: VideoPaths | None) -> Job:
    """Give a job without a seed the random seed of its unfinished video."""
    seed = read_saved_seed(files.resume_directory) if files and job.seed is None else None
    return job if seed is None else job.model_copy(update={"seed": seed})


def get_codec(job: Job) -> str | None:
    return getattr(job, "codec", None)


def describe_video(plan: ExecutionPlan[Any], path: Path) -> dict[str, Any]:
    job, (size, fps, frame_count, *_) = plan.job, plan.video_spec
    fields = {"seed": job.seed, "model": job.model, "size": str(size), "fps": fps}
    return {"path": str(path), **fields, "frames": frame_count or None}


def _check_sheet_is_separate(sheet: Path, files: VideoPaths) -> None:
    written = (files.path,) if files.is_directory else (files.path, files.partial)
    directory = sheet.parent.resolve()
    if (
        directory / sheet.name in {path.parent.resolve() / path.name for path in written}
        or any(sheet.exists() and path.exists() and sheet.samefile(path) for path in written)
        or directory == files.resume_directory.resolve()
        or (directory == files.path.resolve() and sheet.match(FRAME_PATTERN))
    ):
        raise InputError(f"--sheet {sheet} would overwrite the video; give the sheet another name")


def check_outputs(
    job: Job, files: VideoPaths | None, output: OutputTarget, sheet: Path | None
) -> None:
    """Raise InputError if an output would replace an input or another output."""
    input_ids = list_input_ids(job)
    if files:
        check_not_inputs([files.path, *files.list_existing()], input_ids)
    if sheet:
        OutputTarget(str(sheet.absolute())).get_file_path(IMAGE_FORMATS)
        check_not_inputs([sheet], input_ids, "--sheet")
        if files:
            _check_sheet_is_separate(sheet, files)
        output.check_available(sheet)
        check_writable(sheet.parent)


def _finish_frames(workspace: VideoWorkspace, sink: VideoSink, on_event: EventCallback) -> None:
    if foreign_frames := workspace.remove_surplus_frames(sink.frame_count):
        suffix = f" and {len(foreign_frames) - 1} more" if len(foreign_frames) > 1 else ""
        on_event(
            Note(
                f"kept {foreign_frames[0]}{suffix}: not this video's frames, "
                "and not written by kgen"
            )
        )
    first_frame = get_frame_path(workspace.files.path, 0)
    if sink.metadata and workspace.frame_files.get_status(first_frame) is FileStatus.MODIFIED:
        on_event(Note(f"{first_frame} was edited, so the job's metadata is not added to it"))
    elif sink.metadata:
        image_bytes = encode_image(read_image(first_frame, keep_16_bit=True), ".png", sink.metadata)
        workspace.frame_files.write_file(first_frame, image_bytes)


def _publish_video(
    workspace: VideoWorkspace, sink: VideoSink, output: OutputTarget, on_event: EventCallback
) -> Path:
    files = workspace.files
    with convert_write_errors(files.path):
        if not workspace.partial:
            _finish_frames(workspace, sink, on_event)
            output.before_publish(files.path)
            return files.path
        if sink.metadata and files.path.suffix.lower() == ".gif":
            add_gif_comment(files.partial, json.dumps(sink.metadata))
        output.before_publish(files.partial)
        return workspace.partial.publish_as(files.path, files.replace)


def _create_sink(
    plan: ExecutionPlan,
    workspace: VideoWorkspace | None,
    output: OutputTarget,
    sheet: bool,
    environment_fingerprint: str | None,
    on_event: EventCallback,
) -> VideoSink:
    size, fps, frame_count, audio, tracks, has_alpha = plan.video_spec
    encoder_config = resume_store = None
    files = workspace.files if workspace else None
    if not (files and files.is_directory):
        suffix = files.path.suffix.lower() if files else ".y4m"
        encoder_config = EncoderConfig(
            suffix, size, fps, frame_count, audio, get_codec(plan.job), "", tracks, has_alpha
        )
        check_encoder(encoder_config)
        for warning in encoder_config.iter_warnings():
            on_event(Note(warning))
    has_clip_audio = plan.inputs.get("has_clip_audio")
    has_generated_audio = any(
        requirement.model.video_spec and requirement.model.video_spec.has_audio
        for requirement in plan.models.values()
    )
    if (audio or has_clip_audio or has_generated_audio) and not (
        encoder_config and encoder_config.suffix in AUDIO_SUFFIXES
    ):
        on_event(Note(f"only {', '.join(AUDIO_SUFFIXES)} carry audio, so it is left out"))
    if (
        tracks
        and tracks.subtitles
        and not (encoder_config and encoder_config.suffix in SUBTITLE_ENCODERS)
    ):
        on_event(Note(f"only {', '.join(SUBTITLE_ENCODERS)} carry subtitles, so they are left out"))
    if workspace and files and (files.is_directory or has_clip_audio or not plan.options.preview):
        replaces = files.path if files.replace else None
        resume_store = ResumeStore(
            workspace.state_files, workspace.frame_files, plan, replaces, environment_fingerprint
        )
    return VideoSink(
        on_event,
        encoder_config,
        partial=workspace.partial if workspace else None,
        resume_store=resume_store,
        sheet=ContactSheet(frame_count, size, fps) if sheet else None,
        build_metadata=partial(build_metadata, plan.job, sources=hash_job_sources(plan.job))
        if output.metadata
        else None,
    )


def _restore_work(
    plan: ExecutionPlan, sink: VideoSink, files: VideoPaths, on_event: EventCallback
) -> ExecutionPlan:
    """Return `plan` with the checkpoint to resume from, if there is one."""
    if sink.resume_store and (checkpoint := sink.resume_store.load_checkpoint()):
        sink.restored_count = checkpoint.frame_count
        progress = _describe_frames(checkpoint.frame_count, plan)
        if checkpoint.frame_count or checkpoint.state:
            on_event(
                Note(f"resuming after {f'step {checkpoint.step}' if checkpoint.step else progress}")
            )
        else:
            on_event(Note("resuming with the scenes that are finished"))
        return TASKS[plan.job.task].resume_plan(plan, checkpoint)
    if (files.resume_directory / STATE_FILE).exists():
        on_event(Note("finished frames were edited, so it resumes from the scene of that edit"))
    else:
        on_event(Note(f"{files.path} has no saved work, so it starts from the beginning"))
    return plan


def _describe_frames(count: int, plan: ExecutionPlan) -> str:
    return (
        f"{count} of {plan.video_spec.frame_count} frames"
        if plan.video_spec.frame_count
        else f"{count} frames"
    )


def _report_saved_work(
    plan: ExecutionPlan, sink: VideoSink, files: VideoPaths, on_event: EventCallback
) -> None:
    if sink.frame_count:
        hint = "" if plan.options.preview else "; continue with --resume"
        saved_path = files.path if files.is_directory else files.partial
        on_event(Note(f"{_describe_frames(sink.frame_count, plan)} are in {saved_path}{hint}"))
    elif (files.resume_directory / STATE_FILE).exists():
        on_event(Note(f"the work so far is in {files.resume_directory}; continue with --resume"))


def _render_video(
    plan: ExecutionPlan,
    workspace: VideoWorkspace | None,
    output: OutputTarget,
    *,
    executor: Executor,
    on_event: EventCallback,
    has_sheet: bool,
    resume: bool,
    use_segment_cache: bool,
) -> tuple[dict[str, Any], VideoSink]:
    """Return the result's JSON row, and the sink that holds the contact sheet."""

    def get_fingerprint(cached_plan: ExecutionPlan) -> str | None:
        return get_environment_fingerprint(cached_plan, executor) if use_segment_cache else None

    weights_digest = hash_weights(plan)
    # A storyboard's shots are cached instead of its joined frames.
    environment_fingerprint = None if plan.shots else get_fingerprint(plan)
    sink = _create_sink(plan, workspace, output, has_sheet, environment_fingerprint, on_event)
    resume_store, is_resumable = sink.resume_store, not plan.options.preview

    def receive_event(event: Event) -> None:
        # The engine emits `PromptsResolved` when the job leaves the queue, just before it opens the
        # models.
        if isinstance(event, PromptsResolved) and hash_weights(plan) != weights_digest:
            raise _WeightsChangedError("a model file keeps changing; run the job again later")
        sink(event)

    with ExitStack() as stack:
        if resume and workspace:
            plan = _restore_work(plan, sink, workspace.files, on_event)
        plan, cached_count = attach_segment_cache(
            plan,
            sink,
            stack,
            environment_fingerprint=environment_fingerprint,
            weights_digest=weights_digest,
        )
        if cached_count:
            on_event(Note(f"reusing {_describe_frames(cached_count, plan)} from an earlier render"))
        try:
            if plan.shots:
                directory = resume_store.directory if resume_store and is_resumable else None
                StoryboardRunner(
                    plan, executor, receive_event, directory, get_fingerprint
                ).run_shots()
            else:
                select_scene_executor(plan, executor).run_plan(plan, receive_event)
            with measure_stage("saving"):
                sink.finish_video()
            path = _publish_video(workspace, sink, output, on_event) if workspace else output.path
        except BaseException:
            with suppress(KgenError, OSError):
                sink.close()
            if workspace:
                has_work = bool(resume_store and resume_store.has_work)
                workspace.close_after_failure(
                    has_work=has_work and (is_resumable or workspace.files.is_directory)
                )
                _report_saved_work(plan, sink, workspace.files, on_event)
            raise
    if workspace:
        remove_shot_directories(workspace.files.resume_directory)
        workspace.remove_state()
    row = describe_video(plan, path) | {"frames": sink.frame_count}
    if plan.resume:
        row["resumed"] = True  # `seconds` then covers only the remaining work
    return row, sink


def execute_video_plan(
    plan: ExecutionPlan,
    files: VideoPaths | None,
    output: OutputTarget,
    sheet: Path | None,
    resume: bool,
    executor: Executor,
    on_event: EventCallback,
    use_segment_cache: bool = True,
) -> None:
    start_time = time.monotonic()
    with lock_workspace(files, output, resume) if files else convert_closed_pipe() as workspace:
        check_outputs(plan.job, workspace.files if workspace else None, output, sheet)
        if workspace:
            workspace.prepare_files(plan.video_spec.frame_count, resume)
            if not resume:
                remove_shot_directories(workspace.files.resume_directory)
        for attempt in range(1, MAX_ATTEMPTS + 1):
            with suppress(_WeightsChangedError) if attempt < MAX_ATTEMPTS else nullcontext():
                row, sink = _render_video(
                    plan,
                    workspace,
                    output,
                    executor=executor,
                    on_event=on_event,
                    has_sheet=bool(sheet),
                    resume=resume,
                    use_segment_cache=use_segment_cache,
                )
                break
            on_event(Note("a model file changed while this job waited, so it starts again"))

    if sheet and sink.sheet:
        row["sheet"] = str(
            write_file(sheet, encode_image(sink.sheet.image, sheet.suffix), output.force)
        )
    on_event(Result(row | {"seconds": round(time.monotonic() - start_time, 3)}))

"""Run one job from start to finish, for the command line and for `kgen.api`."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kgen.errors import InputError, KgenError
from kgen.recipes.jobs import Job
from kgen.recipes.prompts.resolution import resolve_prompts
from kgen.recipes.prompts.wildcard_expansion import expand_job_wildcards
from kgen.runtime.executor import Executor
from kgen.runtime.memory_check import ResourceReporter
from kgen.runtime.profiling import profile_results
from kgen.storage.image_sink import ImageSink, ImageTarget, resolve_image_targets
from kgen.storage.metadata import describe_job
from kgen.storage.paths import OutputTarget, create_slug
from kgen.storage.templates import get_job_fields, parse_output_template
from kgen.tasks.base import ExecutionPlan, PlanOptions
from kgen.tasks.events import EventCallback, Note, Result
from kgen.tasks.planning import generate_random_seed
from kgen.tasks.registry import TASKS


@dataclass(frozen=True)
class RunOptions:
    """The options of a run that are not part of its jobs."""

    output: OutputTarget
    safe: bool = False
    dry_run: bool = False
    batch_size: int = 1
    profile: bool = False
    update: bool = False  # Whether a batch regenerates its stale results.
    sheet: Path | None = None  # The contact sheet of a video or a batch.
    # The remaining options apply only to videos.
    preview: bool = False
    parallax: bool = False
    scene: int | None = None  # The only scene to render, counted from 1.
    resume: bool = False
    use_segment_cache: bool = True
    # The default file name's stem. If None, it is derived from the prompt.
    stem: str | None = None


def plan_job(job: Job, options: RunOptions, on_event: EventCallback) -> ExecutionPlan[Any]:
    plan_options = PlanOptions(
        safe=options.safe,
        preview=options.preview or options.parallax,
        parallax=options.parallax,
        scene=options.scene,
    )
    plan = TASKS[job.task].create_plan(job, plan_options, on_event)
    if (expanded_job := expand_job_wildcards(plan.job)) is plan.job:
        return plan
    if job.produces_video or len(plan.image_spec.seeds) == 1:
        return replace(plan, job=expanded_job)
    resolved_prompts = [
        resolve_prompts(plan.job.with_single_seed(seed), options.safe)
        for seed in plan.image_spec.seeds
    ]
    if len({tags for _, tags in resolved_prompts}) > 1:
        raise InputError(
            "the wildcards choose between LoRAs or embeddings, but one command has one set; use "
            "`kgen batch`"
        )
    return replace(plan, prompts=[prompts for (prompts,), _ in resolved_prompts])


def run_job(job: Job, options: RunOptions, executor: Executor, on_event: EventCallback) -> None:
    with profile_results(on_event, options.profile and not options.dry_run) as on_event:
        if job.produces_video:
            _run_video_job(job, options, executor, on_event)
        else:
            _run_image_job(job, options, executor, on_event)


def _report_seed(
    job: Job, plan: ExecutionPlan[Any], is_recorded: bool, on_event: EventCallback
) -> None:
    if job.seed is None and plan.job.seed is not None and not is_recorded:
        on_event(Note(f"the seed is {plan.job.seed}"))


def execute_image_plan(
    plan: ExecutionPlan[Any],
    targets: list[ImageTarget],
    executor: Executor,
    on_event: EventCallback,
) -> ImageSink:
    """Execute an image plan. The caller must `finish` the sink, which may still be saving."""
    sink = ImageSink(plan, targets, on_event)
    try:
        executor.run_plan(plan, sink)
    except BaseException:
        with suppress(KgenError, OSError):
            sink.close()
        raise
    return sink


def _run_image_job(
    job: Job, options: RunOptions, executor: Executor, on_event: EventCallback
) -> None:
    plan = plan_job(job, options, on_event)
    plan = replace(plan, output_spec=plan.image_spec._replace(batch_size=options.batch_size))
    targets = resolve_image_targets(plan, options.output)
    if options.dry_run:
        ResourceReporter(executor.runtime_config, on_event).report_plan(plan)
        for target in targets:
            on_event(Result({"path": str(target.path), **describe_job(target.job)}))
    else:
        execute_image_plan(plan, targets, executor, on_event).finish()
        _report_seed(job, plan, options.output.metadata, on_event)


def _render_video_template(
    job: Job, options: RunOptions, default_suffix: str
) -> tuple[Job, OutputTarget]:
    """Return the output with its template rendered, and the job with any seed that this needed."""
    output, template = parse_output_template(options.output)
    if not template:
        return job, output
    if job.seed is None and job.has_field("seed"):
        seeded_job = job.with_single_seed(generate_random_seed())
        has_wildcards = expand_job_wildcards(seeded_job) is not seeded_job
        if "seed" in template.fields or (has_wildcards and "prompt" in template.fields):
            if options.resume:
                raise InputError(
                    f"-o {template.text} depends on the seed, so --resume needs --seed"
                )
            job = seeded_job
    fields = get_job_fields(expand_job_wildcards(job)) | {"index": 1}
    target = template.render_path(fields, default_suffix)
    return job, replace(output, target=target, is_literal=True)


def _run_video_job(
    job: Job, options: RunOptions, executor: Executor, on_event: EventCallback
) -> None:
    # These would add a fifth to the time of an image command that uses the worker.
    from kgen.media.video_writer import AUDIO_SUFFIXES
    from kgen.runtime.video_runner import (
        check_outputs,
        describe_video,
        execute_video_plan,
        get_codec,
        with_saved_seed,
    )
    from kgen.storage.video_paths import get_default_suffix, resolve_video_paths

    default_suffix = get_default_suffix(get_codec(job), job.requires_alpha)
    seeded_job, output = _render_video_template(job, options, default_suffix)
    resume = options.resume
    if options.preview and options.parallax:
        raise InputError("--preview and --parallax move the camera differently; choose one")
    preview_kind = "parallax" if options.parallax else "preview" if options.preview else None
    if preview_kind and resume:
        raise InputError(f"a preview cannot be resumed; choose --{preview_kind} or --resume")
    stem = options.stem or create_slug(job.title)
    if options.scene:
        stem += f"-scene-{options.scene}"
    if preview_kind:
        stem += f"-{preview_kind}"
    files = resolve_video_paths(
        output, stem, resume, codec=get_codec(job), default_suffix=default_suffix
    )
    check_outputs(job, files, output, options.sheet)
    if options.dry_run:
        plan = plan_job(seeded_job, options, on_event)
        ResourceReporter(executor.runtime_config, on_event).report_plan(plan)
        if (rows := TASKS[job.task].describe_frames(plan)) is None:
            rows = [
                describe_video(plan, files.path if files else output.path) | describe_job(plan.job)
            ]
        for row in rows:
            on_event(Result(row))
        return
    plan = plan_job(with_saved_seed(seeded_job, files) if resume else seeded_job, options, on_event)
    execute_video_plan(
        plan, files, output, options.sheet, resume, executor, on_event, options.use_segment_cache
    )
    is_editable = options.scene or TASKS[job.task].get_segments(plan)
    if job.seed is None and not preview_kind and is_editable:
        seed = plan.job.seed
        on_event(
            Note(f"the seed is {seed}; to edit this video, add `seed: {seed}` or --seed {seed}")
        )
        return
    # A directory of frames or a GIF has metadata too, but often goes to a tool that drops it.
    has_container_metadata = files is not None and files.path.suffix.lower() in AUDIO_SUFFIXES
    _report_seed(job, plan, output.metadata and has_container_metadata, on_event)

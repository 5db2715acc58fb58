"""Runs `kgen train`. torch is imported only after the inputs are validated and downloaded."""

from contextlib import nullcontext, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from kgen.core.atomic import convert_write_errors
from kgen.core.types import parse_path
from kgen.errors import InputError, KgenError
from kgen.models.checkpoints.checkpoint import download_model
from kgen.recipes.jobs import Job
from kgen.recipes.merge import format_flag_location
from kgen.recipes.runtime import RuntimeConfig
from kgen.runtime.downloads import create_download_callback
from kgen.runtime.executor import Executor
from kgen.runtime.runner import RunOptions, plan_job, run_job
from kgen.storage.paths import OutputTarget, get_numbered_paths
from kgen.tasks.events import Event, EventCallback, Note, Progress, Result
from kgen.tasks.registry import parse_job
from kgen.train.distributed import ProcessGroup
from kgen.train.plan import TrainingPlan, TrainingSettings, plan_training
from kgen.train.run_directory import TrainingRunDirectory


def _build_preview_jobs(training_plan: TrainingPlan, lora_path: Path | None) -> list[Job]:
    """Build regular `txt2img` jobs, so a preview matches what the saved LoRA file generates."""
    settings = training_plan.settings
    resolution = training_plan.resolution[-1]
    keys = {"task": "txt2img", "model": training_plan.model.name, "vae": settings.vae}
    flags = keys | {"seed": settings.seed, "size": f"{resolution}x{resolution}", "translate": False}
    flags |= {"lora": [f"{lora_path.absolute()}:1"] if lora_path else None}
    flags = {key: value for key, value in flags.items() if value is not None}
    prompts: list[dict[str, object]] = [
        {"prompt": training_plan.apply_trigger(prompt)} for prompt in settings.preview
    ]
    default_prompt = {
        "prompt": training_plan.examples[0].caption_lines[0] or "a picture",
        "literal": True,
    }
    return [
        parse_job({}, Path(), flags | prompt, format_flag_location)
        for prompt in prompts or [default_prompt]
    ]


def _generate_previews(
    jobs: list[Job],
    run_directory: TrainingRunDirectory,
    first_path: Path,
    options: RunOptions,
    runtime_config: RuntimeConfig,
    on_event: EventCallback,
) -> None:
    """Run the preview `jobs`. A failed preview is reported and does not abort training."""

    def forward_progress(event: Event) -> None:
        if isinstance(event, Progress):
            on_event(event._replace(label="Previewing"))

    executor = Executor(runtime_config, keep_warm=0, is_persistent=len(jobs) > 1)
    for job, path in zip(jobs, get_numbered_paths(first_path, len(jobs)), strict=True):
        try:
            with (
                convert_write_errors(path),
                TemporaryDirectory(prefix="kgen-preview-") as directory,
            ):
                image_path = Path(directory, "preview.png")
                output = OutputTarget(str(image_path), metadata=options.output.metadata)
                run_job(job, RunOptions(output, options.safe), executor, forward_progress)
                on_event(
                    Note(f"preview: {run_directory.write_preview(path, image_path.read_bytes())}")
                )
        except KgenError as error:
            on_event(Note(f"no preview: {error}"))
    executor.release_models()


def _check_output_is_not_input(path: Path, training_plan: TrainingPlan) -> None:
    for source in training_plan.model.source.location, training_plan.settings.vae:
        with suppress(OSError):
            if source and path.samefile(parse_path(source)):
                raise InputError(f"-o {path} is an input of this run; choose another name")


def run_training(
    dataset_path: Path,
    settings: TrainingSettings,
    options: RunOptions,
    runtime_config: RuntimeConfig,
    on_event: EventCallback,
) -> None:
    run_directory = TrainingRunDirectory.from_output(options.output)
    process_group = ProcessGroup.from_environment()
    on_event = on_event if process_group.is_main_process else lambda _: None
    training_plan = plan_training(
        dataset_path,
        settings,
        process_group,
        run_format=run_directory.read_run_format(options.resume),
    )
    if settings.previews:
        # Plan the previews now, so that an invalid prompt fails before training starts.
        for job in _build_preview_jobs(training_plan, None):
            plan_job(job, RunOptions(OutputTarget(), options.safe), lambda _: None)
    _check_output_is_not_input(run_directory.lora_path, training_plan)
    if process_group.is_main_process:
        run_directory.check_outputs(options.resume)
    for note in training_plan.notes:
        on_event(Note(note))
    if options.dry_run:
        on_event(Result({"path": str(run_directory.lora_path), **training_plan.to_dict()}))
        return
    if options.resume and not run_directory.state_path.exists():
        on_event(
            Note(
                f"{run_directory.lora_path} has no saved state, "
                "so training starts from the first step"
            )
        )
    checkpoint = download_model(
        training_plan.model, create_download_callback(on_event), settings.vae
    )
    with (
        run_directory.lock_run(training_plan, checkpoint, options.resume)
        if process_group.is_main_process
        else nullcontext()
    ):
        from kgen.train.trainer import Trainer

        trainer = Trainer(
            training_plan,
            checkpoint,
            runtime_config,
            run_directory=run_directory,
            process_group=process_group,
            on_event=on_event,
        )
        if process_group.is_main_process:
            run_directory.clear_previews()
        # The default prompt is a caption, which a preview's metadata would disclose.
        has_metadata = bool(settings.preview or settings.keep_captions)
        preview_options = RunOptions(OutputTarget(metadata=has_metadata), options.safe)
        for lora_bytes in trainer.train_segments():
            if not process_group.is_main_process:
                continue
            snapshot_path = run_directory.get_snapshot_path(
                trainer.completed_steps, training_plan.steps
            )
            if trainer.completed_steps < training_plan.steps:
                path = run_directory.write_preview(snapshot_path, lora_bytes)
            else:
                path = run_directory.write_lora(lora_bytes)
                on_event(
                    Result({"path": str(path), **training_plan.to_dict(), "loss": trainer.loss})
                )
            if settings.previews:
                jobs = _build_preview_jobs(training_plan, path)
                first_path = snapshot_path.with_suffix(".png")
                _generate_previews(
                    jobs,
                    run_directory,
                    first_path,
                    options=preview_options,
                    runtime_config=trainer.runtime_config,
                    on_event=on_event,
                )
        run_directory.clear_resume_files()

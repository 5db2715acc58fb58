"""Tests that no command deletes or modifies a foreign file, even with concurrent processes."""

import io
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from kgen.cli.main import run_command
from kgen.models.catalog import BUILT_IN_DIRECTORY
from kgen.runtime import runner
from kgen.runtime.executor import Executor
from kgen.storage.fingerprints import hash_job_sources
from kgen.storage.replay import read_metadata
from kgen.storage.video_workspace import VideoWorkspace
from kgen.tasks.registry import parse_job
from tests.animate.test_animate_command import read_png_frames
from tests.batch.support import BATCH_COMMAND, FakeExecutor, get_generated_paths
from tests.core.test_disk_cache import create_parent_directories, read_files
from tests.model_files import create_lora_layers, write_lora
from tests.storage.test_written_by_0_4_0 import extract_fixture
from tests.support import ROOT, get_max_pixel_difference, read_video_frames, write_rows

SMALL_JOB_FLAGS = "-m mini --steps 2 --size 16x16"
TXT2VID_COMMAND = f"txt2vid sea {SMALL_JOB_FLAGS} --frames 3"


@pytest.fixture
def fake_engine(monkeypatch):
    engine = FakeExecutor()
    monkeypatch.setattr(Executor, "run_plan", engine.run)
    return engine


def write_frames(directory, frame_count):
    Path(directory).mkdir(exist_ok=True)
    for index in range(frame_count):
        Image.new("RGB", (16, 16), (index, 0, 0)).save(f"{directory}/frame_{index:06}.png")


@pytest.mark.parametrize(
    "command",
    [
        f"{TXT2VID_COMMAND} -o a.webp --sheet a.webp",
        f"{TXT2VID_COMMAND} -o a.webp --sheet frames/../a.partial.webp",
        f"{TXT2VID_COMMAND} -o new/ --sheet new/frame_000001.png",
        "img2vid photo.png sea -m mini --sheet photo.png",
        "img2vid link.png sea -m mini --sheet photo.png --dry-run",
        "vid2vid frames sea -m mini --sheet frames/frame_000001.png",
        "vid2vid frames sea -m mini -o frames/",
        "vid2vid a.mp4.resume sea -m mini -o a.mp4",
        "img2img photo.png sea -m mini -o photo.png",
        "batch rows.jsonl -m mini",
    ],
)
def test_force_replaces_no_input_and_no_other_output(kgen, photo, command):
    for directory in ("frames", "a.mp4.resume"):
        write_frames(directory, 2)
    Path("link.png").symlink_to("photo.png")
    write_rows({"task": "img2img", "image": "link.png", "prompt": "a", "output": "photo.png"})
    original_files = read_files()
    error = kgen(f"{command} --force", code=2).err
    assert "is what this job reads" in error or "would overwrite the video" in error
    assert read_files() == original_files


@pytest.mark.parametrize("output", ["frames/", "a.y4m"])
def test_a_result_that_appears_during_planning_is_kept(kgen, fake_engine, monkeypatch, output):
    plan = runner.plan_job
    expected = {}

    def finish_other_run(*arguments):
        monkeypatch.setattr(runner, "plan_job", plan)
        assert run_command(shlex.split(f"{TXT2VID_COMMAND} -s 1 -o {output}")) == 0
        expected.update(read_files())
        return plan(*arguments)

    monkeypatch.setattr(runner, "plan_job", finish_other_run)
    assert "add --force" in kgen(f"{TXT2VID_COMMAND} -s 2 -o {output}", code=2).err
    assert expected
    assert read_files() == expected


def test_force_removes_only_owned_surplus_frames(kgen, fake_engine):
    kgen(f"{TXT2VID_COMMAND} --frames 6 -o frames/")
    Path("frames/frame_000005.png").write_bytes(b"edited")
    assert (
        "frame_000005.png was modified"
        in kgen(f"{TXT2VID_COMMAND} --frames 5 -o frames/ --force", code=2).err
    )
    assert "kept frames/frame_000005.png" in kgen(f"{TXT2VID_COMMAND} -o frames/ --force").err
    assert sorted(path.stem[-1] for path in Path("frames").glob("*.png")) == list("0125")


def test_force_removes_the_surplus_frames_of_0_4_0(kgen, fake_engine):
    extract_fixture("animate")
    kgen(f"{TXT2VID_COMMAND} -o expected/ --force")
    assert len(read_png_frames("expected")) == 3


def test_a_forced_render_over_foreign_frames_can_be_resumed(kgen, fake_engine):
    write_frames("frames", 3)
    fake_engine.interrupt_after(1)
    kgen(f"{TXT2VID_COMMAND} -s 1 -o frames/ --force", code=130)
    kgen(f"{TXT2VID_COMMAND} -s 1 -o frames/ --resume")
    kgen(f"{TXT2VID_COMMAND} -s 1 -o expected/")
    assert get_max_pixel_difference(read_png_frames("frames"), read_png_frames("expected")) == 0


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_replaced_partial_video_is_kept(kgen, fake_engine, monkeypatch, is_killed):
    if is_killed:
        monkeypatch.setattr(VideoWorkspace, "close_after_failure", lambda *_, **__: None)
    fake_engine.interrupt_after(2)
    kgen(f"{TXT2VID_COMMAND} -o a.mp4", code=130)
    partial_path = Path("a.partial.mp4")
    original = partial_path.read_bytes()
    partial_path.write_bytes(b"user")
    Path("a.mp4.resume/notes.txt").write_bytes(b"user")
    for flag in ("--resume", "--force"):
        assert (
            "a.partial.mp4 was modified" in kgen(f"{TXT2VID_COMMAND} -o a.mp4 {flag}", code=2).err
        )
    partial_path.write_bytes(original)
    kgen(f"{TXT2VID_COMMAND} -o a.mp4 --resume")
    assert read_files().keys() == {Path("a.mp4"), Path("a.mp4.resume/notes.txt")}
    assert "no unfinished render" in kgen(f"{TXT2VID_COMMAND} -o a.mp4 --resume", code=2).err


def test_batch_files_with_the_same_name_do_not_update_each_others_results(kgen, fake_engine):
    for path in create_parent_directories(["project/A/rows.jsonl", "project/B/rows.jsonl"]):
        write_rows({"prompt": path.parent.name, "output": "a.png"}, path=path)

    def run_batch(name, project, flags="", code=0):
        command = BATCH_COMMAND.replace("rows", f"{project}/{name}/rows")
        return kgen(f"{command} -o {project}/out/ {flags}", code=code)

    run_batch("A", "project")
    assert "--update" not in run_batch("B", "project", code=2).err
    run_batch("B", "project", "--update", code=2)
    shutil.move("project", "moved")
    assert get_generated_paths(run_batch("A", "moved", "--steps 2 --update")) == ["moved/out/a.png"]
    assert b"moved" not in Path("moved/out/.kgen-batch").read_bytes()


def test_piped_batches_are_identified_by_their_rows(kgen, fake_engine, monkeypatch):
    def run_batch(prompt, flags="", code=0):
        row = json.dumps({"prompt": prompt, "output": "a.png"}).encode()
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(row)))
        return kgen(f"{BATCH_COMMAND.replace('rows.jsonl', '-')} {flags}", code=code)

    run_batch("a lake")
    assert "--update" not in run_batch("hills", "--update", code=2).err
    assert get_generated_paths(run_batch("a lake", "--steps 2 --update")) == ["a.png"]


def overwrite_preserving_mtime(path, content):
    """Write `content` to `path` without changing its size or mtime, as `cp -p` can."""
    original_stat = path.stat()
    assert len(content) == original_stat.st_size
    while path.stat().st_ctime_ns == original_stat.st_ctime_ns:
        path.write_bytes(content)
        os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))


@pytest.mark.parametrize("is_edited_during_run", [False, True])
def test_update_keeps_an_edited_result(kgen, fake_engine, is_edited_during_run):
    write_rows({"prompt": "a", "output": "a.png"})
    kgen(BATCH_COMMAND)
    path = Path("a.png")
    edited = path.read_bytes()[::-1]
    if is_edited_during_run:
        fake_engine.before_each = lambda: overwrite_preserving_mtime(path, edited)
    else:
        overwrite_preserving_mtime(path, edited)
    kgen(f"{BATCH_COMMAND} --steps 2 --update", code=1 if is_edited_during_run else 2)
    assert path.read_bytes() == edited


def test_a_row_fails_if_its_input_changes_after_the_batch_starts(kgen, fake_engine, photo):
    write_rows({"prompt": "a"}, {"task": "img2img", "image": "photo.png", "prompt": "b"})
    fake_engine.before_each = lambda: photo.rotate(180).save("photo.png")
    assert "changed after the batch started" in kgen(f"{BATCH_COMMAND} --steps 2", code=1).err


def test_an_input_directory_is_identified_by_its_frames_only(kgen, fake_engine):
    write_frames("frames", 3)
    write_rows({"task": "vid2vid", "video": "frames", "prompt": "a"})
    command = f"{BATCH_COMMAND} --steps 2 -o frames/"
    assert len(get_generated_paths(kgen(command))) == 1
    Path("frames/notes.txt").write_text("user")
    assert get_generated_paths(kgen(command)) == []
    write_frames("frames", 4)
    assert len(get_generated_paths(kgen(command))) == 1


@pytest.fixture
def lora_contents():
    """Return the bytes of two LoRAs of equal size, and save the first as ink.safetensors."""
    path = Path("ink.safetensors")
    contents = []
    for seed in (1, 0):
        write_lora(create_lora_layers(BUILT_IN_DIRECTORY, seed=seed), path, "peft")
        contents.insert(0, path.read_bytes())
    return contents


def test_the_worker_reloads_a_lora_of_equal_size_and_mtime(kgen, in_process_worker, lora_contents):
    command = f"txt2img lake {SMALL_JOB_FLAGS} -s 1 --lora ink.safetensors"
    first_image = kgen(command).image
    overwrite_preserving_mtime(Path("ink.safetensors"), lora_contents[1])
    expected = kgen(f"{command} --keep-warm 0").image
    assert get_max_pixel_difference(kgen(command).image, expected) == 0
    assert get_max_pixel_difference(first_image, expected) > 0


def test_a_lora_replaced_in_the_queue_is_recorded_as_loaded(kgen, lora_contents, monkeypatch):
    Path("r.yaml").write_text("scenes: [{prompt: hills, seconds: 0.125}]")
    lora = Path("ink.safetensors")
    original_run = Executor.run_plan
    flags = f"{SMALL_JOB_FLAGS} -s 1 --lora ink.safetensors"
    command = f"animate r.yaml {flags} --depth flat"

    def run_with_replaced_lora(command_line):
        def replace_and_run(*arguments):
            lora.write_bytes(lora_contents[1])
            original_run(*arguments)

        lora.write_bytes(lora_contents[0])
        with monkeypatch.context() as patched:
            patched.setattr(Executor, "run_plan", replace_and_run)
            kgen(command_line)

    run_with_replaced_lora(f"txt2img lake {flags} -o a.png")
    run_with_replaced_lora(f"{command} -o raced/")
    expected = hash_job_sources(parse_job({"prompt": "a", "lora": lora.name}, Path(), {}, str))
    assert (
        read_metadata(Path("a.png"))["sources"]
        == read_metadata(Path("raced"))["sources"]
        == expected
    )
    assert "reusing 3 of 3" in kgen(f"{command} -o second/").err
    lora.write_bytes(lora_contents[0])
    assert "reusing" not in kgen(f"{command} -o first/").err
    assert get_max_pixel_difference(read_png_frames("first"), read_png_frames("raced")) > 0


# The script forks before torch is imported. Each process renders a distinct gray level.
RACE_SCRIPT = """
import multiprocessing, sys
from PIL import Image
from kgen.cli.exit_codes import run_and_get_exit_code
from kgen.runtime.executor import Executor
from kgen.tasks.events import ImageGenerated, PromptsResolved

context = multiprocessing.get_context("fork")
barrier = context.Barrier(20, timeout=120)

def render_frames(self, plan, on_event):
    on_event(PromptsResolved(plan.prompts))
    barrier.wait()  # All 20 processes render concurrently.
    for index in range(plan.video_spec.frame_count if plan.job.produces_video else 1):
        on_event(ImageGenerated(index, Image.new("RGB", (16, 16), (color,) * 3)))

def run_command(index):
    global color
    color = 10 * index
    barrier.wait()
    sys.exit(run_and_get_exit_code(sys.argv[1:]))

Executor.run_plan = render_frames
assert run_and_get_exit_code([*sys.argv[1:], "--dry-run"]) == 0  # Import before forking.
processes = [context.Process(target=run_command, args=(index,)) for index in range(20)]
for process in processes:
    process.start()
for process in processes:
    process.join()
sys.exit(any(process.exitcode for process in processes))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="requires the fork start method")
@pytest.mark.parametrize(
    ("command", "frame_count"), [(f"txt2img sea {SMALL_JOB_FLAGS}", 1), (TXT2VID_COMMAND, 3)]
)
def test_twenty_processes_with_one_default_name_give_twenty_results(command, frame_count):
    arguments = [sys.executable, "-c", RACE_SCRIPT, *command.split(), "-s", "1"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    completed_process = subprocess.run(
        arguments, capture_output=True, text=True, env=environment, timeout=300
    )
    assert completed_process.returncode == 0, completed_process.stderr
    paths = sorted(Path().iterdir())
    assert sorted(map(Path, completed_process.stdout.splitlines()[1:])) == paths
    results = [
        [Image.open(path)] if path.suffix == ".png" else read_video_frames(path) for path in paths
    ]
    assert all(len(frames) == frame_count for frames in results)
    colors = [
        get_max_pixel_difference(frames, [Image.new("RGB", (16, 16))] * frame_count)
        for frames in results
    ]
    assert sorted(round(color / 10) for color in colors) == list(range(20))

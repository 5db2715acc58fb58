"""Property test: a user's file changes only if it is an explicit output of a --force command."""

import fnmatch
import random
import shlex
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from kgen.cli.main import run_command
from kgen.models.checkpoints import digests
from kgen.runtime.executor import Executor
from tests.batch.support import VIDEO_ROW, FakeExecutor
from tests.core.test_disk_cache import ENTRY_NAMES
from tests.support import write_rows

SMALL_JOB_FLAGS = "-m mini --steps 2 --size 16x16 -s 1"
ANIMATE_COMMAND = f"animate ../recipe.yaml {SMALL_JOB_FLAGS} --depth flat"
FIRST_FRAMES_PATTERN = "frame_00000[0-2].png"
STUDY_RESULTS_PATTERN = "study/results/a-lake-*.png"
TRAIN_COMMAND = (
    "train ../photos -m mini --resolution 64 --rank 1 --layers attention --steps 1 --previews 0"
)
# Maps each command to the glob patterns of its explicit outputs. Inputs are outside the working
# directory.
OUTPUT_PATTERNS_BY_COMMAND = {
    "cache clear": [],
    f"txt2img lake {SMALL_JOB_FLAGS}": [],
    f"txt2img lake {SMALL_JOB_FLAGS} --count 2 -o out/": [],
    f"txt2img lake {SMALL_JOB_FLAGS} -o out/a.png": ["out/a.png"],
    ANIMATE_COMMAND: [],
    f"{ANIMATE_COMMAND} -o out/a.y4m --sheet sheet.png": ["out/a.y4m", "sheet.png"],
    f"{ANIMATE_COMMAND} -o frames/": [f"frames/{FIRST_FRAMES_PATTERN}"],
    f"{ANIMATE_COMMAND} --fps 48 -o frames/": ["frames/frame_00000[0-5].png"],
    f"batch ../rows.jsonl {SMALL_JOB_FLAGS} -o out/": [
        "out/a.png",
        "out/a-lake-*.png",
        f"out/f/{FIRST_FRAMES_PATTERN}",
    ],
    f"compare ../prompts.txt {SMALL_JOB_FLAGS} --vary guidance=2,3 -o study/": [
        STUDY_RESULTS_PATTERN
    ],
    f"compare ../prompts.txt {SMALL_JOB_FLAGS} --vary guidance=2,4,5 -o study/": [
        STUDY_RESULTS_PATTERN
    ],
    "curate ../photos --only duplicates -o good/": [],
    f"{TRAIN_COMMAND} -o look.safetensors": ["look.safetensors"],
}
FLAGS_BY_COMMAND = {
    "cache": [""],
    "txt2img": ["", "--force"],
    "animate": ["", "--force", "--force", "--resume"],
    "batch": ["", "--force", "--update"],
    "compare": ["", "--force", "--update"],
    "curate": ["", "--force"],
    "train": ["--force"],
}
# kgen uses these names for temporary files, or for the outputs of other arguments.
LOOKALIKE_NAMES = [
    *ENTRY_NAMES,
    *(
        f"{directory}/{name}"
        for directory in ("recipe.mp4.resume", "out/a.y4m.resume", "frames/.resume")
        for name in ("lock", "state.json", "key-1.state", "sound.wav", "frame_000009.png")
    ),
    *("recipe.partial.mp4", "out/a.partial.y4m", "out/.a.y4m.lock", "out/a-1.png"),
    *("frames/frame_000003.png", "frames/frame_000009.png", "out/f/frame_000009.png"),
    *("study/sheet-2.png", f"study/previews/{'0' * 20}.jpg", "good/0.txt", "good/9.png"),
    *("look-previews/look-9.safetensors", "look.safetensors.resume/notes.txt"),
]


def list_visible_files():
    return {path for path in Path().rglob("*") if path.is_file() and not path.match(".kgen-*")}


def write_inputs(directory, seed):
    (directory / "photos").mkdir()
    for index, pixels in enumerate(np.random.default_rng(seed).integers(256, size=(2, 64, 64, 3))):
        Image.fromarray(pixels.astype(np.uint8)).save(directory / f"photos/{index}.png")
        (directory / f"photos/{index}.txt").write_text("a caption")
    (directory / "recipe.yaml").write_text("scenes: [{prompt: hills, seconds: 0.125}]")
    (directory / "prompts.txt").write_text("a lake")
    rows = {"prompt": "a lake"}, {"prompt": "b", "output": "a.png"}, VIDEO_ROW | {"output": "f/"}
    write_rows(*rows, path=directory / "rows.jsonl")


def write_random_user_files(rng, candidates, user_files):
    """Write user data to four random `candidates` paths and record it in `user_files`."""
    for path in rng.sample(sorted(candidates), 4):
        # Skip existing resume files, because --force replaces corrupt resume state.
        if not (".resume" in str(path) and path.exists()):
            path.parent.mkdir(parents=True, exist_ok=True)
            user_files[path] = b"user " + rng.randbytes(8)
            path.write_bytes(user_files[path])


@pytest.mark.parametrize("seed", range(2))
def test_force_replaces_only_explicit_outputs(home, monkeypatch, capfd, seed):
    rng = random.Random(seed)
    engine = FakeExecutor()
    write_inputs(home.parent, seed)
    monkeypatch.setattr(Executor, "run_plan", engine.run)
    monkeypatch.setattr(digests, "MIN_CACHED_BYTES", 0)
    monkeypatch.setattr(digests, "TIMESTAMP_RESOLUTION_SECONDS", 0)
    monkeypatch.setenv("KGEN_CACHE", ".")
    candidates = set(map(Path, LOOKALIKE_NAMES))
    user_files = {}
    succeeded = set()

    def run_and_check(command, flag):
        exit_code = run_command(shlex.split(f"{command} {flag}"))
        error = capfd.readouterr().err
        for path, content in list(user_files.items()):
            is_named = any(
                fnmatch.fnmatch(str(path), pattern)
                for pattern in OUTPUT_PATTERNS_BY_COMMAND[command]
            )
            # The file may also be replaced by a later --resume or --update.
            if is_named and flag == "--force":
                del user_files[path]
            else:
                is_unchanged = path.is_file() and path.read_bytes() == content
                assert is_unchanged, f"{command} {flag} changed {path}"
        return exit_code, error

    commands = [
        *OUTPUT_PATTERNS_BY_COMMAND,
        *(command for command in OUTPUT_PATTERNS_BY_COMMAND if not command.startswith("train")),
    ]
    rng.shuffle(commands)
    for command in commands:
        write_random_user_files(rng, candidates, user_files)
        monkeypatch.setenv("KGEN_CACHE_SIZE", rng.choice(["5GB", "3kB"]))
        flags = FLAGS_BY_COMMAND[command.split()[0]]
        engine.interrupt_after(rng.choice([-1, -1, 1, 2]))
        exit_code, error = run_and_check(command, rng.choice(flags))
        # Simulate a user who deletes the files in the error message and retries.
        for _ in range(3):
            if exit_code == 0:
                succeeded.add(command.split()[0])
                break
            for path in [path for path in user_files if f"{path} " in error]:
                path.unlink()
                del user_files[path]
            exit_code, error = run_and_check(command, rng.choice(flags))
        candidates |= list_visible_files()
    assert len(succeeded) >= len(FLAGS_BY_COMMAND) - 2 and len(user_files) > 20

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image
from skimage import data

from kgen.compare.study import read_study

SMALL_MODEL_FLAGS = "-m mini --size 32x32 -q"


def write_votes(get_choice, voter="a" * 20, time=0, path="votes.json", study_directory="study"):
    """Write a vote file. `get_choice(case, left_index, right_index)` returns left, right or tie."""
    study = read_study(Path(study_directory))
    votes = [
        {
            "left": case.cells[left].blind_id,
            "right": case.cells[right].blind_id,
            "question": question,
            "choice": get_choice(case, left, right),
            "time": time,
        }
        for case in study.cases
        for left in range(len(case.cells))
        for right in range(left)
        for question in ("prompt", "looks")
    ]
    vote_file = {"format": 1, "study": study.study_id, "voter": voter, "votes": votes}
    Path(path).write_text(json.dumps(vote_file))


@pytest.fixture
def eight_prompts(home):
    rows = [
        f"{landscape} {index},{landscape.title()}"
        for landscape in ("dunes", "sea")
        for index in range(4)
    ]
    Path("prompts.csv").write_text("\n".join(["Prompt,Category", *rows]))


@pytest.fixture(scope="session")
def copy_study(tmp_path_factory):
    """Run each `compare` command once in a session, and give later tests a copy of its files."""
    directories = {}

    def copy(kgen, command, write_inputs):
        if command in directories:
            shutil.copytree(directories[command], ".", dirs_exist_ok=True)
        else:
            write_inputs()
            kgen(command)
            directories[command] = shutil.copytree(".", tmp_path_factory.mktemp("study") / "work")
        return command

    return copy


@pytest.fixture
def image_study(kgen, copy_study):
    """Eight img2img pairs with a long prompt. Returns the command."""

    def write_inputs():
        Image.fromarray(data.coffee()).resize((128, 64)).save("photo.png")
        Path("prompt.txt").write_text("a calm lake under snowy mountains at dawn, " * 30)

    flags = "--task img2img --image photo.png --steps 1 --strength 1 --count 8 --vary guidance=1,9"
    return copy_study(kgen, f"compare prompt.txt {SMALL_MODEL_FLAGS} {flags}", write_inputs)


@pytest.fixture
def video_study(kgen, copy_study):
    """One pair of ProRes videos, from recipes with different prompts."""

    def write_inputs():
        for name, prompt in (("sea", "the sea"), ("dunes", "dunes")):
            Path(f"{name}.yaml").write_text(f"fps: 2\nscenes: [{{prompt: {prompt}, seconds: 1}}]")

    flags = "--steps 1 --codec prores --vary recipe=sea.yaml,dunes.yaml"
    return copy_study(kgen, f"compare sea.yaml {SMALL_MODEL_FLAGS} {flags}", write_inputs)

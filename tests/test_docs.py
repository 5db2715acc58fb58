import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import imageio_ffmpeg
import jsonschema
import pytest
import yaml
from PIL import Image

from docs.make_reference import render_pages
from kgen.recipes import examples as recipes
from kgen.recipes.animation import AnimationJob, Scene
from kgen.recipes.config import load_config
from tests.support import ROOT, read_video_frames

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def extract_examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


@pytest.mark.skipif(not shutil.which("jq"), reason="the examples need jq")
def test_the_shell_examples(home, monkeypatch, in_process_worker):
    tools = home.parent / "bin"
    tools.mkdir()
    (tools / "ffmpeg").symlink_to(imageio_ffmpeg.get_ffmpeg_exe())
    monkeypatch.setenv("PATH", f"{tools}:{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.setenv("KGEN_MODEL", "mini")
    (home.parent / "few-steps.yaml").write_text("models: {mini: {steps: 4, side: 64}}")
    monkeypatch.setenv("KGEN_CONFIG", str(home.parent / "few-steps.yaml"))
    script = "".join(extract_examples("shell.md", "sh") + extract_examples("batches.md", "sh"))
    subprocess.run(["bash", "-euo", "pipefail", "-c", script], check=True, timeout=600)
    exec(extract_examples("shell.md", "python")[0])
    assert len(list(home.glob("shots/*.png"))) == 3
    assert Image.open("wide.png").size == (128, 64)
    assert [len(read_video_frames(name)) for name in ("slides.mp4", "backwards.mp4")] == [3, 12]
    assert len(Path("seeds.tsv").read_text().splitlines()) == 2
    assert {path.stem for path in home.glob("out/*.png")} == {"hills", "wide", "large", "dunes"}
    assert Image.open("out/large.png").size == (256, 128) and Path("sheet.png").exists()
    assert Image.open("later.png").size == Image.open("night.png").size == (64, 64)


def test_the_recipe_example(kgen, photo):
    Path("a.yaml").write_text(extract_examples("recipes.md", "yaml")[0])
    photo.save("harbour.jpg")
    Path("theme.mp3").touch()
    assert len(kgen("animate a.yaml --dry-run --json").records) == 24 * 14


def test_the_generated_pages_are_current():
    for page, text in render_pages().items():
        assert page.read_text("utf-8") == text, "run python -m docs.make_reference"


def test_the_schema_has_every_key_and_takes_every_example(kgen):
    schema = json.loads(kgen("schema").out)
    assert schema["properties"].keys() == AnimationJob.model_fields.keys() - {"task"}
    assert schema["properties"]["scenes"]["items"]["properties"].keys() == Scene.model_fields.keys()
    for text in (*recipes.load_examples().values(), *extract_examples("recipes.md", "yaml")):
        jsonschema.validate(yaml.safe_load(text), schema)


@pytest.mark.parametrize(
    "mistake", ["fps: 500", "sede: 1", "strength: 35", "scenes: [{camera: {w: 1}}]", "scenes: []"]
)
def test_schema_rejects_invalid_recipes(kgen, mistake):
    recipe = {"scenes": [{"prompt": "a lake"}]} | yaml.safe_load(mistake)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(recipe, json.loads(kgen("schema").out))


def test_the_config_example(monkeypatch):
    Path("config.yaml").write_text(extract_examples("models.md", "yaml")[0])
    monkeypatch.setenv("KGEN_CONFIG", "config.yaml")
    assert load_config().model in load_config().models


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target, _, heading in re.findall(r"\]\((?!https:)([^)#]*)(#([^)]*))?\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        if heading:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings]

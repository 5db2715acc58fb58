"""Datasets as kohya, ai-toolkit and OneTrainer lay them out, and kohya's dataset.toml."""

import json
from pathlib import Path

import pytest
from PIL import Image

from kgen.errors import InputError
from kgen.media.datasets.dataset import read_dataset
from kgen.train.distributed import ProcessGroup
from kgen.train.plan import TrainingSettings, plan_training
from tests.media.test_dataset import read_captions, write_files


def get_skipped(source):
    return {entry.name: entry.reason for entry in read_dataset(source).skipped}


def plan_captions(source, **settings):
    plan = plan_training(source, TrainingSettings(model="mini", **settings), ProcessGroup())
    return plan, [example.caption_lines for example in plan.examples]


@pytest.mark.parametrize(
    ("name", "skipped_name", "reason"),
    [
        ("reg/1_dog/0.png", "reg/", "regularization"),
        ("project/Regularisation Images/0.png", "project/Regularisation Images/", "regulariz"),
        ("dog_reg/0.png", "dog_reg/", "regularization"),
        ("class/1_dog/0.png", "class/", "regularization"),
        ("model/sample/last_e000001_00.png", "model/sample/", "sample images"),
        ("run/sample/dog_000100_01_20240101120000_1.png", "run/sample/", "sample images"),
        ("dog/samples/1718000000000__000000250_0.jpg", "dog/samples/", "sample images"),
        ("run/samples/0 - a dog/2025-training-sample-0-0-0.jpg", "run/samples/", "sample images"),
        ("output/samples/grid.png", "output/samples/", "sample images"),
        ("img/_controls/barn.depth.jpg", "img/_controls/", "control images of ai-toolkit"),
        ("img/_latent_cache/barn_1.safetensors", "img/_latent_cache/", "cache of ai-toolkit"),
        ("masks/barn.png", "masks/", "masks or control images"),
        ("img/barn-masklabel1.png", "img/barn-masklabel1.png", "a mask for OneTrainer"),
        ("img/barn-CondLabel.png", "img/barn-CondLabel.png", "conditioning image for OneTrainer"),
        ("a-previews/a-100.png", "a-previews/a-100.png", "a preview"),
    ],
)
def test_other_trainers_files_are_skipped_and_reported(home, name, skipped_name, reason):
    write_files(home, {"img/barn.jpg": "", name: ""})
    assert list(read_captions(home)) == ["img/barn.jpg"]
    (skipped,) = read_dataset(home).skipped
    assert skipped.name == skipped_name and reason in skipped.reason


@pytest.mark.parametrize(
    "name",
    [
        "samples/wool.png",
        "masks/venetian.png",
        "class/1998.png",
        "10_reg smith/a.png",
        "regatta/a.png",
    ],
)
def test_a_similar_name_alone_excludes_nothing(home, name):
    assert read_captions(write_files(home, {"barn.jpg": "", name: ""})).keys() == {"barn.jpg", name}


def test_excluded_directory_is_read_as_dataset_root(home):
    write_files(home, {"reg/1_dog/0.png": ""})
    with pytest.raises(InputError, match="skipped reg/: regularization"):
        read_dataset(home)
    assert read_captions(home / "reg") == {"1_dog/0.png": ("dog", "folder", 1)}


def test_ai_toolkit_default_captions_and_placeholders(home):
    write_files(home, {"a.txt": "[name] at sea", "default.txt": "a [trigger] boat"})
    for name in "a.png", "b.png":
        Image.new("RGB", (8, 8)).save(name)
    assert plan_captions(home, trigger="ohwx")[1] == [["ohwx at sea"], ["a ohwx boat"]]
    assert get_skipped(home) == {}


@pytest.mark.parametrize(
    ("text", "mode", "expected"),
    [
        ("a barn\r\n\r\nx, snow\r\n", "random", ["x, a barn", "x, snow"]),
        ("```text\na barn\n,\n```", "random", ["x, a barn"]),
        ("a barn\nsnow", "first", ["x, a barn"]),
        ("a barn\nsnow", "join", ["x, a barn snow"]),
        ("barn,\nred,\nsnow", "random", ["x, barn, red, snow"]),
        ("barn, red,\nsnow,", "random", ["x, barn, red,", "x, snow,"]),
    ],
)
def test_caption_lines_are_alternatives(home, text, mode, expected):
    Image.new("RGB", (8, 8)).save("a.png")
    plan, lines = plan_captions(write_files(home, {"a.txt": text}), trigger="x", caption_lines=mode)
    assert lines == [expected]
    has_note = any("several lines" in note for note in plan.notes)
    assert has_note == (mode == "first" or len(expected) > 1)


CONFIG = r"""
[general]
caption_extension = '.tags'
shuffle_caption = true
num_repeats = 2

[[datasets]]
resolution = [64, 256]
batch_size = 3
caption_dropout_rate = 0.25

  [[datasets.subsets]]
  image_dir = '.\img\5_dog'
  class_tokens = 'ohwx dog'
  num_repeats = 7

  [[datasets.subsets]]
  image_dir = 'C:\Users\me\project\img\cat'
  caption_prefix = 'photo |||'
  caption_suffix = ', sky;;;cloud'
  keep_tokens_separator = '|||'
  secondary_separator = ';;;'
  flip_aug = true

  [[datasets.subsets]]
  image_dir = 'people'
  is_reg = true
"""


@pytest.fixture
def project(home):
    texts = {"img/5_dog/a.tags": "a dog\nasleep", "img/5_dog/b.txt": "b", "img/cat/c.tags": "cat"}
    write_files(home / "project", {"dataset.toml": CONFIG, "img/cat/old/e.png": "", **texts})
    write_files(home / "project", {"people/p.png": "", "img/unlisted/u.png": "", "notes.md": ""})
    for name in "5_dog/a", "5_dog/b", "cat/c":
        Image.new("RGB", (8, 8)).save(f"project/img/{name}.png")
    return Path("project")


@pytest.mark.parametrize("name", ["", "dataset.toml"])
def test_a_dataset_config_selects_images_repeats_and_captions(project, name):
    assert read_captions(project / name) == {
        "img/5_dog/a.png": ("a dog\nasleep", "sidecar", 7),
        "img/5_dog/b.png": ("ohwx dog", "folder", 7),
        "img/cat/c.png": ("photo, cat , sky,cloud", "sidecar", 2),
    }
    unlisted = "in no image_dir of the dataset config"
    assert get_skipped(project / name) == {
        "img/5_dog/b.txt": "caption_extension is .tags",
        "img/cat/old/": unlisted,
        "img/unlisted/": unlisted,
        "notes.md": unlisted,
        "people/": "regularization images, which kgen does not use",
    }


def test_dataset_config_settings_are_applied_or_reported(project, kgen):
    command = "train project/dataset.toml -m mini -o a.safetensors --dry-run --json"
    outcome = kgen(command)
    expected = {"resolution": [128], "batch_size": 3, "caption_dropout": 0.25}
    assert outcome.records[0].items() >= (expected | {"caption_lines": "first"}).items()
    assert "not used by kgen: flip_aug, shuffle_caption" in outcome.err
    assert r"image_dir C:\Users\me\project\img\cat does not exist; reading" in outcome.err

    second_dataset = "[[datasets]]\nresolution = 512\n[[datasets.subsets]]\nimage_dir = 'img/cat'"
    (project / "dataset.toml").write_text(CONFIG + second_dataset)
    outcome = kgen(f"{command} --batch-size 1")
    assert outcome.records[0].items() >= {"batch_size": 1, "pictures": 3}.items()
    assert "differ between subsets: resolution" in outcome.err
    assert "overridden by flags: batch_size" in outcome.err and "18 with repeats" in outcome.err


def test_a_curated_copy_keeps_the_repeats_and_captions_of_a_dataset_config(project, kgen):
    outcome = kgen("curate project/dataset.toml --only size --min-size 0 --no-page -o project/copy")
    assert "not used by `kgen curate`: batch_size, caption_dropout_rate, flip_aug" in outcome.err
    assert read_captions(project / "copy") == {
        "2_img-cat/c.png": ("photo, cat , sky,cloud", "sidecar", 2),
        "7_img-5_dog/a.png": ("a dog\nasleep", "sidecar", 7),
        "7_img-5_dog/b.png": ("ohwx dog", "sidecar", 7),
    }


def test_wildcards_and_a_metadata_file_outside_the_config_directory(home):
    metadata = {"/old/a.png": {"caption": "{red|blue} barn\n{{x}}", "tags": "snow"}, "b": {}}
    config = "[[datasets]]\n[[datasets.subsets]]\nimage_dir = '../data/set'\nenable_wildcard = true"
    write_files(home, {"data/set/a.png": "", "data/set/b.png": "", "data/set/c.png": ""})
    write_files(home / "config", {"my.toml": f"{config}\nmetadata_file = 'meta.json'"})
    write_files(home / "config", {"meta.json": json.dumps(metadata)})
    assert read_captions(home / "config") == {
        "set/a.png": ("red barn, snow\nblue barn, snow\n{x}, snow", "metadata", 1),
        "set/b.png": (None, None, 1),
    }
    assert get_skipped(home / "config") == {"set/c.png": "not listed in meta.json"}


@pytest.mark.parametrize(
    ("subset", "message"),
    [
        ('image_dir = "C:\\Users\\me"', "line 3.*single quotes"),
        ("image_dir =\xa0'.'", r"line 3.*\\xa0"),
        ("image_dir = 'gone'", "image_dir gone does not exist"),
        ("num_repeats = 2", "subset 1, image_dir: this key is required"),
        (
            "image_dir = '.'\nnum_repeats = 'ten'",
            "subset 1, num_repeats: should be a valid integer",
        ),
        ("image_dir = '.'\nresolution = [1, 2, 3]", "subset 1, resolution"),
        ("image_dir = '.'\nis_reg = true", "no usable images; skipped ./: regularization"),
        ("image_dir = '.'\nmetadata_file = 'a.png'", "a.png is not valid JSON"),
    ],
)
def test_invalid_dataset_config_is_rejected_with_reason(home, subset, message):
    write_files(
        home, {"a.png": "", "dataset.toml": f"[[datasets]]\n[[datasets.subsets]]\n{subset}\n"}
    )
    with pytest.raises(InputError, match=message):
        read_dataset(home)


def test_unrelated_toml_is_not_a_dataset_config(home):
    write_files(home, {"a.png": "", "lora.toml": "network_dim = 8"})
    assert list(get_skipped(home)) == ["lora.toml"]
    with pytest.raises(InputError, match=r"has no \[\[datasets.subsets]]"):
        read_dataset(home / "lora.toml")

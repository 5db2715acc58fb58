"""A config that omits a key gives the same result as one that states its class's default."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.checkpoints.random_controlnets import write_controlnet
from benchmarks.checkpoints.random_models import edit_config
from kgen.generate.image_ops import pil_to_tensor
from kgen.models.auxiliary.preprocess import Preprocessor, read_preprocessor_config
from kgen.models.catalog import BUILT_IN_DIRECTORY, MODELS, ModelSource
from kgen.models.checkpoints import configs
from kgen.models.checkpoints.checkpoint import download_model, find_model
from kgen.models.schedulers import DiffusionScheduler
from tests.class_defaults import build_defaults_table, get_class_defaults
from tests.models.test_kandinsky_video import weights  # noqa: F401
from tests.support import CPU, get_max_pixel_difference, read_video_frames
from tests.video_models import read_audio_samples, read_frame_directory

IMAGE_COMMAND = "img2img photo.png 'a lake' -s 3 --steps 2 --strength 1 --device cpu --size 64x64"
VIDEO_FLAGS = "'a lake' -s 3 --steps 2 --frames 5 --device cpu --size 32x32"


def get_stored_defaults(path):
    """Return the defaults of the class that diffusers or transformers would use for `path`."""
    config = json.loads(path.read_bytes())
    if "model_type" in config:
        return get_class_defaults(transformers.CONFIG_MAPPING[config["model_type"]].__name__)
    if "num_control_type" in config:
        return get_class_defaults("ControlNetUnionModel")
    if class_name := config.get("_class_name") or config.get("image_processor_type"):
        return get_class_defaults(class_name)
    index = json.loads((path.parent.parent / "model_index.json").read_bytes())
    return get_class_defaults(index[path.parent.name][1])


def find_default_keys(directory):
    """Return (path, key) for each config entry that holds its class's default."""
    names = "config.json", "scheduler_config.json", "preprocessor_config.json", "model_index.json"
    return [
        (path, key)
        for path in sorted(path for name in names for path in directory.rglob(name))
        for key, default in get_stored_defaults(path).items()
        if json.loads(path.read_bytes()).get(key, ...) == default
    ]


def remove_keys(entries):
    for path in {path for path, _ in entries}:
        config = json.loads(path.read_bytes())
        path.write_text(json.dumps({k: v for k, v in config.items() if (path, k) not in entries}))


def copy_model(source, name="model"):
    # These are mini's other models.
    ignored = shutil.ignore_patterns("video", "inpainting", "refiner")
    return Path(shutil.copytree(source, name, ignore=ignored)).absolute()


def check_defaults_are_optional(directory, render):
    expected = render()
    remove_keys(entries := find_default_keys(directory))
    assert len(entries) > 10 and not find_default_keys(directory)
    assert np.ptp(expected) > 0 and np.array_equal(render(), expected)


@pytest.fixture
def get_model(request, stable_diffusion_factory, video_model_factory):
    def get_directory(name):
        if name in ("distilled", "guided", "TI2V", "T2V", "I2V"):
            return video_model_factory(name)
        if name == "mini":
            return BUILT_IN_DIRECTORY
        return stable_diffusion_factory(name) if name == "sd15" else request.getfixturevalue(name)

    return get_directory


def test_defaults_table_matches_library_defaults():
    """After an upgrade of diffusers or transformers, run `python -m tests.class_defaults`."""
    assert json.loads(configs.DEFAULTS_PATH.read_bytes()) == build_defaults_table()
    native_titles = {model.family.title for model in MODELS.values() if not model.pipeline}
    assert native_titles == configs.COMPONENT_CLASSES.keys()


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("mini", "--control ./model/control --control-image photo.png"),
        # DDIMScheduler's default spacing differs from the config's.
        ("sd15", "--sampler ddim"),
        ("sdxl", ""),
        ("refiner", ""),
        ("kandinsky", "--sampler dpmpp-2m"),
        ("klein", ""),
        ("z_image", ""),
    ],
)
def test_an_image_is_unchanged_without_default_keys(kgen, photo, get_model, name, flags):
    directory = copy_model(get_model(name))
    check_defaults_are_optional(
        directory, lambda: np.asarray(kgen(f"{IMAGE_COMMAND} {flags} -m", directory).image)
    )


def test_a_union_controlnet_is_unchanged_without_default_keys(kgen, photo, sdxl):
    directory = write_controlnet(Path("union"), sdxl, union=True)
    command = f"{IMAGE_COMMAND} --control edges=./union -m"
    check_defaults_are_optional(directory, lambda: np.asarray(kgen(command, sdxl).image))


@pytest.mark.parametrize(("name", "task"), [("distilled", "img2vid photo.png"), ("T2V", "txt2vid")])
def test_a_video_is_unchanged_without_default_keys(kgen, photo, get_model, name, task):
    def render():
        kgen(f"{task} {VIDEO_FLAGS} -m ./model -o video.mp4 --force")
        audio = read_audio_samples("video.mp4")
        assert audio.any() == (name == "distilled")
        return np.concatenate([read_video_frames("video.mp4").ravel(), audio])

    check_defaults_are_optional(copy_model(get_model(name)), render)


def test_kandinsky_video_is_unchanged_without_default_keys(
    kgen,
    kandinsky,
    weights,  # noqa: F811
    monkeypatch,
):
    def render():
        kgen(f"txt2vid {VIDEO_FLAGS} --steps 1 --frames 2 -m kandinsky-video -o frames/ --force")
        return read_frame_directory("frames")

    directory = copy_model(kandinsky)
    model = replace(
        MODELS["kandinsky-video"], source=ModelSource(directory), original_checkpoint=weights
    )
    monkeypatch.setitem(MODELS, model.name, model)
    check_defaults_are_optional(directory, render)


@pytest.mark.parametrize(
    "name", ["mini", "sd15", "refiner", "kandinsky", "klein", "z_image", "guided", "TI2V", "I2V"]
)
def test_any_subset_of_default_keys_gives_the_same_plan_and_configs(get_model, name):
    def load_configs():
        checkpoint = download_model(find_model(str(directory)))
        components = [name for name in checkpoint.paths if not name.startswith("tokenizer")]
        return checkpoint.model, {name: checkpoint.read_config(name) for name in components}

    @settings(max_examples=5)
    @given(st.randoms(use_true_random=True))
    def check_subset(random):
        for path, content in originals.items():
            path.write_bytes(content)
        remove_keys(random.sample(entries, random.randint(1, len(entries))))
        assert load_configs() == expected

    directory = copy_model(get_model(name))
    expected, entries = load_configs(), find_default_keys(directory)
    originals = {path: path.read_bytes() for path, _ in entries}
    check_subset()


def test_the_comparison_fails_with_a_missing_default(kgen, photo, kandinsky, monkeypatch):
    directory = copy_model(kandinsky)
    expected = kgen(f"{IMAGE_COMMAND} -m", directory).image
    edit_config(directory / "scheduler", "clip_sample")
    monkeypatch.delitem(configs._load_class_defaults()["DDPMScheduler"], "clip_sample")
    assert get_max_pixel_difference(kgen(f"{IMAGE_COMMAND} -m", directory).image, expected) > 8


def test_config_predating_timestep_spacing_uses_scheduler_default():
    def get_first_timestep(version):
        config = {"_class_name": "PNDMScheduler", "_diffusers_version": version}
        return DiffusionScheduler(configs.complete_config(config), "euler", 10).timesteps[0]

    assert [get_first_timestep(version) for version in ("0.6.0", "0.17.1", "0.18.0")] == [
        999,
        999,
        900,
    ]


@pytest.mark.parametrize(
    ("class_name", "config"),
    [
        ("ViT", {"image_processor_type": "ViTImageProcessor"}),
        ("ViT", {"feature_extractor_type": "ViTFeatureExtractor", "size": 224}),
        ("DPT", {"image_processor_type": "DPTImageProcessorFast"}),
        ("Siglip", {"image_processor_type": "SiglipImageProcessor"}),
    ],
)
def test_preprocessor_uses_class_defaults(home, photo, class_name, config):
    photo = photo.resize((512, 400))
    Path("preprocessor_config.json").write_text(json.dumps(config))
    processor = getattr(transformers, f"{class_name}ImageProcessorPil")()
    expected = processor(photo, return_tensors="pt").pixel_values
    actual = Preprocessor(read_preprocessor_config(home), CPU)(pil_to_tensor(photo, CPU))
    torch.testing.assert_close(actual, expected, atol=0.03, rtol=0)

"""Signatures are read without torch, and each job is mapped or refused with its reason."""

import inspect
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import diffusers
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter

from kgen.errors import InputError
from kgen.models.catalog import stock_models
from kgen.models.stock.mapping import get_traits, map_tasks
from kgen.models.stock.signatures import REQUIRED, read_signature
from kgen.recipes.pipeline_arguments import PipelineArguments, parse_pipeline_arguments
from tests.support import ROOT

# The manual states these counts.
PROMPTED_COUNT, MAPPED_COUNT = 263, 164
# The parameters whose defaults planning reads.
PLANNED_PARAMETERS = re.compile(
    "height|width|strength|num_inference_steps|max_sequence_length|.*(guidance|cfg)_scale"
    "|(num_)?frames|video_length|frame_rate|.*fps"
)


def list_prompted_pipelines():
    for name in dir(diffusers):
        if "Pipeline" in name and "Modular" not in name:
            pipeline_class = getattr(diffusers, name)
            if issubclass(pipeline_class, diffusers.DiffusionPipeline) and (
                "prompt" in inspect.signature(pipeline_class.__call__).parameters
            ):
                yield name, pipeline_class


def get_defaults(function):
    return {
        name: REQUIRED if parameter.default is parameter.empty else parameter.default
        for name, parameter in list(inspect.signature(function).parameters.items())[1:]
        if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    }


def test_every_prompted_pipeline_is_mapped_or_refused_with_a_reason():
    mapped_names, pipelines = [], dict(list_prompted_pipelines())
    for name, pipeline_class in pipelines.items():
        signature, defaults = read_signature(name), get_defaults(pipeline_class.__call__)
        assert signature.parameters.keys() == defaults.keys(), name
        assert signature.init_parameters.keys() == get_defaults(pipeline_class.__init__).keys()
        try:
            signatures = map_tasks(name)
        except InputError as error:
            assert re.fullmatch(f"kgen cannot run {name}, since it.+", str(error))
            continue
        mapped_names.append(name)
        for key, default in defaults.items():
            if default is REQUIRED or PLANNED_PARAMETERS.fullmatch(key):
                assert signature.parameters[key] == default, (name, key)
        assert signature in signatures.values()
        assert {"generator", "output_type"} <= defaults.keys(), name
        assert get_traits(signature).cfg_parameter in (None, *defaults), name
    assert (len(pipelines), len(mapped_names)) == (PROMPTED_COUNT, MAPPED_COUNT)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Flux", {"txt2img": "Flux", "img2img": "FluxImg2Img", "inpaint": "FluxInpaint"}),
        ("Sana", {"txt2img": "Sana"}),
        ("SanaVideo", {"txt2vid": "SanaVideo", "img2vid": "SanaImageToVideo"}),
        ("StableUnCLIP", {"txt2img": "StableUnCLIP"}),
        ("FluxFill", {"inpaint": "FluxFill"}),
        ("Flux2", {"txt2img": "Flux2", "edit": "Flux2"}),
        ("QwenImageEdit", {"edit": "QwenImageEdit", "inpaint": "QwenImageEditInpaint"}),
        ("CogVideoX", {"txt2vid": "CogVideoX"}),  # Its image-to-video model has other weights.
        ("LTX2Condition", {"txt2vid": "LTX2Condition", "img2vid": "LTX2ImageToVideo"}),
    ],
)
def test_tasks_select_the_classes_that_share_the_weights(name, expected):
    signatures = map_tasks(f"{name}Pipeline")
    assert {
        task: item.name.removesuffix("Pipeline") for task, item in signatures.items()
    } == expected


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("txt2img a -m qwen-image", {"steps": 50, "guidance": 4, "size": "1328x1328"}),
        ("txt2img a -m flux1-schnell", {"steps": 4, "guidance": 1, "size": "1024x1024"}),
        ("img2img photo.png a -m flux1-dev", {"steps": 50, "guidance": 1, "strength": 0.6}),
        ("edit photo.png a -m qwen-image-edit --reference photo.png", {"steps": 40, "guidance": 4}),
        ("img2vid photo.png a -m ltx2", {"steps": 30, "guidance": 3, "frames": 121, "fps": 24}),
        ("txt2img a -m @Flux", {"steps": 28, "guidance": 1, "size": "1024x1024"}),
        ("img2img photo.png a -m @Chroma", {"guidance": 5, "strength": 0.9}),
        ("txt2img a -m @Krea2", {"guidance": 5.5}),  # Its own scale of 4.5 counts from 0.
        ("txt2img a -m @QwenImage", {"guidance": 1}),  # Stock diffusers applies no CFG here.
        ("txt2img a -m @QwenImage --negative b", {"guidance": 4}),
        ("txt2img a -m @HunyuanImage", {"guidance": 3.5}),
        ("txt2vid a -m @CogVideoX", {"size": "32x32", "fps": 8, "frames": 49}),
    ],
)
def test_unset_keys_keep_their_defaults(kgen, stock_model_factory, photo, command, expected):
    command = re.sub(r"@(\w+)", lambda match: str(stock_model_factory(match[1])), command)
    (record,) = kgen(f"{command} --dry-run --json").records
    assert {key: record[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("txt2img a -m flux1-dev --hires 2", "cannot take --hires"),
        ("txt2img a -m flux1-dev --seamless x", "cannot take --seamless"),
        ("txt2img a -m flux1-dev --reference photo.png", "cannot take --reference"),
        ("txt2img a -m flux1-dev --control edges", "--control is for"),
        ("txt2img a -m flux1-dev --sampler ddim", "cannot use ddim"),
        ("txt2img a -m @PixArtSigma --shift 2", "--shift is for"),
        ("edit photo.png a -m flux1-dev", "no edit pipeline"),
        ("edit photo.png a -m @FluxKontext --reference photo.png", "cannot take --reference"),
        ("img2vid photo.png a -m @CogVideoX", "no img2vid pipeline"),
        ("outpaint photo.png a --left 8 -m @FluxFill --negative b", "cannot take --negative"),
        ("outpaint photo.png a --left 8 -m @FluxFill --guidance 3", "arg sets guidance_scale"),
        ("txt2img a -m mini --pipeline-arg eta=1", "--pipeline-arg is for"),
        ("txt2img a -m flux1-dev --pipeline-arg sigma=1", "did you mean sigmas?"),
        ("txt2img a -m flux1-dev --pipeline-arg true_cfg_scale=2", "kgen sets true_cfg_scale"),
        ("txt2img a -m flux1-dev --pipeline-arg guidance_scale=3,5", "such as 3.5"),
        ("txt2img a -m flux1-dev --pipeline-arg guidance_scale", "KEY=VALUE"),
    ],
)
def test_a_key_without_a_parameter_is_refused(kgen, stock_model_factory, photo, command, message):
    command = re.sub(r"@(\w+)", lambda match: str(stock_model_factory(match[1])), command)
    assert message in kgen(f"{command} --dry-run", code=2).err


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"_class_name": ["custom", "FluxPipeline"]}, "runs no code from a repository"),
        ({"transformer": ["custom", "Model"]}, "custom code"),
        ({"_class_name": "StableAudioPipeline"}, "not one image or video"),
        ({"_class_name": "KandinskyPipeline"}, "needs image_embeds"),
        ({"_class_name": "DDPMPipeline"}, "takes no prompt"),
        (None, "modular pipeline"),
    ],
)
def test_an_unsupported_checkpoint_is_refused(kgen, stock_model_factory, entries, message):
    index_path = Path(shutil.copytree(stock_model_factory("Flux"), "model"), "model_index.json")
    for path in ("model/custom.py", "model/transformer/custom.py"):
        Path(path).write_text("open('executed', 'w')")
    if entries:
        index_path.write_text(json.dumps(json.loads(index_path.read_bytes()) | entries))
    else:
        index_path.rename("model/modular_model_index.json")
    assert message in kgen("txt2img a -m model", code=2).err
    assert not Path("executed").exists()


def test_planning_does_not_import_torch(stock_model_factory):
    arguments = ["txt2img", "a", "-m", str(stock_model_factory("Flux")), "--dry-run"]
    code = (
        "import sys; from kgen.cli.main import run_command; "
        f"sys.exit(run_command({arguments}) or 'torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_list_models_marks_the_native_ones(kgen):
    rows = {row["name"]: row for row in kgen("list models --json").records}
    assert rows["sdxl"]["family"] == "native"
    assert {name for name, row in rows.items() if row["family"] == "stock"} == {
        spec.name for spec in stock_models.MODEL_SPECS
    }


@given(
    st.dictionaries(
        st.text("ab_", min_size=1),
        st.recursive(
            st.none() | st.booleans() | st.integers() | st.text('a1= "\\é'), st.lists, max_leaves=4
        ),
    )
)
def test_a_mapping_of_pipeline_arguments_survives_its_record(values):
    adapter = TypeAdapter(PipelineArguments)
    record = adapter.dump_json(adapter.validate_python(values))
    assert parse_pipeline_arguments(adapter.validate_json(record)) == values


def test_pipeline_arguments_accept_python_literals_and_plain_text():
    arguments = ["a=False", "b = (1, 2)", "prompt-2=a red fox", "c=x=y"]
    expected = {"a": False, "b": (1, 2), "prompt_2": "a red fox", "c": "x=y"}
    assert parse_pipeline_arguments(arguments) == expected


def test_the_adapter_is_small_and_no_task_or_runtime_module_names_it():
    paths = [*(ROOT / "kgen/models/stock").glob("*.py"), ROOT / "kgen/models/families/stock.py"]
    assert sum(len(path.read_bytes().splitlines()) for path in paths) < 600
    for path in (*(ROOT / "kgen/tasks").rglob("*.py"), *(ROOT / "kgen/runtime").rglob("*.py")):
        assert not re.search(r"\.stock\b|_stock|Stock", path.read_text("utf-8")), path

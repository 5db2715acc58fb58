from pathlib import Path

import pytest

from kgen.api import make
from kgen.errors import InputError
from tests.model_files import write_single_file
from tests.support import get_max_pixel_difference


@pytest.fixture
def config_file(home):
    path = home.parent / "config" / "kgen" / "config.yaml"
    path.parent.mkdir(parents=True)
    return path


def test_model_aliases_and_defaults(kgen, config_file, stable_diffusion_factory, monkeypatch):
    write_single_file(stable_diffusion_factory("base"), config_file.with_name("tune.safetensors"))
    config_file.write_text(
        "model: My Tune\nmodels:\n"
        "  My Tune: {model: tune.safetensors, steps: 7, guidance: 2, sampler: unipc, side: 64}\n"
        "  mini: {steps: 9}\n"
    )

    def get_planned_settings(flags=""):
        record = kgen(f"txt2img fog --dry-run --json {flags}").records[0]
        return [record[key] for key in ("model", "steps", "guidance", "sampler", "size")]

    assert get_planned_settings() == ["my-tune", 7, 2, "unipc", "64x64"]
    assert kgen("txt2img fog").image.size == (64, 64)
    monkeypatch.setenv("KGEN_MODEL", "mini")
    assert get_planned_settings()[:2] == ["mini", 9]
    assert get_planned_settings("-m my_tune --steps 3")[:2] == ["my-tune", 3]

    disk = {row["name"]: row["disk"] for row in kgen("list models --json").records}
    megabytes = config_file.with_name("tune.safetensors").stat().st_size / 1e6
    assert float(disk["my-tune"].removesuffix(" MB here")) == pytest.approx(megabytes, abs=1)
    assert disk["sdxl"] == disk["midas-small"] == "not here"
    assert disk["mini-inpaint"].endswith("MB here")


def test_alias_sets_v_prediction_without_marker_tensor(kgen, config_file, stable_diffusion_factory):
    directory, job = stable_diffusion_factory("sd15"), "txt2img fog -s 1 --steps 3 --size 64x64 -m"
    unmarked = write_single_file(directory, Path("a.safetensors")).absolute()
    write_single_file(
        directory, Path("v.safetensors"), lambda t: t.update(v_pred=t[min(t)].clone())
    )
    config_file.write_text(f"models:\n  v: {{model: '{unmarked}', prediction: v}}")
    assert get_max_pixel_difference(kgen(job, "v").image, kgen(job, "v.safetensors").image) == 0
    assert get_max_pixel_difference(kgen(job, "v").image, kgen(job, unmarked).image) > 10


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("modle: mini", "config.yaml, line 1: modle: unknown key; did you mean model?"),
        ("device: gpu", "config.yaml: device: 'gpu' should be"),
        ("keep_warm: 10", "config.yaml: keep_warm: '10' should be a time"),
        ("models:\n  mini: {sampler: eular}", "did you mean euler?"),
    ],
)
def test_errors_include_location(kgen, config_file, text, message):
    config_file.write_text(text)
    assert message in kgen("txt2img fog -m mini --dry-run", code=2).err


def test_comment_only_config_is_valid(kgen, config_file):
    config_file.write_text("# model: mini\n")
    assert kgen("txt2img fog --dry-run --json").records[0]["model"] == "sdxl"


def test_safe_setting_applies_to_python_api(config_file):
    config_file.write_text("safe: yes")
    with pytest.raises(InputError, match="--safe refuses"):
        make(prompt="gore", model="mini")

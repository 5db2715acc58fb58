import shutil
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from diffusers import StableDiffusionXLPipeline
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model_state_dict
from safetensors.torch import save_file

from kgen.api import make
from kgen.errors import InputError
from kgen.recipes.loras import Lora, extract_lora_tags, parse_lora
from tests.mock_devices import force_disk_offload
from tests.model_files import create_lora_layers, write_lora, write_single_file
from tests.reference_pipelines import FLAGS, PROMPT, load_reference_pipeline, run_reference_pipeline
from tests.support import get_max_pixel_difference, load_model_family, modify_weights, write_rows

SMALL_JOB = f"txt2img {FLAGS} --sampler euler --size 64x64"
LORA_PATH = Path("loras/ink.safetensors")


@pytest.fixture
def lora_path(sdxl, monkeypatch):
    monkeypatch.setenv("KGEN_MODEL", str(sdxl))
    monkeypatch.setenv("KGEN_LORA_DIR", str(LORA_PATH.parent.absolute()))
    return write_lora(create_lora_layers(sdxl), LORA_PATH, "peft")


@pytest.mark.parametrize(
    ("kind", "style"),
    [("base", "kohya-ldm"), ("base", "kohya"), ("base", "peft"), ("sd15", "kohya")],
)
def test_a_lora_matches_diffusers(kgen, stable_diffusion_factory, kind, style):
    directory = stable_diffusion_factory(kind)
    write_lora(create_lora_layers(directory), LORA_PATH, style)
    pipeline = load_reference_pipeline(
        "StableDiffusionXL" if kind == "base" else "StableDiffusion", directory
    )
    baseline = run_reference_pipeline(pipeline, width=64, height=64)
    pipeline.load_lora_weights(LORA_PATH.parent, weight_name=LORA_PATH.name, adapter_name="ink")
    pipeline.set_adapters("ink", 0.8)
    expected = run_reference_pipeline(pipeline, width=64, height=64)
    assert get_max_pixel_difference(baseline, expected) > 10
    for model in (directory, write_single_file(directory, Path("tune.safetensors"))):
        assert (
            get_max_pixel_difference(
                kgen(f"{SMALL_JOB} --lora {LORA_PATH}:0.8 -m", model).image, expected
            )
            <= 1
        )


def test_peft_config_in_metadata_is_applied(kgen, sdxl):
    torch.manual_seed(0)
    pipeline = load_reference_pipeline("StableDiffusionXL", sdxl)
    lora_config = LoraConfig(r=2, lora_alpha=16, target_modules=["to_v"], init_lora_weights=False)
    pipeline.unet.add_adapter(lora_config)
    StableDiffusionXLPipeline.save_lora_weights(
        ".",
        get_peft_model_state_dict(pipeline.unet),
        weight_name="made.safetensors",
        unet_lora_adapter_metadata=lora_config.to_dict(),
    )
    actual = kgen(f"{SMALL_JOB} --lora made.safetensors -m", sdxl).image
    assert (
        get_max_pixel_difference(actual, run_reference_pipeline(pipeline, width=64, height=64)) <= 1
    )


def test_mixed_rank_loras_match_manual_merge(kgen, sdxl):
    def merge_deltas(weights, component):
        for key, delta in deltas[component]:
            weights[key] = weights[key] + delta.view_as(weights[key])

    merged, deltas = Path(shutil.copytree(sdxl, "merged")), defaultdict(list)
    for seed, (text_weight, denoiser_weight) in enumerate([(0.3, 0.7), (-0.5, 0.4)]):
        layers = create_lora_layers(sdxl, seed, ranks=(2, 4, 4, 6))
        layers = {key: value for key, value in layers.items() if "out_proj" not in key[1]}
        write_lora(layers, Path(f"{seed}.safetensors"), "kohya")
        for (component, name), (down, up, alpha) in layers.items():
            delta = up.flatten(1) @ down.flatten(1) * alpha / len(down)
            delta *= denoiser_weight if component == "unet" else text_weight
            deltas[component].append((f"{name}.weight", delta))
    for component in deltas:
        path = next((merged / component).glob("*.safetensors"))
        modify_weights(path, partial(merge_deltas, component=component))
    actual = kgen(
        f"{SMALL_JOB} --lora 0.safetensors:0.3:0.7 --lora 1.safetensors:-.5:.4 -m", sdxl
    ).image
    assert get_max_pixel_difference(actual, kgen(f"{SMALL_JOB} -m merged").image) <= 1


def test_tags_flags_and_rows_agree_and_replay(kgen, lora_path, request):
    flag_image = kgen(f"{SMALL_JOB} --lora {lora_path}:0.8 -o flag.png").image
    assert f"{PROMPT} <lora:ink:0.8>\n" in flag_image.info["parameters"]
    assert "loras" not in flag_image.info["kgen"]
    tag_image = kgen(SMALL_JOB.replace("dawn!", "dawn! <lora:ink:0.8>") + " -o tag.png").image
    assert tag_image.info["parameters"] == flag_image.info["parameters"]
    rows = [kgen(f"info {name}.png --json").records[0] for name in ("flag", "tag")]
    write_rows(*({k: v for k, v in row.items() if k != "model"} for row in rows))
    for name in kgen("batch rows.jsonl --batch-size 2").out.split():
        assert (
            get_max_pixel_difference(kgen(f"img2img {name} fog --strength 0").image, flag_image)
            == 0
        )
    assert get_max_pixel_difference(tag_image, flag_image) == 0
    request.getfixturevalue("in_process_worker")
    assert get_max_pixel_difference(kgen(f"{SMALL_JOB} --lora ink:0.8").image, flag_image) == 0
    assert get_max_pixel_difference(kgen(SMALL_JOB).image, flag_image) > 10


def test_fp16_lora_does_not_affect_next_job(lora_path):
    def generate_png(prompt, **extra_options):
        options = {"size": "16x16", "steps": 1, "seed": 1, "precision": "fp16", "metadata": False}
        return Path(make(prompt=prompt, **options, **extra_options)[0]["path"]).read_bytes()

    baseline, with_lora = generate_png("fog"), generate_png("fog", lora=str(lora_path))
    assert baseline != with_lora
    for _ in range(25):
        assert generate_png("fog") == baseline
        assert generate_png("fog <lora:ink>") == with_lora


def test_offloaded_module_applies_loras(kgen, lora_path, loaded_components, monkeypatch):
    command = f"{SMALL_JOB} --steps 2"
    baseline, resident = kgen(command).image, kgen(f"{command} --lora ink --lora ink:-0.3").image
    force_disk_offload(monkeypatch)
    offloaded = kgen(f"{command} --lora ink --lora ink:-0.3").image
    assert "unet*" in loaded_components
    assert get_max_pixel_difference(offloaded, resident) <= 1
    assert get_max_pixel_difference(offloaded, baseline) > 20


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_resident_and_offloaded_weights_are_bit_identical(lora_path, sdxl, monkeypatch, precision):
    def load_unet():
        model = load_model_family(sdxl, precision=precision)
        return model.model_manager.get_module(
            replace(model.denoiser_component, loras=(Lora(str(lora_path), 1, 0.7),))
        )

    resident = load_unet()
    force_disk_offload(monkeypatch, 0.5)
    partially_offloaded = load_unet()
    assert {weight.is_meta for weight in partially_offloaded.parameters()} == {True, False}
    for name, layer in partially_offloaded.named_modules():
        if isinstance(layer, torch.nn.Linear):
            weight = layer._hf_hook.weights_map["weight"] if layer.weight.is_meta else layer.weight
            assert torch.equal(weight.to(resident.dtype), resident.get_submodule(name).weight)


def test_bundled_embedding_matches_standalone_file(kgen, lora_path):
    vectors = {"clip_l": torch.randn(2, 16), "clip_g": torch.randn(2, 24)}
    save_file(vectors, "inky.safetensors")
    command = "txt2img 'inky fog' --lora ink -s 1 --steps 1 --size 32x32"
    baseline, standalone = (
        kgen(command).image,
        kgen(f"{command} --embedding inky.safetensors").image,
    )
    modify_weights(
        lora_path, lambda w: w.update({f"bundle_emb.inky.{k}": vectors[k] for k in vectors})
    )
    assert (
        get_max_pixel_difference(kgen(command).image, standalone)
        == 0
        < get_max_pixel_difference(baseline, standalone)
    )


def test_modified_lora_is_reloaded(kgen, lora_path, sdxl):
    before = kgen(f"{SMALL_JOB} --lora ink").image
    write_lora(create_lora_layers(sdxl, seed=1), Path("other.safetensors"), "peft").replace(
        lora_path
    )
    after = kgen(f"{SMALL_JOB} --lora ink").image
    shutil.copy(lora_path, "copy.safetensors")
    assert get_max_pixel_difference(after, kgen(f"{SMALL_JOB} --lora copy.safetensors").image) == 0
    assert get_max_pixel_difference(before, after) > 10


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"unet.conv_in.dora_scale": (4,)}, "lacks some"),
        ({"lora_unet_conv_in.hada_w1_a": (4,)}, "lacks some"),
        ({"lora_unet_conv_in.oft_blocks": (4,)}, "no other kind"),
        ({"transformer.x.lora_A.weight": (4, 4), "transformer.x.lora_B.weight": (4, 4)}, "family"),
        ({"unet.conv_in.lora_A.weight": (4, 4)}, "lacks some"),
        ({"unet.nowhere.lora_A.weight": (4, 4), "unet.nowhere.lora_B.weight": (4, 4)}, "not fit"),
        (
            {"text_encoder.no.lora_A.weight": (4, 4), "text_encoder.no.lora_B.weight": (4, 4)},
            "not fit",
        ),
    ],
)
def test_keys_that_do_not_apply_are_an_error(kgen, lora_path, extra, message):
    modify_weights(
        lora_path, lambda w: w.update({k: torch.ones(shape) for k, shape in extra.items()})
    )
    assert message in kgen(f"{SMALL_JOB} --lora {lora_path}", code=2).err


def test_a_lora_for_another_family_is_an_error(kgen, lora_path, stable_diffusion_factory):
    write_lora(
        create_lora_layers(stable_diffusion_factory("sd15")), Path("old.safetensors"), "kohya"
    )
    assert "family" in kgen(f"{SMALL_JOB} --lora old.safetensors", code=2).err
    assert "family" in kgen(f"{SMALL_JOB} --lora ink -m sd15", code=2).err
    assert "SDXL" in kgen("txt2img fog --lora ink -m kandinsky3", code=2).err


def test_lookup_by_name(kgen, lora_path, monkeypatch):
    assert "did you mean ink?" in kgen("txt2img '<lora:inc>' --dry-run", code=2).err
    shutil.copy(lora_path, "outside.safetensors")
    for name in ("../outside", "outside.safetensors", Path("outside.safetensors").absolute()):
        assert "has no LoRA" in kgen(f"txt2img '<lora:{name}>' --dry-run", code=2).err
    for directory in ("a", "b"):
        Path("loras", directory).mkdir()
        shutil.copy(lora_path, f"loras/{directory}/my wash.safetensors")
    assert "a/my wash" in kgen("txt2img '<lora:my wash>' --dry-run", code=2).err
    kgen("txt2img '<lora:b/my wash>' --dry-run")
    assert "negative" in kgen("txt2img fog --negative '<lora:ink>'", code=2).err
    monkeypatch.delenv("KGEN_LORA_DIR")
    assert "KGEN_LORA_DIR" in kgen("txt2img '<lora:ink>'", code=2).err
    kgen("txt2img '<lora:ink>' --literal --dry-run")


@pytest.mark.usefixtures("without_cache")
def test_animation_uses_one_lora_set(kgen, lora_path):
    Path("a").mkdir()
    recipe = (
        "size: 64x64\nfps: 2\ndepth: flat\nseed: 1\nsteps: 3\n{}\nscenes:\n  - prompt: fog {}\n"
    )
    Path("a/key.yaml").write_text(recipe.format("lora: [../loras/ink.safetensors:0.5]", ""))
    Path("tag.yaml").write_text(recipe.format("", "<lora:ink:0.5>"))
    Path("none.yaml").write_text(recipe.format("", ""))
    key, tag, none = (
        Path(kgen(f"animate {name}.yaml -o {name}.y4m").out.strip()).read_bytes()
        for name in ("a/key", "tag", "none")
    )
    assert key == tag != none
    Path("two.yaml").write_text(Path("tag.yaml").read_text() + "  - prompt: sea\n")
    assert "one set" in kgen("animate two.yaml", code=2).err


@pytest.mark.parametrize(
    ("tag", "lora"),
    [
        ("<lora:ink>", Lora("ink")),
        ("<lora:my ink: .5 >", Lora("my ink", 0.5, 0.5)),
        ("<lyco:ink:-1:2>", Lora("ink", -1, 2)),
        ("<lora:ink:unet=0.5:te=0>", Lora("ink", 0, 0.5)),
        ("<lora:ink:0.7:unet=0.5>", Lora("ink", 0.7, 0.5)),
    ],
)
def test_tag_parsing(tag, lora):
    assert extract_lora_tags(f"a <b> {tag}") == ("a <b>", (lora,))


@pytest.mark.parametrize("tag", ["lora:a:1:1:8", "lora:a:dyn=4", "lora:a:0,8", "hypernet:a:1"])
def test_unsupported_tags_are_reported(tag):
    with pytest.raises(InputError, match="cannot read"):
        extract_lora_tags(f"<{tag}>")


weights = st.integers(-3000, 3000).map(lambda n: n / 100)


@given(st.sampled_from(["a", r"C:\my loras\b.safetensors", "v1:2"]), weights, weights)
def test_lora_string_round_trips(name, text, unet):
    lora = Lora(name + ".safetensors", text, unet)
    assert parse_lora(str(lora)) == lora

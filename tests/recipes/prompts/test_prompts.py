"""Long prompts, other languages, and the content filter."""

import json
from pathlib import Path

import pytest
import sentencepiece
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from benchmarks.checkpoints.random_models import train_sentencepiece
from kgen.errors import InputError
from kgen.models.catalog import TRANSLATORS
from kgen.models.text_encoders.clip import split_tokens
from kgen.recipes.prompts.language import map_non_latin_spans, replace_emoji_with_names
from kgen.recipes.prompts.safety import check_prompt
from kgen.runtime import downloads
from tests.models.test_torch_pickle import TOUCH_PAYLOAD, save_legacy_format
from tests.support import get_max_pixel_difference

FLAGS = "-s 1 --steps 2 --size 64x64"


@given(st.lists(st.integers(0, 30), max_size=400))
def test_chunking_preserves_all_tokens(ids):
    chunks = split_tokens(ids, comma_id=0)
    assert [token for chunk in chunks for token in chunk] == ids
    assert all(55 < len(chunk) <= 75 for chunk in chunks[:-1]) and len(chunks[-1]) <= 75


def test_chunk_boundary_backtracks_to_comma():
    assert list(map(len, split_tokens([1] * 60 + [0] + [1] * 30, comma_id=0))) == [61, 30]


def test_sdxl_encodes_end_of_long_prompt(kgen, sdxl):
    images = [
        kgen(f"txt2img {FLAGS} -m", sdxl, "a calm lake!! " * 72 + suffix).image
        for suffix in ("at night", "in fog")
    ]
    assert get_max_pixel_difference(*images) > 0


def test_kandinsky_reports_truncated_text(kgen, kandinsky):
    assert kgen(f"txt2img {FLAGS} -m", kandinsky, "a " * 127 + "snowy peaks").err.endswith(
        "this did not fit: snowy peaks\n"
    )
    assert kgen(f"txt2img a {FLAGS} --negative 'a a a fog' -m", kandinsky).err.endswith(
        "this did not fit: fog\n"
    )
    assert (
        "characters: озеро" in kgen(f"txt2img 'a озеро' {FLAGS} --no-translate -m", kandinsky).err
    )


def test_mini_reports_out_of_vocabulary_words(kgen):
    assert kgen(f"txt2img 'A Cat in snowy mountains, 4k' -m mini {FLAGS}").err.endswith(
        "does not know these words: cat, 4k\n"
    )
    assert kgen(f"txt2img 'Snowy mountains at night.' -m mini {FLAGS}").err == ""


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a café in Ålesund, π r², 5 µm", "a café in Ålesund, π r², 5 µm"),
        (
            "oil painting of кот в стиле anime на крыше, thick paint",
            "oil painting of <кот в стиле anime на крыше>, thick paint",
        ),
        ("Закат. Море!", "<Закат>. <Море>!"),
        ("猫 at dawn", "<猫> at dawn"),
        ("बिल्ली", "<बिल्ली>"),
    ],
)
def test_only_non_latin_spans_are_translated(text, expected):
    assert map_non_latin_spans(text, "<{}>".format) == expected


@given(st.text(), st.booleans())
def test_identity_transform_preserves_text(text, include_latin):
    assert map_non_latin_spans(text, str, include_latin) == text


def test_emoji_are_replaced_with_names():
    assert replace_emoji_with_names("a🦊 and 👩‍🚀") == "a fox and woman astronaut"


@pytest.mark.parametrize(
    ("text", "script"),
    [("кот", "CYRILLIC"), ("山の猫", "HIRAGANA"), ("山猫", "CJK"), ("γάτα", "OTHER")],
)
def test_translator_is_selected_by_script(text, script):
    assert downloads._select_translator(text) == TRANSLATORS[script]


@pytest.fixture
def install_translator(home, monkeypatch):
    """Return a factory for a Marian model whose logit bias makes it always output one word."""

    def build_translator(word):
        directory = home / word
        pieces = train_sentencepiece(["озеро кот", word])
        directory.mkdir()
        tokenizer = sentencepiece.SentencePieceProcessor(model_proto=pieces)
        vocab = [*map(tokenizer.id_to_piece, range(len(tokenizer))), f"▁{word}-"]
        vocab[-1] = vocab[-1][:-1] if vocab[-1][:-1] not in vocab else "get_available_bytes"
        for name in ("source.spm", "target.spm"):
            (directory / name).write_bytes(pieces)
        (directory / "vocab.json").write_text(
            json.dumps({piece: i for i, piece in enumerate(vocab)})
        )
        sizes = {
            f"{stack}_{name}": n
            for stack in ("encoder", "decoder")
            for name, n in (("layers", 1), ("attention_heads", 1), ("ffn_dim", 8))
        }
        model = transformers.MarianMTModel(
            transformers.MarianConfig(
                vocab_size=len(vocab),
                d_model=8,
                pad_token_id=0,
                eos_token_id=1,
                forced_eos_token_id=1,
                decoder_start_token_id=0,
                **sizes,
            )
        )
        model.final_logits_bias[0, [vocab.index(f"▁{word}"), 1]] = torch.tensor([99.0, 50.0])
        model.generation_config.no_repeat_ngram_size = 1
        model.save_pretrained(directory)
        monkeypatch.setenv("KGEN_TRANSLATOR", str(directory))
        return directory, model

    return build_translator


def test_translation_is_used_reported_and_stored_in_metadata(kgen, install_translator):
    install_translator("lake")
    result = kgen(f"txt2img 'озеро 🌙' -m mini {FLAGS}")
    assert "'озеро 🌙' is read as 'lake crescent moon'" in result.err
    metadata = json.loads(result.image.info["kgen"])
    assert (metadata["job"]["prompt"], metadata["read"][0]["prompt"]) == (
        "озеро 🌙",
        "lake crescent moon",
    )
    assert (
        get_max_pixel_difference(
            result.image, kgen(f"txt2img 'lake crescent moon' -m mini {FLAGS}").image
        )
        == 0
    )
    assert "is read as 'lake'" in kgen(f"txt2img 'ein See' --translate -m mini {FLAGS}").err


def test_legacy_pickle_translator_loads_without_executing_code(kgen, install_translator):
    """Use OPUS-MT's published layout: tied embeddings under three keys, and no `lm_head`."""
    directory, model = install_translator("lake")
    (directory / "model.safetensors").unlink()
    tensors = {name: t for name, t in model.state_dict().items() if name != "lm_head.weight"}
    save_legacy_format(tensors, directory / "pytorch_model.bin")
    for prompt in ("озеро", "кот"):  # The second run loads the cached conversion.
        assert f"'{prompt}' is read as 'lake'" in kgen(f"txt2img {prompt} -m mini {FLAGS}").err
    save_legacy_format(tensors | {"more": TOUCH_PAYLOAD}, directory / "pytorch_model.bin")
    error_output = kgen(f"txt2img 'озеро кот' -m mini {FLAGS}", code=2).err
    assert str(directory) in error_output and "unsafe" in error_output
    assert not Path("sprung").exists()


def test_a_translator_that_cannot_load_is_an_error(kgen):
    assert "--no-translate" in kgen(f"txt2img озеро -m mini {FLAGS}", code=1).err
    assert kgen(f"txt2img озеро -m mini {FLAGS} --no-translate").out == "озеро-1.png\n"


@pytest.mark.parametrize(
    "prompt", ["a NUDE figure", "ｎｕｄｅ", "nu\u200bde", "very_nsfw", "érotic"]
)
def test_blocked_words_are_rejected(prompt):
    with pytest.raises(InputError, match="--safe"):
        check_prompt(prompt)


def test_safe_prompts_are_accepted():
    assert (
        check_prompt("grapes in a gorge in Essex, a sextant, stars seen with the naked eye") is None
    )


@pytest.fixture
def install_content_filter(home, monkeypatch):
    """Return a factory for a ViT classifier with a fixed NSFW logit."""

    def build_classifier(nsfw_logit, labels=("normal", "nsfw")):
        config = transformers.ViTConfig(
            image_size=32,
            hidden_size=8,
            intermediate_size=8,
            num_hidden_layers=1,
            num_attention_heads=1,
            id2label=dict(enumerate(labels)),
        )
        model = transformers.ViTForImageClassification(config)
        model.classifier.bias.data = torch.tensor([0, nsfw_logit])
        model.save_pretrained(directory := home.parent / f"filter{nsfw_logit}")
        transformers.ViTImageProcessorPil(size={"height": 32, "width": 32}).save_pretrained(
            directory
        )
        monkeypatch.setenv("KGEN_SAFE_MODEL", str(directory))

    return build_classifier


@pytest.mark.parametrize(
    "command",
    [
        f"txt2img lake {FLAGS}",
        "img2img photo.png lake --strength 0",
        f"animate r.yaml {FLAGS}",
        "animate r.yaml --preview --image photo.png -o f/",
    ],
)
def test_content_filter_checks_every_output(
    kgen, install_content_filter, photo, home, monkeypatch, command
):
    Path("r.yaml").write_text("fps: 1\nscenes: [{prompt: lake}]")
    monkeypatch.setenv("KGEN_SAFE", "1")
    assert "without its filter" in kgen(f"{command} -m mini", code=1).err
    for nsfw_logit, labels, message in [
        (9.0, ("normal", "nsfw"), "refused"),
        (torch.nan, ("normal", "nsfw"), "refused"),
        (-8.0, "ab", "no class"),
    ]:
        install_content_filter(nsfw_logit, labels)
        assert message in kgen(f"{command} -m mini", code=1).err
    assert {path.name for path in home.rglob("*") if path.is_file()} == {"photo.png", "r.yaml"}
    install_content_filter(-9.0)
    assert Path(kgen(f"{command} -m mini").out.strip()).exists()


def test_content_filter_checks_translation_but_not_negative_prompt(
    kgen, install_content_filter, install_translator
):
    install_content_filter(-9.0)
    install_translator("nude")
    for flag in ("", "--no-translate"):
        assert "'nude'" in kgen(f"txt2img кот --safe -m mini {FLAGS} {flag}", code=2).err
    assert isinstance(
        kgen(f"txt2img lake --negative nude --safe -m mini {FLAGS}").image, Image.Image
    )

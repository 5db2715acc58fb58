import random
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFilter, ImageFont
from playwright.sync_api import expect
from skimage import data

from benchmarks.quality.degradations import DEGRADATIONS, DUPLICATE_TRANSFORMS
from kgen.curate import feature_extraction, scoring_models
from kgen.curate.checks import build_rules
from kgen.curate.duplicates import create_gray_thumbnail, find_duplicates
from kgen.curate.quality_metrics import measure_quality
from kgen.media.datasets.dataset import read_dataset
from kgen.models.auxiliary.captioner import extract_caption
from kgen.models.catalog import ModelSource

SKIP_MODEL_CHECKS = "--skip watermark,aesthetic,similarity,captions"
PHOTO_NAMES = "astronaut", "coffee", "chelsea", "rocket", "camera"


@cache
def load_photo(name):
    return Image.fromarray(getattr(data, name)()).convert("RGB")


def write_image(name, image, caption=None, **options):
    (path := Path("in", name)).parent.mkdir(parents=True, exist_ok=True)
    image = load_photo(image) if isinstance(image, str) else image
    image.save(path, **{"quality": 92, "compress_level": 0} | options)
    if caption:
        path.with_suffix(".txt").write_text(caption)
    return path


def get_records_by_name(outcome):
    return {str(Path(record["path"]).relative_to("in")): record for record in outcome.records}


def get_failed_checks(outcome):
    return {name: record["check"] for name, record in get_records_by_name(outcome).items()}


def read_directory_contents(directory):
    files = filter(Path.is_file, Path(directory).rglob("*"))
    return {str(path.relative_to(directory)): path.read_bytes() for path in files}


def get_failed_check(image):
    return (build_rules({}).find_failure(measure_quality(image.convert("RGB"))) or [None])[0]


@pytest.mark.parametrize(
    ("degradation", "check"),
    {
        "blurred": "blur", "shaken": "blur", "blown up": "blur", "noisy": "noise", "burnt": "glare",
        "compressed": "blocks", "dark": "contrast", "washed out": "contrast",
    }.items(),
)  # fmt: skip
def test_each_degradation_fails_its_check(degradation, check):
    for name in "coffee", "chelsea":
        assert get_failed_check(load_photo(name)) is None
        assert (
            get_failed_check(DEGRADATIONS[degradation](load_photo(name), random.Random(0))) == check
        )


def test_white_background_and_flat_colors_pass():
    product = Image.new("RGB", (700, 600), "white")
    product.paste(load_photo("chelsea"), (100, 100))
    cartoon = Image.new("RGB", (512, 512), "yellow")
    ImageDraw.Draw(cartoon).ellipse((90, 90, 400, 400), "red", "black", 6)
    assert get_failed_check(product) is get_failed_check(cartoon) is None


@settings(max_examples=25)
@given(
    st.integers(0, 4),
    st.sampled_from(list(DUPLICATE_TRANSFORMS)),
    st.integers(0, 99),
    st.booleans(),
)
def test_duplicate_matches_only_its_original(photo_index, transform, seed, is_first):
    copy = create_gray_thumbnail(
        DUPLICATE_TRANSFORMS[transform](load_photo(PHOTO_NAMES[photo_index]), random.Random(seed))
    )
    thumbnails = [create_gray_thumbnail(load_photo(name)) for name in PHOTO_NAMES]
    thumbnails.insert(0 if is_first else 5, copy)
    expected = (
        [0, *(0 if n == photo_index else n + 1 for n in range(5))]
        if is_first
        else [*range(5), photo_index]
    )
    assert list(find_duplicates(6, thumbnails.__getitem__, 14)) == expected


def test_hash_collision_is_not_a_duplicate():
    thumbnails = [create_gray_thumbnail(load_photo(name)) for name in PHOTO_NAMES]
    assert list(find_duplicates(5, thumbnails.__getitem__, 64)) == [0, 1, 2, 3, 4]


@settings(max_examples=15)
@given(st.integers(1, 70), st.integers(1, 1100), st.integers(0, 255))
def test_quality_metrics_are_finite_for_any_size(width, height, level):
    metrics = measure_quality(Image.new("RGB", (width, height), (level,) * 3))
    assert np.isfinite(list(metrics.values())).all() and metrics["contrast"] == 0


def test_best_duplicate_is_kept(kgen):
    generator = random.Random(0)
    exif = Image.Exif()
    exif[0x0112] = 6
    write_image("a.jpg", "coffee")
    shutil.copy("in/a.jpg", "in/a (1).jpg")
    write_image("a-small.jpg", load_photo("coffee").resize((450, 300)), "a cup")
    write_image("a-turned.JPG", load_photo("coffee").rotate(90, expand=True), exif=exif, quality=80)
    write_image("b.jpg", "chelsea")
    write_image(
        "b-enlarged.png", load_photo("chelsea").resize((902, 600), Image.Resampling.LANCZOS)
    )
    write_image("c.jpg", "astronaut")
    write_image("c-noisy.jpg", DEGRADATIONS["noisy"](load_photo("astronaut"), generator))
    records = get_records_by_name(kgen(f"curate in {SKIP_MODEL_CHECKS} --json"))
    assert {name: record["copy_of"] or record["check"] for name, record in records.items()} == {
        "a.jpg": None, "a (1).jpg": "in/a.jpg", "a-small.jpg": "in/a.jpg",
        "a-turned.JPG": "in/a.jpg", "b.jpg": None, "b-enlarged.png": "in/b.jpg",
        "c.jpg": None, "c-noisy.jpg": "noise",
    }  # fmt: skip
    assert records["a-turned.JPG"]["size"] == "600x400"
    assert records["a.jpg"]["caption"] == "a cup"


def get_kept_names(kgen):
    outcome = kgen("curate in --only duplicates --no-page --json")
    return {name for name, check in get_failed_checks(outcome).items() if check is None}


def test_original_is_preferred_to_recompressed_copy(kgen):
    drawing = Image.new("RGB", (256, 256), "white")
    ImageDraw.Draw(drawing).text((10, 10), "Ag\nkQ", "navy", ImageFont.load_default(100))
    original = write_image("drawing.png", drawing, compress_level=9)
    assert write_image("drawing.jpg", drawing, quality=90).stat().st_size > original.stat().st_size
    original = write_image("coffee.jpg", "coffee", quality=75)
    write_image("coffee-resaved.jpg", Image.open(original), quality=98)
    original = write_image("cat.jpg", "chelsea", quality=95)
    write_image("cat-decoded.png", Image.open(original))
    write_image("cat-gray.png", load_photo("chelsea").convert("L"))
    write_image("rocket.jpg", "rocket", quality=95)
    write_image(
        "rocket-decoded.png",
        DUPLICATE_TRANSFORMS["recompressed"](load_photo("rocket"), random.Random(0)),
    )
    assert get_kept_names(kgen) == {"drawing.png", "coffee.jpg", "cat.jpg", "rocket.jpg"}


@pytest.mark.parametrize("resample", ["LANCZOS", "BICUBIC", "BILINEAR"])
def test_original_is_preferred_to_resized_copies(kgen, resample):
    generator = random.Random(resample)
    for name in PHOTO_NAMES[:3]:
        original = load_photo(name).crop((100, 30, 356, 286))
        write_image(f"{name}.jpg", original)
        for label, scale in (
            ("up", generator.uniform(1.2, 2)),
            ("down", generator.uniform(0.6, 0.9)),
        ):
            copy = original.resize((round(256 * scale),) * 2, Image.Resampling[resample])
            copy = copy.filter(ImageFilter.SHARPEN) if label == "down" else copy
            write_image(f"{name}-{label}.jpg", copy, quality=90)
    assert get_kept_names(kgen) == {f"{name}.jpg" for name in PHOTO_NAMES[:3]}


def test_unusable_images_are_rejected_without_aborting(kgen):
    content = write_image("good.jpg", "coffee").read_bytes()
    Path("in/cut.jpg").write_bytes(content[: len(content) // 2])
    Path("in/empty.png").touch()
    write_image("tiny\x1b[2J.jpg", load_photo("rocket").resize((300, 200)))
    write_image("latin.jpg", "chelsea").with_suffix(".txt").write_bytes("café".encode("cp1252"))
    lines = kgen(f"curate in {SKIP_MODEL_CHECKS}").out.splitlines()
    assert lines[0].startswith("reject\tin/cut.jpg\tit is damaged")
    assert lines[1:] == [
        "reject\tin/empty.png\tit is not a supported image; save it as PNG or JPEG",
        "keep\tin/good.jpg\tpassed; it has no caption",
        "reject\tin/tiny\\x1b[2J.jpg\ttoo small (200; --min-size is 256)",
        "reject\tin/latin.jpg\tlatin.txt is not Unicode text; save it as UTF-8",
    ]


def test_export_preserves_captions_and_repeats(kgen):
    write_image("10_a cat/a.jpg", "chelsea")
    write_image("2_x/b.jpg", "coffee")
    write_image("2_x/B.png", "rocket")
    write_image("c.jpg", "astronaut", "café\nau lait")
    write_image("d.jpg", DEGRADATIONS["dark"](load_photo("camera"), random.Random(0)), "dark")
    Path("in/metadata.csv").write_text("file_name,text\n2_x/b.jpg,a cup\n2_x/B.png,a rocket")
    original_contents = read_directory_contents("in")
    kgen(f"curate in {SKIP_MODEL_CHECKS} -o out")
    assert read_directory_contents("in") == original_contents

    def read_examples(directory):
        dataset_examples = read_dataset(Path(directory)).examples
        return {
            (e.path.read_bytes(), e.caption, e.repeats)
            for e in dataset_examples
            if e.caption != "dark"
        }

    assert read_examples("out") == read_examples("in") and not read_dataset(Path("out")).skipped
    assert len(list(Path("out").rglob("[!.]*.*"))) == 8

    # A stricter run deletes only the newly rejected files that kgen exported.
    load_photo("camera").save("out/mine.jpg")
    assert "1 image from elsewhere" in kgen(f"curate in {SKIP_MODEL_CHECKS} --strict -o out").err
    assert {path.name for path in Path("out").glob("[!.]*")} == {"c.jpg", "c.txt", "mine.jpg"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-o in/out", "never changed"),
        ("-o . --force", "never changed"),
        ("-o link --force", "never changed"),
        ("-o linking --force", "never changed"),
        ("--page link/a.html", "never changed"),
        ("-o old.html", "is a file"),
        ("--page old.html", "--force"),
        ("--page a.png", "ends in .html"),
        ("--page a.html --no-page", "choose one"),
        ("-o -", "cannot take -"),
        ("--skip nosie", "did you mean noise?"),
        ("--max-watermark 50", "from 0 to 1"),
        ("--max-blur nan", "from 0 to 100"),
        ("--only size --max-blur 3", "blur is not checked"),
        ("--device tpu", "--device"),
    ],
)
def test_invalid_input_is_rejected_before_processing(kgen, home, flags, message):
    write_image("part/a.jpg", "chelsea")
    Path("old.html").touch()
    Path("link").symlink_to("in")
    Path("linking").mkdir()
    Path("linking/part").symlink_to("../in/part")
    original_contents = read_directory_contents(home.parent)
    assert message in kgen(f"curate in {flags}", code=2).err
    assert read_directory_contents(home.parent) == original_contents


def test_page_avoids_dataset_directory_and_existing_files(kgen, home, monkeypatch):
    write_image("a.jpg", "chelsea")
    monkeypatch.chdir("in")
    for _ in range(2):
        kgen("curate . --only size")
    assert read_directory_contents(home).keys() == {
        "in/a.jpg",
        "in-curated.html",
        "in-curated-2.html",
    }


def test_scores_are_cached_by_content(kgen, home, monkeypatch):
    write_image("a.jpg", "chelsea")
    first = get_records_by_name(kgen(f"curate in {SKIP_MODEL_CHECKS} --json"))["a.jpg"]["scores"]
    Path("in/a.jpg").rename("in/b.jpg")
    with monkeypatch.context() as patch:
        patch.delattr(feature_extraction, "read_image")
        patch.delattr(feature_extraction, "read_draft_image")
        assert (
            get_records_by_name(kgen(f"curate in {SKIP_MODEL_CHECKS} --json"))["b.jpg"]["scores"]
            == first
        )
    write_image("b.jpg", Image.new("RGB", (300, 300)))
    assert get_failed_checks(kgen(f"curate in {SKIP_MODEL_CHECKS} --json")) == {"b.jpg": "contrast"}

    (database,) = (home.parent / "cache/scores").iterdir()
    database.write_bytes(database.read_bytes()[:4096] + b"damaged" * 999)  # after the schema page
    outcome = kgen(f"curate in {SKIP_MODEL_CHECKS} --json")
    assert get_failed_checks(outcome) == {"b.jpg": "contrast"} and "kgen cache clear" in outcome.err
    assert {row["kind"]: row["files"] for row in kgen("cache info --json").records}["scores"] == 1
    kgen("cache clear")
    assert not database.exists()


def test_majority_rejection_warns(kgen):
    for name in PHOTO_NAMES[:3]:
        write_image(f"{name}.jpg", DEGRADATIONS["noisy"](load_photo(name), random.Random(0)))
    assert "add --skip noise" in kgen(f"curate in {SKIP_MODEL_CHECKS}").err
    assert "kept 3 of 3" in kgen(f"curate in {SKIP_MODEL_CHECKS} --max-noise 99").err


def test_unavailable_model_error_suggests_skip(kgen, monkeypatch):
    monkeypatch.setattr(scoring_models, "SIMILARITY", ModelSource("nobody/nothing"))
    write_image("a.jpg", "chelsea")
    assert "--skip watermark,aesthetic,similarity" in kgen("curate in", code=1).err


def test_torch_is_not_imported_without_model_checks():
    write_image("a.jpg", "chelsea")
    code = (
        "import sys; from kgen.cli.main import run_command;"
        "sys.exit(run_command('curate in --dry-run'.split()) or run_command('curate in "
        f"{SKIP_MODEL_CHECKS}'.split())"
        "or 'torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("answer", "caption"),
    [
        (" In this image we can see a dog. It runs.", "a dog"),
        ("The image shows St. Paul's at\nnight.", "St. Paul's at night"),
        ("A red fox.", "A red fox"),
    ],
)
def test_caption_is_one_sentence_without_preamble(answer, caption):
    assert extract_caption(answer) == caption


def test_pretrained_scoring_models(siglip, smolvlm, kgen, monkeypatch, loaded_components):
    monkeypatch.setattr(scoring_models, "SIMILARITY", ModelSource(Path(siglip)))
    monkeypatch.setattr(scoring_models, "CAPTIONER", ModelSource(Path(smolvlm)))
    watermarked = load_photo("rocket").copy()
    ImageDraw.Draw(watermarked).text((470, 12), "© Sam Hale", "white", ImageFont.load_default(24))
    write_image("cat.jpg", "chelsea")
    write_image("cup.jpg", "coffee", "a herd of elephants")
    write_image("signed.jpg", watermarked)
    write_image("woman.jpg", "astronaut", "[trigger] woman, smiling")
    first = kgen("curate in --json")
    expected = {
        "cat.jpg": None,
        "cup.jpg": "similarity",
        "signed.jpg": "watermark",
        "woman.jpg": None,
    }
    assert get_failed_checks(first) == expected
    assert "cat" in get_records_by_name(first)["cat.jpg"]["caption"].lower()

    loaded_components.clear()
    assert kgen("curate in --json").out == first.out
    Path("in/cup.txt").write_text("стадо слонов")
    assert "SigLIP reads only English" in kgen("curate in").err
    for name in "cat", "cup", "woman":
        Path(f"in/{name}.txt").write_text("ohwx style")
    assert "kept 3 of 4" in kgen("curate in").err
    assert get_failed_checks(kgen("curate in --json --min-aesthetic 10"))["cat.jpg"] == "aesthetic"
    assert not loaded_components


def test_page_escapes_text_and_shows_duplicates(kgen, home, page, monkeypatch):
    monkeypatch.setattr("kgen.curate.page.MAX_DISPLAYED_IMAGES", 4)
    text = "</q><script>throw 1</script> {{ total }}"
    write_image("'><img src=x>.jpg", "chelsea", text)
    for name in PHOTO_NAMES[:2]:
        write_image(f"{name}.jpg", name)
    write_image("copy.jpg", "coffee", quality=70)
    Path("in/empty.jpg").touch()
    kgen(f"curate {home / 'in'} {SKIP_MODEL_CHECKS} --page a.html")
    assert str(home) not in Path("a.html").read_text()

    page.goto((home / "a.html").as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert "4 of them are shown" in page.inner_text("body") and page.inner_text("q") == text
    page.select_option("#sort-key", "size")
    assert page.locator("article bdi").first.inner_text() == "'><img src=x>.jpg"
    page.click("button[value=duplicates]")
    (card,) = page.locator("article:visible").all()
    assert "a copy of coffee.jpg" in card.inner_text() and card.locator("img").count() == 2
    assert card.locator(".label").all_inner_texts() == ["rejected 600x400", "stays 600x400"]


def test_the_page_filters_sorts_and_shows_full_resolution(kgen, home, page, monkeypatch):
    orientation = Image.Exif()
    orientation[0x0112] = 6
    write_image("rocket.jpg", "rocket")
    write_image("rotated.webp", "coffee", exif=orientation)
    write_image("small.jpg", load_photo("chelsea").resize((300, 200)))
    write_image("large.png", "astronaut")
    Path("in/empty.jpg").touch()
    monkeypatch.setattr("kgen.curate.page.MAX_FULL_RESOLUTION_BYTES", 500_000)
    kgen("curate in --only size --page a.html")
    page.goto((home / "a.html").as_uri())

    def get_visible_names():
        return [Path(name).stem for name in page.locator("article:visible bdi").all_inner_texts()]

    def wait_for_image_size(width, height):
        expect(image).to_have_js_property("naturalWidth", width)
        expect(image).to_have_js_property("naturalHeight", height)

    page.click("button[value=rejected]")
    assert get_visible_names() == ["small", "empty"]
    page.click("button[value='*']")
    page.select_option("#sort-key", "size")
    assert get_visible_names() == ["small", "rotated", "rocket", "large", "empty"]
    page.select_option("#sort-direction", "-1")
    assert get_visible_names() == ["large", "rocket", "rotated", "small", "empty"]

    image = page.locator("#viewport img")
    page.click("[data-name='rocket.jpg']")
    wait_for_image_size(640, 427)
    assert image.bounding_box()["width"] == 390
    page.click("#zoom")
    assert image.bounding_box()["width"] == 640
    page.keyboard.press("ArrowRight")
    wait_for_image_size(400, 600)
    page.go_back()
    expect(page.locator("dialog")).to_be_hidden()

    page.click("[data-name='large.png']")
    expect(page.locator("#missing")).to_contain_text("This is a thumbnail")
    page.set_input_files("#missing input", home / "in")
    wait_for_image_size(512, 512)
    expect(page.locator("#missing")).to_be_hidden()

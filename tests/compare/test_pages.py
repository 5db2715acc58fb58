"""The ballot and the report, in headless Chromium."""

import json
import shutil
from pathlib import Path

from kgen.compare import pages
from kgen.compare.study import read_study
from tests.compare.conftest import SMALL_MODEL_FLAGS, write_votes
from tests.support import write_rows


def open_page(page, path):
    page.goto(Path(path).absolute().as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_keyboard_votes_appear_in_the_report_bars(kgen, eight_prompts, page, monkeypatch):
    monkeypatch.setattr(pages, "MAX_EMBEDDED_BYTES", 0)
    kgen(f"compare prompts.csv {SMALL_MODEL_FLAGS} --vary steps=1,2")
    variants = {cell.blind_id: index for _, index, cell in read_study(Path("study")).iter_cells()}
    shutil.copytree("study/ballot", "sent")
    open_page(page, "sent/index.html")

    def get_displayed_question():
        """Return the prompt, the question, and the variant index of the left image."""
        prompt, source, question = page.wait_for_function(
            """!document.querySelector('#choices :disabled') &&
            [...document.querySelectorAll('#prompt, #left img, #question')]
            .map(node => node.src ?? node.textContent)"""
        ).json_value()
        return prompt, question, variants[Path(source).stem]

    for index in range(16):
        prompt, question, left = displayed = get_displayed_question()
        if index == 5:
            page.keyboard.press("ArrowDown")
            page.keyboard.press("u")
            page.reload()
            assert get_displayed_question() == displayed
            assert page.text_content("#progress") == "2 of 8 pairs"
        # Variant 1 wins every "prompt" question. Variant 0 wins "looks" for the sea prompts, and
        # the remaining votes are ties.
        if "prompt" in question:
            preferred_variant = 1
        elif "sea" in prompt:
            preferred_variant = 0
        else:
            preferred_variant = None
        page.keyboard.press(
            {left: "ArrowLeft", 1 - left: "ArrowRight", None: "t"}[preferred_variant]
        )
    assert page.is_visible("#done")
    with page.expect_download() as download:
        page.keyboard.press("s")
    download.value.save_as("votes.json")
    assert "The winner is steps=2" in kgen("tally study votes.json").out

    orders = page.evaluate(
        "['1', '2', '3', '4'].map(n => (state.voter = n.repeat(20), [...iteratePairs()]))"
    )
    assert len({tuple(pair["prompt"] for pair in order) for order in orders}) == 4
    assert (
        8 < sum(pair["files"] == sorted(pair["files"]) for order in orders for pair in order) < 24
    )

    open_page(page, "study/report.html")
    bars = page.locator(".bar").evaluate_all(
        """bars => bars.map(bar => [...bar.children].map(span =>
        [span.className, +span.textContent, +(span.offsetWidth / bar.offsetWidth).toFixed(1)]))"""
    )
    assert bars == [
        [["losses", 8, 1]], [["losses", 4, 1]], [["losses", 4, 1]],
        [["wins", 4, 0.5], ["ties", 4, 0.5]], [["ties", 4, 1]], [["wins", 4, 1]],
    ]  # fmt: skip
    assert "No winner yet" in page.text_content("#looks .verdict")
    last_image_width = "document.images[15].naturalWidth"
    assert page.evaluate(last_image_width) == 0
    page.locator(".row").last.scroll_into_view_if_needed()
    page.wait_for_function(last_image_width)


def test_user_text_is_escaped(kgen, page):
    text = """=SUM\\(A1\\) </script><script>throw 1</script><img src=x> "it's" &amp; {{ 7 }} <!--"""
    displayed_text = text.replace("\\", "")
    write_rows({"prompt": text, "category": text + "\x1b[2J"})
    kgen(f"compare rows.jsonl {SMALL_MODEL_FLAGS} --steps 1 --vary", "negative=none,sea," + text)
    write_votes(lambda *_: "left")
    assert "\x1b" not in kgen("tally study votes.json").out
    shutil.copy("study/ballot/index.html", "alone.html")
    open_page(page, "alone.html")
    page.click("[value=tie]")
    assert page.text_content("#prompt") == displayed_text
    open_page(page, "study/report.html")
    assert (page.locator("script").count(), page.locator("img").count()) == (1, 3)
    assert text in page.text_content("#votes") and text in page.text_content("#times")
    page.click("figure a")
    page.keyboard.press("ArrowLeft")
    case = json.loads(Path("study/study.json").read_text())["cases"][0]
    assert page.text_content("#command") == case["cells"][2]["command"]
    assert displayed_text in page.text_content("#caption") and case["prompt"] == displayed_text
    page.wait_for_function("document.querySelector('#view img').naturalWidth == 32")
    names = [path.name for path in Path("study").rglob("*")]
    assert not any(character in name for name in names for character in "<>\"'=(")

"""The report in headless Chromium: printing, small screens and the enlarged view."""

import re
import zlib
from pathlib import Path

import pytest

from kgen.compare.study import read_study
from tests.compare.ballots import open_page
from tests.compare.conftest import write_votes

REPORT = "study/report.html"


def test_the_printed_report_has_every_image_and_the_bars(kgen, image_study, page):
    write_votes(lambda *_: "right")
    kgen("tally study votes.json")
    page.set_viewport_size({"width": 1400, "height": 50})
    open_page(page, REPORT)
    page.add_style_tag(content="@media screen { .row { margin-top: 9000px; } }")
    pdf = page.pdf()
    # Chromium embeds a JPEG unchanged.
    previews = list(Path("study/previews").iterdir())
    assert len(previews) == 17 and all(path.read_bytes() in pdf for path in previews)
    streams = re.findall(rb"/FlateDecode\s*/Length \d+>> stream\n(.*?)\nendstream", pdf, re.DOTALL)
    assert b".1647 .4353 .7882 rg" in b"".join(map(zlib.decompress, streams))  # the color of wins


@pytest.mark.parametrize(("width", "height"), [(740, 340), (320, 568)])
def test_a_long_prompt_hides_no_setting(image_study, page, width, height):
    def is_unobscured(selector):
        return page.locator(selector).first.evaluate(
            """node => {
                const { left, top, width, height } = node.getBoundingClientRect();
                return node.contains(document.elementFromPoint(left + width / 2, top + height - 3));
            }"""
        )

    page.set_viewport_size({"width": width, "height": height})
    open_page(page, REPORT)
    page.locator(".settings").first.scroll_into_view_if_needed()
    assert "seed=" in page.text_content(".settings") and is_unobscured(".settings")
    page.click("a[data-command]")
    assert page.text_content("#settings").startswith("guidance=1 · seed=")
    assert all(map(is_unobscured, ("#settings", "#view", "#copy", "#close")))


def test_back_closes_the_enlarged_view_and_copy_is_confirmed(image_study, page):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    open_page(page, REPORT)
    page.click(".source a")
    page.wait_for_function("document.querySelector('#view img').naturalWidth == 128")
    page.click("#next")
    page.click("#copy")
    page.wait_for_selector("text=Copied")
    command = read_study(Path("study")).cases[0].cells[0].command
    assert page.evaluate("navigator.clipboard.readText()") == command
    page.go_back()
    page.wait_for_selector("dialog", state="hidden")
    assert page.url.endswith(REPORT)

    page.click("a[data-command]")
    page.click("#close")  # removes the history entry too
    page.wait_for_function("history.state === null")
    page.go_back()
    assert page.url == "about:blank"


def test_prores_plays_and_each_recipe_has_its_own_prompt(video_study, page):
    assert [path.suffix for path in Path("study/results").glob("[!.]*")] == [".mov"] * 2
    open_page(page, REPORT)
    page.click("a[data-command]")
    for recipe, prompt in (("sea.yaml", "the sea"), ("dunes.yaml", "dunes")):
        page.wait_for_function("document.querySelector('#view video').videoWidth == 32")
        assert page.text_content("#settings").startswith(f"recipe={recipe}")
        assert page.text_content("#caption") == prompt
        page.click("#next")

"""The ballot in headless Chromium: a gesture is one vote, and no vote is lost."""

import json
import shutil
from pathlib import Path

import pytest

from kgen.compare import pages
from kgen.compare.study import read_study
from tests.compare.ballots import (
    cast_votes,
    count_votes,
    download_votes,
    get_choices,
    open_page,
    wait_for_pair,
)
from tests.storage.test_written_by_0_4_0 import extract_fixture


def get_center(page, selector):
    box = page.locator(selector).bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def freeze_clock(page):
    page.clock.install(time=0)
    page.clock.pause_at(3600)


def test_a_double_click_or_a_held_key_is_one_vote(image_study, page):
    freeze_clock(page)
    open_page(page)
    page.dblclick("[value=left]")
    assert get_choices(page) == ["left"]
    assert page.text_content("#status") == "Vote 1: A, for “Which follows the prompt better?”"
    page.clock.run_for(500)
    page.click("[value=left]")
    assert get_choices(page) == ["left"] * 2

    for count, key in enumerate(("Enter", "Space", "b"), 1):
        wait_for_pair(page)
        page.focus("[value=right]")
        for _ in range(3):
            page.keyboard.down(key)
            page.evaluate(
                "Promise.all([...document.querySelectorAll('#media img')].map(i => i.decode()))"
            )
        page.keyboard.up(key)
        assert get_choices(page)[2:] == ["right"] * count
    page.dblclick("#undo")
    assert len(get_choices(page)) == 4


def test_a_double_tap_is_one_vote(image_study, browser):
    with browser.new_context(
        has_touch=True, is_mobile=True, viewport={"width": 390, "height": 700}
    ) as context:
        freeze_clock(page := context.new_page())
        open_page(page)
        # The second tap would reach the next question, and then the next pair.
        for choice, expected in (("left", ["left"]), ("right", ["left", "right"])):
            wait_for_pair(page)
            x, y = get_center(page, f"[value={choice}]")
            page.touchscreen.tap(x, y)
            page.clock.run_for(300)
            page.touchscreen.tap(x + 9, y + 9)
            page.clock.run_for(500)
            assert get_choices(page) == expected


def test_the_image_viewer_ignores_vote_keys(image_study, page):
    open_page(page)
    wait_for_pair(page)
    page.dblclick("#left img")
    for key in ("b", "ArrowDown", "ArrowRight"):
        page.keyboard.press(key)
    assert page.text_content("#enlarged-label") == "B"
    assert page.get_attribute("#enlarged", "src") == page.get_attribute("#right img", "src")
    page.go_back()
    page.wait_for_selector("#viewer", state="hidden")
    assert get_choices(page) == []
    cast_votes(page, ["ArrowRight"])
    assert get_choices(page) == ["right"]


def test_retracted_votes_are_removed_from_the_tally(kgen, image_study, page):
    open_page(page)
    for name, keys, expected in (
        ("1", "ababab", 6),
        ("2", "uu", 4),
        ("3", "t", 5),
        ("4", "u" * 5, 0),
    ):
        cast_votes(page, keys)
        download_votes(page, f"{name}.json")
        assert count_votes(kgen, f"{name}.json") == expected
    assert count_votes(kgen, "1.json") == 0
    shutil.rmtree("study/votes")
    assert count_votes(kgen, "3.json", "2.json", "1.json") == 5


def test_new_voter_keeps_the_votes_when_the_download_fails(kgen, image_study, browser):
    with browser.new_context(accept_downloads=False) as context:
        open_page(page := context.new_page())
        page.on("dialog", lambda dialog: dialog.accept())
        cast_votes(page, "abt")
        with page.expect_download() as download:
            page.click("#new-voter")
        assert download.value.failure() and get_choices(page) == []
        cast_votes(page, "t")
        page.reload()
        page.click("#earlier-voters")
        assert page.text_content("#voters span").startswith("3 votes")
        page.click("text=Resume")
        assert get_choices(page) == ["left", "right", "tie"]
        stored = page.evaluate("({...localStorage})")
    with browser.new_context() as context:
        open_page(page := context.new_page())
        page.evaluate("stored => Object.assign(localStorage, stored)", stored)
        page.reload()
        page.click("#earlier-voters")
        with page.expect_download() as download:
            page.click("#voters >> text=Save votes")
        assert count_votes(kgen, download.value.path()) == 1


def test_unsaved_0_4_0_votes_are_preserved_when_the_study_is_extended(kgen, page):
    extract_fixture("study")
    open_page(page)
    cast_votes(page, "abt")
    kgen("compare prompts.txt -m mini --steps 4 --size 32x32 --vary guidance=2,7,9")
    page.reload()
    assert page.text_content("#progress") == "1 of 6 pairs"
    download_votes(page, "votes.json")
    votes = json.loads(Path("votes.json").read_text())["votes"]
    assert [vote["choice"] for vote in votes] == ["left", "right", "tie"]
    assert count_votes(kgen, "votes.json") == 4 + 3


def test_the_source_is_shown_and_a_pair_can_be_skipped(kgen, image_study, page, monkeypatch):
    monkeypatch.setattr(pages, "MAX_EMBEDDED_BYTES", 0)
    kgen(image_study)
    open_page(page)
    _, source, left, *_ = wait_for_pair(page)
    assert Path(source).name in read_study(Path("study")).cases[0].sources
    page.wait_for_function("document.querySelector('#sources img').naturalWidth == 128")
    Path("study/ballot/pictures", Path(left).name).unlink()
    page.reload()
    page.wait_for_selector("#media-error")
    page.keyboard.press("a")
    page.click("#skip")
    cast_votes(page, "t" * 14)
    assert get_choices(page) == ["tie"] * 14 and page.is_hidden("#media-error")
    assert page.text_content("#unskip") == "Return to 1 skipped pair"
    page.click("#unskip")
    page.wait_for_selector("#media-error")


@pytest.mark.parametrize(("width", "height"), [(740, 340), (320, 568)])
def test_a_long_prompt_hides_no_button(image_study, page, width, height):
    page.set_viewport_size({"width": width, "height": height})
    open_page(page)
    wait_for_pair(page)
    for element in page.locator("button:visible, #question, #media img").all():
        box = element.bounding_box()
        assert box["y"] + box["height"] <= height and box["x"] + box["width"] <= width
    assert page.locator("#left img").bounding_box()["height"] > 80


def test_arrow_keys_do_not_vote_on_a_paused_video(video_study, page):
    open_page(page)
    wait_for_pair(page)
    assert page.text_content("#progress") == "0 of 1 pair"
    captions = page.locator("figcaption").all_text_contents()
    cells = read_study(Path("study")).cases[0].cells
    prompts = {cells[0].blind_id: "the sea", cells[1].blind_id: "dunes"}
    assert captions == [
        prompts[blind_id] for blind_id in page.evaluate("currentQuestion.files.map(getBlindId)")
    ]
    page.wait_for_function("document.querySelector('#left video').played.length")
    page.click("#left video", position={"x": 60, "y": 60})
    page.wait_for_function("document.querySelector('#left video').paused")
    page.keyboard.press("ArrowRight")
    page.evaluate("document.activeElement.blur()")
    page.keyboard.press("ArrowRight")
    assert get_choices(page) == [] and "No vote" in page.text_content("#status")
    page.keyboard.press("b")
    assert get_choices(page) == ["right"]

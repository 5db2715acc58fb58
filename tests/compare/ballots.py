"""Playwright helpers that simulate a voter on the ballot page."""

import json
from pathlib import Path

GET_DISPLAYED_PAIR = """!document.querySelector('#choices :disabled') &&
    [...document.querySelectorAll('#prompt, #media :is(img, video), #question')]
    .map(node => node.src ?? node.textContent)"""


def open_page(page, path="study/ballot/index.html"):
    page.goto(Path(path).absolute().as_uri())
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def wait_for_pair(page):
    """Return the displayed prompt, media URLs and question, once they can be voted on."""
    return page.wait_for_function(GET_DISPLAYED_PAIR).json_value()


def cast_votes(page, keys):
    for key in keys:
        wait_for_pair(page)
        page.keyboard.press(key)


def get_choices(page):
    """Return the current voter's choices, as the browser has stored them."""
    stored = json.loads(page.evaluate("localStorage.getItem(STORAGE_KEY)"))
    return [vote["choice"] for vote in stored["votes"]]


def download_votes(page, path):
    with page.expect_download() as download:
        page.keyboard.press("s")
    download.value.save_as(path)
    assert download.value.suggested_filename in page.text_content("#status")


def count_votes(kgen, *vote_files):
    return kgen("tally study --json", *vote_files).records[0]["votes"]

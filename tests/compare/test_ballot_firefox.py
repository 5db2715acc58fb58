"""Voting, reloading and saving in stock Firefox."""

import json
import shutil
from pathlib import Path

import pytest

from tests.compare.ballots import GET_DISPLAYED_PAIR, count_votes
from tests.compare.firefox import launch_firefox, wait_until

LEFT_ARROW, RIGHT_ARROW = "\ue012", "\ue014"  # WebDriver's key codes


@pytest.fixture
def firefox(home, tmp_path):
    if not (executable := shutil.which("firefox-esr") or shutil.which("firefox")):
        pytest.skip("firefox is not on the PATH")
    with launch_firefox(executable, tmp_path / "profile", download_directory=home) as firefox:
        yield firefox


def test_voting_reloading_and_saving(kgen, image_study, firefox):
    def wait_for_pair():
        return wait_until(lambda: firefox.evaluate(GET_DISPLAYED_PAIR))

    def cast_votes(keys):
        for key in keys:
            wait_for_pair()
            firefox.press_key(key)

    def download_votes(name):
        firefox.press_key("s")
        # Firefox reserves the name with an empty file.
        (path,) = wait_until(
            lambda: [
                candidate
                for candidate in Path().glob("votes-????????.json")
                if candidate.stat().st_size
            ]
        )
        return [vote["choice"] for vote in json.loads(path.rename(name).read_text())["votes"]]

    firefox.send_command("Navigate", url=Path("study/ballot/index.html").absolute().as_uri())
    wait_for_pair()
    firefox.click_element("[value=tie]", click_count=2)
    cast_votes(["a", RIGHT_ARROW, "b", "t", LEFT_ARROW])
    displayed_pair = wait_for_pair()
    firefox.send_command("Refresh")
    assert wait_for_pair() == displayed_pair
    assert download_votes("first.json") == ["tie", "left", "right", "right", "tie", "left"]
    assert count_votes(kgen, "first.json") == 6

    cast_votes("uu")
    firefox.send_command("Refresh")
    assert download_votes("second.json") == ["tie", "left", "right", "right"]
    assert count_votes(kgen, "second.json") == 4

"""Tests of the warnings about a dataset's captions."""

from pathlib import Path

from tests.train.support import TRAIN_COMMAND, write_dataset


def test_unknown_words_are_reported_but_the_trigger_is_not(kgen):
    write_dataset()
    Path("pictures/a.txt").write_text("a zebra at noon")
    flags = "--trigger ohwx --steps 1 --previews 1 --preview 'a lake' -o look.safetensors"
    warnings = [
        line for line in kgen(f"{TRAIN_COMMAND} {flags}").err.splitlines() if "know" in line
    ]
    assert any(line.endswith("zebra") for line in warnings)
    assert not any("ohwx" in line for line in warnings)

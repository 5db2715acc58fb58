"""Images are saved while the next one is generated."""

import threading

import pytest

from kgen.generate.image_pipeline import ImagePipeline
from kgen.storage import image_sink
from tests.support import write_rows

FLAGS = "-m mini --steps 1 --size 32x32 -o out/ --json"


@pytest.mark.parametrize("command", ["txt2img hills -s 1 --count 2", "batch rows.jsonl"])
def test_the_second_image_starts_before_the_first_is_written(kgen, monkeypatch, command):
    write_rows({"prompt": "hills", "seed": 1}, {"prompt": "dunes", "seed": 2})
    generate_batch, write_image = ImagePipeline.generate_batch, image_sink._write_image
    has_started = [threading.Event(), threading.Event()]
    unstarted_events = iter(has_started)

    def record_start(*arguments, **options):
        next(unstarted_events).set()
        return generate_batch(*arguments, **options)

    def write_after_second_start(*arguments):
        assert has_started[1].wait(30)
        return write_image(*arguments)

    monkeypatch.setattr(ImagePipeline, "generate_batch", record_start)
    monkeypatch.setattr(image_sink, "_write_image", write_after_second_start)
    assert [row["seed"] for row in kgen(f"{command} {FLAGS}").records] == [1, 2]

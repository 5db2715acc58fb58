"""A fake executor, and helpers that inspect a batch's results."""

import itertools
from pathlib import Path

from PIL import Image

from kgen.core.hashing import compute_fingerprint
from kgen.tasks.events import ImageGenerated, PromptsResolved, ResumeCheckpoint

BATCH_COMMAND = "batch rows.jsonl -m mini --steps 1 --size 16x16 --json"
VIDEO_ROW = {"scenes": [{"prompt": "hills", "seconds": 0.125}]}


class FakeExecutor:
    """Fake executor that derives a solid color from the prompts, seed and input images."""

    def __init__(self):
        self.generated_keys = []
        self.before_each = lambda: None

    def run(self, plan, on_event):
        on_event(PromptsResolved(plan.prompts))
        inputs = [
            input_value.tobytes().hex()
            for input_value in plan.inputs.values()
            if isinstance(input_value, Image.Image)
        ]
        is_video = plan.job.produces_video
        start_index = plan.resume.frame_count if plan.resume else 0
        for index in range(
            start_index, plan.video_spec.frame_count if is_video else len(plan.prompts)
        ):
            self.before_each()
            generation_key = (
                [plan.prompts, plan.job.seed, index]
                if is_video
                else [plan.prompts[index], plan.image_spec.seeds[index]]
            )
            color = tuple(bytes.fromhex(compute_fingerprint([generation_key, inputs])[:6]))
            on_event(ImageGenerated(index, Image.new("RGB", (16, 16), color)))
            self.generated_keys.append(generation_key)
            if is_video:
                on_event(ResumeCheckpoint(index + 1, b"state"))

    def interrupt_after(self, count):
        countdown = itertools.count(count, -1)

        def interrupt_at_zero():
            if next(countdown) == 0:
                raise KeyboardInterrupt

        self.before_each = interrupt_at_zero


def get_generated_paths(result):
    return sorted(row["path"] for row in result.records if not row.get("skipped"))


def read_png_files(directory="."):
    return {
        str(path.relative_to(directory)): path.read_bytes()
        for path in Path(directory).rglob("*.png")
    }

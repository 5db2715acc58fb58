"""SDXL baseline on OpenVINO. It needs a separate environment, as optimum-intel pins libraries."""

import sys
from pathlib import Path

from optimum.intel import OVStableDiffusionXLPipeline

from benchmarks.baselines.diffusers_sdxl import generate_image
from benchmarks.interleaving import serve_timed_runs


def main(model: str, resolution: str = "", steps: str = "") -> None:
    """Export `model` to OpenVINO if necessary, then serve timed runs if `resolution` is given."""
    export_directory = Path(f"{model}-openvino")
    if not (export_directory / "model_index.json").exists():
        options = {"export": True, "variant": "fp16", "load_in_8bit": False, "compile": False}
        OVStableDiffusionXLPipeline.from_pretrained(model, **options).save_pretrained(
            export_directory
        )
    if resolution:
        pipeline = OVStableDiffusionXLPipeline.from_pretrained(export_directory, compile=False)
        output = export_directory / "a.png"
        serve_timed_runs(
            lambda n: generate_image(
                pipeline,
                "the sea",
                seed=n,
                output=output,
                resolution=int(resolution),
                steps=int(steps) if n else 1,
            )
        )


if __name__ == "__main__":
    main(*sys.argv[1:])

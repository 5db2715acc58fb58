"""Reference diffusers pipelines, run with the settings that `FLAGS` passes to kgen."""

import diffusers
import torch

from kgen.models.catalog import BUILT_IN_DIRECTORY
from tests.support import create_generator

PROMPT = "snowy mountains at dawn!"
FLAGS = f"'{PROMPT}' -s 3 --steps 5 --guidance 5 --device cpu"


def load_reference_pipeline(pipeline_name, directory, **kwargs):
    options = {} if directory == BUILT_IN_DIRECTORY else {"variant": "fp16"}
    if pipeline_name.startswith("StableDiffusionXL"):
        options["add_watermarker"] = False
    pipeline = getattr(diffusers, f"{pipeline_name}Pipeline").from_pretrained(
        directory, dtype=torch.float32, **options, **kwargs
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def run_reference_pipeline(pipeline, **options):
    defaults = {
        "prompt": PROMPT,
        "num_inference_steps": 5,
        "guidance_scale": 5,
        "generator": create_generator(3),
    }
    return pipeline(**defaults | options).images[0]

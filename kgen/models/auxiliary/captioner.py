"""One-sentence image captioning with SmolVLM."""

import re
from pathlib import Path

import torch
import transformers
from PIL import Image

from kgen.models.components import ComponentSpec, load_tokenizer
from kgen.models.loader import ModelManager

CAPTION_PROMPT = "Write a short caption for this image."
MAX_TOKENS = 48
# The model's native resolution. By default the processor would upscale each image to four times
# this.
INPUT_RESOLUTION = 512

_PREAMBLE = re.compile(
    r"(?i)(in (this|the) (image|picture|photo),? )?"
    r"((we|i) can see |there (is|are) |(this|the) (image|picture|photo) "
    r"(shows|depicts|features|displays|contains|captures|is of|is) |(this|it) is )?"
)


def extract_caption(response: str) -> str:
    """Return the first sentence of `response`, without a preamble such as "The image shows"."""
    sentence = re.split(r"(?<=\w{3}[.!?])\s+(?=[A-Z])", " ".join(response.split()))[0]
    return _PREAMBLE.sub("", sentence, count=1).rstrip(" .,")


@torch.inference_mode()
def generate_captions(
    images: list[Image.Image], directory: Path, model_manager: ModelManager
) -> list[str]:
    processor = load_tokenizer(transformers.AutoProcessor, directory)
    module = model_manager.get_module(
        ComponentSpec(directory, "exact", lambda: transformers.AutoModelForImageTextToText)
    )
    message = {
        "role": "user",
        "content": [{"type": "image"}, {"type": "text", "text": CAPTION_PROMPT}],
    }
    inputs = processor(
        text=[processor.apply_chat_template([message], add_generation_prompt=True)] * len(images),
        images=[[image] for image in images],
        images_kwargs={"do_image_splitting": False, "size": {"longest_edge": INPUT_RESOLUTION}},
        return_tensors="pt",
    ).to(model_manager.device)
    tokens = module.generate(**inputs, do_sample=False, max_new_tokens=MAX_TOKENS)
    responses = processor.batch_decode(
        tokens[:, inputs.input_ids.shape[1] :], skip_special_tokens=True
    )
    return list(map(extract_caption, responses))

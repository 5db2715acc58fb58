"""Curation baseline on transformers and ImageHash, in fp32.

python -m benchmarks.baselines.transformers_curation DIRECTORY duplicates|scores|captions
"""

import sys
from itertools import batched
from pathlib import Path
from typing import Any

import imagehash
from PIL import Image

from kgen.models.catalog.auxiliary_models import CAPTIONER, SIMILARITY

BATCH_SIZE = 8
PROMPTS = ["a photo with a watermark", "a photo", "good photo", "bad photo"]


def print_duplicates(paths: list[Path]) -> None:
    seen_hashes: list[imagehash.ImageHash] = []
    for path in paths:
        image_hash = imagehash.phash(Image.open(path))
        if any(image_hash - seen_hash <= 8 for seen_hash in seen_hashes):
            print(path)
        else:
            seen_hashes.append(image_hash)


def print_scores(paths: list[Path]) -> None:
    import torch
    from transformers import AutoModel, AutoProcessor

    torch.set_grad_enabled(False)
    hub_kwargs: dict[str, Any] = {
        "pretrained_model_name_or_path": SIMILARITY.location,
        "revision": SIMILARITY.revision,
    }
    model = AutoModel.from_pretrained(**hub_kwargs, dtype=torch.float32)
    processor = AutoProcessor.from_pretrained(**hub_kwargs)

    def embed_texts(texts: list[str]) -> torch.Tensor:
        tokens = processor(text=texts, padding="max_length", truncation=True, return_tensors="pt")
        return torch.nn.functional.normalize(model.get_text_features(**tokens).pooler_output)

    prompts = embed_texts(PROMPTS)
    for batch_paths in batched(paths, BATCH_SIZE):
        pixels = processor(
            images=[Image.open(p).convert("RGB") for p in batch_paths], return_tensors="pt"
        )
        image_embeds = torch.nn.functional.normalize(
            model.get_image_features(**pixels).pooler_output
        )
        captions = embed_texts([path.with_suffix(".txt").read_text() for path in batch_paths])
        print(image_embeds @ prompts.T, (image_embeds * captions).sum(1))
    print_duplicates(paths)


def print_captions(paths: list[Path]) -> None:
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    from kgen.models.auxiliary.captioner import CAPTION_PROMPT, MAX_TOKENS

    hub_kwargs: dict[str, Any] = {
        "pretrained_model_name_or_path": CAPTIONER.location,
        "revision": CAPTIONER.revision,
    }
    model = AutoModelForImageTextToText.from_pretrained(**hub_kwargs, dtype=torch.float32)
    processor = AutoProcessor.from_pretrained(**hub_kwargs, do_image_splitting=False)
    message = {
        "role": "user",
        "content": [{"type": "image"}, {"type": "text", "text": CAPTION_PROMPT}],
    }
    text = processor.apply_chat_template([message], add_generation_prompt=True)
    for path in paths:
        inputs = processor(text=text, images=[Image.open(path).convert("RGB")], return_tensors="pt")
        tokens = model.generate(**inputs, max_new_tokens=MAX_TOKENS)
        print(processor.decode(tokens[0, inputs.input_ids.shape[1] :], skip_special_tokens=True))


if __name__ == "__main__":
    run_task = {"duplicates": print_duplicates, "scores": print_scores, "captions": print_captions}[
        sys.argv[2]
    ]
    run_task(sorted(Path(sys.argv[1]).glob("*.jpg")))

"""Translation into English with an OPUS-MT model."""

import warnings
from pathlib import Path

import transformers

from kgen.errors import InputError
from kgen.models.components import ComponentSpec, load_tokenizer
from kgen.models.loader import ModelManager

MAX_TOKENS = 400  # The limit per sentence; the models have 512 positions.


def translate_sentences(
    sentences: list[str], directory: Path, model_manager: ModelManager
) -> list[str]:
    # The tokenizer warns about a missing optional package.
    with warnings.catch_warnings(action="ignore"):
        tokenizer = load_tokenizer(transformers.AutoTokenizer, directory)
    component = ComponentSpec(directory, "exact", lambda: transformers.AutoModelForSeq2SeqLM)
    translations = []
    for sentence in sentences:
        batch = tokenizer(sentence, return_tensors="pt").to(model_manager.device)
        length = batch.input_ids.shape[1]
        if length > MAX_TOKENS:
            raise InputError("a sentence of the prompt is too long to translate; split it")
        output = model_manager.get_module(component).generate(
            **batch, do_sample=False, max_length=min(512, 3 * length + 16)
        )
        translations.append(tokenizer.decode(output[0], skip_special_tokens=True).strip())
    model_manager.release_unless_persistent(component)
    return translations

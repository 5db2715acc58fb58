"""The caption vocabulary, and two tiny CLIP text encoders trained to predict scene labels."""

import json
import re
from typing import Any

import torch
import torch.nn.functional as F
from tokenizers import pre_tokenizers, trainers
from torch import Tensor, nn
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTextModelWithProjection, CLIPTokenizer

from training.captions import LABEL_VALUES, generate_caption, sample_scene_labels
from training.fit import DEVICE

MAX_TOKENS = 77
HIDDEN_SIZES = (32, 48)


def build_vocabulary() -> list[str]:
    captions = " ".join(
        generate_caption(sample_scene_labels(), random_word_probability=0)[0] for _ in range(20_000)
    )
    return sorted(set(re.findall(r"[a-z]+", captions)))


def build_tokenizer(vocabulary: list[str]) -> CLIPTokenizer:
    """Build a BPE tokenizer with one token per `vocabulary` word, and subword or byte fallback."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces = alphabet + [letter + "</w>" for letter in alphabet]
    backend = CLIPTokenizer().backend_tokenizer
    trainer = trainers.BpeTrainer(
        special_tokens=pieces, end_of_word_suffix="</w>", show_progress=False
    )
    backend.train_from_iterator(vocabulary, trainer)
    merges: list[Any] = [tuple(pair) for pair in json.loads(backend.to_str())["model"]["merges"]]
    tokens = dict.fromkeys([*pieces, *map("".join, merges), "<|startoftext|>", "<|endoftext|>"])
    vocab = {token: index for index, token in enumerate(tokens)}
    return CLIPTokenizer(vocab=vocab, merges=merges, model_max_length=MAX_TOKENS)


class TextEncoders(nn.Module):
    """SDXL's two text encoders, with the classification heads used to train them."""

    def __init__(self, tokenizer: CLIPTokenizer) -> None:
        super().__init__()
        self.tokenizer = tokenizer
        first_config, second_config = (
            CLIPTextConfig(
                vocab_size=len(tokenizer),
                hidden_size=hidden_size,
                projection_dim=hidden_size,
                intermediate_size=2 * hidden_size,
                num_hidden_layers=2,
                num_attention_heads=hidden_size // 16,
                bos_token_id=tokenizer.bos_token_id,
                eos_token_id=tokenizer.eos_token_id,
                pad_token_id=tokenizer.pad_token_id,
            )
            for hidden_size in HIDDEN_SIZES
        )
        self.first = CLIPTextModel(first_config)
        self.second = CLIPTextModelWithProjection(second_config)
        # The extra class means "not stated".
        self.class_counts = [len(values) + 1 for values in LABEL_VALUES.values()]
        self.heads = nn.ModuleList(
            nn.Linear(hidden_size, sum(self.class_counts)) for hidden_size in HIDDEN_SIZES
        )

    def _tokenize_captions(self, captions: list[str], padding: str) -> Tensor:
        batch = self.tokenizer(captions, padding=padding, truncation=True, return_tensors="pt")
        return batch.input_ids.to(DEVICE)

    @torch.no_grad()
    def encode_captions(self, captions: list[str]) -> tuple[Tensor, Tensor]:
        """Return N×77×80 prompt embeddings and N×48 pooled embeddings, computed as in SDXL."""
        input_ids = self._tokenize_captions(captions, "max_length")
        outputs = [
            encoder(input_ids, output_hidden_states=True) for encoder in (self.first, self.second)
        ]
        return torch.cat([output.hidden_states[-2] for output in outputs], -1), outputs[
            1
        ].text_embeds

    def compute_loss(self, _progress: float) -> Tensor:
        captions, caption_labels = zip(
            *(generate_caption(sample_scene_labels(), 0.4) for _ in range(64)), strict=True
        )
        input_ids = self._tokenize_captions(list(captions), "longest")
        ground_truth = [
            [
                values.index(scene_labels[name]) if name in scene_labels else len(values)
                for scene_labels in caption_labels
            ]
            for name, values in LABEL_VALUES.items()
        ]
        pooled_outputs = self.first(input_ids).pooler_output, self.second(input_ids).text_embeds
        losses = [
            F.cross_entropy(logits.float(), labels, label_smoothing=0.05)
            for head, vector in zip(self.heads, pooled_outputs, strict=True)
            for logits, labels in zip(
                head(vector).split(self.class_counts, 1),
                torch.tensor(ground_truth, device=DEVICE),
                strict=True,
            )
        ]
        return torch.stack(losses).mean()

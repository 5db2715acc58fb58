"""Prompt alignment scores: the SigLIP cosine similarity of each result and its prompt."""

from itertools import batched
from pathlib import Path

from kgen.compare.anonymize import read_sample_frames
from kgen.compare.study import RESULTS_DIRECTORY, Case, Cell, MetricLog, Study
from kgen.core.hashing import compute_fingerprint
from kgen.models.catalog.auxiliary_models import SIMILARITY
from kgen.models.checkpoints.checkpoint import add_error_hint
from kgen.models.checkpoints.hub import fetch_component
from kgen.recipes.prompts.language import map_non_latin_spans, replace_emoji_with_names
from kgen.recipes.runtime import RuntimeConfig
from kgen.runtime.downloads import create_download_callback, get_source_override
from kgen.tasks.events import EventCallback, Note, Progress

SCORES_FILE = ".kgen-scores"
TEXT_BATCH_SIZE = 8


def get_score_key(case: Case, cell: Cell) -> str:
    return compute_fingerprint([case.get_prompt(cell), cell.blind_id])


def download_alignment_model(on_event: EventCallback) -> Path:
    with add_error_hint("compare without --judge, and add it later"):
        return fetch_component(
            get_source_override("KGEN_JUDGE", SIMILARITY, "judge"),
            "",
            create_download_callback(on_event),
        )


def score_prompt_alignment(
    study_directory: Path,
    study: Study,
    weights_path: Path,
    runtime_config: RuntimeConfig,
    on_event: EventCallback,
) -> None:
    """Score each cell that has no stored score. A video's score is the mean over four frames."""
    scores = MetricLog(study_directory / SCORES_FILE)
    prompts = {case.get_prompt(cell) for case, _, cell in study.iter_cells()}
    non_english_prompts = {
        prompt for prompt in prompts if map_non_latin_spans(prompt, lambda _: "") != prompt
    }
    if non_english_prompts:
        on_event(
            Note(
                "the judge reads only English, "
                f"so it leaves out {len(non_english_prompts)} of the prompts"
            )
        )
    unscored_cells = [
        (case, cell)
        for case, _, cell in study.iter_cells()
        if case.get_prompt(cell) not in non_english_prompts
        and get_score_key(case, cell) not in scores
    ]
    if not unscored_cells:
        return
    from kgen.generate.image_ops import pil_to_tensor
    from kgen.models.auxiliary.similarity import SiglipEncoder
    from kgen.models.loader import ModelManager

    model_manager = ModelManager(runtime_config)
    similarity = SiglipEncoder(weights_path, model_manager)
    text_embeddings = {
        prompt: embedding
        for batch in batched(
            dict.fromkeys(case.get_prompt(cell) for case, cell in unscored_cells), TEXT_BATCH_SIZE
        )
        for prompt, embedding in zip(
            batch, similarity.encode_texts(list(map(replace_emoji_with_names, batch))), strict=True
        )
    }
    for done_count, (case, cell) in enumerate(unscored_cells, 1):
        images = read_sample_frames(
            study_directory / RESULTS_DIRECTORY / cell.file_name, cell.is_video
        )
        image_tensors = [pil_to_tensor(image, model_manager.device) for image in images]
        score = (
            similarity.encode_images(image_tensors) @ text_embeddings[case.get_prompt(cell)]
        ).mean()
        scores.add(get_score_key(case, cell), round(float(score), 4))
        on_event(Progress("Judging", done_count, len(unscored_cells), "done"))

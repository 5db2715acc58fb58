"""Execute plans. Images and frames leave the engine as events, and the caller saves them."""

from dataclasses import replace
from functools import partial

import torch

from kgen.core.allocator import reuse_freed_memory
from kgen.core.types import PromptPair
from kgen.errors import KgenError, is_out_of_memory
from kgen.generate.image_ops import pil_to_tensor
from kgen.models.auxiliary.content_filter import ContentFilter
from kgen.models.auxiliary.translator import translate_sentences
from kgen.models.devices import get_device_fallback_warning
from kgen.models.families.factory import create_model_family
from kgen.models.finite_checks import DeferredChecks, defer_finite_checks
from kgen.models.loader import ModelManager
from kgen.models.lora.notes import collect_lora_notes
from kgen.recipes.prompts.emphasis import escape_emphasis
from kgen.recipes.prompts.language import map_non_latin_spans, replace_emoji_with_names
from kgen.recipes.prompts.safety import check_prompt
from kgen.recipes.runtime import RuntimeConfig
from kgen.runtime.downloads import DownloadedModels
from kgen.tasks.base import ExecutionPlan, LoadedModels
from kgen.tasks.events import (
    Event,
    EventCallback,
    ImageFiltered,
    ImageGenerated,
    Note,
    PromptsResolved,
)
from kgen.tasks.references import encode_references
from kgen.tasks.registry import TASKS


def _emit_checked_event(checks: DeferredChecks, on_event: EventCallback, event: Event) -> None:
    checks.raise_if_failed()
    on_event(event)


class Engine:
    def __init__(self, runtime_config: RuntimeConfig, is_persistent: bool = False) -> None:
        reuse_freed_memory()
        self.runtime_config, self.model_manager = (
            runtime_config,
            ModelManager(runtime_config, is_persistent),
        )

    @torch.inference_mode()
    def run_plan(
        self,
        plan: ExecutionPlan,
        downloads: DownloadedModels,
        on_event: EventCallback,
        requested_device: str = "",
    ) -> None:
        """Run `plan`. `requested_device` is the user's value, before it was resolved."""
        try:
            with defer_finite_checks() as finite_checks:
                self._execute_plan(
                    plan,
                    downloads,
                    partial(_emit_checked_event, finite_checks, on_event),
                    (requested_device or self.runtime_config.device) == "auto",
                )
            return
        except (RuntimeError, MemoryError, OSError) as error:
            if not is_out_of_memory(error):
                raise
        finally:
            self.model_manager.end_job()
        # Unload outside the except block, where no traceback references the job's tensors.
        self.model_manager.unload_all()
        raise KgenError(
            f"{self.model_manager.device} ran out of memory; ask for a smaller --size, or set "
            "--max-memory below what is free"
        )

    def _execute_plan(
        self,
        plan: ExecutionPlan,
        downloads: DownloadedModels,
        on_event: EventCallback,
        is_auto_device: bool,
    ) -> None:
        self.model_manager.begin_job(on_note=lambda text: on_event(Note(text)))
        if downloads.content_filter:
            on_event = self._add_content_filter(
                on_event, ContentFilter(downloads.content_filter, self.model_manager)
            )
        prompts = (
            self._translate_prompts(plan, downloads, on_event) if plan.models else plan.prompts
        )
        on_event(PromptsResolved(prompts))
        models = {
            role: create_model_family(checkpoint, self.model_manager)
            for role, checkpoint in downloads.checkpoints.items()
        }
        has_large_model = any(model.denoiser_component.is_large for model in models.values())
        if is_auto_device and (
            reason := get_device_fallback_warning(self.model_manager.device, has_large_model)
        ):
            on_event(Note(reason))
        for model in models.values():
            for text in collect_lora_notes(
                model.checkpoint, model.denoiser_component, model.text_encoder_components
            ):
                on_event(Note(text))
        warnings = (
            warning
            for model in models.values()
            for prompt_pair in dict.fromkeys(prompts)
            for warning in model.get_prompt_warnings(prompt_pair)
        )
        for warning in dict.fromkeys(warnings):
            on_event(Note(warning))
        loaded_models = LoadedModels(self.model_manager, models, downloads.auxiliary_paths)
        encode_references(plan, loaded_models)
        TASKS[plan.job.task].execute_plan(replace(plan, prompts=prompts), loaded_models, on_event)

    def _add_content_filter(
        self, on_event: EventCallback, content_filter: ContentFilter
    ) -> EventCallback:
        def filter_event(event: Event) -> None:
            if isinstance(event, ImageGenerated) and not content_filter.is_safe(
                pil_to_tensor(event.image, self.model_manager.device)
            ):
                event = ImageFiltered(event.image_index)
            on_event(event)

        return filter_event

    def _translate_prompts(
        self, plan: ExecutionPlan, downloads: DownloadedModels, on_event: EventCallback
    ) -> list[PromptPair]:
        translations: dict[str, str] = {}
        for directory in set(downloads.translators.values()):
            texts = [text for text, path in downloads.translators.items() if path == directory]
            translations |= zip(
                texts,
                map(escape_emphasis, translate_sentences(texts, directory, self.model_manager)),
                strict=True,
            )

        def rewrite_text(text: str) -> str:
            return map_non_latin_spans(
                replace_emoji_with_names(text),
                lambda segment: translations.get(segment, segment),
                bool(plan.job.translate),
            )

        if plan.options.safe:
            for prompts in set(plan.prompts):
                check_prompt(rewrite_text(prompts.prompt))
        if plan.job.translate is False:
            return plan.prompts
        rewritten_texts = {
            text: rewrite_text(text)
            for prompts in dict.fromkeys(plan.prompts)
            for text in prompts
            if text
        }
        for original_text, text in rewritten_texts.items():
            if text != original_text:
                on_event(Note(f"{original_text!r} is read as {text!r}"))
        return [
            PromptPair(rewritten_texts.get(prompt, prompt), negative and rewritten_texts[negative])
            for prompt, negative in plan.prompts
        ]

"""Expands a prompt's wildcards, such as `{red|blue}`, `__color__` and `${color}`.

A random choice depends on the seed and the wildcard's own source text. So it stays when the rest of
the prompt is edited, and is the same in each scene of a video.
"""

import random
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple

from kgen.errors import InputError
from kgen.recipes.fields import MAX_PROMPT_CHARACTERS
from kgen.recipes.prompts.wildcard_checks import MAX_DEPTH, check_template, make_undefined_error
from kgen.recipes.prompts.wildcard_lists import (
    WildcardLibrary,
    WordList,
    discard_library,
    get_library,
)
from kgen.recipes.prompts.wildcard_sampling import OptionPool, UniformSampler
from kgen.recipes.prompts.wildcard_syntax import (
    ESCAPE_HINT,
    Assignment,
    ListReference,
    MalformedNode,
    Node,
    VariableAccess,
    Variant,
    Wrap,
    get_sole_reference,
    may_have_nodes,
    parse_template,
    remove_comments,
)

MAX_CHOICES = 10_000  # Per prompt.
MAX_BISECTION_COUNT = 100  # Sampling by bisection is quadratic in the count.
CYCLICAL, RANDOM = "@", "~"

_WRAP_MARKER = re.compile(r"\.{3,}|…+")


def has_wildcards(text: str | None) -> bool:
    if not text or not may_have_nodes(text):
        return False
    return bool(parse_template(text) or parse_template(remove_comments(text)))


def escape_wildcards(text: str) -> str:
    """Escape `text`, so that nothing is expanded and the model receives it unchanged."""
    if has_wildcards(text):
        text = re.sub(r"(?s)(\\.)|\{", lambda token: token[1] or "\\{", text)
    # Repeat, since adjacent references can share underscores.
    while spans := parse_template(text):
        bounds = pairwise([0, *(span.start for span in spans), len(text)])
        text = "\\".join(text[start:end] for start, end in bounds)
    return text


def unescape_wildcards(text: str) -> str:
    """Remove the wildcard escapes from `text`, which must already be expanded."""
    return re.sub(r"(\\\\)|\\(?=[{_])", r"\1", text)


def remove_template_comments(text: str) -> str:
    """Remove the comments if `text` has wildcards. Otherwise `#` is an ordinary character."""
    if not has_wildcards(text) or (stripped_text := remove_comments(text)) == text:
        return text
    return " ".join(stripped_text.split())


class _Binding(NamedTuple):
    value: str
    is_expanded: bool
    shadowed: "_Binding | None"  # The outer binding, which applies inside `value`.


class _Context(NamedTuple):
    variables: Mapping[str, _Binding | None]
    cycle_position: int
    is_cyclical: bool = False
    depth: int = 0
    location: str = ""  # The enclosing list, as an error message prefix.


def _make_length_error() -> InputError:
    return InputError(
        f"with its wildcards expanded, the prompt is past the limit of {MAX_PROMPT_CHARACTERS} "
        "characters"
    )


def _join_bounded(parts: Iterable[str], separator: str = "") -> str:
    """Stop consuming `parts` once the result cannot fit in a prompt."""
    collected_parts = []
    length = 0
    for part in parts:
        collected_parts.append(part)
        length += len(part) + len(separator)
        if length > 2 * MAX_PROMPT_CHARACTERS:
            raise _make_length_error()
    return separator.join(collected_parts)


class _Expander:
    def __init__(self, seed: str, library: WildcardLibrary | None) -> None:
        self._seed = seed
        self._library = library
        self._occurrences: Counter[str] = Counter()
        self._choice_count = 0

    def expand_template(self, text: str, context: _Context) -> str:
        if not may_have_nodes(text):
            return text
        assignments = [span.node for span in parse_template(text) if type(span.node) is Assignment]
        if not assignments:
            return _join_bounded(self._iterate_parts(text, context))
        # As in Dynamic Prompts, an assignment also holds for the text that precedes it.
        context = self._assign_variables(assignments, context)
        return " ".join(_join_bounded(self._iterate_parts(text, context)).split())

    def _iterate_parts(self, text: str, context: _Context) -> Iterator[str]:
        index = 0
        nested_context = context._replace(depth=context.depth + 1)
        for start, end, node in parse_template(text):
            yield text[index:start]
            yield self._expand_node(node, text[start:end], nested_context)
            index = end
        yield text[index:]

    def _count_choices(self, choice_count: int, context: _Context) -> None:
        self._choice_count += choice_count
        if context.depth > MAX_DEPTH or self._choice_count > MAX_CHOICES:
            raise InputError(
                f"the wildcards are past the limit of {MAX_DEPTH} levels or {MAX_CHOICES} choices; "
                "check for a word list that names itself"
            )

    def _assign_variables(self, assignments: Iterable[Assignment], context: _Context) -> _Context:
        variables = dict(context.variables)
        context = context._replace(variables=variables)
        for name, value, is_immediate, keeps_existing in assignments:
            self._count_choices(1, context)
            if not (keeps_existing and variables.get(name)):
                if is_immediate:
                    value = self.expand_template(value, context._replace(depth=context.depth + 1))
                variables[name] = _Binding(value, is_immediate, variables.get(name))
        return context

    def _expand_node(self, node: Node, source: str, context: _Context) -> str:
        self._count_choices(1, context)
        match node:
            case ListReference():
                return self._expand_reference(node, source, context)
            case Variant():
                return self._expand_variant(node, source, context)
            case VariableAccess():
                return self._expand_variable(node, context)
            case Wrap(wrapper, inner):
                prefix, *suffix = _WRAP_MARKER.split(self.expand_template(wrapper, context), 1)
                return "".join([prefix, self.expand_template(inner, context), *suffix])
            case MalformedNode(problem):
                raise InputError(f"{context.location}{source[:60]} {problem} ({ESCAPE_HINT})")
        return ""  # An assignment expands to nothing.

    def _expand_variable(self, access: VariableAccess, context: _Context) -> str:
        if not (binding := context.variables.get(access.name)):
            if access.default is None:
                raise make_undefined_error(access.name, context.location)
            return self.expand_template(access.default, context)
        if binding.is_expanded:
            return binding.value
        variables = {**context.variables, access.name: binding.shadowed}
        return self.expand_template(binding.value, context._replace(variables=variables))

    def _create_uniform_sampler(self, source: str) -> UniformSampler:
        self._occurrences[source] += 1
        key = f"{self._seed} {self._occurrences[source]} {source}"
        # Only `Random.random` is guaranteed to be reproducible across Python versions.
        return random.Random(key.encode(errors="replace")).random

    def _open_list(self, reference: ListReference, context: _Context) -> tuple[WordList, _Context]:
        """Return the list, and the context for its entries."""
        self._library = self._library or get_library()
        name = self.expand_template(reference.name, context)
        try:
            word_list = self._library.get_word_list(name)
        except InputError as error:
            raise InputError(f"{context.location}{error}") from None
        if reference.arguments:
            assignments = (Assignment(name, value) for name, value in reference.arguments)
            context = self._assign_variables(assignments, context)
        context = context._replace(location=f"an entry of __{name}__: ")
        return word_list, _apply_sampler(reference.sampler, context)

    def _expand_reference(self, reference: ListReference, source: str, context: _Context) -> str:
        word_list, context = self._open_list(reference, context)
        if context.is_cyclical:
            texts, position = word_list.pool.select_cyclically(range(1, 2), context.cycle_position)
            context = context._replace(cycle_position=position)
        else:
            texts = word_list.pool.sample_by_bisection(1, self._create_uniform_sampler(source))
        return self.expand_template(texts[0].strip(), context)

    def _expand_variant(self, variant: Variant, source: str, context: _Context) -> str:
        context = _apply_sampler(variant.sampler, context)
        pool = OptionPool(variant.options)
        uses_bisection = False
        if reference := get_sole_reference(variant):
            if not variant.count_range:
                return self._expand_reference(reference, variant.options[0].text.strip(), context)
            word_list, context = self._open_list(reference, context)
            # A text file is sampled by rank, since the seeds of 0.4.0 depend on that.
            pool = word_list.pool
            uses_bisection = word_list.kind != "text"
        min_count, max_count = variant.count_range or (1, 1)
        if max_count is None:
            max_count = max(min_count, len(pool.options))
        counts = range(min(min_count, max_count), max(min_count, max_count) + 1)
        if context.is_cyclical:
            self._count_choices(max(min(counts[0], len(pool.options)) - 1, 0), context)
            texts, position = pool.select_cyclically(counts, context.cycle_position)
            context = context._replace(cycle_position=position)
        else:
            draw = self._create_uniform_sampler(source)
            count = counts[int(draw() * len(counts))] if variant.count_range else 1
            if uses_bisection and count <= MAX_BISECTION_COUNT:
                texts = pool.sample_by_bisection(count, draw)
            else:
                texts = pool.sample_by_rank(count, draw)
        parts = (self.expand_template(text.strip(), context) for text in texts)
        return _join_bounded(parts, variant.separator)


def _apply_sampler(sampler: str, context: _Context) -> _Context:
    """Without `@` or `~`, a wildcard inherits the sampler of the one that contains it."""
    if sampler in (CYCLICAL, RANDOM):
        return context._replace(is_cyclical=sampler == CYCLICAL)
    return context


def expand_wildcards(text: str, seed: str, cycle_position: int = 0) -> str:
    """Expand `text`, whose comments are already removed. Expanding the result changes nothing.

    `seed` decides the random choices, and `cycle_position` those of the cyclical sampler.
    """
    try:
        expander = _Expander(seed, check_template(text))
        text = escape_wildcards(expander.expand_template(text, _Context({}, cycle_position)))
    except InputError:
        # Drop the cache, so that a corrected file is reloaded immediately.
        discard_library()
        raise
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise _make_length_error()
    return text


def expand_prompt(text: str, seed: str, cycle_position: int = 0) -> str:
    """Remove the comments of a template, and expand it. Any other text is returned unchanged."""
    if not has_wildcards(text):
        return text
    return expand_wildcards(remove_template_comments(text), seed, cycle_position)

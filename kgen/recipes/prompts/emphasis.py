"""Parse the emphasis syntax of AUTOMATIC1111's web UI: `(word:1.2)`, `[word]` and `BREAK`.

InvokeAI's trailing weight, `(word)1.2`, is also accepted.
"""

import re
from typing import NamedTuple

from kgen.errors import InputError

BRACKET_FACTOR = 1.1  # Parentheses multiply a weight by this, and square brackets divide it.
MAX_WEIGHT = 100
WARNING_WEIGHT = 2  # A larger weight is probably a typo, and produces a warning.

_SYNTAX_TOKEN = re.compile(r"[][()\\]|\bBREAK\b")
# This excludes years, ratios and units, as in `(film)1984`, `(frame)4:3` and `(lens)1.8mm`.
TRAILING_WEIGHT = r"(?:\d?\.\d+|\d)(?!\w|[.:]\d)"
_TOKEN = re.compile(
    rf"\\.?|:\s*(?P<weight>[+-]?[\d.]*\d[\d.]*)\s*\)|\)(?P<after>{TRAILING_WEIGHT})|\bBREAK\b"
    r"|[^][()\\:|B]++|.",  # A run of plain text is one token.
    re.DOTALL,
)
_ESCAPE_HINT = "put a backslash before each bracket, or pass --literal"


class WeightedSpan(NamedTuple):
    text: str
    weight: float = 1


def escape_emphasis(text: str) -> str:
    """Escape `text`, so that `parse_emphasis` returns it literally."""
    return _SYNTAX_TOKEN.sub(r"\\\g<0>", text)


def escape_trailing_weights(text: str) -> str:
    """Escape each number that follows a closing parenthesis, so that it is parsed as text."""
    return _TOKEN.sub(lambda match: f")\\{match['after']}" if match["after"] else match[0], text)


def _parse_weight(raw_weight: str) -> float:
    try:
        return float(raw_weight)
    except ValueError:
        raise InputError(
            f"the weight {raw_weight} is no number; correct it, {_ESCAPE_HINT}"
        ) from None


def parse_emphasis(prompt: str) -> list[list[WeightedSpan]]:
    """Split `prompt` at each BREAK, and return each segment as a list of weighted spans."""
    if not _SYNTAX_TOKEN.search(prompt):
        return [[WeightedSpan(prompt)]]
    fragments: list[str | None] = []  # None represents a BREAK.
    open_brackets: dict[str, list[int]] = {"(": [], "[": []}
    # Each group is (start index, end index, weight factor).
    groups: list[tuple[int, int, float]] = []
    # Start indices of square brackets that directly contain a colon or a bar.
    schedule_starts: set[int] = set()
    for match in _TOKEN.finditer(prompt):
        token = match[0]
        if token in open_brackets:
            open_brackets[token].append(len(fragments))
        elif token[0] != "\\" and ")" in token and open_brackets["("]:
            raw_weight = match["weight"] or match["after"]
            factor = _parse_weight(raw_weight) if raw_weight else BRACKET_FACTOR
            groups.append((open_brackets["("].pop(), len(fragments), factor))
        elif token == "]" and open_brackets["["]:
            start = open_brackets["["].pop()
            bracket_text = "".join(filter(None, fragments[start:]))
            if start in schedule_starts and re.search(r"\||:\s*[\d.]+\s*$", bracket_text):
                raise InputError(
                    f"[{bracket_text}] would change the prompt between steps, "
                    "which kgen does not do; "
                    f"for a weight write (word:0.5), and for plain text {_ESCAPE_HINT}"
                )
            groups.append((start, len(fragments), 1 / BRACKET_FACTOR))
        elif token == "BREAK":
            fragments.append(None)
        else:
            if token in ":|" and open_brackets["["]:
                schedule_starts.add(open_brackets["["][-1])
            fragments.extend(filter(None, [token.removeprefix("\\")]))
    groups += [(start, len(fragments), BRACKET_FACTOR) for start in open_brackets["("]]
    groups += [(start, len(fragments), 1 / BRACKET_FACTOR) for start in open_brackets["["]]
    return _build_segments(fragments, groups)


def _build_segments(
    fragments: list[str | None], groups: list[tuple[int, int, float]]
) -> list[list[WeightedSpan]]:
    weights = [1.0] * len(fragments)
    for start, end, factor in groups:
        weights[start:end] = [weight * factor for weight in weights[start:end]]
        if not all(abs(weight) <= MAX_WEIGHT for weight in weights[start:end]):
            raise InputError(
                f"a weight in the prompt is past {MAX_WEIGHT}; lower it, {_ESCAPE_HINT}"
            )
    segments: list[list[WeightedSpan]] = [[]]
    for fragment, weight in zip(fragments, (round(weight, 6) for weight in weights), strict=True):
        spans = segments[-1]
        if fragment is None:
            segments.append([])
        elif spans and spans[-1].weight == weight:
            spans[-1] = WeightedSpan(spans[-1].text + fragment, weight)
        else:
            spans.append(WeightedSpan(fragment, weight))
    if len(segments) > 1 and not "".join(span.text for span in segments[-1]).strip():
        segments.pop()
    return segments


def strip_emphasis(prompt: str) -> str:
    """Return the text of `prompt` without emphasis syntax."""
    return " ".join("".join(span.text for span in spans) for spans in parse_emphasis(prompt))


def has_emphasis(prompt: str) -> bool:
    segments = parse_emphasis(prompt)
    return len(segments) > 1 or any(span.weight != 1 for span in segments[0])


def get_emphasis_warnings(prompt: str) -> list[str]:
    """Return warnings for syntax that is probably parsed differently than the user intended."""
    warnings = [
        f"{span.text.strip()!r} has the weight {span.weight:g}; if that is not meant, "
        f"{_ESCAPE_HINT}"
        for spans in parse_emphasis(prompt)
        for span in spans
        if abs(span.weight) > WARNING_WEIGHT
    ]
    if re.search(r"\bAND\b", prompt):
        warnings.append("AND is read as a word; kgen does not compose separate prompts")
    return warnings

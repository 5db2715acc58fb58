"""Find the spans of a prompt that English-only text encoders cannot encode."""

import re
import unicodedata
from collections.abc import Callable

from kgen.recipes.prompts.embeddings import EMBEDDING_TAG
from kgen.recipes.prompts.emphasis import TRAILING_WEIGHT, escape_emphasis

# Prompt syntax also ends a sentence, so that it is never passed to the translator.
_SYNTAX_KEYWORD = rf"\bBREAK\b|{EMBEDDING_TAG.pattern}"
_SENTENCE = re.compile(
    rf"{_SYNTAX_KEYWORD}|\){TRAILING_WEIGHT}|(?P<text>(?:(?!{_SYNTAX_KEYWORD})[^][()\\:.!?;\n。！？；])+)"
)
_SINGLE_CHARACTER_WORD_SCRIPTS = ("CJK", "HANGUL")  # In these scripts, one character can be a word.


def get_script(character: str) -> str | None:
    """Return a letter's Unicode script, such as CYRILLIC, or None for Latin and non-letters."""
    normalized_character = unicodedata.normalize("NFKC", character)[0]
    if unicodedata.category(normalized_character) == "Lm" or not normalized_character.isalpha():
        return None
    script = unicodedata.name(normalized_character, "OTHER").split()[0]
    return None if script == "LATIN" else script


def _is_in_word(text: str, index: int) -> bool:
    """Return whether the non-Latin letter at `index` is part of a word, and not a symbol."""
    next_character = text[index + 1 : index + 2] or " "
    continues_word = bool(get_script(next_character)) or unicodedata.category(
        next_character
    ).startswith("M")
    return continues_word or get_script(text[index]) in _SINGLE_CHARACTER_WORD_SCRIPTS


def replace_emoji_with_names(text: str) -> str:
    if text.isascii():
        return text
    import emoji  # Imported lazily, since it loads a large table.

    def format_name(_symbol: str, data: dict) -> str:
        return escape_emphasis(f" {data['en'].strip(':').replace('_', ' ')} ")

    replaced_text = emoji.replace_emoji(text, format_name)
    return text if replaced_text == text else " ".join(replaced_text.split())


def map_non_latin_spans(
    text: str, transform: Callable[[str], str], include_latin: bool = False
) -> str:
    """Apply `transform` to each sentence's span from its first non-Latin letter to its last.

    A single letter such as π is treated as a symbol and left unchanged. With `include_latin`, an
    all-Latin sentence is transformed in full.
    """

    def replace_sentence(match: re.Match[str]) -> str:
        if not (sentence := match["text"]):
            return match[0]
        letter_indices = [i for i, c in enumerate(sentence) if not c.isascii() and get_script(c)]
        if any(_is_in_word(sentence, index) for index in letter_indices):
            start, end = letter_indices[0], letter_indices[-1] + 1
            while end < len(sentence) and unicodedata.category(sentence[end]).startswith("M"):
                end += 1  # Include the letter's combining marks.
        elif include_latin and any(map(str.isalpha, sentence)):
            start = len(sentence) - len(sentence.lstrip())
            end = len(sentence.rstrip())
        else:
            return sentence
        return sentence[:start] + transform(sentence[start:end]) + sentence[end:]

    return _SENTENCE.sub(replace_sentence, text)

"""The prompt filter of `--safe`: a blocklist of sexual and gory English words."""

import re
import unicodedata

from kgen.errors import InputError
from kgen.recipes.prompts.emphasis import strip_emphasis

_BLOCKED_WORDS = re.compile(
    r"\b(nsfw|nud(?:e|es|ity|ist|ists)|naked(?! (?:eye|mole|flame|tree|branch))|topless"
    r"|bottomless(?! (?:pit|abyss))|undress\w*|unclothed|porn\w*|xxx|hentai|erotic\w*|sex|sexy"
    r"|sexual\w*|intercourse|orgy|orgies|orgasm\w*|masturbat\w*|blowjob\w*|fetish\w*|bdsm"
    r"|striptease|genital\w*|penis\w*|vagina\w*|nipples?|boobs?|lewd|loli|lolicon|shota\w*"
    r"|incest\w*|rape|raped|raping|gore|gory|dismember\w*|behead\w*|decapitat\w*|disembowel\w*"
    r"|mutilat\w*)\b"
)


def check_prompt(prompt: str) -> None:
    # Normalize the text, so that emphasis syntax, accents, full-width letters and invisible
    # characters cannot bypass the blocklist.
    decomposed_text = unicodedata.normalize(
        "NFKD", f"{prompt} {strip_emphasis(prompt)}".replace("_", " ")
    ).casefold()
    normalized_text = "".join(
        c for c in decomposed_text if unicodedata.category(c) not in ("Mn", "Cf")
    )
    if match := _BLOCKED_WORDS.search(normalized_text):
        raise InputError(f"--safe refuses a prompt with the word {match[0]!r}; reword it")

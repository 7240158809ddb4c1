"""Kokoro's published voices."""

import re

_NAMES_BY_PREFIX = {
    "af": "heart alloy aoede bella jessica kore nicole nova river sarah sky",
    "am": "adam echo eric fenrir liam michael onyx puck santa",
    "bf": "alice emma isabella lily",
    "bm": "daniel fable george lewis",
    "ef": "dora",
    "em": "alex santa",
    "ff": "siwis",
    "hf": "alpha beta",
    "hm": "omega psi",
    "if": "sara",
    "im": "nicola",
    "jf": "alpha gongitsune nezumi tebukuro",
    "jm": "kumo",
    "pf": "dora",
    "pm": "alex santa",
    "zf": "xiaobei xiaoni xiaoxiao xiaoyi",
    "zm": "yunjian yunxi yunxia yunyang",
}
PUBLISHED = [f"{prefix}_{name}" for prefix, names in _NAMES_BY_PREFIX.items() for name in names.split()]
# A name's first letter gives its language. The codes are espeak-ng's.
LANGUAGES = {"a": "en-us", "b": "en-gb-x-rp", "e": "es", "f": "fr", "h": "hi", "i": "it", "p": "pt-br"}
UNSUPPORTED_LANGUAGES = {"j": "Japanese", "z": "Mandarin"}  # The model learnt these from other phonemizers.


def language_letter(name: str) -> str:
    """A voice whose name has no such prefix as af_ is taken to be American."""
    return name[0] if re.match(r"[a-z][fm]_", name) else "a"


def list_voices() -> dict[str, str]:
    return {name: LANGUAGES[name[0]] for name in PUBLISHED if name[0] in LANGUAGES}

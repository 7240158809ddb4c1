"""The names by which a request asks for a voice."""

import difflib
import re
from collections.abc import Mapping, Sequence

from voxmesh.errors import InvalidInput

OPENAI_VOICES = "alloy ash ballad cedar coral echo fable marin nova onyx sage shimmer verse".split()  # noqa: SIM905
BLEND_PART = re.compile(r"\s*([^()]*?)\s*(?:\(\s*(\d{1,6}(?:\.\d*)?|\.\d+)\s*\))?\s*")
MAX_BLEND_VOICES = 8
MAX_NAME_CHARACTERS = 400


def choose_voice(wanted: str, voices: Sequence[str]) -> str:
    """No name is the first voice."""
    for voice in voices:
        if wanted.casefold() in ("", voice.casefold()):
            return voice
    raise InvalidInput(unknown_voice(wanted, voices))


def unknown_voice(wanted: str, voices: Sequence[str]) -> str:
    near = difflib.get_close_matches(wanted[:60], voices, 1) or [own for own in voices if wanted.lower() in own.lower()]
    advice = f"did you mean {near[0]}?" if near else f"the voices are {', '.join(voices[:60])}"
    return f"unknown voice {wanted!r:.60}; {advice}"


def parse_blend(name: str) -> dict[str, float]:
    """From `af_heart(2)+af_sky` to each voice's weight."""
    weights: dict[str, float] = {}
    parts = name.split("+")
    if len(name) > MAX_NAME_CHARACTERS or len(parts) > MAX_BLEND_VOICES:
        raise InvalidInput(f"a voice has at most {MAX_NAME_CHARACTERS} characters, and blends {MAX_BLEND_VOICES}")
    for part in parts:
        match = BLEND_PART.fullmatch(part)
        if not (match and match[1] and float(match[2] or 1)):
            raise InvalidInput(f"the voice {name!r:.60} is no blend such as af_heart(2)+af_sky(1), with weights over 0")
        weights[match[1]] = weights.get(match[1], 0) + float(match[2] or 1)
    return weights


def resolve_voice(
    wanted: str, voices: Sequence[str], languages: Mapping[str, str], refused: Mapping[str, str], blends: bool
) -> str:
    """The talker's own name for what a request asks for. `refused` says why it lacks some of its model's voices."""

    def resolve(name: str) -> str:
        if reason := refused.get(name.lower()):
            raise InvalidInput(reason)
        if name in OPENAI_VOICES and name not in map(str.casefold, voices):
            return _stand_in(name, voices, languages)
        return choose_voice(name, voices)

    if not (blends and re.search("[+(]", wanted)):
        return resolve(wanted)
    return "+".join(f"{resolve(name)}({weight:f})" for name, weight in parse_blend(wanted).items())


def _stand_in(name: str, voices: Sequence[str], languages: Mapping[str, str]) -> str:
    """alloy is the first voice. The others are spread over those of its language, and each takes its namesake."""

    def language_of(voice: str) -> str:
        return languages.get(voice, "").partition("-")[0]

    alike = [voice for voice in voices if language_of(voice) == language_of(voices[0])]
    namesakes = {voice.partition("_")[2]: voice for voice in alike[1:]}
    if name != OPENAI_VOICES[0] and name in namesakes:
        return namesakes[name]
    others = [voice for voice in alike if voice == alike[0] or voice.partition("_")[2] not in OPENAI_VOICES]
    return others[OPENAI_VOICES.index(name) % len(others)]

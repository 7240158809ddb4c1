"""The names by which a request asks for a voice."""

import difflib
import re
from collections.abc import Mapping, Sequence

from voxmesh.errors import InvalidInput

OPENAI_VOICES = "alloy ash ballad cedar coral echo fable marin nova onyx sage shimmer verse".split()  # noqa: SIM905
BLEND_PART = re.compile(r"\s*([^()]*?)\s*(?:\(\s*(\d{1,6}(?:\.\d*)?|\.\d+)\s*\))?\s*")
MAX_BLEND_VOICES = 8
MAX_NAME_CHARACTERS = 400


def choose_voice(requested: str, voices: Sequence[str]) -> str:
    """Names match in any case, and an empty name means the first voice."""
    for voice in voices:
        if requested.casefold() in ("", voice.casefold()):
            return voice
    raise InvalidInput(unknown_voice(requested, voices))


def unknown_voice(requested: str, voices: Sequence[str]) -> str:
    """Return the error message for a name that is not among `voices`."""
    matches = difflib.get_close_matches(requested[:60], voices, 1)
    matches += [voice for voice in voices if requested.lower() in voice.lower()]
    advice = f"did you mean {matches[0]}?" if matches else f"the voices are {', '.join(voices[:60])}"
    return f"unknown voice {requested!r:.60}; {advice}"


def parse_blend(name: str) -> dict[str, float]:
    """Return each voice's weight in a blend such as `af_heart(2)+af_sky`."""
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
    requested: str, voices: Sequence[str], languages: Mapping[str, str], refused: Mapping[str, str], blends: bool
) -> str:
    """Return the talker's name for the requested voice. `refused` maps each voice that it rejects to the reason."""

    def resolve(name: str) -> str:
        if reason := refused.get(name.lower()):
            raise InvalidInput(reason)
        if name in OPENAI_VOICES and name not in map(str.casefold, voices):
            return _voice_for_openai_name(name, voices, languages)
        return choose_voice(name, voices)

    if not (blends and re.search("[+(]", requested)):
        return resolve(requested)
    return "+".join(f"{resolve(name)}({weight:f})" for name, weight in parse_blend(requested).items())


def _voice_for_openai_name(name: str, voices: Sequence[str], languages: Mapping[str, str]) -> str:
    """`alloy` maps to the first voice, and OpenAI's other names to voices of the same language.

    A name maps to its namesake if there is one, as `onyx` does to `am_onyx`. The rest are spread over the other voices.
    """

    def language_of(voice: str) -> str:
        return languages.get(voice, "").partition("-")[0]

    same_language = [voice for voice in voices if language_of(voice) == language_of(voices[0])]
    namesakes = {voice.partition("_")[2]: voice for voice in same_language[1:]}
    if name != OPENAI_VOICES[0] and name in namesakes:
        return namesakes[name]
    candidates = [
        voice for voice in same_language if voice == same_language[0] or voice.partition("_")[2] not in OPENAI_VOICES
    ]
    return candidates[OPENAI_VOICES.index(name) % len(candidates)]

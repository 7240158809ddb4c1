"""The names by which a request asks for a voice."""

import difflib
import re
from collections.abc import Collection, Mapping, Sequence

from voxmesh.errors import InvalidInput

OPENAI_VOICES = "alloy ash ballad cedar coral echo fable marin nova onyx sage shimmer verse".split()  # noqa: SIM905
BLEND_PART = re.compile(r"\s*([^()]*?)\s*(?:\(\s*(\d{1,6}(?:\.\d*)?|\.\d+)\s*\))?\s*")
MAX_BLEND_VOICES = 8
MAX_NAME_CHARACTERS = 400
LANGUAGE_ALIASES = {"cmn": "zh", "nb": "no"}  # espeak-ng's codes, and those that clients know them by


def language_tag(language: str) -> str:
    """Normalize a tag: en_us becomes en-US, en-gb-x-rp becomes en-GB, and cmn becomes zh."""
    base, *others = language.lower().replace("_", "-").split("-")
    regions = [subtag.upper() for subtag in others[:1] if len(subtag) == 2]
    return "-".join([LANGUAGE_ALIASES.get(base, base), *regions])


def base_language(language: str) -> str:
    return language_tag(language).partition("-")[0]


def leading_voice(name: str, voices: Collection[str]) -> str:
    """Return the voice of this name, or a blend's first, whose language the blend speaks."""
    return name if name in voices else next(iter(parse_blend(name)))


def voice_for_language(language: str, voices: Sequence[str], languages: Mapping[str, str]) -> str:
    """Return the first voice of that language and region, or else of that language. One without a language has all."""
    for simplify in (language_tag, base_language):
        for name in voices:
            if not languages.get(name) or simplify(languages[name]) == simplify(language):
                return name
    spoken = ", ".join(sorted({language_tag(languages[name]) for name in voices}))
    raise InvalidInput(
        f"no voice of this mesh speaks {language!r:.40}, only {spoken}; `voxmesh voices` lists those that --voice loads"
    )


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
        return base_language(languages.get(voice, ""))

    same_language = [voice for voice in voices if language_of(voice) == language_of(voices[0])]
    namesakes = {voice.partition("_")[2]: voice for voice in same_language[1:]}
    if name != OPENAI_VOICES[0] and name in namesakes:
        return namesakes[name]
    candidates = [
        voice for voice in same_language if voice == same_language[0] or voice.partition("_")[2] not in OPENAI_VOICES
    ]
    return candidates[OPENAI_VOICES.index(name) % len(candidates)]

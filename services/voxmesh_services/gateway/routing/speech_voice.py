"""Choosing the voice of a request for speech, from its language and its text."""

from voxmesh.core.voices import OPENAI_VOICES, base_language, leading_voice, voice_for_language
from voxmesh.errors import InvalidInput
from voxmesh.reading.scripts import can_read, script_name, script_shares, stand_in_voice, unreadable_message
from voxmesh.v1.stages_pb2 import Description


def voice_of_language(talker: Description, requested: str, voice: str, language: str) -> str:
    """`voice` is the talker's name for `requested`. It stays if it speaks the language and was named, or is as good."""
    leading = leading_voice(voice, talker.voices)
    is_named = requested not in ("", *OPENAI_VOICES)
    if is_named and base_language(talker.voice_languages.get(leading, "")) == base_language(language):
        return voice
    chosen = voice_for_language(language, [leading, *talker.voices], talker.voice_languages)
    return voice if chosen == leading else chosen


def speech_language(talker: Description, language: str) -> str:
    """Return the code among the talker's `languages`, or nothing for automatic."""
    if language in ("", "auto"):
        return ""
    if (code := base_language(language)) not in talker.languages:
        spoken = ", ".join(sorted(talker.languages))
        raise InvalidInput(f"language: {talker.model} does not speak {language!r:.40}, only {spoken}; or use auto")
    return code


def unreadable_scripts(talker: Description, voice: str, text: str) -> dict[str, float]:
    """Return the scripts that a reply in this voice would skip, each with its fraction of the text, largest first."""
    if text.isascii() or not talker.voice_rates:
        return {}
    leading = leading_voice(voice, talker.voices)
    languages = talker.voice_languages
    shares = script_shares(text)
    return {
        script: share / shares.total()
        for script, share in shares.most_common()
        if not can_read(languages[leading], script)
        and not stand_in_voice(script, talker.voice_rates[leading], talker.voices, languages, talker.voice_rates)
    }


def voice_for_text(talker: Description, voice: str, text: str) -> str:
    """A text of which the voice would skip half or more goes to a voice of another sample rate, or is refused."""
    unreadable = unreadable_scripts(talker, voice, text)
    if sum(unreadable.values()) < 0.5:
        return voice
    script = next(iter(unreadable))
    for name in talker.voices:
        if can_read(talker.voice_languages[name], script):
            return name
    raise InvalidInput(unreadable_message(list(map(script_name, unreadable)), voice))

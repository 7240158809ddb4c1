import pytest

from voxmesh.core.voices import OPENAI_VOICES, resolve_voice, voice_for_language
from voxmesh.errors import InvalidInput
from voxmesh.models.kokoro.catalogue import list_voices
from voxmesh.v1.stages_pb2 import Description
from voxmesh_services.gateway.routing.speech_voice import voice_of_language

KOKORO = list_voices()


def resolve(name, languages=KOKORO, blends=True):
    return resolve_voice(name, list(languages), languages, {"jf_alpha": "it speaks Japanese"}, blends)


def test_openai_names_are_different_voices_of_the_first_voices_language():
    chosen = [resolve(name) for name in OPENAI_VOICES]
    assert len(set(chosen)) == len(chosen) and all(KOKORO[name].startswith("en") for name in chosen)
    assert (resolve(""), resolve("alloy"), resolve("onyx")) == ("af_heart", "af_heart", "am_onyx")
    assert {resolve(name, {"a": "en-us", "b": "de", "c": "en-gb"}) for name in OPENAI_VOICES} == {"a", "c"}


def test_a_blend_is_the_same_when_it_is_resolved_again():
    blend = resolve("AF_Heart(2) + af_sky")
    assert blend == resolve(blend) == "af_heart(2.000000)+af_sky(1.000000)"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("af_hart", "did you mean af_heart"),
        ("af_heart+jf_alpha", "Japanese"),
        ("af_heart(0)", "weights over 0"),
        ("af_heart(nan)+af_sky", "no blend"),
        ("af_heart+", "no blend"),
        ("+".join(["af_sky"] * 9), "blends 8"),
    ],
)
def test_bad_names_say_why(name, message):
    with pytest.raises(InvalidInput, match=message):
        resolve(name)


@pytest.mark.parametrize(
    ("requested", "language", "expected"),
    [
        ("", "es-MX", "ef_dora"),
        ("alloy", "en_gb", "bf_alice"),
        ("onyx", "EN", "am_onyx"),
        ("am_adam", "en-GB", "am_adam"),
        ("am_adam", "fr", "ff_siwis"),
        ("em_alex(1.000000)+af_sky(1.000000)", "es", "em_alex(1.000000)+af_sky(1.000000)"),
    ],
)
def test_a_language_keeps_a_voice_that_speaks_it(requested, language, expected):
    talker = Description(voices=KOKORO, voice_languages=KOKORO)
    assert voice_of_language(talker, requested, resolve(requested), language) == expected


def test_a_language_is_known_by_the_code_that_clients_use():
    assert voice_for_language("zh-CN", ["john", "huayan"], {"john": "en-us", "huayan": "cmn"}) == "huayan"

"""Fields of a Piper voice's config that the default voices do not use."""

import pytest

from helpers import VOICES
from voxmesh.models.piper.checkpoint import PiperCheckpoint
from voxmesh.models.piper.phonemes import phoneme_ids


@pytest.mark.parametrize(
    ("alphabet", "text", "spelled"),
    [
        ("привіт", "Привіт", "привіт"),
        ("Ппривіт", "Привіт ПРИ", "ПривітПри"),
        ("ABC", "cab", "CAB"),
        ("йиж", "ЙИ", "йи"),  # an alphabet of composed letters
        ("и\u0306", "Й", "и\u0306"),
        ("cafe", "Café", "cafe"),
    ],
)
def test_a_voice_that_takes_letters_gets_each_in_a_form_that_it_has(alphabet, text, spelled):
    symbols = f"^_${alphabet}"
    config = {"phoneme_type": "text", "phoneme_id_map": {symbol: [i] for i, symbol in enumerate(symbols)}}
    assert "".join(symbols[i] for i in phoneme_ids(text, config)).replace("_", "") == f"^{spelled}$"


def test_a_voice_without_a_speakers_name_is_its_default_speaker():
    checkpoint = PiperCheckpoint(VOICES[0])
    checkpoint.has_speakers = True
    checkpoint.config |= {"speaker_id_map": {"ann": 0, "bob": 1, "cy": 2}, "default_speaker_id": 2}
    assert next(iter(checkpoint.speakers("").items())) == (VOICES[0], 2)
    assert checkpoint.speakers("bob")[VOICES[0]] == 2

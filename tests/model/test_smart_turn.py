"""Smart Turn on its real weights."""

import numpy as np
import pytest
from transformers import WhisperFeatureExtractor

from helpers import TURN_MODEL
from sounds import RATE, question
from voxmesh.media.smart_turn import SmartTurn


@pytest.mark.parametrize("times", [1, 6])
def test_its_features_are_those_of_transformers(times):
    samples = np.tile(question(), times)
    window = np.pad(samples, (8 * RATE, 0))[-8 * RATE :]
    expected = WhisperFeatureExtractor(chunk_length=8)(window, sampling_rate=RATE, do_normalize=True).input_features[0]
    np.testing.assert_allclose(SmartTurn(TURN_MODEL).features(samples), expected, atol=1e-3)


def test_a_whole_question_sounds_more_finished_than_its_start():
    model = SmartTurn(TURN_MODEL)
    whole = model.finished_prob(np.pad(question(), (0, RATE // 5)))
    assert whole > 0.5 and whole > model.finished_prob(question()[: len(question()) * 2 // 3])

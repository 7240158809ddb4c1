"""Voice activity detection, against the graph that Silero publishes."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from sounds import question
from voxmesh.media.silero import model_path, onnx_session
from voxmesh.media.vad import Vad, speech_probs_together


def published_probs(samples):
    frames = sliding_window_view(np.pad(samples, (64, 0)), 576)[::512].copy()
    zeros = np.zeros((1, 1, 128), np.float32)
    return onnx_session(model_path()).run(None, {"input": frames, "h": zeros, "c": zeros})[0]


def test_in_pieces_and_beside_other_streams_the_probabilities_are_those_of_the_published_graph():
    speech = np.pad(question(), (4000, 16000))[: 80 * 512]
    noise = np.random.default_rng(0).normal(0, 0.1, 50 * 512).astype(np.float32)
    expected = published_probs(speech)
    assert expected.min() < 0.1 and expected.max() > 0.9
    vad = Vad()
    in_pieces = np.concatenate([vad.speech_probs(piece) for piece in np.split(speech, [512, 9 * 512])])
    np.testing.assert_allclose(in_pieces, expected, atol=1e-4)
    together = speech_probs_together([(Vad(), noise), (Vad(), speech)])
    np.testing.assert_allclose(together[0], published_probs(noise), atol=1e-4)
    np.testing.assert_allclose(together[1], expected, atol=1e-4)

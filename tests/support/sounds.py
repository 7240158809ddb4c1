"""Audio that the tests make for themselves, at 16 kHz."""

from functools import cache

import numpy as np

from helpers import QUESTION
from voxmesh.media.audio import decode_audio

RATE = 16_000
QUESTION_TEXT = "What is the capital of France?"


@cache
def question():
    return decode_audio(QUESTION.read_bytes(), RATE)


def silence(seconds):
    return np.zeros(int(seconds * RATE), np.float32)


def hiss(seconds, level=0.05):
    return level * np.random.default_rng(0).standard_normal(int(seconds * RATE), np.float32)


def tone(seconds, hertz=440):
    return 0.3 * np.sin(2 * np.pi * hertz * np.arange(int(seconds * RATE)) / RATE).astype(np.float32)


def keypad(keys, seconds=0.1, detuning=1, level=0.2):
    """Each key's two tones, and then a silence that is as long."""
    parts = []
    for key in keys:
        row, column = divmod("123A456B789C*0#D".index(key), 4)
        pair = (697, 770, 852, 941)[row], (1209, 1336, 1477, 1633)[column]
        parts += [sum(tone(seconds, hertz * detuning) for hertz in pair) * level / 0.3, silence(seconds)]
    return np.concatenate(parts)


def music(seconds):
    """Plucked chords with overtones, four a second."""
    rng = np.random.default_rng(0)
    decay = np.exp(-8 * np.arange(RATE // 4) / RATE).astype(np.float32)

    def chord():
        root = 220 * 2 ** (rng.integers(12) / 12)
        return decay * sum(tone(0.25, root * step * k) / k for step in (1, 1.25, 1.5) for k in (1, 2, 3)) / 3

    return np.concatenate([chord() for _ in range(int(4 * seconds) + 1)])[: int(seconds * RATE)]

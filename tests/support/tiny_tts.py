"""Small random Qwen3-TTS checkpoints. The makers' own classes decide their tensors' names and shapes."""

import atexit
from dataclasses import replace
from functools import cache

from tts.configs import Sizes, transformer, write_configs
from tts.qwen_tts_peer import QwenTtsPeer

SMALL = Sizes(
    talker=transformer(32, 48, 2, 4, 2, 16),
    predictor=transformer(32, 64, 2, 4, 2, 16),
    text_vocabulary=600,
    text_width=48,
    codebooks=4,
    codebook_size=64,
    decoder=transformer(32, 48, 2, 3, 3, 16),
    decoder_window=9,
    waveform_width=64,
    encoder=transformer(32, 40, 2, 2, 2, 16),
    speaker_encoder={"enc_channels": [16, 16, 16, 16, 48], "enc_attention_channels": 8, "enc_se_channels": 8},
)
LARGE = replace(SMALL, name="1b7", talker=transformer(64, 80, 3, 4, 2, 16))  # Its predictor has an input projection.


@cache
def makers():
    """The makers' package. One process serves all of a test process's calls."""
    peer = QwenTtsPeer()
    atexit.register(peer.communicate)
    return peer


def write_tiny_tts(folder, kind, sizes=LARGE, end_scale=1.0):
    """`kind` is base, custom_voice or voice_design. With an `end_scale` of 0 a greedy talker never ends."""
    write_configs(folder, sizes, kind)
    makers().call("write_weights", folder, end_scale)
    return folder

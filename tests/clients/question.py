"""The server's URLs and the prompts that the checks share."""

import os
import wave
from pathlib import Path

URL = os.environ["OPENAI_BASE_URL"]
REALTIME_URL = URL.replace("http", "ws", 1) + "/realtime"
QUESTION = "What is the capital of France?"
TIMER = "Set a timer for five minutes."
with wave.open(str(Path(__file__).parents[2] / "examples/question.wav")) as file:
    SPOKEN = file.readframes(-1) + bytes(96_000)  # The question is at 24 kHz, and two seconds of silence follow it.

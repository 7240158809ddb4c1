"""What the checks ask."""

import os
import wave
from pathlib import Path

URL = os.environ["OPENAI_BASE_URL"]
REALTIME_URL = URL.replace("http", "ws", 1) + "/realtime"
QUESTION = "What is the capital of France?"
TIMER = "Set a timer for five minutes."
with wave.open(str(Path(__file__).parents[2] / "examples/question.wav")) as file:
    SPOKEN = file.readframes(-1) + bytes(96_000)  # 24 kHz, with two seconds of silence

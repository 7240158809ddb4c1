"""The program that runs espeak-ng. It answers each line of JSON with another, and ends when its input closes.

It is run as a script, with piper-tts's folder as its argument, and imports nothing of voxmesh so that it stays small.
"""

import itertools
import json
import os
import resource
import signal
import sys
import time
from types import ModuleType

# A clause takes about a millisecond. Both timers kill the process, so a hang ends even if the parent has gone.
MAX_CPU_SECONDS = 0.5
MAX_SECONDS = 10
USUAL_START_CPU_SECONDS = 0.1  # On a machine that takes longer to start this program, both timers grow in proportion.
MAX_REQUESTS = 10_000  # espeak-ng leaks about 2 KB a call, so the process then ends, and the parent starts another.


def main(piper_folder: str) -> None:
    # This stands in for piper's __init__, which would import numpy and onnxruntime.
    package = sys.modules["piper"] = ModuleType("piper")
    package.__path__ = [piper_folder]
    from piper.phonemize_espeak import EspeakPhonemizer

    for stop in (signal.SIGINT, signal.SIGTERM):  # These may go to the whole process group, while the parent drains.
        signal.signal(stop, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What espeak-ng prints must not mix with the replies.
    espeak = EspeakPhonemizer()
    slowdown = max(1, time.process_time() / USUAL_START_CPU_SECONDS)
    for line in itertools.islice(sys.stdin, MAX_REQUESTS):
        language, text, vowel_clusters = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS * slowdown)
        signal.alarm(round(MAX_SECONDS * slowdown))
        sentences = espeak.phonemize(language, text, set(map(tuple, vowel_clusters)))
        signal.alarm(0)
        print(json.dumps(sentences), file=replies, flush=True)


if __name__ == "__main__":
    main(sys.argv[1])

"""Write a manifest of Asterisk's English prompts, on which no rule or threshold of recognition was tuned.

They are read by Allison Smith (CC BY-SA 3.0), and come in Debian's asterisk-core-sounds-en and -en-g722. Only prompts
of 3 s or more are taken, since the short ones were used to choose Whisper's padding.
"""

import argparse
import gzip
import json
import re
from pathlib import Path

import av
import numpy as np

from harness.recordings import RATE, to_wav

MIN_SECONDS = 3
# A transcript with digits or marks could be written in several ways, and one in brackets describes a tone.
PLAIN_PROMPT = re.compile(r"^([\w/-]+): ([A-Za-z ,.'?!-]+)$", re.MULTILINE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="a folder for the recordings and manifest.jsonl")
    parser.add_argument("--root", type=Path, default=Path("/"), help="where the packages are installed or unpacked")
    arguments = parser.parse_args()
    share = arguments.root / "usr/share"
    listing = gzip.decompress((share / "doc/asterisk-core-sounds-en/core-sounds-en.txt.gz").read_bytes()).decode()
    arguments.output.mkdir(exist_ok=True)
    lines = []
    for name, text in PLAIN_PROMPT.findall(listing):
        source = share / f"asterisk/sounds/en_US_f_Allison/{name}.g722"
        if not source.exists():
            continue
        with av.open(source, format="g722") as container:
            samples = np.concatenate([frame.to_ndarray()[0] for frame in container.decode(audio=0)]) / 32768
        if len(samples) >= MIN_SECONDS * RATE:
            file = f"{name.replace('/', '-')}.wav"
            (arguments.output / file).write_bytes(to_wav(samples))
            lines.append(json.dumps({"file": file, "text": text, "language": "en"}))
    (arguments.output / "manifest.jsonl").write_text("\n".join(lines) + "\n")
    print(f"{len(lines)} recordings")


if __name__ == "__main__":
    main()

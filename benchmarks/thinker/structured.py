"""Decode speed of eight streams with a JSON schema and with other options, beside plain text, taking turns."""

import argparse
import json
from functools import partial
from itertools import count

from harness.common import alternate, ask, decode_rate, print_head, print_machine, print_row
from voxmesh.core.settings import Settings
from voxmesh_services.launch.launcher import Launcher

STREAMS = 8
TOKENS = 96
CITY = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "people": {"type": "integer"}, "coastal": {"type": "boolean"}},
    "required": ["name", "people", "coastal"],
}
# Six cities take more than TOKENS, so every token is constrained.
SCHEMA = json.dumps({"type": "array", "items": CITY, "minItems": 6})
OPTIONS = {
    "plain text": {},
    "a JSON schema": {"json_format": {"schema": SCHEMA}},
    "frequency and presence penalties": {"frequency_penalty": 0.5, "presence_penalty": 0.5},
    "five top logprobs": {"logprobs": 5},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds = parser.parse_args().rounds
    print_machine()
    numbers = count()
    with Launcher(Settings(speculate="off", http_port=0, grpc_port=0, log_level="warning"), ["thinker"]) as mesh:

        def rate(options: dict[str, object]) -> float:
            padding = "" if "json_format" in options else SCHEMA  # A schema is added to the prompt.
            questions = [f"{next(numbers)}. List six cities. {padding}" for _ in range(STREAMS)]
            requests = [{"messages": text, "text_only": True, **options} for text in questions]
            return decode_rate(ask(mesh.grpc_address, requests, TOKENS))

        rates = alternate(rounds, *(partial(rate, options) for options in OPTIONS.values()))
    print_head("Work", "Tokens/s", "Of plain text's")
    for name, tokens_per_second in zip(OPTIONS, rates, strict=True):
        print_row(name, tokens_per_second, tokens_per_second / rates[0])


if __name__ == "__main__":
    main()

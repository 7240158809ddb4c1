"""SmolLM2 through the mesh, beside llama.cpp's own loop. `make peers` installs that."""

import argparse
import itertools
import random
import time
from collections.abc import Callable
from functools import partial

from common import FILLER, REPLY_TOKENS, add_cpu_isa, alternate, ask, decode_rate, print_head, print_machine, print_row
from llama_peer import Llama, chat_tokens, describe_llama
from smol_gguf import TOKENIZER
from voxmesh import Client
from voxmesh.core.settings import Settings
from voxmesh_services.bench.listener import QUESTIONS
from voxmesh_services.launch.launcher import Launcher

PEER_KINDS = {"16-bit": ["F16", "BF16"], "int8": ["Q8_0"], "int4": ["Q4_0"]}
PREFILL_TOKENS = 512
LONG_CONTEXT_TOKENS = 4000
RNG = random.Random(0)


def new_prompt(num_tokens: int) -> str:
    """One that no cache has seen, apart from the template's system prompt."""
    text = " ".join(RNG.choices(QUESTIONS, k=num_tokens // 5))
    return TOKENIZER.decode(TOKENIZER.encode(text)[:num_tokens])


def our_decode(address: str, questions: list[str]) -> float:
    return decode_rate(ask(address, [{"messages": text, "text_only": True} for text in questions]))


def their_decode(peer: Llama, questions: list[str]) -> float:
    times = peer.step_times(questions, REPLY_TOKENS)
    return len(questions) * (len(times) - 1) / (times[-1] - times[0])


def our_prefill(address: str, questions: list[str]) -> float:
    [timing] = ask(address, [{"messages": questions[0], "text_only": True}], max_tokens=1)
    return PREFILL_TOKENS / timing.token_times[0]


def their_prefill(peer: Llama, questions: list[str]) -> float:
    return PREFILL_TOKENS / peer.step_times(questions, 1)[0]


def compare(work: str, rounds: int, make_input: Callable[[], list[str]], runs: dict[str, Callable[..., float]]) -> None:
    """The first of `runs` is ours. Those of a round get the same input."""
    feeds = itertools.tee(iter(make_input, None), len(runs))

    def timed(run: Callable[..., float], feed) -> float:
        questions = next(feed)
        time.sleep(0.05)  # for the other's threads to stop spinning
        return run(questions)

    ours, *theirs = alternate(rounds, *map(partial, itertools.repeat(timed), runs.values(), feeds))
    best, name = max(zip(theirs, list(runs)[1:], strict=True))
    print_row(work, ours, f"{best:.1f} ({name})", ours / best)


def check_same_model(address: str, peer: Llama) -> None:
    question = "What is the capital of France?"
    with Client(address) as client:
        ours = [token for event in client.chat(question, text_only=True, max_tokens=5) for token in event.tokens]
    assert ours == [token for [token] in peer.generate([question], 5)], "the peer does not run the same model"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--weights", nargs="*", choices=PEER_KINDS, default=list(PEER_KINDS))
    parser.add_argument("--short", action="store_true", help="leave out the prefill and the long context")
    add_cpu_isa(parser)
    arguments = parser.parse_args()
    print_machine(arguments.cpu_isa)
    print(describe_llama(), end="\n\n")
    print_head("Tokens/s", "voxmesh", "llama.cpp at its best", "ratio")
    questions = itertools.cycle(f"{question} {FILLER}" for question in QUESTIONS)
    for weights in arguments.weights:
        quantize = None if weights == "16-bit" else weights
        options = {"speculate": "off", "quantize": quantize, "cpu_isa": arguments.cpu_isa, "log_level": "warning"}
        with Launcher(Settings(http_port=0, grpc_port=0, **options), ["thinker"]) as mesh:
            variants = list(itertools.product(PEER_KINDS[weights], [True, False]))

            def runs(
                ours: Callable, theirs: Callable, peers: list[Llama], mesh: Launcher = mesh
            ) -> dict[str, Callable]:
                return {"": partial(ours, mesh.grpc_address)} | {peer.name: partial(theirs, peer) for peer in peers}

            peers = [Llama(kind, flash_attention=flash) for kind, flash in variants]
            check_same_model(mesh.grpc_address, peers[0])
            for rows in (1, 8):
                batch = partial(lambda count: list(itertools.islice(questions, count)), rows)
                compare(
                    f"decode, {weights}, batch {rows}", arguments.rounds, batch, runs(our_decode, their_decode, peers)
                )
            if quantize or arguments.short:
                continue
            long_prompt = new_prompt(LONG_CONTEXT_TOKENS)  # both keep it, so only its last words are new each time
            room = len(chat_tokens(long_prompt)) + 256
            peers = [Llama(kind, 1, room, flash) for kind, flash in variants]
            prefills = runs(our_prefill, their_prefill, peers)
            compare(f"prefill of {PREFILL_TOKENS}", arguments.rounds, lambda: [new_prompt(PREFILL_TOKENS)], prefills)
            long_question = partial(lambda start: [f"{start} {next(questions)}"], long_prompt)
            decodes = runs(our_decode, their_decode, peers)
            compare(f"decode after {LONG_CONTEXT_TOKENS}", arguments.rounds, long_question, decodes)


if __name__ == "__main__":
    main()

"""SmolLM2 through the mesh, beside llama.cpp's own loop. `make peers` installs llama.cpp."""

import argparse
import itertools
import random
from collections.abc import Callable
from functools import partial

from harness.common import (
    FILLER,
    REPLY_TOKENS,
    add_cpu_isa,
    alternate_on_inputs,
    ask,
    decode_rate,
    print_head,
    print_machine,
    print_row,
    ratio_cells,
)
from harness.llama_peer import Llama, chat_tokens, describe_llama
from harness.smol_gguf import TOKENIZER
from voxmesh import Client
from voxmesh.core.settings import Settings
from voxmesh_services.bench.prompts import QUESTIONS
from voxmesh_services.launch.launcher import Launcher

PEER_KINDS = {"16-bit": ["F16", "BF16"], "int8": ["Q8_0"], "int4": ["Q4_0"]}
# The ratios to reach, by the weights and the number of streams.
DECODE_TARGETS = {("16-bit", 1): 1.25, ("16-bit", 8): 1.4, ("int8", 1): 1.65, ("int4", 1): 1.1, ("int4", 8): 1.4}
LONG_PROMPT_TARGET = 1.1
PREFILL_TOKENS = 512
LONG_CONTEXT_TOKENS = 4000
RNG = random.Random(0)
Measure = Callable[[list[str]], float]  # from the prompts of one batch to tokens a second


def new_prompt(num_tokens: int) -> str:
    """Return a prompt that no cache has seen, apart from the template's system prompt."""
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


def compare(
    label: str, target: float | None, inputs: list[list[str]], ours: Measure, theirs: dict[str, Measure]
) -> None:
    """Each round gives every engine the same input. The first input is for warming up."""
    our_rate, *their_rates = alternate_on_inputs(inputs, ours, *theirs.values())
    best, name = max(zip(their_rates, theirs, strict=True))
    print_row(label, f"{our_rate:.1f}", f"{best:.1f} ({name})", *ratio_cells(our_rate / best, target))


def for_each_peer(measure: Callable[[Llama, list[str]], float], peers: list[Llama]) -> dict[str, Measure]:
    return {peer.name: partial(measure, peer) for peer in peers}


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
    print_head("Tokens/s", "voxmesh", "llama.cpp at its best", "Ratio", "Target")
    questions = itertools.cycle(f"{question} {FILLER}" for question in QUESTIONS)
    rounds = range(arguments.rounds + 1)
    for weights in arguments.weights:
        quantize = None if weights == "16-bit" else weights
        options = {"speculate": "off", "quantize": quantize, "cpu_isa": arguments.cpu_isa, "log_level": "warning"}
        with Launcher(Settings(http_port=0, grpc_port=0, **options), ["thinker"]) as mesh:
            variants = list(itertools.product(PEER_KINDS[weights], [True, False]))
            decode = partial(our_decode, mesh.grpc_address)
            peers = [Llama(kind, flash_attention=flash) for kind, flash in variants]
            check_same_model(mesh.grpc_address, peers[0])
            for rows in (1, 8):
                batches = [list(itertools.islice(questions, rows)) for _ in rounds]
                label = f"decode, {weights}, batch {rows}"
                compare(label, DECODE_TARGETS.get((weights, rows)), batches, decode, for_each_peer(their_decode, peers))
            if quantize or arguments.short:
                continue
            long_prompt = new_prompt(LONG_CONTEXT_TOKENS)
            context_tokens = len(chat_tokens(long_prompt)) + 256
            peers = [Llama(kind, 1, context_tokens, flash) for kind, flash in variants]
            batches = [[new_prompt(PREFILL_TOKENS)] for _ in rounds]
            prefill = partial(our_prefill, mesh.grpc_address)
            label = f"prefill of {PREFILL_TOKENS} tokens"
            compare(label, LONG_PROMPT_TARGET, batches, prefill, for_each_peer(their_prefill, peers))
            # Both engines cache the long prompt, so only its last words are new in each round.
            batches = [[f"{long_prompt} {next(questions)}"] for _ in rounds]
            label = f"decode after {LONG_CONTEXT_TOKENS:,} tokens"
            compare(label, LONG_PROMPT_TARGET, batches, decode, for_each_peer(their_decode, peers))


if __name__ == "__main__":
    main()

"""SmolVLM's answers about drawn pictures, with its tower in float32, 16 bits and 8 bits, on its real weights.

Each picture is one tile, with a code in small text and some shapes to count. The decoder is transformers' in float32
for every tower, so the answers differ by the tower alone.
"""

import argparse
import io
import random
import re
from collections import Counter, defaultdict

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from transformers import AutoTokenizer, Idefics3ForConditionalGeneration

from harness.common import print_head, print_machine, print_row
from voxmesh.core.chunk import LOW_DETAIL, Chunk
from voxmesh.kernels import Kernels, choose_kernels
from voxmesh.models.idefics3.towers import BORDER, Idefics3
from voxmesh.runtime.time_slicing import run_to_end
from voxmesh.weights.checkpoint import Checkpoint
from voxmesh.weights.tensors import Weights

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SIDE_PIXELS = 512
CELL_PIXELS = 100
# The model continues the start of an answer, which keeps its answers short.
QUESTIONS = {
    "code": ("What is the code written in the picture?", " The code is", 9),
    "count": ("How many circles are in the picture?", " There are", 2),
}
NUMBERS = dict(zip("one two three four five six seven".split(), "1234567", strict=True))  # noqa: SIM905


def draw_picture(seed: int) -> tuple[bytes, dict[str, str]]:
    """Return a PNG, and the right answer to each question."""
    rng = random.Random(seed)
    image = Image.new("RGB", (SIDE_PIXELS, SIDE_PIXELS), rng.choice(["white", "ivory", "lightgray", "lightblue"]))
    draw = ImageDraw.Draw(image)
    count = rng.randint(1, 7)
    for cell in rng.sample(range(20), count):
        centre = [CELL_PIXELS * index + rng.randint(45, 65) for index in (cell % 5, cell // 5)]
        draw.circle(centre, rng.randint(16, 32), fill=rng.choice(["red", "green", "blue", "purple"]))
    code = "".join(rng.choices("ABCDEFGHKMNPRSTUVWXYZ", k=2) + rng.choices("23456789", k=4))
    font = ImageFont.load_default(rng.randint(8, 15))
    draw.text((rng.randint(10, 380), rng.randint(430, 485)), f"Code: {code}", fill="black", font=font)
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue(), {"code": code, "count": str(count)}


def load_tower(checkpoint: Checkpoint, kernels: Kernels) -> Idefics3:
    tower = Idefics3(checkpoint)
    with Weights(checkpoint, *tower.tower_prefixes) as weights:
        tower.load_towers(weights.take, kernels)
    return tower


class Decoder:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._model = Idefics3ForConditionalGeneration.from_pretrained(checkpoint.download_weights(), dtype="float32")
        self._tokenizer = AutoTokenizer.from_pretrained(checkpoint.folder)

    def answer(self, embeddings: np.ndarray, kind: str) -> str:
        question, start, max_tokens = QUESTIONS[kind]
        picture = f"{BORDER}<global-img>{'<image>' * len(embeddings)}{BORDER}"
        prompt = f"<|im_start|>User:{picture}{question}<end_of_utterance>\nAssistant:{start}"
        tokens = self._tokenizer(prompt, return_tensors="pt").input_ids
        inputs = self._model.get_input_embeddings()(tokens)
        inputs[tokens == self._model.config.image_token_id] = torch.from_numpy(embeddings)
        reply = self._model.generate(inputs_embeds=inputs, max_new_tokens=max_tokens, do_sample=False)
        word = "".join(re.findall(r"\w+", self._tokenizer.decode(reply[0], skip_special_tokens=True))[:1])
        return NUMBERS.get(word, word)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pictures", type=int, default=48)
    num_pictures = parser.parse_args().pictures
    print_machine()
    checkpoint = Checkpoint(MODEL)
    decoder = Decoder(checkpoint)
    kernels = {
        "float32": choose_kernels("cpu", "float32"),
        "16-bit": choose_kernels("cpu", "bfloat16"),
        "8-bit": choose_kernels("cpu", "auto").eight_bit(),
        "8-bit, AVX2": choose_kernels("cpu", "auto", cpu_isa="avx2").eight_bit(),
    }
    towers = {name: load_tower(checkpoint, backend) for name, backend in kernels.items()}
    scores = defaultdict(Counter)
    for seed in range(num_pictures):
        file, truth = draw_picture(seed)
        item = Chunk("image", tensors={"file": np.frombuffer(file, np.uint8)}, detail=LOW_DETAIL)
        embeddings = {name: run_to_end(tower.split(item)[0]).embeddings for name, tower in towers.items()}
        answers = {name: {kind: decoder.answer(rows, kind) for kind in truth} for name, rows in embeddings.items()}
        print(seed, *truth.values(), "|", *(" ".join(answer.values()) + ";" for answer in answers.values()), flush=True)
        for name, rows in embeddings.items():
            scores[name]["signal"] += np.square(embeddings["float32"]).sum()
            scores[name]["noise"] += np.square(rows - embeddings["float32"]).sum()
            for kind, answer in answers[name].items():
                scores[name][kind] += answer == truth[kind]
                scores[name]["changed"] += answer != answers["float32"][kind]
    print_head("Tower", f"Codes right, of {num_pictures}", "Counts right", "Answers unlike float32's", "SNR, dB")
    for name, score in scores.items():
        decibels = round(10 * np.log10(score["signal"] / score["noise"])) if score["noise"] else ""
        print_row(name, score["code"], score["count"], score["changed"], decibels)


if __name__ == "__main__":
    main()

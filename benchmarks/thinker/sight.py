"""The first token for a picture and a question, on SmolVLM's real weights, beside transformers at its best dtype."""

import argparse
import io
import itertools
import time
from functools import partial

import numpy as np
import torch
from PIL import Image
from transformers import AutoTokenizer, Idefics3ForConditionalGeneration, Idefics3Processor
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from harness.common import alternate, ask, print_head, print_machine, print_row, ratio_cells
from voxmesh import start_mesh
from voxmesh.v1.types_pb2 import Media, Message, Part
from voxmesh.weights.checkpoint import Checkpoint

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "What is in this picture?"
SEEDS = itertools.count()


def new_photo() -> bytes:
    blotches = np.random.default_rng(next(SEEDS)).integers(256, size=(30, 40, 3), dtype=np.uint8)
    file = io.BytesIO()
    Image.fromarray(blotches).resize((1600, 1200)).save(file, "JPEG")
    return file.getvalue()


def time_mesh(address: str, count: int, detail: str) -> float:
    pictures = [Media(kind="image", file=new_photo(), detail=detail) for _ in range(count)]
    messages = [Message(role="user", parts=[Part(media=picture), Part(text=QUESTION)]) for picture in pictures]
    requests = [{"messages": [message], "text_only": True} for message in messages]
    return max(timing.end for timing in ask(address, requests, 1))


class TransformersPeer:
    def __init__(self) -> None:
        checkpoint = Checkpoint(MODEL)
        folder = checkpoint.download_weights()
        template = checkpoint.json("chat_template.json")["chat_template"]
        pictures = Idefics3ImageProcessorPil.from_pretrained(folder)
        self._processor = Idefics3Processor(pictures, AutoTokenizer.from_pretrained(folder), 64, template)
        seconds = {}
        models = {}
        for dtype in (torch.float32, torch.bfloat16):
            self._model = models[dtype] = Idefics3ForConditionalGeneration.from_pretrained(folder, dtype=dtype)
            seconds[dtype] = self.time(1, "low")
        self._model = models[best := min(seconds, key=seconds.get)]
        print(f"transformers runs in {best}\n")

    def time(self, count: int, detail: str) -> float:
        files = [new_photo() for _ in range(count)]
        started_at = time.perf_counter()
        turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}
        inputs = self._processor(
            text=[self._processor.apply_chat_template([turn], add_generation_prompt=True)] * count,
            images=[[Image.open(io.BytesIO(file))] for file in files],
            do_image_splitting=detail != "low",
            return_tensors="pt",
        )
        self._model.generate(**inputs.to(self._model.dtype), max_new_tokens=1, do_sample=False)
        return time.perf_counter() - started_at


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    print_machine()
    peer = TransformersPeer()
    print_head("Seconds to the last first token", "voxmesh", "transformers", "Ratio", "Target")
    with start_mesh(thinker=MODEL, only="text,transcription", log_level="warning") as mesh:
        for count, detail, target in ((1, "low", 2), (8, "low", 2.5), (1, "auto", 2)):
            ours, theirs = alternate(
                rounds, partial(time_mesh, mesh.grpc_address, count, detail), partial(peer.time, count, detail)
            )
            print_row(f"{count} at once, detail {detail}", ours, theirs, *ratio_cells(theirs / ours, target))


if __name__ == "__main__":
    main()

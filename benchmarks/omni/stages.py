"""Qwen3-Omni's talker and code2wav at the published sizes, on random bfloat16 weights, beside transformers."""

import argparse
import asyncio
import json
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from transformers import Qwen3OmniMoeConfig
from transformers.initialization import no_init_weights
from transformers.models.qwen3_omni_moe import modeling_qwen3_omni_moe as modeling

from harness.common import StreamTiming, alternate, bandwidth_meter, print_head, print_machine, print_row, time_stream
from voxmesh import AsyncClient, Client
from voxmesh.core.chunk import Chunk
from voxmesh.core.settings import Settings
from voxmesh.registry.loading import load_worker
from voxmesh.transport.call import Caller
from voxmesh.v1.types_pb2 import Options
from voxmesh.weights.tensors import RandomWeights
from voxmesh_services.gateway.routing.events import each
from voxmesh_services.gateway.routing.replica import Replica
from voxmesh_services.launch.launcher import Launcher

PUBLISHED = Path(__file__).parents[1] / "qwen3-omni-30b"
TEXT = "Twelve bytes."
CHUNK_FRAMES = 25


def settings_for(folder: Path = PUBLISHED, **changes: Any) -> Settings:
    return Settings(
        model=str(folder),
        random_weights=True,
        dtype="bfloat16",
        device="cpu",
        http_port=0,
        grpc_port=0,
        log_level="warning",
        admission="off",
        **changes,
    )


def random_module(kind: type, config: Any, device: str = "cpu", dtype: torch.dtype = torch.bfloat16) -> Any:
    torch.set_default_dtype(dtype)
    with no_init_weights(), torch.device(device):
        module = kind._from_config(config).eval().to(device)
    torch.set_default_dtype(torch.float32)
    weights = RandomWeights(device)
    for name, parameter in module.named_parameters():
        fused = parameter.ndim == 3 and "experts" in name
        parameter.copy_(weights.take(name, *(parameter.flatten(0, 1) if fused else parameter).shape).view_as(parameter))
    return module


def stage_times(mesh: Launcher, stage: Any, inputs: list[list[Chunk]], options: Options) -> list[list[float]]:
    """When each output chunk of each request arrives from one stage's process."""
    with Client(mesh.grpc_address) as client:
        [address] = [replica.address for replica in client.status().stages if replica.stage == stage]

    async def run() -> list[list[float]]:
        replica = Replica(stage, address, caller := Caller(16, 128, 600), Settings())
        await replica.refresh()
        leases = asyncio.create_task(caller.run())

        async def one(chunks: list[Chunk]) -> list[float]:
            with caller.open([replica.hop], options) as call:
                return [time.perf_counter() async for _ in call.exchange(each(chunks))]

        times = await asyncio.gather(*map(one, inputs))
        leases.cancel()
        caller.links.close()
        return times

    return asyncio.run(run())


def against_transformers(rounds: int, batches: list[int], with_vocoder: bool, peer_dtype: str) -> None:
    config, rng = Qwen3OmniMoeConfig.from_pretrained(PUBLISHED), np.random.default_rng(0)
    dtype = getattr(torch, peer_dtype)
    talker = random_module(modeling.Qwen3OmniMoeTalkerForConditionalGeneration, config.talker_config, dtype=dtype)
    width, frames = config.talker_config.text_config.hidden_size, 8

    def their_talker(rows: int) -> float:
        times = []

        def tick(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            times.append(time.perf_counter())
            return scores

        prompt, text, pad = (torch.randn(rows, count, width, dtype=dtype) for count in (16, frames, 1))
        talker.generate(
            inputs_embeds=prompt,
            attention_mask=torch.ones(rows, 16).long(),
            trailing_text_hidden=text,
            tts_pad_embed=pad,
            max_new_tokens=frames + 1,
            do_sample=True,
            top_k=50,
            temperature=0.9,
            repetition_penalty=1.05,
            suppress_tokens=list(range(2048, 3072)),
            output_hidden_states=True,
            return_dict_in_generate=True,
            logits_processor=[tick],
        )
        return rows * (len(times) - 1) / (times[-1] - times[0])

    def our_talker(mesh: Launcher, rows: int) -> float:
        texts = [[Chunk("tokens", tokens=rng.integers(1000, 99999, 20).tolist())] for _ in range(rows)]
        times = stage_times(mesh, "talker", texts, Options(max_frames=frames + 2))
        start = (
            max(stream_times[0] for stream_times in times) + 0.01
        )  # past the frames of the step that ended the last prefill
        return sum(at > start for stream_times in times for at in stream_times) / (
            max(stream_times[-1] for stream_times in times) - start + 0.01
        )

    def their_vocoder(wav: Any) -> float:
        codes, started_at = torch.randint(2048, (1, 16, 2 * CHUNK_FRAMES)), time.perf_counter()
        wav(codes)
        return CHUNK_FRAMES / (time.perf_counter() - started_at)

    def our_vocoder(mesh: Launcher) -> float:
        codes = Chunk("codes", tensors={"codes": rng.integers(2048, size=(3 * CHUNK_FRAMES, 16))})
        [times] = stage_times(mesh, "vocoder", [[codes]], Options())
        return 2 * CHUNK_FRAMES / (times[-1] - times[0])

    # What one frame reads: the talker's dense parts and chosen experts, and the predictor's layers at each step.
    text, sizes = config.talker_config.text_config, {name: p.numel() for name, p in talker.named_parameters()}
    visits = {
        "model.layers": 1,
        "code_predictor.model.layers": config.talker_config.num_code_groups - 1,
        "code_predictor.lm_head": 1,
    }
    meter = bandwidth_meter()

    def share(rate: float, rows: int, weight_bytes: float, bandwidth: float) -> str:
        experts = 1 - (1 - text.num_experts_per_tok / text.num_experts) ** rows  # if they are chosen evenly
        weights = sum(
            size * count * (experts if ".experts." in name else 1)
            for name, size in sizes.items()
            for prefix, count in visits.items()
            if name.startswith(prefix)
        )
        return f"{rate / rows * weights * weight_bytes / bandwidth:.0%} of {bandwidth / 1e9:.0f} GB/s"

    print_head("Frames/s", "voxmesh", f"transformers, {peer_dtype}", "gain", "our share of the bandwidth")
    for quantize, weight_bytes in ((None, 2), ("int8", 34 / 32), ("int4", 18 / 32)):
        with Launcher(settings_for(quantize=quantize), ["talker"]) as mesh:
            for rows in batches:
                contestants = partial(our_talker, mesh, rows), partial(their_talker, rows)
                bandwidth, mine, peer = alternate(rounds, meter, *contestants)
                used = share(mine, rows, weight_bytes, bandwidth)
                print_row(f"talker, {quantize or '16-bit'}, batch {rows}", mine, peer, mine / peer, used)
    if with_vocoder:
        wav = random_module(modeling.Qwen3OmniMoeCode2Wav, config.code2wav_config, dtype=dtype)
        with Launcher(
            settings_for(first_chunk_frames=CHUNK_FRAMES, max_chunk_frames=CHUNK_FRAMES), ["vocoder"]
        ) as mesh:
            mine, peer = alternate(rounds, partial(our_vocoder, mesh), partial(their_vocoder, wav))
        print_row("code2wav, 25-frame chunks", mine, peer, mine / peer, "")


def ablations(frames: int) -> None:
    async def speak(address: str, streams: int) -> list[StreamTiming]:
        async with AsyncClient(address) as client:
            await client.status()
            return await asyncio.gather(
                *(time_stream(client.speak(TEXT, seed=i, max_frames=frames)) for i in range(streams))
            )

    print_head(
        f"Replies of {frames} frames: median first audio, s / last end, s", "1 stream", "4 streams", "10 streams"
    )
    for name, changes in {
        "defaults": {},
        "no talker batching": {"batch_rows": {"talker": 1}},
        "no code2wav batching": {"batch_rows": {"vocoder": 1}},
        "no streaming between stages": {"first_chunk_frames": frames, "max_chunk_frames": frames},
    }.items():
        with Launcher(settings_for(**changes), ["talker", "vocoder"]) as mesh:
            runs = [asyncio.run(speak(mesh.grpc_address, streams)) for streams in (1, 1, 4, 10)][1:]
        print_row(
            name,
            *(f"{statistics.median(t.first_audio for t in run):.2f} / {max(t.end for t in run):.1f}" for run in runs),
        )


def long_reply() -> None:
    config = json.loads((PUBLISHED / "config.json").read_text())
    config["code2wav_config"] |= {"hidden_size": 256, "intermediate_size": 512, "decoder_dim": 192}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        model = load_worker("vocoder", settings_for(Path(folder)))[0]._model
    stream, rng = model.open(""), np.random.default_rng(0)
    print_head("Minute of one reply, narrow code2wav", "ms a frame", "resident MiB")
    for minute in range(1, 11):
        times = []
        for _ in range(750 // CHUNK_FRAMES):
            stream.push(Chunk("codes", tensors={"codes": rng.integers(2048, size=(CHUNK_FRAMES, 16))}))
            started_at = time.perf_counter()
            model.decode([stream.take(CHUNK_FRAMES)])
            times.append(time.perf_counter() - started_at)
        if minute in (1, 2, 5, 10):
            print_row(minute, 1000 * statistics.median(times) / CHUNK_FRAMES, psutil.Process().memory_info().rss >> 20)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--frames", type=int, default=16)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--no-vocoder", action="store_true", help="leave it out of the comparison with the peer")
    parser.add_argument(
        "--peer-dtype",
        choices=["bfloat16", "float32"],
        default="bfloat16",
        help="without bf16 arithmetic, float32 is the faster at batch 8; it needs 22 GiB",
    )
    parser.add_argument("--only", choices=["long", "peer", "ablations"])
    arguments = parser.parse_args()
    print_machine()
    parts = {
        "long": long_reply,
        "peer": lambda: against_transformers(
            arguments.rounds, arguments.batches, not arguments.no_vocoder, arguments.peer_dtype
        ),
        "ablations": lambda: ablations(arguments.frames),
    }
    for name, part in parts.items():
        if arguments.only in (None, name):
            with torch.no_grad():
                part()
            print()


if __name__ == "__main__":
    main()

"""Greedy CTC and TDT decoding of a window's encoded frames."""

from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from voxmesh.kernels import Kernels
from voxmesh.layers.feed_forward import fused_linear
from voxmesh.runtime.time_slicing import Sliceable
from voxmesh.weights.tensors import Take


class Emission(NamedTuple):
    token: int
    logprob: float
    start_frame: int
    end_frame: int


class CtcHead:
    def __init__(self, take: Take, kernels: Kernels, config: Any) -> None:
        weight = take("ctc_head.weight", config.vocab_size, config.encoder_config.hidden_size, 1)
        self._linear = kernels.linear(weight[:, :, 0], take("ctc_head.bias", config.vocab_size))
        self._blank = config.pad_token_id

    def __call__(self, frames: Tensor) -> Sliceable[list[Emission]]:
        best = self._linear(frames).float().log_softmax(-1).max(-1)
        logprobs, tokens = best.values.tolist(), best.indices.tolist()
        yield
        emissions = []
        start = 0
        for token, run in groupby(tokens):
            end = start + len(list(run))
            if token != self._blank:
                emissions.append(Emission(token, max(logprobs[start:end]), start, end))
            start = end
        return emissions


class TdtHead:
    """An LSTM encodes the tokens so far. From that and one frame, the joint network picks a token and a duration."""

    def __init__(self, take: Take, kernels: Kernels, config: Any) -> None:
        width = config.decoder_hidden_size
        audio_width = config.encoder_config.hidden_size
        self._config = config
        self._embeddings = kernels.place(take("decoder.embedding.weight", config.vocab_size, width))
        self._gates = []
        for layer in range(config.num_decoder_layers):
            weights = [take(f"decoder.lstm.weight_{side}_l{layer}", 4 * width, width) for side in ("ih", "hh")]
            biases = [take(f"decoder.lstm.bias_{side}_l{layer}", 4 * width).float() for side in ("ih", "hh")]
            self._gates.append(kernels.linear(torch.cat(weights, 1), biases[0] + biases[1]))
        self._project_audio = fused_linear(take, kernels, audio_width, True, encoder_projector=width)
        self._project_text = fused_linear(take, kernels, width, True, **{"decoder.decoder_projector": width})
        outputs = config.vocab_size + len(config.durations)
        self._joint = fused_linear(take, kernels, width, True, **{"joint.head": outputs})

    def __call__(self, frames: Tensor) -> Sliceable[list[Emission]]:
        config = self._config
        audio = self._project_audio(frames)
        states = [(torch.zeros_like(audio[:1]), torch.zeros_like(audio[:1]))] * len(self._gates)
        text = self._predict(config.blank_token_id, states)
        emissions = []
        frame = 0
        num_steps_at_frame = 0
        while frame < len(audio):
            yield
            [logits] = self._joint((audio[frame] + text).relu_()).float()
            best = logits[: config.vocab_size].log_softmax(0).max(0)
            logprob, token = float(best.values), int(best.indices)
            duration = config.durations[int(logits[config.vocab_size :].argmax())]
            if token != config.blank_token_id:
                emissions.append(Emission(token, logprob, frame, frame + duration))
                text = self._predict(token, states)
            num_steps_at_frame += 1
            if duration or token == config.blank_token_id or num_steps_at_frame == config.max_symbols_per_step:
                frame += max(1, duration)
                num_steps_at_frame = 0
        return emissions

    def _predict(self, token: int, states: list[tuple[Tensor, Tensor]]) -> Tensor:
        """Run the LSTM on one token, and update each layer's hidden state and cell in `states`."""
        x = self._embeddings[token : token + 1]
        for layer, gates in enumerate(self._gates):
            hidden, cell = states[layer]
            input_gate, forget_gate, candidate, output_gate = gates(torch.cat([x, hidden], 1)).chunk(4, 1)
            cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
            x = output_gate.sigmoid() * cell.tanh()
            states[layer] = x, cell
        return self._project_text(x)

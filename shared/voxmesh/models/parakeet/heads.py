"""The CTC and TDT heads. Each turns a window's encoded frames into a lattice."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from voxmesh.kernels import Kernels
from voxmesh.layers.feed_forward import fused_linear
from voxmesh.models.parakeet.lattice import Emission, Hypothesis, Step
from voxmesh.weights.tensors import Take

LstmStates = list[tuple[Tensor, Tensor]]  # each layer's hidden state and cell


class CtcLattice:
    """A hypothesis's state is the token of its last frame."""

    def __init__(self, logprobs: np.ndarray, blank: int) -> None:
        self._logprobs = logprobs
        self.blank = blank
        self.num_frames = len(logprobs)
        self.start = Hypothesis(0, (), blank)

    def step(self, hypothesis: Hypothesis) -> Step:
        return Step(self._logprobs[hypothesis.frame], 1)

    def extend(self, hypothesis: Hypothesis, step: Step, token: int) -> Hypothesis:
        frame, emissions, last_token = hypothesis
        logprob = float(step.logprobs[token])
        if token == last_token != self.blank:
            last = emissions[-1]
            emissions = (*emissions[:-1], last._replace(logprob=max(last.logprob, logprob), end_frame=frame + 1))
        elif token != self.blank:
            emissions = (*emissions, Emission(token, logprob, frame, frame + 1))
        return Hypothesis(frame + 1, emissions, token)


class CtcHead:
    def __init__(self, take: Take, kernels: Kernels, config: Any) -> None:
        weight = take("ctc_head.weight", config.vocab_size, config.encoder_config.hidden_size, 1)
        self._linear = kernels.linear(weight[:, :, 0], take("ctc_head.bias", config.vocab_size))
        self._blank = config.pad_token_id

    def __call__(self, frames: Tensor) -> CtcLattice:
        return CtcLattice(self._linear(frames).float().log_softmax(-1).cpu().numpy(), self._blank)


class TdtHead:
    """An LSTM encodes the tokens so far. From that and one frame, the joint network picks a token and a duration."""

    def __init__(self, take: Take, kernels: Kernels, config: Any) -> None:
        width = config.decoder_hidden_size
        audio_width = config.encoder_config.hidden_size
        self.config = config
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

    def __call__(self, frames: Tensor) -> "TdtLattice":
        return TdtLattice(self, self._project_audio(frames))

    def joint(self, audio: Tensor, text: Tensor) -> Step:
        [logits] = self._joint((audio + text).relu_()).float().cpu()
        num_tokens = self.config.vocab_size
        return Step(
            logits[:num_tokens].log_softmax(0).numpy(), self.config.durations[int(logits[num_tokens:].argmax())]
        )

    def predict(self, token: int, states: LstmStates) -> tuple[Tensor, LstmStates]:
        """Run the LSTM on one token. Return the joint network's input, and the new states."""
        states = list(states)
        x = self._embeddings[token : token + 1]
        for layer, gates in enumerate(self._gates):
            hidden, cell = states[layer]
            input_gate, forget_gate, candidate, output_gate = gates(torch.cat([x, hidden], 1)).chunk(4, 1)
            cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
            x = output_gate.sigmoid() * cell.tanh()
            states[layer] = x, cell
        return self._project_text(x), states


class TdtLattice:
    """A hypothesis's state is its LSTM's output, and the number of steps that it has taken at its frame."""

    def __init__(self, head: TdtHead, audio: Tensor) -> None:
        self._head = head
        self._audio = audio
        self.blank: int = head.config.blank_token_id
        self.num_frames = len(audio)
        zeros = torch.zeros_like(audio[:1])
        self.start = Hypothesis(
            0, (), (self._lazy_predict(self.blank, [(zeros, zeros)] * head.config.num_decoder_layers), 0)
        )

    def _lazy_predict(self, token: int, states: LstmStates) -> Callable[[], tuple[Tensor, LstmStates]]:
        """The LSTM runs at first use, since a search drops most hypotheses before that."""
        return cache(lambda: self._head.predict(token, states))

    def step(self, hypothesis: Hypothesis) -> Step:
        predict, _ = hypothesis.state
        return self._head.joint(self._audio[hypothesis.frame], predict()[0])

    def extend(self, hypothesis: Hypothesis, step: Step, token: int) -> Hypothesis:
        frame, emissions, (predict, num_steps_at_frame) = hypothesis
        if token != self.blank:
            emissions = (*emissions, Emission(token, float(step.logprobs[token]), frame, frame + step.duration))
            predict = self._lazy_predict(token, predict()[1])
        num_steps_at_frame += 1
        if step.duration or token == self.blank or num_steps_at_frame == self._head.config.max_symbols_per_step:
            return Hypothesis(frame + max(1, step.duration), emissions, (predict, 0))
        return Hypothesis(frame, emissions, (predict, num_steps_at_frame))

"""Choose each row's next token from its logits and its own random stream."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from grpocli.errors import RunError
from grpocli.inference.sampler import SamplingParams
from grpocli.model.kept import is_past_top_p
from grpocli.prompts.chat_format import ChatFormat
from grpocli.trajectory import Status, Trajectory


class Picker:
    """Appends a sampled token to each row of a batch, and sees whether that ends its turn."""

    def __init__(self, sampling: SamplingParams, stops: ChatFormat) -> None:
        self.sampling, self._stops = sampling, stops
        self._streams: dict[Trajectory, np.random.Generator] = {}

    def extend(self, rows: Sequence[Trajectory], logits: Tensor) -> tuple[list[int], list[int]]:
        """Returns the tokens, and the places of the rows whose turn has ended."""
        stops, version, running = self._stops, self.sampling.policy_version, Status.RUNNING
        streams = [self._streams.get(row) or self._new_stream(row) for row in rows]
        tokens, logprobs = pick(logits, self.sampling, streams)
        ended = []
        for place, (row, token, logprob) in enumerate(zip(rows, tokens, logprobs, strict=True)):
            row.append(token, logprob, version)
            if token in stops.stop_ids or (
                token in stops.may_end_stop_string and stops.ends_in_stop_string(row.end_of_turn(stops.stop_reach))
            ):
                row.stop()
            if row.status is not running:
                ended.append(place)
                del self._streams[row]
        return tokens, ended

    def _new_stream(self, row: Trajectory) -> np.random.Generator:
        self._streams[row] = np.random.default_rng(self.sampling.seed_for(row))
        return self._streams[row]


def pick(
    logits: Tensor, sampling: SamplingParams, streams: Sequence[np.random.Generator]
) -> tuple[list[int], list[float]]:
    """Tokens and their log-probs for `logits` [rows, vocabulary].

    The log-probs are taken before or after top-k and top-p as the learner's are, so their ratio has no bias.
    """
    logits = logits.float()
    probabilities = (logits if sampling.temperature in (0, 1) else logits / sampling.temperature).softmax(dim=-1)
    if sampling.temperature == 0:
        tokens = logits.argmax(dim=-1)
    else:
        kept = _truncate(probabilities, sampling.top_k, sampling.top_p)
        tokens = _draw(kept, streams)
        if sampling.renormalised:
            probabilities = kept / kept.sum(dim=-1, keepdim=True)
    logprobs = probabilities.gather(1, tokens[:, None]).squeeze(1).log().tolist()
    if not all(map(math.isfinite, logprobs)):
        raise RunError("The model's logits are not finite. Check its weights, lower --learning_rate, or avoid --fp16.")
    return tokens.tolist(), logprobs


def _truncate(probabilities: Tensor, top_k: int, top_p: float) -> Tensor:
    if top_k <= 0 and top_p == 1:
        return probabilities
    size = probabilities.shape[1]
    ranked, tokens = probabilities.topk(min(top_k, size) if top_k > 0 else size)
    if top_p < 1:
        ranked = ranked.masked_fill(is_past_top_p(ranked, top_p), 0.0)
    return torch.zeros_like(probabilities).scatter_(1, tokens, ranked)


def _draw(weights: Tensor, streams: Sequence[np.random.Generator]) -> Tensor:
    """An exponential race among blocks of tokens, then within the winning block.

    It is exact and needs 2√V random numbers per row rather than V. Unlike an inverse CDF, whose every boundary
    moves with rounding, its outcome hardly ever depends on how the batch was laid out.
    """
    rows, size = weights.shape
    width = 2 ** (size.bit_length() // 2)
    blocks = (F.pad(weights, (0, -size % width)) if size % width else weights).view(rows, -1, width)
    times = np.empty((rows, blocks.shape[1] + width))
    for stream, own_times in zip(streams, times, strict=True):
        stream.standard_exponential(out=own_times)
    noise = torch.from_numpy(times).to(weights.device, torch.float32).clamp_(min=1e-30)
    block = (blocks.sum(dim=-1) / noise[:, width:]).argmax(dim=-1)
    winners = blocks[torch.arange(rows, device=weights.device), block]
    within = (winners / noise[:, :width]).argmax(dim=-1)
    return block * width + within

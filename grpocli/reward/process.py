"""Process supervision: split responses into steps and score each step."""

import os
import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from grpocli.config.values import unescape
from grpocli.errors import RunError, UserError
from grpocli.records import StepReward
from grpocli.reward import arguments
from grpocli.reward.arithmetic import arithmetic_reward
from grpocli.reward.pending import PendingScore
from grpocli.reward.plugins import Plugin
from grpocli.reward.results import as_list, checked_reward
from grpocli.reward.signature import Style

# From responses and the steps of each, the rewards of those steps.
StepSource = Callable[[Sequence[PendingScore], Sequence[list[str]]], list[list[float]]]
Decode = Callable[[Sequence[int]], str]

_CONTEXT = 8  # tokens


def names_a_model(source: str | None) -> bool:
    if source is None or source == "arithmetic":
        return False
    return os.path.isdir(os.path.expanduser(source)) or not re.search(r"\.py(:[^/]*)?$|^[\w.]+:\w+$", source)


def split_steps(text: str, separator: str) -> tuple[list[str], list[int]]:
    """The non-blank steps, and the character offset at which each ends, its separator included."""
    steps, ends, offset = [], [], 0
    for part in text.split(separator):
        offset = min(len(text), offset + len(part) + len(separator))
        if part.strip():
            steps.append(part)
            ends.append(offset)
    return steps, ends


def last_tokens(token_ids: Sequence[int], ends: Sequence[int], decode: Decode) -> list[int]:
    """For each character offset, the sampled token that reaches it. The last step takes the stop token too."""

    def characters(start: int, stop: int) -> int:
        # A character split over tokens decodes to U+FFFD until it is whole.
        return len(decode(token_ids[max(0, start) : stop]).rstrip("\ufffd"))

    last = len(token_ids) - 1
    # What a token adds depends on its neighbours, but only the nearest, so this stays linear.
    added = (characters(at - _CONTEXT, at + 1) - characters(at - _CONTEXT, at) for at in range(last))
    offsets = list(accumulate(added)) if len(ends) > 1 else []
    return [*(bisect_left(offsets, end) for end in ends[:-1]), last] if ends else []


def arithmetic_source(_responses: Any, steps: Sequence[list[str]]) -> list[list[float]]:
    return [[arithmetic_reward(step) for step in each] for each in steps]


@dataclass(frozen=True)
class PluginSource:
    """Step rewards from a user's function, which gets `steps` beside a reward function's arguments."""

    plugin: Plugin

    def __call__(self, responses: Sequence[PendingScore], steps: Sequence[list[str]]) -> list[list[float]]:
        plugin = self.plugin
        given = arguments.build(plugin.signature, responses, plugin.inputs, callbacks={})
        if plugin.signature.accepts("steps"):
            given["steps"] = list(steps)
        rewards = as_list(plugin.name, plugin.call_and_wait(given), len(responses))
        for values, wanted in zip(rewards, steps, strict=True):
            if not hasattr(values, "__len__") or len(values) != len(wanted):
                raise RunError(f"{plugin.name} returned {values!r:.80} for {len(wanted)} steps. Return one per step.")
        return [[checked_reward(plugin.name, value) for value in values] for values in rewards]


def function_source(spec: str, inputs: str = "text") -> StepSource:
    plugin = Plugin.load("process_reward", spec, inputs)
    if plugin.signature.style is not Style.TRL:
        raise UserError(f"{plugin.name} is in verl's style, which has no steps. Take `completions` and `steps`.")
    return PluginSource(plugin)


class ProcessScorer:
    """Splits responses into steps, and places each step's reward on its last token."""

    def __init__(self, source: StepSource, separator: str, decode: Decode) -> None:
        self._source = source
        self._separator = unescape(separator)
        self._decode = decode

    def step_rewards(self, responses: Sequence[PendingScore]) -> list[tuple[StepReward, ...]]:
        if not responses:
            return []
        # A hint's steps are not the model's, and earn it nothing.
        texts = (self._decode(each.trajectory.token_ids) if each.prompt.hint else each.text for each in responses)
        splits = [split_steps(text, self._separator) for text in texts]
        rewards = self._source(responses, [steps for steps, _ in splits])
        return [
            tuple(map(StepReward, last_tokens(response.trajectory.token_ids, ends, self._decode), values))
            for response, (_, ends), values in zip(responses, splits, rewards, strict=True)
        ]

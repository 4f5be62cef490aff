"""`--hints`: begin a group's responses with the first part of its problem's worked solution.

A hint is appended to the prompt's ids. So samplers and the learner compute it once for the group, and it has no loss.
"""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np

from grpocli.prompts.problem import Problem
from grpocli.prompts.problems import Problems
from grpocli.prompts.solutions import read_turns
from grpocli.prompts.stream import PromptStream
from grpocli.prompts.turns import UnusableQuestion
from grpocli.records import Hint, Prompt
from grpocli.solutions.spoilers import answers_of, safe_cuts
from grpocli.solutions.writing import Writer
from grpocli.tools.dialects import FENCE
from grpocli.trajectory import Group

_BARE_EVERY = 4  # positions in the stream; so every batch of four or more has bare prompts
_FIRST_SHARE = 0.5
_TARGET_PASS_RATE = 0.5  # where a group's rewards vary most
_GAIN = 0.2  # how far the share moves in a step, for each unit that the pass rate is off
_JITTER = 0.3  # a hint is the share times 1 ± this, so that the model cannot tell by its place where help ends
_SHARE_OF_LIMIT = 0.5  # a hint leaves the model at least the rest of the length limit


class HintCutter:
    """Cuts a problem's solution into the hints that it allows."""

    def __init__(self, writer: Writer, length_limit: int, *, has_tools: bool) -> None:
        self._writer, self._has_tools = writer, has_tools
        self._most_tokens = int(_SHARE_OF_LIMIT * length_limit)

    def hint(self, problem: Problem, prompt: Prompt, share: float) -> Hint | None:
        """The longest one within that share of the solution, or else the shortest. None if the problem allows none."""
        opening, working, rest = self._parts(problem, prompt)
        if not (cuts := [cut for cut in safe_cuts(working + rest, answers_of(problem)) if cut <= len(working)]):
            return None
        ids = self._writer.encode(opening + working + rest, after=prompt.text)

        def tokens_before(cut: int) -> int:
            """A token that spans the cut is left out, so a hint's ids are the first ones of the whole solution."""
            return self._writer.tokens_within(ids, len(opening) + cut, after=prompt.text)

        wanted = max(1, bisect_right(cuts, share * len(working + rest)))
        fitting = bisect_right(cuts[:wanted], self._most_tokens, key=tokens_before)
        length = tokens_before(cuts[fitting - 1]) if fitting else 0
        return Hint(tuple(ids[:length]), share=length / len(ids)) if length else None

    def _parts(self, problem: Problem, prompt: Prompt) -> tuple[str, str, str]:
        """What opens the response, the text that a hint may show, and the rest of the solution."""
        try:
            turns = read_turns(problem.solution.turns) if problem.solution else []
        except UnusableQuestion:
            turns = []  # like a row without a solution, this one stays bare
        if not turns:
            return "", "", ""
        thought, answer = self._writer.thought_and_answer(turns[0])
        text = thought or answer
        # Calls and their results are the model's and the tools' to write.
        stops = [*self._writer.markers_in(text), *([FENCE] if self._has_tools else [])]
        end = min((text.index(stop) for stop in stops if stop in text), default=len(text))
        later = [answer if thought else "", *(turn["content"] for turn in turns[1:] if turn["role"] == "assistant")]
        rest = text[end:] + "".join(f"\n{each}" for each in later if each)
        return self._writer.opening_of_working(prompt.text, is_thought=bool(thought)), text[:end], rest


class Hints:
    """Decides which prompts get a hint and how long it is. One share serves the run, and follows the pass rate."""

    def __init__(self, cutter: HintCutter, problems: Problems, stream: PromptStream) -> None:
        self._cutter, self._problems, self._stream = cutter, problems, stream
        self.share = _FIRST_SHARE

    def added_to(self, prompt: Prompt, share: float) -> Prompt:
        """It follows from the prompt's key and the `share` at which its group began, so it can be made again."""
        if not share or prompt.key % _BARE_EVERY == 0:
            return prompt
        jitter = np.random.default_rng([self._stream.seed, prompt.key, 3]).uniform(1 - _JITTER, 1 + _JITTER)
        hint = self._cutter.hint(self._problems[self._stream.index_at(prompt.key)], prompt, share * jitter)
        if hint is None:
            return prompt
        return replace(prompt, input=prompt.input.followed_by(hint.token_ids), hint=hint)

    def observe(self, groups: Sequence[Group]) -> None:
        """At a share of 0 no group has a hint, and the bare ones say when hints are needed again."""
        judged = [group for group in groups if group.prompt.hint] or (groups if self.share == 0 else [])
        if judged:
            pass_rate = fmean(group.correct_count / len(group.responses) for group in judged)
            self.share = min(1.0, max(0.0, self.share + _GAIN * (_TARGET_PASS_RATE - pass_rate)))

    def state_dict(self) -> dict[str, Any]:
        return {"hint_share": self.share}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.share = state.get("hint_share", _FIRST_SHARE)

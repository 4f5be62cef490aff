"""The source whose problems are an environment's episodes, for --env without rows."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

from grpocli.errors import UserError
from grpocli.prompts.columns import ENV_QUESTION, Row
from grpocli.prompts.problem import Problem, RowCounts, text_key
from grpocli.prompts.tasks import Resolve
from grpocli.task import SourceName

# Resets an environment. From a row and a seed for it, it gives the row with what the environment first says.
Opener = Callable[[Row, int], Row]

TRAIN, HELD_OUT = "train", "held_out"
SEEDS = {TRAIN: range(4096), HELD_OUT: range(10**6, 10**6 + 128)}
_QUESTIONS_TO_RESOLVE = 100
_SEEDS_TO_PROBE = 256  # of the training seeds, to see what holding a question out would cost
_MOST_TO_LOSE = 1 / 3  # of the training seeds


class Episodes:
    """An environment's seeds, in two splits that share no question.

    Many environments draw from a fixed list, so that other seeds do not mean other questions.
    """

    def __init__(self, opener: Opener, *, holds_out: bool) -> None:
        """Unless it `holds_out` questions, every seed is trained on."""
        self._opener, self._holds_out = opener, holds_out
        self._opened: dict[int, Row] = {}

    def __getitem__(self, seed: int) -> Row:
        if seed not in self._opened:
            self._opened[seed] = self._opener({"seed": seed}, seed)
        if not self._opened[seed].get(ENV_QUESTION, "").strip():
            raise UserError(f"--env gave no question for seed {seed}. Return one from reset, or pass --prompt_data.")
        return self._opened[seed]

    def belongs_to(self, seed: int, split: str) -> bool:
        if not (self._holds_out and self._held_out_questions):
            return True
        return (self._question_key(seed) in self._held_out_questions) == (split == HELD_OUT)

    @cached_property
    def _held_out_questions(self) -> frozenset[bytes]:
        """Those of the held-out seeds, as far as training can spare them. None where all seeds open alike."""
        in_training = Counter(map(self._question_key, SEEDS[TRAIN][:_SEEDS_TO_PROBE]))
        candidates = dict.fromkeys(map(self._question_key, SEEDS[HELD_OUT]))
        chosen, lost = set(), 0
        for question in candidates:
            if lost + in_training[question] <= _MOST_TO_LOSE * _SEEDS_TO_PROBE:
                chosen.add(question)
                lost += in_training[question]
        rarest = min(candidates, key=in_training.__getitem__)
        return frozenset(chosen or ([rarest] if in_training[rarest] < _SEEDS_TO_PROBE else []))

    def _question_key(self, seed: int) -> bytes:
        return text_key(self[seed][ENV_QUESTION])


class SeedSource:
    """A position is a seed, and its question is what `reset` returns for that seed."""

    origin = "questions from reset"

    def __init__(
        self, name: str, called: SourceName, episodes: Episodes, split: str, limit: int | None, resolve: Resolve
    ) -> None:
        self.name, self._episodes, self._split = name, episodes, split
        self._seeds: Sequence[int] = SEEDS[split][:limit]
        if split == HELD_OUT:  # --max_eval counts the problems that are evaluated
            self._seeds = [seed for seed in SEEDS[split] if episodes.belongs_to(seed, split)][:limit]
        self._task = resolve(called, [episodes[seed][ENV_QUESTION] for seed in self._seeds[:_QUESTIONS_TO_RESOLVE]])
        if self._task.needs_gold:
            raise UserError(
                "The built-in grader needs gold answers, and the seeds of --env have none. Pass --prompt_data with"
                " rows that do, or leave the reward to the environment."
            )

    def scan(self, counts: RowCounts) -> Iterator[tuple[int, Problem]]:
        counts.total += len(self._seeds)
        for seed in self._seeds:
            if self._episodes.belongs_to(seed, self._split):
                yield seed, self.problem_at(seed)
            else:
                counts.dropped["with a held-out question"] += 1

    def problem_at(self, position: int) -> Problem:
        episode = self._episodes[position]
        return Problem(episode[ENV_QUESTION], self._task, self.name, {"answer": None} | episode, seed=position)

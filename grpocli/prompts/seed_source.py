"""The source whose problems are an environment's episodes, for --env without rows."""

from collections.abc import Callable, Iterator, Sequence

from grpocli.errors import UserError
from grpocli.prompts.columns import ENV_QUESTION, Row
from grpocli.prompts.problem import Problem, RowCounts
from grpocli.prompts.tasks import TaskResolver

# Resets an environment. From a row and a seed for it, it gives the row with what the environment first says.
Opener = Callable[[Row, int], Row]

SEEDS = {"train": range(4096), "held_out": range(10**6, 10**6 + 128)}
_QUESTIONS_TO_RESOLVE = 100


class SeedSource:
    """A position is a seed, and its question is what `reset` returns for that seed."""

    def __init__(self, name: str, short_name: str, seeds: Sequence[int], opener: Opener, tasks: TaskResolver) -> None:
        self.name, self.origin = name, "questions from reset"
        self._episodes = {seed: _opened(seed, opener) for seed in seeds}
        questions = [episode[ENV_QUESTION] for episode in self._episodes.values()]
        self._task = tasks.resolve(short_name, questions[:_QUESTIONS_TO_RESOLVE])
        if self._task.needs_gold:
            raise UserError(
                "The built-in grader needs gold answers, and the seeds of --env have none. Pass --prompt_data with"
                " rows that do, or leave the reward to the environment."
            )

    def scan(self, counts: RowCounts) -> Iterator[tuple[int, Problem]]:
        counts.total += len(self._episodes)
        return ((seed, self.problem_at(seed)) for seed in self._episodes)

    def problem_at(self, position: int) -> Problem:
        episode = self._episodes[position]
        return Problem(episode[ENV_QUESTION], self._task, self.name, {"answer": None} | episode, seed=position)


def _opened(seed: int, opener: Opener) -> Row:
    episode = opener({"seed": seed}, seed)
    if not episode.get(ENV_QUESTION, "").strip():
        raise UserError(f"--env gave no question for the seed {seed}. Return one from reset, or pass --prompt_data.")
    return episode

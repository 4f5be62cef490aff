"""A response whose grading is under way."""

from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from grpocli.answers.grader import Verdict
from grpocli.records import Prompt, Reason
from grpocli.trajectory import Trajectory, Turns


@dataclass
class TrainerState:
    """The fields of transformers' `TrainerState` that reward functions read."""

    global_step: int = 0  # steps finished
    max_steps: int = 1
    epoch: float = 0.0
    num_train_epochs: int = 1


@dataclass(frozen=True, eq=False)
class PendingScore:
    """A decoded response, and the work on it that runs while generation goes on."""

    trajectory: Trajectory
    text: str
    final_text: str  # the text after the model's thinking, where its answer is looked for
    verdict: Future[Verdict] | None
    trainer_state: TrainerState = field(default_factory=TrainerState)
    turns: Turns = ()  # with tools or an environment
    # By reward function: the background call that covers this response, which gives a result for each that it covers.
    calls: dict[str, Future[Any]] = field(default_factory=dict)

    @property
    def prompt(self) -> Prompt:
        return self.trajectory.prompt

    def rule_verdict(self) -> Verdict | None:
        """Waits for the built-in grader's verdict. None for a row with no gold."""
        if self.verdict:
            return self.verdict.result()
        return Verdict(Reason.TRUNCATED, None) if self.prompt.answers and self.trajectory.truncated else None

    def cancel(self) -> None:
        for call in self.calls.values():
            call.cancel()

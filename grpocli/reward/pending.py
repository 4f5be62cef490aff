"""A response whose grading is under way."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from grpocli.answers.extraction import extract_answer
from grpocli.answers.grader import Verdict
from grpocli.records import Prompt, Reason
from grpocli.sandbox.outcome import ProgramResult
from grpocli.trajectory import Trajectory, Turns


@dataclass
class TrainerState:
    """The fields of transformers' `TrainerState` that reward functions read."""

    global_step: int = 0  # steps finished
    max_steps: int = 1
    epoch: float = 0.0
    num_train_epochs: int = 1


@dataclass(frozen=True)
class Transcript:
    """A response with tools or an environment."""

    messages: tuple[dict[str, Any], ...]  # as TRL has them, with the calls under `tool_calls`
    statements: tuple[str, ...]  # what each of the model's turns says outside its thinking and its calls

    def final_text(self, answer_format: str) -> str:
        """The last statement that gives an answer, or else the last."""
        answering = (each for each in reversed(self.statements) if extract_answer(each, answer_format) is not None)
        return next(answering, self.statements[-1])


@dataclass(frozen=True, eq=False)
class PendingScore:
    """A decoded response, and the work on it that runs while generation goes on."""

    trajectory: Trajectory
    text: str
    final_text: str  # the text after the model's thinking, where its answer is looked for
    verdict: Future[Verdict] | None
    trainer_state: TrainerState = field(default_factory=TrainerState)
    messages: tuple[dict[str, Any], ...] = ()  # with tools or an environment
    run_python: Callable[..., ProgramResult] | None = None  # if a reward names it
    # By reward function: the background call that covers this response, which gives a result for each that it covers.
    calls: dict[str, Future[Any]] = field(default_factory=dict)

    @property
    def prompt(self) -> Prompt:
        return self.trajectory.prompt

    @property
    def turns(self) -> Turns:
        return tuple({"role": each["role"], "text": each["content"]} for each in self.messages)

    def rule_verdict(self) -> Verdict | None:
        """Waits for the built-in grader's verdict. None for a row with no gold."""
        if self.verdict:
            return self.verdict.result()
        return Verdict(Reason.TRUNCATED, None) if self.prompt.answers and self.trajectory.truncated else None

    def cancel(self) -> None:
        for call in self.calls.values():
            call.cancel()

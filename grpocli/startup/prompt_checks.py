"""Check that the prompts, the model's markers and the grading fit one another."""

import logging
from collections.abc import Mapping, Sequence

from grpocli.answers.extraction import FORMATS
from grpocli.answers.grader import Grader
from grpocli.config.config import Config
from grpocli.config.runs import run_that_saved
from grpocli.errors import UserError
from grpocli.prompts.chat_format import ChatFormat
from grpocli.prompts.instructions import formats_asked_for
from grpocli.prompts.problems import Problems
from grpocli.records import Prompt
from grpocli.task import Task

log = logging.getLogger(__name__)

_PROMPTS_TO_CHECK = 32


def check_prompts(config: Config, chat_format: ChatFormat, sets: Mapping[str, Problems]) -> None:
    """`sets` are the training data, if any, and then the benchmarks."""
    if not sets:
        return
    _check_saved_step(config, chat_format)
    first = next(iter(sets.values()))
    if config.rollout.thinking_budget:
        _check_thinking(first.prompt(0, 0).text, chat_format)
    for name, rows in sets.items():
        for task, indices in rows.by_task().items():
            if task.is_rewarded_by_grader:
                prompts = [rows.prompt(index, index) for index in indices[:_PROMPTS_TO_CHECK]]
                if rows is first:
                    _check_perfect_responses(config, task, prompts)
                _check_format_asked_for(task.answer_format, name, prompts)


def _check_saved_step(config: Config, chat_format: ChatFormat) -> None:
    """A step that another run saved is best prompted as it was trained."""
    run = run_that_saved(config.model.pretrain)
    if run is None or "prompt_template" in config.given:
        return
    trained = run.record.get("chat_format", {}).get("template", run.flags["prompt_template"])
    if trained != chat_format.template.name:
        log.warning(
            f"--pretrain was trained with --prompt_template {trained}, and this run uses {chat_format.template.name}."
            " Name a template if that is not what you meant."
        )


def _check_thinking(prompt: str, chat_format: ChatFormat) -> None:
    thinking = chat_format.thinking
    for end in thinking.ends:
        if prompt.rstrip().endswith(end):
            raise UserError(f"The prompts end with {end}, so responses do not think. Remove --thinking_budget.")
    if not (thinking.is_known or "<think>" in prompt or thinking.ends[0] in chat_format.controls.ids):
        log.warning("Neither the prompts nor the tokenizer know <think>, so --thinking_budget may interrupt answers.")


def _check_perfect_responses(config: Config, task: Task, prompts: Sequence[Prompt]) -> None:
    """A response that states the gold in the chosen format must score."""
    answer_format = task.answer_format
    golds = [prompt.answers for prompt in prompts if prompt.answers]
    response = "Let me see.\n" + FORMATS[answer_format][1]
    with Grader(answer_format, cpu_seconds=config.reward.grader_timeout) as grader:
        failed = [answers[0] for answers in golds if not grader.grade(response % answers[0], answers).correct]
    if failed:
        message = (
            f"Under --answer_format {answer_format}, a perfect response scores 0 on {len(failed)} of the first"
            f" {len(golds)} rows of {task.name}, such as {failed[0]!r}. Choose another --answer_format."
        )
        if len(failed) == len(golds):
            raise UserError(message)
        log.warning(message)


def _check_format_asked_for(answer_format: str, name: str, prompts: Sequence[Prompt]) -> None:
    own_turns = (prompt.messages[-1]["content"] if prompt.messages else prompt.question for prompt in prompts)
    asked = sorted(
        set.intersection(*map(formats_asked_for, own_turns))
        or set.intersection(*(formats_asked_for(prompt.text) for prompt in prompts))
    )
    if asked and answer_format not in (*asked, "last_number"):
        log.warning(
            f"The prompts of {name} suggest --answer_format {asked[0]}, but responses are graded as {answer_format}."
        )

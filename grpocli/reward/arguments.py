"""The arguments of one call of a reward function, in each calling convention."""

import copy
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

from grpocli.records import Prompt
from grpocli.reward.pending import PendingScore
from grpocli.reward.signature import Signature, Style

Arguments = dict[str, Any]
_ByName = dict[str, Callable[[PendingScore], Any]]


def ground_truth(prompt: Prompt) -> Any:
    """The gold that the run uses, or a list where there are alternatives.

    A cell that holds just that keeps its type, and one that the built-in grader cannot read, such as a dict of test
    cases, is passed as it is.
    """
    cell, golds = prompt.gold_cell, prompt.answers
    if not golds or _holds_only(cell, golds):
        return copy.deepcopy(cell)
    return golds[0] if len(golds) == 1 else list(golds)


def cell_texts(cell: Any) -> tuple[str, ...]:
    """A cell's text, or that of each item in a list, leaving out what is blank."""
    items = cell if isinstance(cell, list | tuple) else [cell]
    return tuple(text for item in items if item is not None and (text := str(item).strip()))


def _holds_only(cell: Any, golds: tuple[str, ...]) -> bool:
    if isinstance(cell, str) and cell.lstrip().startswith("[") and cell.strip() not in golds:
        with suppress(ValueError):  # it is no list in JSON, so it is compared as text
            cell = json.loads(cell)
    return set(cell_texts(cell)) == set(golds)


def _extra_info(response: PendingScore) -> Any:
    """verl counts the prompt as a turn too."""
    cell = response.prompt.columns.get("extra_info") or {}
    added = {"num_turns": 1 + max(1, len(response.turns)), "rollout_reward_scores": {}}
    return copy.deepcopy({**added, **cell}) if isinstance(cell, Mapping) else cell


_VERL: _ByName = {
    "data_source": lambda each: each.prompt.columns.get("data_source") or each.prompt.source,
    "solution_str": lambda each: each.text,
    "ground_truth": lambda each: ground_truth(each.prompt),
    "extra_info": _extra_info,
}
_VERL_BATCH: _ByName = {f"{name}s": read for name, read in _VERL.items()}
# Neither trainer has these. A function of any style gets those that it names, unless a column has the same name.
_OURS: _ByName = {
    "final_text": lambda each: each.final_text,
    "question_asked": lambda each: each.prompt.question,
    "gold_texts": lambda each: each.prompt.answers or cell_texts(each.prompt.gold_cell),
    "turns": lambda each: copy.deepcopy(list(each.turns)) or [{"role": "assistant", "text": each.text}],
    "rule_verdict": PendingScore.rule_verdict,
}
RUN_PYTHON = "run_python"  # This one is a function in every style, and never a list.
_TRL = ("prompts", "completions", "completion_ids", "trainer_state")


def available(style: Style, columns: Collection[str]) -> set[str]:
    """The names that can be filled from rows with these columns."""
    if style is Style.TRL:
        return {*_TRL, *_OURS, RUN_PYTHON, *columns}
    names = {*(_VERL if style is Style.VERL else _VERL_BATCH), *_OURS, RUN_PYTHON}
    return names if "answer" in columns else names - {"ground_truth", "ground_truths"}


def build(signature: Signature, responses: Sequence[PendingScore], inputs: str, callbacks: Arguments) -> Arguments:
    """`inputs` is --reward_inputs, and `callbacks` are TRL's `log_metric` and `log_extra`."""
    sandbox = {RUN_PYTHON: responses[0].run_python} if RUN_PYTHON in signature.parameters else {}
    return _from_responses(signature, responses, inputs, callbacks) | sandbox


def _from_responses(
    signature: Signature, responses: Sequence[PendingScore], inputs: str, callbacks: Arguments
) -> Arguments:
    readers = {name: read for name, read in _OURS.items() if name in signature.parameters}
    if signature.style is not Style.TRL:
        verls = _VERL if signature.style is Style.VERL else _VERL_BATCH
        readers |= {name: read for name, read in verls.items() if signature.accepts(name)}
    arguments: Arguments = {name: [read(each) for each in responses] for name, read in readers.items()}
    if signature.style is Style.VERL:
        return {name: value for name, (value,) in arguments.items()}
    if signature.style is Style.VERL_BATCH:
        return arguments
    others = {"trainer_state": copy.copy(responses[0].trainer_state), **callbacks}
    arguments |= {name: value for name, value in others.items() if signature.accepts_other_than_list(name)}
    arguments |= {name: values for name, values in _trl_lists(responses, inputs).items() if signature.accepts(name)}
    # Sources may differ in their columns, so one that start-up found can be missing from all of these rows.
    return {name: [None] * len(responses) for name in signature.required} | arguments


def _trl_lists(responses: Sequence[PendingScore], inputs: str) -> Arguments:
    prompts = [each.prompt for each in responses]
    columns = dict.fromkeys(name for prompt in prompts for name in prompt.columns)
    lists: Arguments = {name: [prompt.columns.get(name) for prompt in prompts] for name in columns}
    lists["completion_ids"] = [each.trajectory.whole_response for each in responses]
    if inputs == "messages":
        lists["prompts"] = [[dict(message) for message in prompt.messages] for prompt in prompts]
        lists["completions"] = [
            copy.deepcopy(list(each.messages)) or [{"role": "assistant", "content": each.text}] for each in responses
        ]
    else:
        lists["prompts"] = [prompt.text for prompt in prompts]
        lists["completions"] = [each.text for each in responses]
    return lists

"""What start-up says when the rewards that were asked for are unlikely to be the ones that were meant."""

from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches
from itertools import islice

from grpocli.answers.golds import UnusableGold, gold_answers
from grpocli.config.sections import RewardConfig
from grpocli.records import Prompt
from grpocli.reward.rewards import Rewards, is_named, reward_terms
from grpocli.reward.signature import Signature, Style
from grpocli.task import BUILT_IN, Rule, SourceName, Task

_PROMPTS_READ = 100
_GOLD_ARGUMENTS = ("gold_texts", "rule_verdict")
_VERL_GOLD_ARGUMENTS = ("ground_truth", "ground_truths", "extra_info", "extra_infos")


def reward_warnings(rewards: Rewards, task: Task, prompts: Iterable[Prompt], advantage: str) -> Iterator[str]:
    """`prompts` are the task's training prompts, of which only the first few are read."""
    if not (plugins := rewards.plugins_of(task)):
        return
    example = next((each for each in islice(prompts, _PROMPTS_READ) if each.gold_is_value), None)
    if advantage == "pass_at_k":
        unused = [name for name in plugins if name != task.accuracy_from]
        rule = task.rule(gold_is_value=example is not None, has_acc=task.expects_acc)
        if unused and rule in (Rule.NAMED, Rule.GRADER, Rule.GOLD):
            yield (
                f"--advantage pass_at_k trains only on whether {task.accuracy_from or BUILT_IN} calls a response"
                f" correct, so the reward of {', '.join(unused)} is only logged. --accuracy_from chooses who decides."
            )
        return
    weighed = [plugin for name, plugin in plugins.items() if task.rewards[name]]
    if example and not (task.is_rewarded_by_grader or any(_may_see_gold(each.signature, example) for each in weighed)):
        # Without a source, the flag would also reach those that have no golds.
        spec = f"{task.name}={BUILT_IN}" if any(term.source for term in rewards.terms) else BUILT_IN
        yield (
            f"The rows of {task.name} have gold answers, but no --reward_fn reads them, so nothing rewards a response"
            f" for matching its gold. Add --reward_fn {spec} to keep the built-in grader's reward."
        )


def is_graded_besides(config: RewardConfig, source: SourceName) -> bool:
    """Whether it has a reward of its own, and a --reward_fn math for all sources reaches it too."""
    terms = reward_terms(config)
    own = [term for term in terms if term.name != BUILT_IN]
    return is_named(source, own) and any(term.name == BUILT_IN and term.source is None for term in terms)


def advice_without_gold(config: RewardConfig, source: SourceName) -> str:
    """For a source whose rows lack the gold that its rewards need."""
    if is_graded_besides(config, source):
        return (
            f"--reward_fn {BUILT_IN} names no source, so it also applies to {source.name}. If that is no maths, write"
            f" --reward_fn SOURCE={BUILT_IN} for each source that is."
        )
    others = [term.source for term in reward_terms(config) if term.source and not source.answers_to(term.source)]
    near = "".join(
        f" The flags name {name!r}, which is not this source." for name in get_close_matches(source.name, others, 1)
    )
    return f"If it is no maths, give it a reward of its own with --reward_fn {source.name}=file.py:name.{near}"


def _may_see_gold(signature: Signature, example: Prompt) -> bool:
    if signature.style is Style.TRL:
        names = [name for name, cell in example.columns.items() if name == "answer" or _may_hold(cell, example.answers)]
    else:
        names = list(_VERL_GOLD_ARGUMENTS)
    # In verl's style even a format reward has the parameter `ground_truth`, so having it is not enough.
    return any(
        signature.mentions(name) if name in signature.parameters else signature.may_read(name)
        for name in (*names, *_GOLD_ARGUMENTS)
    )


def _may_hold(cell: object, golds: tuple[str, ...]) -> bool:
    try:
        return isinstance(cell, Mapping) or gold_answers(cell) == golds
    except UnusableGold:
        return False

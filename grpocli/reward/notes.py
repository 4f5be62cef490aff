"""What start-up says when the rewards that were asked for are unlikely to be the ones that were meant."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice

from grpocli.answers.golds import UnusableGold, gold_answers
from grpocli.records import Prompt
from grpocli.reward.scorer import BUILT_IN, Scorer
from grpocli.reward.signature import Signature, Style

_PROMPTS_READ = 100
_GOLD_ARGUMENTS = ("gold_texts", "rule_verdict")
_VERL_GOLD_ARGUMENTS = ("ground_truth", "ground_truths", "extra_info", "extra_infos")


def reward_warnings(scorer: Scorer, prompts: Iterable[Prompt], advantage: str) -> Iterator[str]:
    """`prompts` are the training prompts, of which only the first few are read."""
    if not scorer.plugins:
        return
    example = next((each for each in islice(prompts, _PROMPTS_READ) if each.answers), None)
    if advantage == "pass_at_k":
        unused = [name for name in scorer.plugin_names if name != scorer.accuracy_from]
        if unused and (example or scorer.accuracy_from):
            yield (
                f"--advantage pass_at_k trains only on whether {scorer.accuracy_from or BUILT_IN} calls a response"
                f" correct, so the reward of {', '.join(unused)} is only logged. --accuracy_from chooses who decides."
            )
        return
    sees_gold = example and any(_may_see_gold(plugin.signature, example) for plugin, weight in scorer.plugins if weight)
    if example and not (scorer.uses_built_in or sees_gold):
        yield (
            "The rows have gold answers, but no --reward_fn reads them, so nothing rewards a response for matching"
            f" its gold. Add --reward_fn {BUILT_IN} to keep the built-in grader's reward."
        )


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

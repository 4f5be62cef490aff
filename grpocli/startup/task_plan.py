"""The plan's rows on each source's rewards, and on what counts as correct there."""

from collections.abc import Iterator

from grpocli.config.sections import RewardConfig
from grpocli.prompts.problems import Problems
from grpocli.reward.rewards import reward_terms
from grpocli.startup.data import Data
from grpocli.task import ACC, BUILT_IN, Rule, Task

_Line = tuple[str, str]


def reward_lines(config: RewardConfig, data: Data | None) -> Iterator[_Line]:
    """A line for each source, or just two where one account holds for all. `data` is None if it is not at hand."""
    if data is None:
        given = [f"the rewards of {config.env}"] * bool(config.env) + list(config.reward_fn)
        yield "Reward", "; ".join([" + ".join(given or [_term(config, BUILT_IN, 1.0)]), *_shaping(config)])
        return
    trained = list(_accounts(config, data.problems)) if data.problems else []
    evaluated = [each for rows in data.benchmarks.values() for each in _accounts(config, rows)]
    if len(trained) <= 1 and len({account for _, account in trained + evaluated}) == 1:
        _, (reward, correct) = (trained + evaluated)[0]
        yield "Reward", "; ".join([reward, *_shaping(config)])
        yield "Correct", correct
        return
    known = {account for _, account in trained}
    for topic, sources in (("Source", trained), ("Benchmark", [each for each in evaluated if each[1] not in known])):
        for source, (reward, correct) in sources:
            yield topic, f"{source}: the reward is {reward}; correct if {correct}"
    if shaping := _shaping(config):
        yield "Reward", "; ".join(shaping)


def _accounts(config: RewardConfig, problems: Problems) -> Iterator[tuple[str, tuple[str, str]]]:
    """Each task's name and size, with its reward and its rule in words."""
    kinds = problems.by_kind()
    for task, indices in problems.by_task().items():
        golds = {kind.gold_is_value for kind in kinds if kind.task == task}
        reward = " + ".join(_term(config, name, weight) for name, weight in task.weights)
        yield f"{task.name} ({len(indices):,})", (reward, _correct(config, task, golds))


def _term(config: RewardConfig, name: str, weight: float) -> str:
    specs = {term.name: term.spec for term in reward_terms(config)}
    if name == BUILT_IN:
        text = f"{BUILT_IN} ({config.correct_reward:g} if right, else {config.incorrect_reward:g})"
    else:
        text = specs.get(name, f"the rewards of {config.env}")
    return text if weight == 1 else f"{weight:g} × {text}"


def _shaping(config: RewardConfig) -> list[str]:
    parts = []
    if config.reward_scale != 1:
        parts.append(f"scaled by {config.reward_scale:g}")
    if config.non_stop_fixed_reward is not None:
        parts.append(f"{config.non_stop_fixed_reward:g} if cut off")
    if config.non_stop_penalty:
        parts.append(f"less {abs(config.non_stop_penalty):g} if cut off")
    if config.overlong_buffer:
        parts.append(f"less up to 1 over the last {config.overlong_buffer:,} tokens")
    return parts


def _correct(config: RewardConfig, task: Task, golds: set[bool]) -> str:
    """`golds` holds True if the grader can read the gold of some row, and False if it cannot read that of some."""
    by_grader = f"the built-in grader finds the gold in the {task.answer_format} answer"
    reaches = f"reaches --correct_reward {config.correct_reward:g}"
    by_sum = f"the summed reward {reaches} (see --accuracy_from)"
    rule = task.rule(gold_is_value=True in golds, has_acc=False)
    if rule is Rule.NAMED:
        return f"{task.accuracy_from} gives over {config.pass_mark:g}"
    if rule is Rule.GRADER:
        return by_grader + ("; a row without a gold is never correct" if False in golds else "")
    if rule is Rule.ENVIRONMENT:
        text = f"the environment's reward {reaches}"
    elif rule is Rule.GOLD:
        text = f"{by_grader}; without a gold, {by_sum}" if False in golds else by_grader
    else:
        text = f"{by_sum}, since there are no gold answers that the built-in grader can read"
    if task.expects_acc:
        return f"the {ACC} that the reward returns is true; where it returns none, {text}"
    # A function may pass on the dict of another, as those do that choose one by data_source.
    has_functions = bool(task.rewards.keys() - {task.environment})
    return f"{text}; a reward's {ACC}, if it returns one, decides instead" if has_functions else text

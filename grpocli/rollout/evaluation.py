"""Accuracy on the benchmarks: avg@k with its interval, pass@k and maj@k."""

import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import count, islice, repeat
from math import comb
from statistics import fmean

from grpocli.errors import UserError
from grpocli.prompts.problems import Problems
from grpocli.records import Metrics, Progress, Reason, Score
from grpocli.rollout.batch import logged_metrics, mean_reward, source_metrics
from grpocli.rollout.worker import RolloutWorker
from grpocli.trajectory import Group, responses_of
from grpocli.uncertainty import accuracy_interval, mean_interval

Same = Callable[[str, str], bool]  # whether two answers are equal


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """The chance that `k` of the samples, drawn without replacement, hold a correct one."""
    return 1 - comb(samples - correct, k) / comb(samples, k)


def majority_score(scores: Sequence[Score], same: Same) -> float:
    """The chance that the commonest answer is correct, with ties broken at random. No answer is no vote."""
    if not any(each.reason is Reason.CORRECT for each in scores):
        return 0.0
    votes: dict[str, list[bool]] = {}
    for score in scores:
        if score.extracted is not None:
            equal = (answer for answer in votes if answer == score.extracted or same(score.extracted, answer))
            votes.setdefault(next(equal, score.extracted), []).append(score.reason is Reason.CORRECT)
    if not votes:  # as for code, where a reward decides and there is no answer to vote on
        return fmean(score.reason is Reason.CORRECT for score in scores)
    most = max(map(len, votes.values()))
    return fmean(fmean(each) for each in votes.values() if len(each) == most)


def best_metric(name: str, benchmarks: Collection[str], samples: int) -> str:
    """--save_best's full name. `eval/` may be left out, and so may `average/` or `/accuracy`."""
    figures = ["accuracy", "accuracy_low", "score", *(f"{kind}@{k}" for kind in ("pass", "maj") for k in _ks(samples))]
    known = [f"eval/{benchmark}/{figure}" for benchmark in (*benchmarks, "average") for figure in figures]
    for full in (name, f"eval/{name}", f"eval/{name}/accuracy", f"eval/average/{name}"):
        if full in known:
            return full
    raise UserError(
        f"--save_best {name}: this run has no such metric. Write eval/<benchmark>/<figure>, with one of"
        f" {', '.join([*benchmarks, 'average'])} and one of {', '.join(figures)}."
    )


def evaluate(benchmarks: Mapping[str, Problems], worker: RolloutWorker, progress: Progress) -> dict[str, list[Group]]:
    """All benchmarks go in one call, so that the sampler's batch drains once rather than once each."""
    keys = count()
    prompts = [problems.prompt(index, next(keys)) for problems in benchmarks.values() for index in range(len(problems))]
    worker.sample_to_the_end(prompts, progress)
    groups = iter(worker.grade(prompts, {prompt.key: prompt.key % worker.replicas.count for prompt in prompts}))
    return {name: _by_problem(islice(groups, len(problems))) for name, problems in benchmarks.items()}


def _by_problem(groups: Iterable[Group]) -> list[Group]:
    """A benchmark may repeat its rows to have them sampled more often. They are samples of one problem."""
    merged: dict[tuple[str, bytes, tuple[str, ...]], Group] = {}
    for group in groups:
        prompt = group.prompt
        problem = prompt.task.name, prompt.input.key, prompt.answers or (repr(prompt.columns),)
        first = merged.get(problem)
        merged[problem] = Group(first.prompt, first.responses + group.responses) if first else group
    return list(merged.values())


def in_average(benchmarks: Collection[str], held_out: str | None) -> list[str]:
    """Models are chosen on the problems that are `held_out` of training, so those count only if there are no others."""
    return [name for name in benchmarks if name != held_out] or list(benchmarks)


def evaluation_metrics(
    results: Mapping[str, Sequence[Group]], same: Same = operator.eq, eval_n: int = 1, held_out: str | None = None
) -> Metrics:
    """`held_out` names the benchmark that --val_size makes."""
    by_benchmark = {name: _benchmark_metrics(groups, same, eval_n) for name, groups in results.items()}
    each = [by_benchmark[name] for name in in_average(results, held_out)]
    shared = [key for key in each[0] if key != "eval_count" and all(key in metrics for metrics in each)]
    average = {key: fmean(metrics[key] for metrics in each) for key in shared}
    estimates = [(metrics["accuracy_low"], metrics["accuracy"], metrics["accuracy_high"]) for metrics in each]
    average["accuracy_low"], average["accuracy_high"] = mean_interval(estimates)
    by_benchmark["average"] = average
    figures = {f"eval/{name}/{key}": value for name, metrics in by_benchmark.items() for key, value in metrics.items()}
    for name, groups in results.items():
        if len({group.prompt.task.name for group in groups}) > 1:
            figures |= source_metrics(groups, f"eval/{name}/")
    return figures


def _ks(samples: int) -> list[int]:
    return sorted({samples, *(2**power for power in range(samples.bit_length()))})


def _benchmark_metrics(groups: Sequence[Group], same: Same, eval_n: int) -> Metrics:
    responses = responses_of(groups)
    samples = [len(group.responses) for group in groups]
    ks = sorted({*_ks(min(samples)), *_ks(eval_n)})
    correct = [group.correct_count for group in groups]
    low, high = accuracy_interval(correct, samples)
    rewards = defaultdict(list)
    for name, value in (item for each in responses for item in each.score.rewards.items()):
        if value is not None:
            rewards[f"reward_{name}"].append(value)
    return {
        "accuracy": fmean(map(operator.truediv, correct, samples)),
        "accuracy_low": low,
        "accuracy_high": high,
        "score": fmean([mean_reward(group.responses) for group in groups if _is_scored(group)] or [0.0]),
        "response_tok_len": fmean(each.sampled for each in responses),
        "frac_truncated": fmean(each.truncated for each in responses),
        "frac_ungraded": fmean(each.score.reason in (Reason.TIMEOUT, Reason.ERROR) for each in responses),
        "eval_count": len(groups),
        **({"tool_calls": fmean(each.counts.calls for each in responses)} if responses[0].turns else {}),
        **{f"pass@{k}": fmean(map(pass_at_k, samples, correct, repeat(k))) for k in ks},
        **{f"maj@{k}": fmean(_majority_at_k(group, k, same) for group in groups) for k in ks},
        **{f"reward_{name.replace('/', '_')}": value for name, value in logged_metrics(responses).items()},
        **{name: fmean(values) for name, values in rewards.items()},
    }


def _is_scored(group: Group) -> bool:
    return any(each.score.is_scored for each in group.responses)


def _majority_at_k(group: Group, k: int, same: Same) -> float:
    """The mean over as many separate votes of `k` as the group holds."""
    scores = [each.score for each in group.responses]
    return fmean(majority_score(scores[start : start + k], same) for start in range(0, len(scores) - k + 1, k))

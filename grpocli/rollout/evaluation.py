"""Accuracy on the benchmarks: avg@k and pass@k."""

from collections.abc import Mapping, Sequence
from itertools import count, islice
from math import comb
from statistics import fmean

from grpocli.prompts.problems import Problems
from grpocli.records import Group, Metrics, Progress, Reason
from grpocli.rollout.generation import ResponseGenerator
from grpocli.rollout.sampler import Sampling


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """The chance that `k` of the samples, drawn without replacement, hold a correct one."""
    return 1 - comb(samples - correct, k) / comb(samples, k)


def evaluate(
    benchmarks: Mapping[str, Problems], generator: ResponseGenerator, sampling: Sampling, progress: Progress
) -> dict[str, list[Group]]:
    """All benchmarks go in one call, so that the sampler's batch drains once rather than once each."""
    keys = count()
    prompts = [problems.prompt(index, next(keys)) for problems in benchmarks.values() for index in range(len(problems))]
    groups = iter(generator(prompts, sampling, progress, training=False).groups)
    return {name: list(islice(groups, len(problems))) for name, problems in benchmarks.items()}


def evaluation_metrics(results: Mapping[str, Sequence[Group]]) -> Metrics:
    by_benchmark = {name: _benchmark_metrics(groups) for name, groups in results.items()}
    averaged = [key for key in next(iter(by_benchmark.values())) if key != "eval_count"]
    by_benchmark["average"] = {key: fmean(each[key] for each in by_benchmark.values()) for key in averaged}
    return {f"eval/{name}/{key}": value for name, each in by_benchmark.items() for key, value in each.items()}


def _benchmark_metrics(groups: Sequence[Group]) -> Metrics:
    responses = [response for group in groups for response in group.responses]
    samples = len(groups[0].responses)
    correct = [sum(each.score.reason is Reason.CORRECT for each in group.responses) for group in groups]
    ks = sorted({samples, *(2**power for power in range(samples.bit_length()))})
    return {
        "accuracy": sum(correct) / len(responses),
        "score": fmean(each.score.reward for each in responses),
        "response_tok_len": fmean(each.completion.length for each in responses),
        "frac_ungraded": fmean(each.score.reason in (Reason.TIMEOUT, Reason.ERROR) for each in responses),
        "eval_count": len(groups),
        **{f"pass@{k}": fmean(pass_at_k(samples, count, k) for count in correct) for k in ks},
    }

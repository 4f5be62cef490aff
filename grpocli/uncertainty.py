"""Error bars over problems, and a test for two evaluations of the same problems."""

import math
from collections.abc import Sequence
from statistics import fmean, variance

import mpmath
import numpy as np

_Z = 1.959964


def accuracy_interval(correct: Sequence[int], samples: int | Sequence[int]) -> tuple[float, float]:
    """Agresti and Coull's 95% interval for the mean pass rate; `correct` is each problem's count out of its `samples`.

    Samples of one problem are correlated, so the interval uses their effective sample size.
    """
    rates = np.divide(correct, samples)
    problems, mean = len(rates), float(rates.mean())
    trials, most = float(problems), problems / float(np.mean(np.divide(1, samples)))
    if most > problems and problems > 1 and rates.min() < rates.max():
        # The spread is itself an estimate, so Student's t stands in for z.
        t = _Z + (_Z**3 + _Z) / (4 * (problems - 1))
        worth = problems * mean * (1 - mean) / float(rates.var(ddof=1)) * (_Z / t) ** 2
        trials = min(max(worth, problems), most)
    padded = trials + _Z**2
    centre = (mean * trials + _Z**2 / 2) / padded
    margin = _Z * math.sqrt(centre * (1 - centre) / padded)
    return max(0.0, centre - margin), min(1.0, centre + margin)


def mean_interval(estimates: Sequence[tuple[float, float, float]]) -> tuple[float, float]:
    """For the unweighted mean of independent (low, estimate, high)."""
    lows, means, highs = np.array(estimates).T
    below, above = (math.hypot(*(side - means)) / len(means) for side in (lows, highs))
    return float(means.mean() - below), float(means.mean() + above)


def paired_p_value(differences: Sequence[int]) -> float:
    """Two-sided and exact: the chance of a sum this far from 0 if each problem's change had a random sign.

    With one sample a problem this is McNemar's test.
    """
    sizes = [abs(each) for each in differences if each]
    chances = np.zeros(sum(sizes) + 1)  # of each total of the positive changes
    chances[0] = 1.0
    for size in sizes:
        chances[size:] += chances[:-size].copy()
        chances /= 2
    sums = 2 * np.arange(len(chances)) - sum(sizes)
    return min(1.0, float(chances[np.abs(sums) >= abs(sum(differences))].sum()))


def difference_interval(values: Sequence[float], baseline: Sequence[float]) -> tuple[float, float] | None:
    """Welch's 95% interval for the difference of two means over seeds. None unless each has two seeds or more."""
    if min(len(values), len(baseline)) < 2:
        return None
    parts = [(variance(each) / len(each), len(each) - 1) for each in (values, baseline)]
    spread, difference = sum(part for part, _ in parts), fmean(values) - fmean(baseline)
    if spread == 0:
        return difference, difference
    freedom = spread**2 / sum(part**2 / count for part, count in parts)

    def excess_tail(t: float) -> float:
        return mpmath.betainc(freedom / 2, 0.5, 0, freedom / (freedom + t * t), regularized=True) - 0.05

    margin = float(mpmath.findroot(excess_tail, (1.9, 13), solver="anderson")) * math.sqrt(spread)
    return difference - margin, difference + margin

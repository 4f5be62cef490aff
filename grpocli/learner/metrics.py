"""Sum the learner's metrics on the device, and combine them over ranks once per step."""

from collections import Counter
from collections.abc import Sequence
from operator import attrgetter

import torch
from torch import Tensor

from grpocli.cluster.world import World
from grpocli.learner.batches import MicroBatch, MiniBatch, split_by_response
from grpocli.objective.losses import PolicyLoss
from grpocli.records import Metrics


class MetricsAccumulator:
    """The sums of one step's per-token metrics, by pass."""

    def __init__(self) -> None:
        self._sums: dict[tuple[int, str], Tensor] = {}
        self._own_metrics: set[str] = set()

    def add(self, pass_number: int, /, **values: Tensor) -> None:
        for name, value in values.items():
            self._sums[pass_number, name] = self._sums.get((pass_number, name), 0) + value.detach().float().sum()

    def add_policy(self, pass_number: int, loss: PolicyLoss, entropy: Tensor, live: Tensor) -> None:
        per_token = {"ratio": loss.ratio, "clipped": loss.is_clipped, "kl": loss.kl, "entropy": entropy, **loss.metrics}
        self._own_metrics.update(loss.metrics)
        masked = {name: torch.where(live, values, 0) for name, values in per_token.items()}
        self.add(pass_number, tokens=live, surrogate=loss.surrogate, **masked)

    def metrics(self, updates: Sequence[MiniBatch], passes: int, world: World) -> Metrics:
        """A collective. Skipped responses have no loss and are never clipped, so they count in those means."""
        sums: Counter[tuple[int, str]] = Counter()
        for part in world.gather({key: value.item() for key, value in self._sums.items()}):
            sums.update(part)
        live_tokens = sum(update.live_tokens for update in updates)
        numbers = range(1, passes + 1)
        totals = {name: sum(sums[number, name] for number in numbers) for _, name in list(sums)}
        computed = max(1, totals["tokens"])
        metrics = {
            "train/pg_loss": -totals["surrogate"] / (passes * len(updates)),
            "train/pg_clipfrac": totals["clipped"] / (passes * live_tokens),
            "train/entropy": totals["entropy"] / computed,
            "train/kl3": totals["kl"] / computed,
            "train/frac_tokens_skipped": 1 - totals["tokens"] / (passes * live_tokens),
        }
        metrics |= {f"train/{name}": totals[name] / computed for name in self._own_metrics}
        if "value_loss" in totals:
            metrics["train/critic_loss"] = totals["value_loss"] / (passes * len(updates))
        for number in numbers:
            metrics[f"train/pass_{number}/ratio"] = sums[number, "ratio"] / max(1, sums[number, "tokens"])
            metrics[f"train/pass_{number}/clipfrac"] = sums[number, "clipped"] / live_tokens
            metrics[f"train/pass_{number}/surrogate"] = sums[number, "surrogate"] / len(updates)
        return metrics


def advantage_figures(
    micro_batches: Sequence[MicroBatch], known: Tensor | None, world: World
) -> tuple[list[float], Metrics]:
    """Each response's mean advantage, and the metrics. A collective; `known` covers the responses that were skipped."""
    figures = {} if known is None else {key: (value, value, value) for key, value in enumerate(known.tolist())}
    by_response = split_by_response(micro_batches, attrgetter("advantages"))
    ours = {key: (each.mean().item(), each.min().item(), each.max().item()) for key, each in by_response.items()}
    for share in world.gather(ours):
        figures |= share
    means, lows, highs = zip(*(figures[key] for key in sorted(figures)), strict=True)
    return list(means), {
        "train/adv_mean": sum(means) / len(means),
        "train/adv_min": min(lows),
        "train/adv_max": max(highs),
    }

"""Early signs that a run is turning unstable, read from its metrics."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from statistics import median

from grpocli.config.sections import ObjectiveConfig, RolloutConfig
from grpocli.records import Metrics

_WINDOW = 5  # steps; the latest are compared with the first


def symptoms(
    history: Sequence[Metrics], rollout: RolloutConfig, objective: ObjectiveConfig
) -> Iterator[tuple[str, str]]:
    """Each with its topic."""
    masked = history[-1].get("train/frac_correction_masked", 0)
    if masked > 0.5:
        fix = "Raise --tis_c" if objective.sampler_correction == "sequence_mask" else "Widen --correction_band"
        fix += ", lower --max_staleness" if rollout.partial_rollouts else ""
        yield "masked", f"The sampler correction masks {masked:.0%} of the tokens. {fix}, or use token_truncate."

    first, last = _then_and_now(history, lambda metrics: metrics["train/entropy"])
    # A model that has learned its task is rightly sure of itself.
    _, solved = _then_and_now(history, lambda metrics: metrics["reward/frac_correct"])
    if last < min(first / 5, 0.1) and solved < 0.8:
        yield (
            "entropy",
            f"Entropy has collapsed from {first:.2f} to {last:.3f} nats, so the policy hardly explores."
            " Raise --entropy_coef or --epsilon_high, or lower --learning_rate.",
        )

    first, last = _then_and_now(history, lambda metrics: metrics["train/sampler_learner_logprob_gap_fresh"])
    if last > max(3 * first, 0.02):
        yield (
            "gap",
            f"The gap between the sampler's and the learner's log-probs has grown from {first:.2g} to {last:.2g}."
            " Try --fp32_head, or --sampler_correction token_mask.",
        )

    first, last = _then_and_now(history, lambda metrics: metrics["actor/no_eos_count"] / metrics["actor/num_data"])
    if last > first + 0.2:
        yield (
            "truncation",
            f"Truncated responses have risen from {first:.0%} to {last:.0%}."
            " Raise --generate_max_length, or set --overlong_buffer or --thinking_budget.",
        )


def _then_and_now(history: Sequence[Metrics], figure: Callable[[Metrics], float]) -> tuple[float, float]:
    """Zeros until there are enough steps to tell."""

    def known(rows: Sequence[Metrics]) -> list[float]:
        values = []
        for metrics in rows:
            with suppress(KeyError):  # an evaluation alone, a skipped update, or a step from an earlier release
                values.append(figure(metrics))
        return values

    first, last = known(history[:_WINDOW]), known(history[_WINDOW:][-_WINDOW:])
    return (median(first), median(last)) if first and len(last) > _WINDOW // 2 else (0.0, 0.0)

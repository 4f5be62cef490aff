"""Enter a user's advantage or surrogate beside the built-in ones, after trying it on made-up tensors."""

import copy
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from grpocli.config.flag import is_plugin
from grpocli.config.sections import ObjectiveConfig
from grpocli.errors import RunError, UserError
from grpocli.objective.advantages import ADVANTAGES, DESCRIPTIONS, AdvantageFunction, AdvantageInputs, AdvantageResult
from grpocli.objective.surrogates import SURROGATES, Surrogate, SurrogateFunction, SurrogateInputs, SurrogateResult
from grpocli.user_code import FAILURES, LARGEST_VALUE, failure_of, load_function

# What a run itself logs under train/, and the sums behind those metrics.
_TAKEN_NAMES = """
    tokens surrogate ratio clipped kl kl3 entropy value_loss pg_loss pg_clipfrac critic_loss policy_grad_norm
    skipped_updates frac_tokens_skipped total_time adv_mean adv_min adv_max all_zero_rewards_count all_one_rewards_count
    kl_sample_train_v1 teacher_kl correction_mean frac_correction_capped frac_correction_masked
    sampler_learner_logprob_gap sampler_learner_logprob_gap_max sampler_learner_logprob_gap_fresh
    sampler_learner_prob_diff_max dual_clipfrac
""".split()
_TAKEN = re.compile("|".join([*_TAKEN_NAMES, r"pass_\d+/(ratio|clipfrac|surrogate)"]))


def enter_plugins(config: ObjectiveConfig, reward_names: Sequence[str] = (), *, again: bool = True) -> dict[str, bytes]:
    """The text of each one's file, by flag. Without `again`, one that is already entered stays as it is."""
    sources = {}
    try:
        if is_plugin(spec := config.advantage) and (again or spec not in ADVANTAGES):
            function, sources["advantage"] = load_function(name := f"--advantage {spec}", spec)
            ADVANTAGES[spec] = _try_advantage(name, _checked_advantage(name, function), config, reward_names)
            DESCRIPTIONS[spec] = spec
        if is_plugin(path := config.surrogate) and (again or path not in SURROGATES):
            function, sources["surrogate"] = load_function(name := f"--surrogate {path}", path)
            skips = getattr(function, "skips_zero_advantages", False)
            checked = _try_surrogate(name, _checked_surrogate(name, function), config, skips)
            description = path.replace("{", "{{").replace("}", "}}")
            SURROGATES[path] = Surrogate(checked, description, getattr(function, "takes_correction", True), skips)
    except RunError as failure:
        raise UserError(f"On made-up tensors, {failure}") from failure
    return sources


def _called(name: str, function: Callable[[Any], Any], inputs: Any, kind: type) -> Any:
    try:
        returned = function(inputs)
    except FAILURES as error:
        raise failure_of(name, error) from error
    result = kind(returned) if isinstance(returned, Tensor) else returned
    if not isinstance(result, kind):
        raise RunError(f"{name} returned {returned!r:.80}. Return a tensor or a {kind.__name__}.")
    return result


def _check_shape(name: str, what: str, value: Any, like: Tensor) -> None:
    if not isinstance(value, Tensor) or value.shape != like.shape:
        got = f"shape {list(value.shape)}" if isinstance(value, Tensor) else f"{value!r:.80}"
        raise RunError(f"{name} gave {got} for {what}. Return a tensor of shape {list(like.shape)}.")


def _checked_metrics(name: str, metrics: Any) -> dict[str, Tensor]:
    if not isinstance(metrics, Mapping):
        raise RunError(f"{name} returned {metrics!r:.80} as its metrics. Return a dict of numbers or tensors.")
    checked = {}
    for metric, value in metrics.items():
        if not isinstance(metric, str):
            raise RunError(f"{name} returned a metric named {metric!r:.80}. Name it with text.")
        if _TAKEN.fullmatch(metric):
            raise RunError(f"{name} returned a metric {metric!r}, which the learner has too. Rename it.")
        try:
            checked[metric] = torch.as_tensor(value, dtype=None if isinstance(value, Tensor) else torch.float64)
        except (TypeError, ValueError, OverflowError, RuntimeError):
            raise RunError(
                f"{name} returned {value!r:.80} as the metric {metric!r}. Return a number or a tensor."
            ) from None
    return checked


def _checked_advantage(name: str, function: Callable[[Any], Any]) -> AdvantageFunction:
    def checked(inputs: AdvantageInputs) -> AdvantageResult:
        result = _called(name, function, inputs, AdvantageResult)
        _check_shape(name, "the advantages", result.advantages, inputs.rewards)
        advantages = result.advantages.double().masked_fill(~inputs.scored, 0.0)
        if not advantages.isfinite().all():
            raise RunError(f"{name} gave advantages that are not finite. Guard its divisions against equal rewards.")
        if advantages.abs().max() > LARGEST_VALUE:
            raise RunError(f"{name} gave advantages beyond ±{LARGEST_VALUE:g}. Scale them down.")
        return AdvantageResult(advantages, _checked_metrics(name, result.metrics))

    return checked


def _checked_surrogate(name: str, function: Callable[[Any], Any]) -> SurrogateFunction:
    def checked(inputs: SurrogateInputs) -> SurrogateResult:
        result = _called(name, function, inputs, SurrogateResult)
        _check_shape(name, "the objective", result.objective, inputs.logprobs)
        if result.is_clipped is not None:
            _check_shape(name, "is_clipped", result.is_clipped, inputs.logprobs)
        metrics = _checked_metrics(name, result.metrics)
        for metric, value in metrics.items():
            if value.ndim:
                _check_shape(name, f"the metric {metric!r}", value, inputs.logprobs)
        return replace(result, metrics={metric: value.to(inputs.logprobs.device) for metric, value in metrics.items()})

    return checked


def _try_advantage(
    name: str, function: AdvantageFunction, config: ObjectiveConfig, reward_names: Sequence[str]
) -> AdvantageFunction:
    size = max(4, 2 * (config.pass_k or 0))
    rewards = torch.stack([torch.arange(size) % 2, torch.ones(size), torch.zeros(size)]).double()
    lengths = torch.arange(1, rewards.numel() + 1).view_as(rewards)
    by_function = dict.fromkeys(reward_names, rewards)
    inputs = AdvantageInputs(rewards, lengths, lengths == size, rewards > 0.5, config.pass_k, lengths > 0, by_function)
    first, second = (function(copy.deepcopy(inputs)) for _ in range(2))
    if not torch.equal(first.advantages, second.advantages):
        raise RunError(f"{name} gave two results for one input, so the ranks would disagree. Make it deterministic.")
    return function


def _try_surrogate(name: str, function: SurrogateFunction, config: ObjectiveConfig, skips: bool) -> SurrogateFunction:
    old = -torch.linspace(0.1, 3, 12)
    logprobs = (old + torch.linspace(-0.5, 0.5, 12).roll(4) * (torch.arange(12) % 4 > 0)).clamp(max=0).requires_grad_()
    advantages = torch.tensor([1.0, -0.5, 0.0]).repeat_interleave(4)

    def gradient(tokens: int) -> Tensor:
        """Of the first responses, as a pack of their own."""
        ours, theirs = logprobs[:tokens], old[:tokens]
        pack = (theirs, theirs - 0.01, torch.full((tokens // 4,), 4), torch.ones(tokens, dtype=torch.bool), -theirs)
        bounds = (config.epsilon, config.upper_epsilon)
        objective = function(
            SurrogateInputs((ours - theirs).exp(), ours, advantages[:tokens], *bounds, *pack)
        ).objective
        if not objective.requires_grad:
            raise RunError(f"{name} has no gradient. Build its objective from inputs.ratio or inputs.logprobs.")
        return torch.autograd.grad(objective.sum(), logprobs)[0]

    with torch.enable_grad():
        whole, alone = gradient(12), gradient(4)
    if not whole.isfinite().all():
        raise RunError(f"{name} has a gradient that is not finite. Check its divisions and logarithms.")
    if not torch.allclose(whole[:4], alone[:4], atol=1e-6):
        raise RunError(
            f"{name} gives a response a gradient that depends on the others in its pack, and so on the token budget."
            " Reduce within responses only, by inputs.lengths."
        )
    if skips and whole[advantages == 0].any():
        raise RunError(f"{name} sets skips_zero_advantages, but has a gradient where the advantage is 0. Unset it.")
    return function

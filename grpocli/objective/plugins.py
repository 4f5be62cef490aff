"""Enter a user's advantage or surrogate beside the built-in ones, after trying it on made-up tensors."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from grpocli.config.flag import is_plugin
from grpocli.config.sections import ObjectiveConfig
from grpocli.errors import RunError, UserError
from grpocli.objective.advantages import ADVANTAGES, DESCRIPTIONS, AdvantageFunction, AdvantageInputs, AdvantageResult
from grpocli.objective.surrogates import SURROGATES, Surrogate, SurrogateFunction, SurrogateInputs, SurrogateResult
from grpocli.user_code import failure_of, load_function

# The learner's own metrics, and the sums behind them.
_TAKEN = frozenset("tokens surrogate ratio clipped kl kl3 entropy value_loss pg_loss pg_clipfrac adv_mean".split())


def enter_plugins(config: ObjectiveConfig, *, again: bool = True) -> dict[str, bytes]:
    """The text of each one's file, by flag. Without `again`, one that is already entered stays as it is."""
    sources = {}
    try:
        if is_plugin(spec := config.advantage) and (again or spec not in ADVANTAGES):
            function, sources["advantage"] = load_function(name := f"--advantage {spec}", spec)
            ADVANTAGES[spec] = _try_advantage(name, _checked_advantage(name, function), config)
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
    except (Exception, SystemExit) as error:
        raise failure_of(name, error) from error
    result = kind(returned) if isinstance(returned, Tensor) else returned
    if not isinstance(result, kind):
        raise RunError(f"{name} returned {returned!r:.80}. Return a tensor or a {kind.__name__}.")
    return result


def _check_shape(name: str, what: str, value: Any, like: Tensor) -> None:
    if not isinstance(value, Tensor) or value.shape != like.shape:
        got = f"shape {list(value.shape)}" if isinstance(value, Tensor) else f"{value!r:.80}"
        raise RunError(f"{name} gave {got} for {what}. Return a tensor of shape {list(like.shape)}.")


def _check_metric_names(name: str, metrics: Mapping[str, Any]) -> None:
    if taken := sorted(_TAKEN & metrics.keys()):
        raise RunError(f"{name} returned a metric {taken[0]!r}, which the learner has too. Rename it.")


def _checked_advantage(name: str, function: Callable[[Any], Any]) -> AdvantageFunction:
    def checked(inputs: AdvantageInputs) -> AdvantageResult:
        result = _called(name, function, inputs, AdvantageResult)
        _check_shape(name, "the advantages", result.advantages, inputs.rewards)
        _check_metric_names(name, result.metrics)
        if not result.advantages.isfinite().all():
            raise RunError(f"{name} gave advantages that are not finite. Guard its divisions against equal rewards.")
        return result

    return checked


def _checked_surrogate(name: str, function: Callable[[Any], Any]) -> SurrogateFunction:
    def checked(inputs: SurrogateInputs) -> SurrogateResult:
        result = _called(name, function, inputs, SurrogateResult)
        _check_shape(name, "the objective", result.objective, inputs.logprobs)
        if result.is_clipped is not None:
            _check_shape(name, "is_clipped", result.is_clipped, inputs.logprobs)
        _check_metric_names(name, result.metrics)
        for metric, value in result.metrics.items():
            if getattr(value, "ndim", 0):
                _check_shape(name, f"the metric {metric!r}", value, inputs.logprobs)
        return result

    return checked


def _try_advantage(name: str, function: AdvantageFunction, config: ObjectiveConfig) -> AdvantageFunction:
    size = max(4, 2 * (config.pass_k or 0))
    rewards = torch.stack([torch.arange(size) % 2, torch.ones(size), torch.zeros(size)]).double()
    lengths = torch.arange(1, rewards.numel() + 1).view_as(rewards)
    first, second = (
        function(AdvantageInputs(rewards.clone(), lengths.clone(), lengths == size, rewards > 0.5, config.pass_k))
        for _ in range(2)
    )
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
        pack = (theirs, theirs - 0.01, torch.full((tokens // 4,), 4), torch.ones(tokens, dtype=torch.bool))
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

"""The learning rate as a function of the update's number, which leaves no state to restore."""

import math

from grpocli.config.sections import OptimiserConfig

_FINAL_SHARE = 0.1


def learning_rate_factor(config: OptimiserConfig, update: int, total: int) -> float:
    """The share of the peak rate for update `update` of `total`, counted from 0."""
    is_constant = config.lr_scheduler == "constant"
    warmup = config.lr_warmup_steps
    if warmup is None:
        warmup = 0 if is_constant else math.ceil(config.lr_warmup_ratio * total)
    if update < warmup:
        return (update + 1) / warmup  # not from 0, which would waste the first rollout
    if is_constant:
        return 1.0
    progress = (update - warmup) / max(1, total - 1 - warmup)
    remaining = 1 - progress if config.lr_scheduler == "polynomial" else (1 + math.cos(math.pi * progress)) / 2
    return _FINAL_SHARE + (1 - _FINAL_SHARE) * remaining

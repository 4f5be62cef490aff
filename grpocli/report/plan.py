"""A run's batch arithmetic and objective, in words."""

from collections.abc import Iterator, Sequence

from grpocli.config.config import Config
from grpocli.objective import advantages
from grpocli.objective.surrogates import SURROGATES

Plan = Sequence[tuple[str, str]]  # each row's topic and text

_AGGREGATIONS = {
    "sequence": "averaged within each response",
    "constant": "divided by the length limit",
    "token": "averaged over all tokens",
    "prompt": "averaged over each group's tokens",
}


def plan_lines(config: Config, ranks: int, prompts: int | None) -> Iterator[tuple[str, str]]:
    """(topic, text) rows; `prompts` is None where the data is not at hand."""
    rollout, optimiser = config.rollout, config.optimiser
    lora = f", LoRA rank {config.model.lora_rank}" if config.model.lora_rank else ""
    yield "Model", f"{config.model.pretrain or '(none given)'} ({config.dtype_name}{lora})"
    learner = "" if config.mode.eval_only else f", ZeRO-{config.engine.zero_stage} learner"
    yield "Devices", f"{ranks} × {config.cluster.device}, {config.sampler.sampler} sampler{learner}"
    if config.mode.eval_only:
        return
    responses = f"{config.responses_per_step:,} responses"
    if config.objective.imitates:
        responses += " from the data"
    else:
        responses = f"{rollout.rollout_batch_size:,} prompts × {rollout.num_samples} samples = {responses}"
    yield "Rollout", f"{responses} per step, up to {rollout.generate_max_length:,} tokens each"
    if schedule := _schedule(config, ranks):
        yield "Schedule", schedule
    passes = f" ({optimiser.num_ppo_epochs} passes)" if optimiser.num_ppo_epochs > 1 else ""
    yield (
        "Updates",
        f"{_counted(config.updates_per_step, 'update')} per step{passes}, of {optimiser.train_batch_size:,} responses,"
        f" in packs of up to {config.engine.max_tokens_per_device:,} tokens",
    )
    if not config.mode.dry_run:
        yield "Steps", _steps(config, prompts)
    if not config.objective.imitates:
        yield "Advantage", _advantage(config)
    yield "Loss", _loss(config)
    warm_up = f" after {_counted(optimiser.lr_warmup_steps, 'update')} of warm-up" if optimiser.lr_warmup_steps else ""
    yield "Learning rate", f"{optimiser.learning_rate:g}, {optimiser.lr_scheduler}{warm_up}"


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _schedule(config: Config, ranks: int) -> str:
    rollout, parts = config.rollout, []
    if rollout.partial_rollouts:
        parts.append(f"{config.responses_in_flight(ranks // config.sampler.num_gpus_per_actor):,} responses in flight")
        parts.append(f"unfinished groups are carried for up to {_counted(rollout.max_staleness, 'step')}")
    if rollout.prompt_selection == "history":
        parts.append("prompts that keep giving no signal are mostly skipped")
    if rollout.hints:
        parts.append("three prompts in four get the first part of their solution as a hint")
    if rollout.thinking_budget:
        parts.append(f"thinking is closed after {rollout.thinking_budget:,} tokens")
    if rollout.retire_above is not None:
        parts.append(f"problems retire at a pass rate of {rollout.retire_above:g}")
    return "; ".join(parts)


def _steps(config: Config, prompts: int | None) -> str:
    epochs = _counted(config.data.num_prompt_epoch, "epoch")
    most = config.optimiser.max_steps
    if prompts is None:
        return f"prompts × {epochs} / {config.rollout.rollout_batch_size}" + (f", at most {most:,}" if most else "")
    total = config.total_steps(prompts)
    if total == most:
        return f"{total:,} (--max_steps), drawing on {prompts:,} prompts"
    start = f"{config.pins.data_start:,} + " if config.pins.data_start else ""
    return f"{total:,}: {start}{prompts:,} prompts × {epochs} / {config.rollout.rollout_batch_size}"


def _advantage(config: Config) -> str:
    objective, parts = config.objective, []
    if objective.outcome_weight:
        parts.append(advantages.DESCRIPTIONS[objective.advantage].replace("{k}", str(objective.pass_k)))
    if objective.teacher:
        parts.append(f"{objective.distill_coef:g} × the log-ratio of {objective.teacher} to the policy")
    if config.reward.process_reward:
        parts.append(f"{objective.process_reward_weight:g} × the step rewards to come")
    if objective.kl_penalty_coef:
        parts.append(f"rewards less {objective.kl_penalty_coef:g} × KL")
    if config.rollout.dynamic_sampling != "off":
        parts.append(f"groups without signal dropped ({config.rollout.dynamic_sampling})")
    return "; ".join(parts)


def _loss(config: Config) -> str:
    objective = config.objective
    surrogate = SURROGATES[objective.surrogate].description.format(
        level=objective.importance_sampling_level, lowest=1 - objective.epsilon, highest=1 + objective.upper_epsilon
    )
    if objective.imitates:
        surrogate = "negative log-likelihood of the assistant's turns"
    kl = f"KL ({objective.kl_estimator}) × {objective.beta:g}" if objective.beta else "no KL term"
    parts = [f"{surrogate}, {_AGGREGATIONS[objective.loss_aggregation]}", kl]
    if objective.dual_clip:
        parts.append(f"dual clip at {objective.dual_clip:g}")
    if objective.sampler_correction != "token_truncate":
        parts.append(f"sampler corrected by {objective.sampler_correction}")
    if objective.entropy_coef:
        parts.append(f"entropy bonus × {objective.entropy_coef:g}")
    if config.rollout.renormalise and config.rollout.truncates:
        parts.append("normalised over the tokens that sampling keeps")
    return "; ".join(parts)

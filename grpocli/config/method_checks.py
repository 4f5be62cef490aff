"""The ways in which the flags of a method can contradict each other."""

from collections.abc import Iterator

from grpocli.config.config import Config
from grpocli.config.flag import is_plugin

_MOST_KEPT_TOKENS = 1024


def method_conflicts(config: Config) -> Iterator[str]:
    if not config.mode.eval_only:
        for conflicts in (_solutions, _teacher, _objective, _advantage, _surrogate, _schedule, _turns, _sampling):
            yield from conflicts(config)


def _objective(config: Config) -> Iterator[str]:
    objective, rollout = config.objective, config.rollout
    compares_in_groups = not (
        objective.has_critic or objective.teacher or objective.imitates or is_plugin(objective.advantage)
    )
    if rollout.num_samples == 1 and compares_in_groups:
        yield (
            "With --num_samples 1 a reward is its group's mean, so every advantage is R - R = 0."
            " Raise --num_samples to at least 2, or use --preset ppo."
        )
    if rollout.num_samples == 1 and rollout.dynamic_sampling != "off":
        yield "A group of 1 never varies, so --dynamic_sampling would drop every group. Raise --num_samples."
    if rollout.temperature == 0 or rollout.top_k == 1:
        yield "Greedy sampling makes a group's responses equal. Raise --temperature above 0 and --top_k above 1."
    if objective.preset == "ppo" and not objective.has_critic:
        yield f"--preset ppo needs --advantage gae, not {objective.advantage}. Remove one of the two."
    if objective.ref_update_steps and not objective.has_reference:
        yield "--ref_update_steps needs a reference model, but --beta and --kl_penalty_coef are both 0. Raise one."
    if objective.importance_sampling_level == "sequence" and config.model.lora_rank and config.model.lora_dropout:
        yield "Sequence-level clipping would take --lora_dropout's noise for a policy change. Set --lora_dropout 0."
    has_step_rewards = config.reward.process_reward and objective.process_reward_weight
    if objective.outcome_weight == 0 and not (has_step_rewards or objective.teacher):
        yield "--outcome_weight 0 leaves nothing to learn from. Add --teacher, or --process_reward with a weight."


def _schedule(config: Config) -> Iterator[str]:
    rollout = config.rollout
    if rollout.staleness_limit and config.objective.tis_c is None and config.objective.surrogate != "dppo":
        yield "--partial_rollouts trains on older weights' tokens, which --tis_c None leaves uncorrected. Set --tis_c."
    if rollout.staleness_limit and config.sampler.sync_params_every > 1:
        yield "--sync_params_every would take --partial_rollouts past --max_staleness. Remove one of the two."
    if (rollout.rollouts_in_flight or rollout.num_samples) < rollout.num_samples:
        yield f"--rollouts_in_flight {rollout.rollouts_in_flight} is less than one group. Raise it to --num_samples."
    if rollout.num_samples == 1 and rollout.prompt_selection == "history":
        yield "A group of 1 never varies, so --prompt_selection history would skip every prompt. Raise --num_samples."


def _advantage(config: Config) -> Iterator[str]:
    objective, reward, size = config.objective, config.reward, config.rollout.num_samples
    penalties = {
        "overlong_buffer": reward.overlong_buffer,
        "non_stop_penalty": reward.non_stop_penalty,
        "kl_penalty_coef": objective.kl_penalty_coef,
    }
    in_use = [name for name, value in penalties.items() if value]
    if objective.advantage == "maxrl":
        lowest = {"incorrect_reward": reward.incorrect_reward, "non_stop_fixed_reward": reward.non_stop_fixed_reward}
        for name in (*(name for name, value in lowest.items() if (value or 0) < 0), *in_use):
            yield f"--advantage maxrl divides by the mean reward, which --{name} can make negative. Set that to 0."
    if objective.advantage == "pass_at_k":
        if (objective.pass_k or 0) >= size:
            yield f"With --pass_k {objective.pass_k} of {size} samples every advantage is 0. Raise --num_samples."
        for name in in_use:
            yield f"--advantage pass_at_k sees only right and wrong, so --{name} would be lost. Set that to 0."


def _surrogate(config: Config) -> Iterator[str]:
    objective = config.objective
    surrogate, correction = objective.surrogate, objective.sampler_correction
    if objective.dual_clip and surrogate in ("cispo", "reinforce"):
        yield f"--dual_clip bounds ratio × advantage, and --surrogate {surrogate} is a log-prob. Remove one."
    if surrogate == "dppo" and objective.importance_sampling_level == "sequence":
        yield "--surrogate dppo has one ratio for each token. Set --importance_sampling_level token."
    if surrogate == "dppo" and correction != "token_truncate":
        yield "--surrogate dppo divides by the sampler's probability itself. Remove --sampler_correction."
    if objective.tis_c is None and correction != "token_truncate":
        yield f"--tis_c None turns the correction off, and --sampler_correction is {correction}. Remove one."
    if correction == "sequence_mask" and (objective.tis_c or 2) <= 1:
        yield "With --tis_c at 1 or below, sequence_mask drops responses for their rounding alone. Raise it."


def _solutions(config: Config) -> Iterator[str]:
    imitates = config.objective.imitates
    if imitates and config.objective.teacher:
        yield "--preset sft learns from the data, and --teacher from a model. Remove one, or use --preset distill."
    if (imitates or config.rollout.hints) and config.data.continue_final_message:
        flag = "--preset sft" if imitates else "--hints"
        yield f"--continue_final_message and {flag} would both begin the response. Remove one."


def _teacher(config: Config) -> Iterator[str]:
    objective, rollout = config.objective, config.rollout
    if objective.preset == "distill" and not objective.teacher:
        yield "--preset distill has nothing to learn from. Pass --teacher with a hub id or a folder."
    if objective.teacher and (rollout.dynamic_sampling != "off" or rollout.prompt_selection == "history"):
        yield (
            "A --teacher teaches on every group, also those that --dynamic_sampling and --prompt_selection pass over."
            " Set those to off and uniform."
        )


def _turns(config: Config) -> Iterator[str]:
    if not config.has_turns:
        return
    flag = "--tool" if config.tools.tool else "--env"
    if config.rollout.thinking_budget:
        yield f"--thinking_budget closes the thinking of a single turn, and {flag} gives several. Remove one."
    if config.reward.process_reward:
        yield f"--process_reward scores the steps of one unbroken text, and {flag} breaks it into turns. Remove one."
    if config.sampler.num_gpus_per_actor > 1:
        yield f"Under --num_gpus_per_actor each rank would run the calls of {flag} for itself. Set it to 1."
    if config.tools.tool and config.tools.max_turns == 1:
        yield "--max_turns 1 leaves no turn in which to use a tool's result. Raise it."


def _sampling(config: Config) -> Iterator[str]:
    rollout = config.rollout
    if rollout.thinking_budget and rollout.thinking_budget >= rollout.generate_max_length:
        yield f"--thinking_budget {rollout.thinking_budget} leaves no room to answer. Raise --generate_max_length."
    if rollout.renormalise and rollout.top_k > _MOST_KEPT_TOKENS:
        yield f"--renormalise remembers --top_k ids for each token. Lower that to {_MOST_KEPT_TOKENS} or fewer."

"""oat's flags that are none of ours. On entry each is translated, refused, or set aside as having no effect."""

from collections.abc import Iterable, Mapping
from typing import Any

from grpocli.errors import UserError

_CRITIC_TYPES = {
    "drgrpo": {"advantage": "centred", "loss_aggregation": "constant"},
    "grpo": {"advantage": "standardised", "loss_aggregation": "sequence"},
    "ppo": {"advantage": "gae", "loss_aggregation": "sequence"},
}
# A switch, and the flag and value that it stands for.
_SHORTHANDS = {
    "remove_std_bias": ("advantage", "centred"),
    "remove_len_bias": ("loss_aggregation", "constant"),
    "reinforce_update": ("surrogate", "reinforce"),
    "apply_chat_template": ("prompt_template", "chat"),
}
WHY_UNUSED = {
    "collocate": "the sampler and the learner always share each device",
    "rollout_batch_size_per_device pi_buffer_maxlen_per_device": "they follow from the number of ranks",
    "eval_batch_size": "the sampler sizes its own batches",
    "verifier_version": "there is one grader",
    "max_step_adjustment": "the schedule already spans the real number of updates",
}
# With these values they only ask for what always happens.
_ALWAYS = {"collocate": True, "oracle": "math", "oracle_type": "reward"}

SWITCHES = (
    """
    asynchronous sft_sum_loss use_fused_lm_head bt_sample learn_rm learn_rm_only exp_rnd_sample exp_allow_second_best
    model_rollout pure_model_based online_evaluation best_of_n_eval dump_all_buffer activation_offloading
    disable_fast_tokenizer model_offload disable_trace_cache load_in_4bit lora_sync_only
    gradient_checkpointing_use_reentrant whiten_rewards collocate
""".split()
    + list(_SHORTHANDS)
)

VALUED = """
    launch_type shm_size_mb algo label_smoothing gamma_beta_ratio dpo_positive_lambda sft_weight len_reg_alpha
    oracle_batch_size remote_rm_url remote_rm_client_workers preference_flip_prob num_ensemble enn_max_try enn_lambda
    rm_lr rm_wd rm_hidden_dim rm_act_fn rm_sgd_steps rm_fixed_reg rm_train_budget rm_backbone rm_pretrain encoding_dim
    exp_method max_model_data_ratio burn_in_period model_data_strategy max_queries num_bon bon_temperature eval_split
    eval_query_interval max_epochs max_sgd_steps r_buffer_maxlen critic_max_step_adjustment buffer_clear_every
    dump_replay_every local_rank zpg critic_type oracle oracle_type verifier_version max_step_adjustment eval_batch_size
    rollout_batch_size_per_device pi_buffer_maxlen_per_device
""".split()

_PREFERENCES = "preference learning and learned reward models are not supported; score responses with --reward_fn"

# Flags that would change the experiment: the one value that does not, and why the rest are refused.
_REFUSED: dict[str, tuple[Any, str]] = {
    "asynchronous": (False, "sampling and training take turns on the same devices"),
    "algo": ("PPO", "only policy-gradient methods are supported; choose one with --preset"),
    "load_in_4bit": (False, "quantised training is not supported; save memory with --lora_rank"),
    "whiten_rewards": (False, "rewards are not whitened; see --advantage and --whiten_adv"),
    "best_of_n_eval": (False, "use --eval_n for avg@k and pass@k"),
    "max_epochs": (1, "use --num_ppo_epochs for passes over a rollout"),
    "max_sgd_steps": ("inf", "use --max_steps to end a run"),
    "max_queries": (-1, "use --max_steps or --max_train to end a run"),
    "buffer_clear_every": (1, "each rollout is trained on once, with no replay buffer"),
    "sft_weight": (0, "the loss has no supervised term"),
    "oracle": ("math", "the built-in grader is for maths; score other tasks with --reward_fn"),
    "oracle_type": ("reward", _PREFERENCES),
    "remote_rm_url": ("", _PREFERENCES),
    "rm_pretrain": ("", _PREFERENCES),
    "exp_method": ("no", _PREFERENCES),
    "learn_rm": (False, _PREFERENCES),
    "learn_rm_only": (False, _PREFERENCES),
    "model_rollout": (False, _PREFERENCES),
    "pure_model_based": (False, _PREFERENCES),
}


def unused_flags() -> dict[str, str]:
    """For the reference: the flags that oat's command lines hold and that change nothing here, with the reason."""
    usages = {", ".join(f"--{name}" for name in names.split()): reason for names, reason in WHY_UNUSED.items()}
    return usages | {
        "--oracle math": "the built-in grader gives the reward unless --reward_fn does",
        "--oracle_type reward": "responses are always scored, and never compared in pairs",
    }


def translate(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The flags under our names. Those of oat's that have no effect stay, for start-up to name."""
    ours = {name: value for name, value in flags.items() if name != "critic_type" and name not in _SHORTHANDS}
    for name, (harmless, reason) in _REFUSED.items():
        if str(flags.get(name, harmless)).removesuffix(".0") != str(harmless):
            raise UserError(f"--{name} is refused: {reason}. Remove the flag.")
    for switch, (name, value) in _SHORTHANDS.items():
        if str(flags.get(switch)).lower() == "true":
            if flags.get(name, value) not in (value, "no", "auto"):  # oat's users pair the chat template with `no`
                raise UserError(f"--{switch} means --{name} {value}, but --{name} is {flags[name]}. Remove one.")
            ours[name] = value
    if (critic_type := flags.get("critic_type")) not in (None, *_CRITIC_TYPES):
        raise UserError(f"--critic_type is {critic_type!r}; choose one of {', '.join(_CRITIC_TYPES)}.")
    if critic_type == "ppo" and ours.get("advantage", "gae") != "gae":
        raise UserError(f"--critic_type ppo needs --advantage gae, not {ours['advantage']}. Remove one of the two.")
    ours = _CRITIC_TYPES.get(critic_type or "", {}) | ours
    is_moot = {name for name in VALUED if flags.get(name) in (None, "None")}
    return {name: value for name, value in ours.items() if name not in is_moot and (name, value) not in _ALWAYS.items()}


def our_names(names: Iterable[str]) -> set[str]:
    """With each of oat's shorthands replaced by the flags that it sets."""
    stands_for = {"critic_type": list(_CRITIC_TYPES["ppo"])} | {
        switch: [name] for switch, (name, _) in _SHORTHANDS.items()
    }
    return {ours for name in names for ours in stands_for.get(name, [name])}

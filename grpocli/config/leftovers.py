"""oat's flags for preference learning and its RPC layer: accepted, then refused or named as having no effect."""

from typing import Any

from grpocli.errors import UserError

SWITCHES = """
    asynchronous sft_sum_loss use_fused_lm_head bt_sample learn_rm learn_rm_only exp_rnd_sample exp_allow_second_best
    model_rollout pure_model_based online_evaluation best_of_n_eval dump_all_buffer activation_offloading
    disable_fast_tokenizer model_offload disable_trace_cache load_in_4bit lora_sync_only
    gradient_checkpointing_use_reentrant whiten_rewards
""".split()

VALUED = """
    launch_type shm_size_mb algo label_smoothing gamma_beta_ratio dpo_positive_lambda sft_weight len_reg_alpha
    oracle_batch_size remote_rm_url remote_rm_client_workers preference_flip_prob num_ensemble enn_max_try enn_lambda
    rm_lr rm_wd rm_hidden_dim rm_act_fn rm_sgd_steps rm_fixed_reg rm_train_budget rm_backbone rm_pretrain encoding_dim
    exp_method max_model_data_ratio burn_in_period model_data_strategy max_queries num_bon bon_temperature eval_split
    eval_query_interval max_epochs max_sgd_steps r_buffer_maxlen critic_max_step_adjustment buffer_clear_every
    dump_replay_every local_rank zpg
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
    "remote_rm_url": ("", _PREFERENCES),
    "rm_pretrain": ("", _PREFERENCES),
    "exp_method": ("no", _PREFERENCES),
    "learn_rm": (False, _PREFERENCES),
    "learn_rm_only": (False, _PREFERENCES),
    "model_rollout": (False, _PREFERENCES),
    "pure_model_based": (False, _PREFERENCES),
}


def refuse_if_harmful(name: str, value: Any) -> None:
    if name in _REFUSED:
        harmless, reason = _REFUSED[name]
        if str(value).removesuffix(".0") != str(harmless):
            raise UserError(f"--{name} is refused: {reason}. Remove the flag.")

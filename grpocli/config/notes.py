"""Name the flags that have no effect in this run, and the settings that surprise people."""

import os
from collections.abc import Iterator

from grpocli.config import oat
from grpocli.config.config import FLAGS, Config
from grpocli.config.flag import is_plugin
from grpocli.config.presets import IMITATION, preset_values

_IdleRow = tuple[bool, str, str]  # whether they are idle, flag names, why

_TRAINING_SECTIONS = ("objective", "optimiser", "engine", "rollout")
_USED_BY_EVALUATION = {"seed", "rnd_seed", "stop", "thinking_budget", "generate_max_length"}
_USED_BY_GRADE_FILE = {"grade_file", "explain", "answer_format", "prompt_template", "grader_timeout", "encoding"}
_OF_SAMPLED_RESPONSES = """
    overlong_buffer non_stop_penalty non_stop_fixed_reward ignore_no_eos max_silent_steps max_logprob_gap
""".split()
USED_BY_CHECK_CLUSTER = {
    *"check_cluster save_path bf16 fp16 flash_attn compile fp32_head".split(),
    *"sampler vllm_gpu_ratio num_gpus_per_actor vllm_args zero_stage adam_offload swap_optimizer".split(),
    *"device gpus num_groups group_rank master_addr master_port stall_timeout".split(),
}


def notes(config: Config) -> list[str]:
    """Start-up notes for a settled config. One of them names every idle flag, once."""
    idle = []
    unnamed = set(config.given)
    for is_idle, names, reason in _idle_flags(config):
        if is_idle and (named := sorted(unnamed.intersection(names.split()))):
            unnamed.difference_update(named)
            idle.append(f"{', '.join('--' + name for name in named)} ({reason})")
    lines = [f"No effect: {'; '.join(idle)}."] if idle else []
    mode = config.mode
    if not (mode.eval_only or mode.check_cluster or mode.grade_file is not None or mode.compare is not None):
        lines += [*_preset_notes(config), *_surprises(config)]
    return lines


def _in_sections(*sections: str) -> set[str]:
    return {name for name, flag in FLAGS.items() if flag.section in sections}


def _idle_flags(config: Config) -> list[_IdleRow]:
    """A flag is named for the first reason that holds, so the broadest come first."""
    model, output = config.model, config.output
    on_cpu = config.cluster.device == "cpu"
    with_vllm = config.sampler.sampler == "vllm"
    may_run_code = any(":" in (spec or "") for spec in (*config.reward.reward_fn, config.reward.process_reward))
    return [
        *_idle_in_this_mode(config),
        (not config.mode.demo, "demo_task", "no --demo"),
        (not config.evaluates, " ".join(_in_sections("evaluation")), "evaluation needs --eval_data and --eval_steps"),
        (os.path.isdir(os.path.expanduser(model.pretrain)), "revision", "--pretrain is a folder"),
        (config.evaluation.eval_temperature == 0, "eval_top_p eval_top_k", "evaluation is greedy"),
        (not with_vllm, "vllm_sleep vllm_gpu_ratio enable_prefix_caching vllm_args", "the torch sampler is in use"),
        (on_cpu, "vllm_gpu_ratio flash_attn gpu_memory", "running on a CPU"),
        (on_cpu and not config.base_can_leave, "ref_offload", "running on a CPU"),
        (config.dtype_name == "float32", "flash_attn", "flash attention needs half precision"),
        (config.dtype_name == "float32", "fp32_head", "the whole model is in float32"),
        (with_vllm and not on_cpu, "sampler_cache_gib", "--vllm_gpu_ratio sizes vLLM's cache"),
        ("max_tokens_per_device" in config.given, "train_batch_size_per_device", "the token budget is given"),
        (model.lora_rank == 0, "lora_alpha lora_dropout target_modules", "--lora_rank is 0"),
        *_idle_in_this_objective(config),
        (not config.has_turns, "max_turns", "no --tool or --env"),
        (not config.tools.tool, "tool_format max_tool_output", "no --tool"),
        (not (config.tools.tool or may_run_code), "tool_timeout", "no --tool, nor a reward that could run code"),
        (not config.rollout.truncates, "renormalise", "neither --top_p nor --top_k removes a token"),
        (config.optimiser.lr_warmup_steps is not None, "lr_warmup_ratio", "--lr_warmup_steps is set"),
        (config.reward.process_reward is None, "process_reward_weight process_separator", "no --process_reward"),
        (not config.rollout.staleness_limit, "fast", "the other flags rule out partial rollouts"),
        (config.rollout.dynamic_sampling == "off", "resample_cap", "--dynamic_sampling is off"),
        (not config.rollout.partial_rollouts, "max_staleness rollouts_in_flight", "no --partial_rollouts"),
        (not config.rollout.max_staleness, "rollouts_in_flight", "--max_staleness is 0"),
        (config.optimiser.lr_scheduler == "constant", "lr_warmup_ratio", "the constant schedule has no warm-up"),
        (config.optimiser.rnd_seed, "seed", "--rnd_seed draws the seed"),
        (output.save_steps < 0, "save_from", "--save_steps is -1"),
        (output.run_dir is not None, "save_path", "--run_dir is given"),
        (not output.use_wb, "wb_org wb_project wb_group", "no --use_wb"),
    ]


def _idle_in_this_mode(config: Config) -> list[_IdleRow]:
    mode = config.mode
    training = " ".join(_in_sections(*_TRAINING_SECTIONS) - _USED_BY_EVALUATION) + (
        " num_prompt_epoch data_weights lora_rank save_best"
        " ref_pretrain critic_pretrain gradient_checkpointing process_reward max_silent_steps overlong_buffer"
        " non_stop_penalty non_stop_fixed_reward save_steps save_ckpt max_save_num max_save_mem eval_steps debug"
        " checkpoint_minutes keep_rollouts solution_key"
    )
    if config.data.val_size is None:
        training += (
            " prompt_data train_split input_key output_key max_train dedup prompt_max_length drop_unreliable_golds"
        )
    has_own_limit = "eval_generate_max_length" in config.given and config.data.val_size is None
    made_up = " ".join(_in_sections("data", "evaluation", "reward", "tools") - {"prompt_max_length"})
    made_up += " max_steps save_steps save_ckpt dynamic_sampling checkpoint_minutes"
    made_up += " fast partial_rollouts max_staleness prompt_selection retire_above save_best thinking_budget hints"
    return [
        (mode.grade_file is not None, " ".join(config.given - _USED_BY_GRADE_FILE), "--grade_file only grades"),
        (
            mode.compare is not None,
            " ".join(config.given - {"compare", "compare_out"}),
            "--compare only reads finished steps",
        ),
        (
            mode.check_cluster,
            " ".join(config.given - USED_BY_CHECK_CLUSTER - {"tool"}),
            "--check_cluster makes its own runs",
        ),
        *((True, names, reason) for names, reason in oat.WHY_UNUSED.items()),
        (True, " ".join(config.given - FLAGS.keys()), "they serve parts of oat that have no counterpart here"),
        (mode.eval_only, training, "--eval_only does not train"),
        (mode.eval_only and has_own_limit, "generate_max_length", "--eval_generate_max_length is set"),
        (mode.dry_run, made_up, "a dry run makes up its data"),
        (
            config.objective.imitates,
            " ".join([*IMITATION, *_OF_SAMPLED_RESPONSES]),
            "--preset sft trains on the data's own responses",
        ),
        (not (config.objective.imitates or config.rollout.hints), "solution_key", "no --hints or --preset sft"),
        (mode.grade_file is None, "explain", "no --grade_file"),
        (mode.compare is None, "compare_out", "no --compare"),
        (not mode.print_plan, "strict gpu_memory", "no --print_plan"),
        (not (config.reward.reward_fn or config.reward.process_reward), "reward_inputs", "no plug-in"),
        (not mode.dry_run, "dry_run_prompt_len dry_run_response_len", "no --dry_run"),
    ]


def _idle_in_this_objective(config: Config) -> list[_IdleRow]:
    objective = config.objective
    has_band = objective.sampler_correction in ("token_mask", "geometric_mask")
    only_distils = objective.outcome_weight == 0 and objective.teacher is not None
    return [
        (not objective.has_reference, "ref_pretrain kl_estimator", "no KL term, so no reference model"),
        (
            not (config.has_frozen_models or config.base_can_leave),
            "ref_offload",
            "no separate reference model, no teacher, and no LoRA beside vLLM below ZeRO-3",
        ),
        (objective.beta == 0, "kl_estimator", "--beta is 0"),
        (
            not objective.has_critic,
            "critic_pretrain critic_learning_rate gamma lam vf_coef cliprange_value whiten_adv",
            "only PPO has a value model",
        ),
        (objective.surrogate == "reinforce", "epsilon epsilon_high", "REINFORCE does not clip"),
        (objective.surrogate == "cispo" and objective.epsilon_high is not None, "epsilon", "CISPO has no lower clip"),
        (objective.surrogate == "sapo", "epsilon epsilon_high", "SAPO has a smooth gate and no clip"),
        (objective.surrogate == "dppo", "tis_c", "DPPO divides by the sampler's probability itself"),
        (has_band, "tis_c", f"{objective.sampler_correction} takes --correction_band"),
        (not has_band, "correction_band", "only token_mask and geometric_mask have a band"),
        (
            objective.advantage != "pass_at_k" and not is_plugin(objective.advantage),
            "pass_k",
            "no --advantage pass_at_k",
        ),
        (not objective.teacher, "distill_coef", "no --teacher"),
        (only_distils, "advantage", "only the teacher gives advantages here"),
    ]


def _preset_notes(config: Config) -> Iterator[str]:
    preset, values = config.objective.preset, config.values()
    if preset is None:
        return
    values["steps_per_generation"] = config.updates_per_pass
    own = preset_values(preset, has_adapters=config.model.lora_rank > 0)
    overridden = [f"--{name} is {values[name]}, not {value}" for name, value in own.items() if values[name] != value]
    if overridden:
        yield f"Other flags override part of --preset {preset}: {'; '.join(overridden)}."


def _surprises(config: Config) -> Iterator[str]:
    rollout, objective = config.rollout, config.objective
    has_ratio_of_1 = config.updates_per_step == 1 and objective.surrogate != "dppo"
    if has_ratio_of_1 and objective.surrogate in ("clipped", "cispo"):
        yield "With one update per rollout the ratio is 1: clipping never acts, and GSPO equals GRPO."
    if has_ratio_of_1 and (objective.dual_clip or objective.surrogate == "sapo"):
        yield "With one update per rollout the ratio is 1: neither --dual_clip nor SAPO's gate ever acts."
    if objective.teacher and objective.outcome_weight and rollout.num_samples == 1 and not objective.has_critic:
        yield "A group of 1 has no advantage from its reward, so only the teacher is learned from."
    if rollout.renormalise and rollout.truncates and "top_k" not in config.given:
        yield f"--renormalise needs a bound on the tokens kept, so --top_k is {rollout.top_k}."
    chooses_prompts = rollout.prompt_selection == "history" or rollout.retire_above is not None
    if chooses_prompts and config.data.num_prompt_epoch == 1 and not config.mode.dry_run:
        yield "A prompt's history matters from its second visit, and --num_prompt_epoch is 1."
    if config.engine.zero_stage == 0 and config.dtype_name != "float32":
        yield "--zero_stage 0 runs as stage 1: in half precision DeepSpeed's stage 0 cannot sum gradients in float32."
    if config.evaluation.eval_n > 1 and config.evaluation.eval_temperature == 0:
        yield "Greedy evaluation repeats one response --eval_n times; raise --eval_temperature for a useful pass@k."
    if config.sampler.sampler == "vllm" and objective.tis_c and rollout.truncates and not rollout.renormalise:
        yield "--tis_c is off: vLLM reports log-probs renormalised by --top_p or --top_k. --renormalise restores it."

"""TRL's and verl's names for our flags. One table answers a user who types one, and makes the manual's page:

python -m grpocli.config.other_trainers > docs/trl_and_verl.md
"""

from typing import NamedTuple


class Counterpart(NamedTuple):
    """A setting's name in each trainer, and any way in which ours means something else."""

    trl: str
    verl: str  # the last parts of its dotted name
    ours: str
    difference: str = ""


COUNTERPARTS = [
    Counterpart("model_name_or_path", "model.path", "--pretrain"),
    Counterpart("dataset_name", "data.train_files", "--prompt_data"),
    Counterpart("dataset_test_split", "data.val_files", "--eval_data", "It names files or a data set."),
    Counterpart("reward_funcs", "custom_reward_function.path", "--reward_fn", "Write it as file.py:name."),
    Counterpart("reward_weights", "", "--reward_fn", "A weight follows its function, as in file.py:name@0.5."),
    Counterpart("tools", "multi_turn.function_tool_path", "--tool", "Name each function as file.py:name."),
    Counterpart("environment_factory", "multi_turn.tool_config_path", "--env", "It takes a Gym-style class."),
    Counterpart(
        "max_tool_calling_iterations", "multi_turn.max_assistant_turns", "--max_turns", "The last turn counts."
    ),
    Counterpart("num_generations", "rollout.n", "--num_samples"),
    Counterpart("generation_batch_size", "data.train_batch_size", "--rollout_batch_size", "It counts prompts."),
    Counterpart(
        "gradient_accumulation_steps",
        "actor.ppo_mini_batch_size",
        "--train_batch_size",
        "It counts the responses of an update, over all ranks.",
    ),
    Counterpart(
        "per_device_train_batch_size",
        "actor.ppo_max_token_len_per_gpu",
        "--max_tokens_per_device",
        "It counts tokens, and is planned if unset.",
    ),
    Counterpart("max_completion_length", "data.max_response_length", "--generate_max_length"),
    Counterpart("max_prompt_length", "data.max_prompt_length", "--prompt_max_length", "Longer prompts are dropped."),
    Counterpart("num_train_epochs", "trainer.total_epochs", "--num_prompt_epoch"),
    Counterpart(
        "max_steps", "trainer.total_training_steps", "--max_steps", "A step is a rollout with all its updates."
    ),
    Counterpart("learning_rate", "optim.lr", "--learning_rate"),
    Counterpart("lr_scheduler_type", "optim.lr_scheduler_type", "--lr_scheduler"),
    Counterpart("warmup_steps", "optim.lr_warmup_steps", "--lr_warmup_steps"),
    Counterpart("weight_decay", "optim.weight_decay", "--l2"),
    Counterpart("max_grad_norm", "actor.grad_clip", "--max_norm"),
    Counterpart("beta", "actor.kl_loss_coef", "--beta", "It is 0.1 unless a preset is given."),
    Counterpart("epsilon", "actor.clip_ratio", "--epsilon"),
    Counterpart("epsilon_high", "actor.clip_ratio_high", "--epsilon_high", "CISPO's cap is 1 plus this."),
    Counterpart("loss_type", "actor.loss_agg_mode", "--loss_aggregation", "--preset sets a whole method."),
    Counterpart("scale_rewards", "algorithm.adv_estimator", "--advantage"),
    Counterpart("mask_truncated_completions", "", "--ignore_no_eos"),
    Counterpart("use_vllm", "rollout.name", "--sampler", "vLLM always shares the learner's GPUs."),
    Counterpart(
        "vllm_gpu_memory_utilization", "rollout.gpu_memory_utilization", "--vllm_gpu_ratio", "It is planned if unset."
    ),
    Counterpart("vllm_tensor_parallel_size", "rollout.tensor_model_parallel_size", "--num_gpus_per_actor"),
    Counterpart("use_peft", "", "--lora_rank", "A rank above 0 turns LoRA on."),
    Counterpart("lora_r", "model.lora_rank", "--lora_rank"),
    Counterpart("output_dir", "trainer.default_local_dir", "--run_dir"),
    Counterpart("resume_from_checkpoint", "trainer.resume_from_path", "--run_dir", "The same command resumes in it."),
    Counterpart("save_total_limit", "trainer.max_actor_ckpt_to_keep", "--max_save_num"),
    Counterpart(
        "save_steps", "trainer.save_freq", "--save_steps", "It saves the model; --save_ckpt adds a checkpoint."
    ),
    Counterpart("eval_steps", "trainer.test_freq", "--eval_steps"),
    Counterpart("report_to", "trainer.logger", "--use_wb", "--use_tb writes TensorBoard's events."),
]


def our_flag_for(word: str) -> str | None:
    """A sentence, if `word` is one of theirs: `--name`, or verl's `dotted.name=value`, whole or by its last part."""
    name = word.lstrip("+-").partition("=")[0].replace("-", "_")
    for row in COUNTERPARTS:
        is_its_end = row.verl.endswith(f".{name}") and name not in ("name", "path")
        if name == row.trl or is_its_end or f".{name}".endswith(f".{row.verl}"):
            return f"{word.partition('=')[0]} is {row.ours} here. {row.difference}".strip()
    return None


def markdown() -> str:
    lines = [
        "# Coming from TRL or verl",
        "",
        "Their [reward functions](rewards.md#your-own-reward) and [tools](tools.md) work unchanged. If you type one of",
        "their settings, the command answers with the row below.",
        "",
        "| TRL | verl | Here | Difference |",
        "|---|---|---|---|",
    ]
    for *names, difference in COUNTERPARTS:
        lines.append(f"|{'|'.join(f'`{name}`' if name else '' for name in names)}|{difference}|")
    return "\n".join(lines)


if __name__ == "__main__":
    print(markdown())

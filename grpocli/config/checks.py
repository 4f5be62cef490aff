"""Refuse flags that contradict each other, before anything heavy is imported."""

from collections.abc import Iterator

from grpocli.config import values
from grpocli.config.config import Config
from grpocli.config.method_checks import method_conflicts
from grpocli.errors import UserError


def check(config: Config) -> None:
    if config.mode.grade_file is None and config.mode.compare is None:
        for conflicts in (_missing, method_conflicts, _reward_conflicts, _system_conflicts):
            for message in conflicts(config):
                raise UserError(message)
    values.row_limits(config.data, max(1, len(values.source_list(config.data.prompt_data))))
    values.source_shares(config.data)
    values.correction_band(config.objective)
    values.chat_variables(config.data)
    values.check_encoding(config.data.encoding)
    values.stop_strings(config.rollout.stop)
    values.vllm_arguments(config.sampler.vllm_args)
    for spec in config.reward.reward_fn:
        values.weighted(values.for_source(spec)[1])
    for decider in values.comma_list(config.reward.accuracy_from or ""):
        values.for_source(decider)


def _missing(config: Config) -> Iterator[str]:
    mode = config.mode
    if mode.check_cluster:
        if mode.print_plan or mode.eval_only or mode.dry_run:
            yield "--check_cluster excludes --print_plan, --eval_only and --dry_run. Give one at a time."
        return
    only_plans = mode.print_plan and not mode.strict
    if not config.model.pretrain and not only_plans:
        other_way = "take a run's flags with --flags_from" if config.values()["resume_dir"] else "try --demo"
        yield f"No model given. Pass --pretrain with a hub id or a folder, or {other_way}."
    if mode.eval_only and mode.dry_run:
        yield "--eval_only and --dry_run exclude each other. Remove one."
    if mode.export_sft and not (mode.eval_only and "eval_data" in config.given and not config.data.val_size):
        yield (
            "--export_sft writes the responses of an evaluation, which must not be to held-out problems. Pass"
            " --eval_only and no --val_size, with training problems in --eval_data, such as a run's problems.jsonl."
        )
    val_size = config.data.val_size
    if val_size and val_size > 1 and not val_size.is_integer():
        yield f"--val_size {val_size:g} is neither a count nor a share below 1. Give one of those."
    if val_size and mode.eval_only and not config.data.prompt_data:
        yield "--val_size holds out training problems. Pass the --prompt_data that it held them out of."
    if config.output.save_best and not (config.evaluates or mode.dry_run):
        yield "--save_best compares evaluations, and this run has none. Add --val_size or --eval_data."
    if mode.eval_only and not (values.source_list(config.evaluation.eval_data) or val_size):
        yield "--eval_only has nothing to evaluate on. Pass --eval_data."
    if not (values.source_list(config.data.prompt_data) or mode.eval_only or mode.dry_run or only_plans):
        yield "No training data given. Pass --prompt_data with a file, a folder or a hub id."
    if config.data.system_key and config.data.system_prompt:
        yield "--system_prompt would replace each row's --system_key. Remove one."
    if config.output.resume_tag and not (config.output.resume_dir or config.output.run_dir):
        yield "--resume_tag needs --resume_dir, the folder that holds the checkpoint."
    if config.output.resume_dir and (mode.eval_only or mode.dry_run):
        yield "--resume_dir continues training. To evaluate a step, pass its saved_models folder as --pretrain."


def _reward_conflicts(config: Config) -> Iterator[str]:
    reward, limit = config.reward, config.rollout.generate_max_length
    if reward.correct_reward <= reward.incorrect_reward:
        yield f"--correct_reward {reward.correct_reward:g} must exceed --incorrect_reward {reward.incorrect_reward:g}."
    if reward.overlong_buffer > limit:
        yield f"--overlong_buffer {reward.overlong_buffer} exceeds --generate_max_length {limit}. Lower it."
    if not reward.process_separator:
        yield "--process_separator is empty. Give the text between steps, such as '\\n'."


def _system_conflicts(config: Config) -> Iterator[str]:
    cluster, engine, model = config.cluster, config.engine, config.model
    if model.bf16 and model.fp16:
        yield "--bf16 and --fp16 exclude each other. Add --no-bf16, or remove --fp16."
    if engine.adam_offload and engine.zero_stage == 0:
        yield "--adam_offload needs --zero_stage 1, 2 or 3."
    if engine.swap_optimizer and (engine.zero_stage != 2 or engine.adam_offload):
        yield "--swap_optimizer needs --zero_stage 2, and no --adam_offload. At other stages use --adam_offload alone."
    if cluster.group_rank >= cluster.num_groups:
        yield f"--group_rank {cluster.group_rank} must be below --num_groups {cluster.num_groups}."
    for name in ("eval_steps", "save_steps"):
        if config.values()[name] == 0:
            yield f"--{name} cannot be 0. Give a number of steps, or -1 for off."

"""Flags: parsing, precedence, refusals, notes and the printed plan."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from harness import arguments, train
from tiny import RL_PRESETS, ROOT, SHARED_DATA

from grpocli import cli
from grpocli.cluster.placement import Placement, first_host, place
from grpocli.config import oat
from grpocli.config.config import FLAGS
from grpocli.config.hardware import settle
from grpocli.config.notes import notes
from grpocli.config.presets import PRESETS, expand
from grpocli.config.sections import ClusterConfig
from grpocli.errors import UserError
from grpocli.run import Run

REQUIRED = ["--pretrain", "model", "--prompt_data", "data"]


def parse(*words):
    seen = []
    with pytest.raises(SystemExit) as exit_info:
        cli.build_app(lambda config: seen.append(config) or 0)(args=[*REQUIRED, *words])
    return seen[0] if exit_info.value.code == 0 else exit_info.value.code


def script_words(name, tmp_path, *words):
    """The words that a script in shell/ passes to grpo-train."""
    (tmp_path / "grpo-train").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "grpo-train").chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    command = ["bash", ROOT / "shell" / name, *words, "--max_steps", "7"]
    return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True).stdout.splitlines()


def test_spellings():
    config = parse(
        *"--zero-stage=3 --save_steps -1 --tis_c None --no-flash-attn --sleep --cliprange 0.1 --epsilon 0.3".split(),
        *"--num-iterations 2 --bf16 --no_bf16 --reward_fn math --reward-fn a.py:f@2".split(),
    )
    values = config.values()
    expected = {
        "zero_stage": 3,
        "save_steps": -1,
        "tis_c": None,
        "flash_attn": False,
        "vllm_sleep": True,
        "epsilon": 0.3,
    }
    assert values | expected | {"num_ppo_epochs": 2, "bf16": False, "reward_fn": ("math", "a.py:f@2")} == values


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("", {"beta": 0.1, "advantage": "centred", "loss_aggregation": "constant"}),
        ("--critic_type grpo", {"beta": 0.1, "advantage": "standardised", "loss_aggregation": "sequence"}),
        ("--preset gspo", {"epsilon": 3e-4, "epsilon_high": 4e-4, "beta": 0, "train_batch_size": 256}),
        ("--train_batch_size 128 --preset gspo --beta 0.5", {"train_batch_size": 128, "beta": 0.5}),
        ("--preset dapo --generate_max_length 100", {"overlong_buffer": 20, "loss_aggregation": "token"}),
        ("--preset dapo --critic_type drgrpo", {"advantage": "centred", "dynamic_sampling": "refill"}),
        ("--preset grpo --remove_len_bias", {"advantage": "standardised", "loss_aggregation": "constant"}),
        ("--demo --preset grpo", {"beta": 0.04, "learning_rate": 2e-5}),
        ("--prompt_template r1", {"answer_format": "answer_tags"}),
    ],
)
def test_precedence(words, expected):
    assert expected.items() <= parse(*words.split()).values().items()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--lerning_rate 1", "learning_rate"),
        ("--num_samples 1", "R - R = 0"),
        ("--num_samples 8 --train_batch_size 100", "128 × --num_samples 8 = 1024 responses.*--train_batch_size 64"),
        ("--steps_per_generation 3", "256 / 3"),
        ("--steps_per_generation 4 --train_batch_size 128", "128 × --steps_per_generation 4 = 512"),
        ("--learning_rate nan", "finite"),
        ("--top_p 0", "above 0"),
        ("--num_samples 2.5", "whole number"),
        ("--zero_stage 4", "0, 1, 2, 3"),
        ("--temperature 0", "Greedy"),
        ("--bf16 --fp16", "exclude"),
        ("--beta 0 --ref_update_steps 5", "needs a reference"),
        ("--remove_len_bias --loss_aggregation token", "Remove one"),
        ("--max_train 1,2", "one for each of the 1 sources"),
        ("--chat_template_kwargs {", "JSON"),
        ("--zero_stage 3 --swap_optimizer", "needs --zero_stage 2"),
        ("--vllm_args [1]", "JSON object"),
        ('--vllm_args {"max-model-len":9}', "Use --max_model_len"),
        ('--vllm_args {"logprobs_mode":"raw_logprobs"}', "must control"),
        ('--vllm_args {"hf_overrides":{"head_dtype":"float32"}}', "--fp32_head"),
        ("--check_cluster --dry_run", "one at a time"),
        ("--asynchronous", "take turns"),
        ("--algo DPO", "policy-gradient"),
        ("--load_in_4bit", "--lora_rank"),
    ],
)
def test_refusals(words, message, capsys):
    assert parse(*words.split()) == 2
    assert re.search(message, capsys.readouterr().err)


def test_a_sampler_that_shares_weights_cannot_lag():
    with pytest.raises(UserError, match="--sync_params_every needs --sampler vllm"):
        settle(parse("--sync_params_every", "2"), "cpu", 1)


def test_idle_flags_are_each_named_once():
    words = "--shm_size_mb 5 --algo PPO --lora_alpha 3 --gamma 0.9 --vllm_gpu_ratio 0.3 --eval_batch_size 3"
    text = "\n".join(notes(settle(parse(*words.split(), "--pi_buffer_maxlen_per_device", "5"), "cpu", 1)))
    assert [text.count(word) for word in words.split()[::2]] == [1] * 6


def test_every_flag_is_read_somewhere():
    files = [path for path in (ROOT / "grpocli").rglob("*.py") if path.name != "sections.py"]
    with_a_choice = [name for name, flag in FLAGS.items() if len(flag.choices) != 1]
    words = {word for path in files for word in re.findall(r"\w+", path.read_text())}
    assert [name for name in with_a_choice if name not in words] == []
    assert not FLAGS.keys() & {*oat.SWITCHES, *oat.VALUED}


def printed(capsys, *words, status=0):
    with pytest.raises(SystemExit, match=str(status)):
        cli.main(list(words))
    return "".join(capsys.readouterr())


def test_help_is_short_and_the_rest_is_a_flag_away(capsys):
    everyday, everything = printed(capsys), printed(capsys, "--help_all")
    assert everyday == printed(capsys, "--help")
    assert (len(everyday.splitlines()) <= 60, everyday.count("  grpo-train --")) == (True, 3)
    assert all(f"--{name}" in everything for name in FLAGS)
    assert "shm_size_mb" not in everything
    assert ["--swap_optimizer" in printed(capsys, "--help_on", word) for word in ("memory", "lora")] == [True, False]
    assert "The topics are" in printed(capsys, "--help_on", "zebra", status=2)


@pytest.mark.parametrize(
    ("word", "answer"),
    [
        ("--lr=1e-6", "--lr is --learning_rate here"),
        ("--num-generations", "is --num_samples here"),
        ("data.train_batch_size=1024", "is --rollout_batch_size here. It counts prompts"),
        ("actor_rollout_ref.rollout.n=8", "is --num_samples here"),
    ],
)
def test_another_trainers_setting_is_answered_with_ours(capsys, word, answer):
    assert answer in printed(capsys, "--train_batch_size", "8", word, status=2)


@pytest.mark.parametrize(("line", "expected"), [("--rollout_b", "--rollout_batch_size"), ("--preset gs", "gspo")])
def test_the_shell_completes_flags_and_choices(line, expected):
    asking = {"_GRPO_TRAIN_COMPLETE": "complete_bash", "COMP_WORDS": f"grpo-train {line}"}
    environment = os.environ | asking | {"COMP_CWORD": str(len(line.split()))}
    done = subprocess.run([sys.executable, "-m", "grpocli"], capture_output=True, text=True, env=environment)
    assert done.stdout.split() == [expected]


def test_help_imports_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "grpocli", "--help"], capture_output=True, text=True
    )
    assert "--pretrain" in done.stdout
    assert not re.search(r"\| +(torch|numpy|transformers|datasets)$", done.stderr, re.MULTILINE)


RECIPES = ["math_rl", "math_rl_lora", "drgrpo_qwen_math_1.5b", "drgrpo_qwen_math_7b", "gspo", "dapo", "fast"]


@pytest.mark.parametrize("name", [f"{recipe}.sh" for recipe in RECIPES])
def test_recipes_parse_and_end_in_the_users_flags(name, tmp_path):
    config = parse(*script_words(name, tmp_path))
    assert config.optimiser.max_steps == 7
    assert config.updates_per_step == {"gspo.sh": 4, "dapo.sh": 16}.get(name, 8)


def test_the_recipe_for_pictures_parses(tmp_path):
    config = parse(*script_words("geometry.sh", tmp_path))
    assert (config.optimiser.max_steps, config.data.max_image_tokens, config.objective.preset) == (7, 1024, "drgrpo")


@pytest.mark.skipif(not SHARED_DATA.exists(), reason="oat's command line is not beside the checkout")
def test_math_rl_carries_oats_flags(tmp_path):
    for folder in ("data/train/math_12k", "data/evaluation_suite"):
        (tmp_path / folder).mkdir(parents=True)
    oats = (SHARED_DATA / "math_rl.flags").read_text().split()
    for_memory = r" --(vllm_sleep|gradient-checkpointing|ref_offload|(vllm_gpu_ratio|\w+_per_device) \S+)"
    assert script_words("math_rl.sh", tmp_path)[:-2] == re.sub(for_memory, "", " ".join(oats)).split()


@pytest.mark.parametrize("script", ["math_rl.sh", "gspo.sh"])
@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_wins_over_a_recipes_own_method(script, preset, tmp_path):
    config = parse(*script_words(script, tmp_path, "--preset", preset, *["--teacher=t"] * (preset == "distill")))
    assert expand(PRESETS[preset]).items() <= config.values().items()
    assert config.rollout.num_samples >= 8 or preset in ("distill", "sft")
    assert not any("override" in note for note in notes(config))


@pytest.mark.parametrize("preset", ["scalerl", "distill"])
def test_the_recipes_of_newer_presets_override_none_of_them(preset, tmp_path):
    config = settle(parse(*script_words(f"{preset}.sh", tmp_path)), "cpu", 8)
    assert config.objective.preset == preset
    assert not any("override" in note for note in notes(config))


def test_start_up_names_what_overrides_a_preset(tmp_path):
    overrides, *_ = notes(parse(*"--preset cispo --critic_type drgrpo --beta 0.5".split()))
    assert all(text in overrides for text in ("--advantage is centred, not standardised", "--beta is 0.5, not 0"))
    assert parse(*script_words("math_rl.sh", tmp_path, "--preset=grpo", "--beta", "1")).objective.beta == 1


def test_strict_plans_stop_where_a_run_would(flags, capsys):
    for strict, status in ((False, "0"), (True, "2")):
        with pytest.raises(SystemExit, match=status):
            cli.main(arguments(flags | {"prompt_data": "missing.jsonl", "print_plan": True, "strict": strict}))
    with pytest.raises(SystemExit, match="0"):
        cli.main(arguments(flags | {"print_plan": True, "strict": True}))


def test_a_gpu_recipe_is_planned_for_gpus_and_advised_nothing_that_it_has(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    with pytest.raises(SystemExit, match="0"):
        cli.main([*script_words("dapo.sh", tmp_path), "--print_plan", "--pretrain", "someone/model-70B"])
    plan = capsys.readouterr().out
    assert all(text in plan for text in ("8 × cuda", "Will not fit"))
    assert not any(text in plan for text in ("--gradient_checkpointing", "--vllm_sleep"))


def test_the_plan_needs_no_gpu_model_or_data(tmp_path, capsys):
    words = script_words("math_rl.sh", tmp_path)
    with pytest.raises(SystemExit, match="0"):
        cli.main([*words, "--print_plan"])
    plan = capsys.readouterr().out
    assert all(text in plan for text in ("1,024 responses", "8 updates per step", "Memory: train"))
    assert "Will not fit" not in plan
    with pytest.raises(SystemExit, match="0"):
        cli.main([*words, "--print_plan", "--pretrain", "someone/model-70B"])
    assert "--zero_stage=3" in capsys.readouterr().out


def test_the_plan_counts_steps_when_the_data_is_at_hand(flags, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(arguments(flags | {"max_steps": None, "print_plan": True}))
    assert "400: 8 prompts × 200 epochs / 4" in capsys.readouterr().out
    assert not Path(flags["run_dir"]).exists()
    with pytest.raises(SystemExit, match="2"):
        cli.main(arguments(flags | {"input_key": "text", "print_plan": True}))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"prompt_data": "missing.jsonl"}, "no file or folder"),
        ({"input_key": "text"}, "Its columns: 'problem', 'answer'"),
        ({"rollout_batch_size": 16}, "exceeds the 8 usable prompts"),
        ({"pretrain": "nobody/nothing"}, "--pretrain nobody/nothing"),
        ({"pretrain": "./nothing"}, "no such folder"),
        ({"generate_max_length": 2048}, "Lower --generate_max_length"),
        ({"max_model_len": 10}, "--prompt_max_length 2"),
        ({"prompt_max_length": 2}, "Raise --prompt_max_length"),
        ({"prompt_template": "qwen"}, "qwen_math"),
        ({"system_prompt": "Be brief."}, "--prompt_template chat"),
        ({"lora_rank": 2, "target_modules": "nothing"}, "--target_modules"),
        ({"process_reward": "./nothing"}, "--process_reward"),
        ({"resume_dir": "nothing"}, "no whole checkpoint"),
    ],
    ids=str,
)
def test_bad_input_is_refused_before_any_weights_load(world, flags, changes, message, monkeypatch):
    monkeypatch.setattr(Run, "__init__", lambda *_: pytest.fail("weights were about to load"))
    with pytest.raises(UserError, match=message):
        train(world, flags | changes)
    assert not list(Path(flags["run_dir"]).glob("[!.]*"))


SRUN = {"SLURM_JOB_ID": "3", "SLURM_STEP_NODELIST": "gpu[03-04]", "SLURM_STEP_NUM_NODES": "2", "SLURM_NODEID": "1"}


def test_placement():
    per_gpu = SRUN | {"SLURM_STEP_NUM_TASKS": "16", "SLURM_PROCID": "9", "SLURM_LOCALID": "1"}
    assert place(ClusterConfig(), 1, per_gpu) == Placement(9, 16, 1, 8, "gpu03", 15021)
    per_node = SRUN | {"SLURM_STEP_NUM_TASKS": "2"}
    assert place(ClusterConfig(), 8, per_node) == Placement(8, 16, 0, 8, "gpu03", 15021, "launcher")
    assert place(ClusterConfig(), 4, {"SLURM_PROCID": "0"}) == Placement(0, 4, 0, 4, host="launcher")
    assert first_host("a[1,3]-b[07-09],c") == "a1-b07"
    for visible in (0, 4):
        with pytest.raises(UserError, match="--device cpu"):
            place(ClusterConfig(gpus=8), visible, {})


@pytest.mark.parametrize("preset", RL_PRESETS)
def test_none_of_oats_defaults_shows_through_a_preset(preset):
    config = parse("--preset", preset, *["--teacher=t"] * (preset == "distill"))
    assert config.rollout.num_samples >= (1 if preset == "distill" else 8)
    assert (config.objective.beta, config.optimiser.lr_scheduler) == (0.04 if preset == "grpo" else 0, "constant")
    assert config.objective.surrogate != "cispo" or config.objective.upper_epsilon == 4


def test_the_later_of_seed_and_rnd_seed_wins(tmp_path):
    optimiser = parse(*script_words("math_rl.sh", tmp_path, "--seed", "7")).optimiser
    assert (optimiser.seed, optimiser.rnd_seed) == (7, False)
    assert parse("--seed", "7", "--rnd_seed").optimiser.rnd_seed


@pytest.mark.parametrize("script", ["math_rl.sh", "distill.sh", "drgrpo_qwen_math_7b.sh"])
def test_a_recipe_gives_another_model_the_template_that_fits_it(script, tmp_path):
    assert parse(*script_words(script, tmp_path, "--pretrain", "us/llama")).data.prompt_template == "auto"


def test_the_reference_recipe_prints_one_note(tmp_path):
    config = parse(*script_words("math_rl.sh", tmp_path)).with_values(device="cuda", sampler="vllm")
    assert len(notes(config)) == 1


def test_the_plan_estimates_the_hosts_memory_and_the_disk(flags, capsys):
    words = arguments(flags | {"pretrain": "someone/model-7B", "print_plan": True, "bf16": True, "max_steps": 100})
    with pytest.raises(SystemExit, match="0"):
        cli.main([*words, "--save_steps=10", "--save_ckpt", "--max_save_num=2", "--checkpoint_minutes=0"])
    plan = capsys.readouterr().out
    assert "Host memory" in plan
    assert f"models {2 * 14e9 / 2**30:.1f}, checkpoints {3 * 84e9 / 2**30:.1f}" in plan


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"prompt_template": "Solve: {question} " + "x" * 300}, "Put the template itself in a file"),
        ({"pretrain": "/" + "x" * 300}, "no such folder"),
        ({"epsilon": 1e308}, "--epsilon must be at most"),
        ({"lora_rank": 100_000_000}, "--lora_rank must be at most"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_outsized_flags(world, flags, changes, message):
    with pytest.raises(UserError, match=message):
        train(world, flags | changes)


@pytest.mark.parametrize("preset", RL_PRESETS)
def test_fast_works_with_every_preset_and_leaves_the_updates_alone(preset):
    words = ["--preset", preset, *["--teacher=t"] * (preset == "distill")]
    plain, fast = parse(*words), parse(*words, "--fast")
    assert (fast.rollout.partial_rollouts, fast.optimiser) == (True, plain.optimiser)
    assert not any("override" in note for note in notes(fast))


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--fast", {"partial_rollouts": True, "sampler_correction": "sequence_truncate", "tis_c": 8}),
        ("--fast --generate_max_length 512", {"max_staleness": 1}),
        ("--fast --generate_max_length 513", {"max_staleness": 8}),
        ("--fast --max_staleness 8", {"max_staleness": 8}),
        (
            "--fast --prompt_selection uniform --tis_c 3",
            {"prompt_selection": "uniform", "tis_c": 3},
        ),
        ("--fast --tis_c None", {"partial_rollouts": False, "sampler_correction": "token_truncate"}),
        ("--partial_rollouts --generate_max_length 4096", {"sampler_correction": "token_truncate", "tis_c": 2}),
    ],
)
def test_fast_yields_to_other_flags(words, expected):
    assert expected.items() <= parse(*words.split()).values().items()

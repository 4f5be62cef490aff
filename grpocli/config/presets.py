"""Named bundles of flag values: the papers' methods and the demo."""

from typing import Any

from grpocli.config import oat

Values = dict[str, Any]

# What a preset has where its paper is silent, so that none of oat's defaults shows through.
_PLAIN: Values = {"beta": 0.0, "learning_rate": 1e-6, "lr_scheduler": "constant", "num_samples": 8}

_PAPERS: dict[str, Values] = {
    "drgrpo": {"critic_type": "drgrpo"},
    "grpo": {"critic_type": "grpo", "beta": 0.04, "steps_per_generation": 1},
    "gspo": {
        "critic_type": "grpo",
        "importance_sampling_level": "sequence",
        "epsilon": 3e-4,
        "epsilon_high": 4e-4,
        "steps_per_generation": 4,
    },
    "dapo": {
        "critic_type": "grpo",
        "loss_aggregation": "token",
        "epsilon_high": 0.28,
        "num_samples": 16,
        "dynamic_sampling": "refill",
    },
    "cispo": {"critic_type": "grpo", "loss_aggregation": "token", "surrogate": "cispo", "epsilon_high": 4.0},
    "rloo": {"advantage": "leave_one_out", "loss_aggregation": "constant", "surrogate": "reinforce"},
    "ppo": {"critic_type": "ppo"},
    "scalerl": {
        "surrogate": "cispo",
        "epsilon_high": 4.0,
        "loss_aggregation": "prompt",
        "advantage": "batch_standardised",
        "dynamic_sampling": "filter",
        "fp32_head": True,
        "retire_above": 0.9,
        "incorrect_reward": -1.0,
        "rollout_batch_size": 384,
        "num_samples": 16,
        "steps_per_generation": 8,
        "learning_rate": 5e-7,
        "lr_warmup_steps": 100,
        "adam_eps": 1e-15,
        "l2": 0.01,
    },
    "sapo": {"critic_type": "grpo", "surrogate": "sapo", "steps_per_generation": 4},
    "maxrl": {"advantage": "maxrl", "loss_aggregation": "token", "num_samples": 16, "steps_per_generation": 1},
    "distill": {"outcome_weight": 0.0, "loss_aggregation": "token", "num_samples": 1, "steps_per_generation": 1},
    "sft": {
        "loss_aggregation": "token",
        "rollout_batch_size": 32,
        "steps_per_generation": 1,
        "learning_rate": 2e-5,
        "lr_scheduler": "cosine_with_min_lr",
        "num_samples": 1,
    },
}
PRESETS = {name: _PLAIN | oat.translate(values) for name, values in _PAPERS.items()}

# Above the user's flags under --preset sft, so that one command line serves it and the RL after it. With an advantage
# of 1, these make the one loss the negative log-likelihood.
IMITATION: Values = {
    "num_samples": 1,
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": -1,
    "renormalise": False,
    "fast": False,
    "partial_rollouts": False,
    "dynamic_sampling": "off",
    "prompt_selection": "uniform",
    "retire_above": None,
    "hints": False,
    "advantage": "centred",
    "outcome_weight": 1.0,
    "surrogate": "reinforce",
    "importance_sampling_level": "token",
    "dual_clip": None,
    "sampler_correction": "token_truncate",
    "tis_c": None,
    "kl_penalty_coef": 0.0,
    "process_reward": None,
    "sync_params_every": 1,
}

_ADAPTERS_RATE_FACTOR = 10
DAPO_OVERLONG_SHARE = 0.2

DEMO_SOURCE, TOOL_DEMO_SOURCE = "demo:arithmetic", "demo:large_numbers"
PICTURE_DEMO_SOURCE = "demo:pictures"
ENV_SOURCE = "env:seeds"  # rows that hold nothing but a seed

# Beneath a preset, which chooses the method.
DEMO_METHOD: Values = {"beta": 0.0, "steps_per_generation": 1}

# Above a preset, whose sizes and learning rate suit a far larger run.
DEMO: Values = {
    "pretrain": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "prompt_data": DEMO_SOURCE,
    "eval_data": DEMO_SOURCE,
    "prompt_template": "demo",
    "num_prompt_epoch": 100,
    "rollout_batch_size": 16,
    "num_samples": 8,
    "generate_max_length": 16,
    "max_tokens_per_device": 1024,
    "learning_rate": 2e-5,
    "lr_scheduler": "constant",
    "max_steps": 12,
    "eval_steps": 6,
}

# Above that, where the demo is given a tool.
TOOL_DEMO: Values = {
    "prompt_data": TOOL_DEMO_SOURCE,
    "eval_data": TOOL_DEMO_SOURCE,
    "prompt_template": "tool_demo",
    "rollout_batch_size": 8,
    "generate_max_length": 60,
    "max_turns": 2,
    "max_steps": 10,
    "eval_steps": 10,
}

# Above the demo's, under --demo_task pictures.
PICTURE_DEMO: Values = {
    "pretrain": "HuggingFaceTB/SmolVLM-256M-Instruct",
    "prompt_data": PICTURE_DEMO_SOURCE,
    "eval_data": PICTURE_DEMO_SOURCE,
    "prompt_template": "auto",
    "answer_format": "last_number",
    "max_image_tokens": 64,
    "rollout_batch_size": 12,
    "generate_max_length": 6,
    "learning_rate": 1e-5,
    "max_steps": 18,
    "eval_steps": 9,
}


def demo_values(task: str | None, *, has_tool: bool) -> Values:
    if task == "pictures":
        return DEMO | PICTURE_DEMO
    return DEMO | TOOL_DEMO if has_tool else DEMO


def preset_values(name: str, *, has_adapters: bool) -> Values:
    values = PRESETS[name]
    if not has_adapters:
        return values
    return values | {"learning_rate": float(f"{_ADAPTERS_RATE_FACTOR * values['learning_rate']:g}")}


def expand(layer: Values) -> Values:
    """A layer that sets the size of an update overrides any number of updates in the layers beneath."""
    return {"steps_per_generation": None} | layer if "train_batch_size" in layer else layer


def allows_carrying(values: Values) -> bool:
    """Whether --fast may turn on --partial_rollouts, which some flags would leave uncorrected."""
    is_uncorrected = values["tis_c"] is None and values["surrogate"] != "dppo"
    truncates = (values["top_p"] < 1 or values["top_k"] > 0) and not values["renormalise"]
    return not (is_uncorrected or truncates or values["sync_params_every"] > 1)

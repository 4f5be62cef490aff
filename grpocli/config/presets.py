"""Named bundles of flag values: the papers' methods, oat's shorthands and the demo."""

from typing import Any

from grpocli.errors import UserError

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
}
PRESETS = {name: _PLAIN | values for name, values in _PAPERS.items()}

DAPO_OVERLONG_SHARE = 0.2

CRITIC_TYPES: dict[str, Values] = {
    "drgrpo": {"advantage": "centred", "loss_aggregation": "constant"},
    "grpo": {"advantage": "standardised", "loss_aggregation": "sequence"},
    "ppo": {"advantage": "gae", "loss_aggregation": "sequence"},
}

# A switch, and the flag value that it stands for.
SHORTHANDS = {
    "remove_std_bias": ("advantage", "centred"),
    "remove_len_bias": ("loss_aggregation", "constant"),
    "reinforce_update": ("surrogate", "reinforce"),
    "apply_chat_template": ("prompt_template", "chat"),
}

DEMO_SOURCE = "demo:arithmetic"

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


def expand(layer: Values) -> Values:
    """Spell out a layer's shorthands, so that they override lower layers and yield to higher ones."""
    expanded = CRITIC_TYPES.get(layer.get("critic_type", ""), {}) | layer
    for switch, (name, value) in SHORTHANDS.items():
        if layer.get(switch):
            # oat's users pair --apply_chat_template with the empty template.
            if layer.get(name, value) not in (value, "no", "auto"):
                raise UserError(f"--{switch} means --{name} {value}, but --{name} is {layer[name]}. Remove one.")
            expanded[name] = value
    if "train_batch_size" in layer:
        expanded.setdefault("steps_per_generation", None)
    return expanded

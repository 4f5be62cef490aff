"""TRL's own loss, given the same batch, has the same gradient."""

import pytest
import torch
from harness import make_learner, record_updates, relative_error, with_sampler_logprobs
from naive import group_advantages, load, logprobs
from tiny import make_groups, make_tokenizer
from torch.nn.utils.rnn import pad_sequence

pytestmark = pytest.mark.slow

_SAMPLED = {"vllm_importance_sampling_clip_max": 2.0}
# Our flags, and TRL's settings for the same method.
METHODS = {
    "grpo": ({"preset": "grpo"}, {"loss_type": "grpo", "beta": 0.04, "use_bias_correction_kl": False}),
    "k3_ratio": ({"preset": "grpo", "kl_estimator": "k3_ratio"}, {"loss_type": "grpo", "beta": 0.04}),
    "drgrpo": ({"preset": "drgrpo"}, {"loss_type": "dr_grpo"}),
    "dapo": ({"preset": "dapo"}, {"loss_type": "dapo", "epsilon_high": 0.28}),
    "gspo": (
        {"preset": "gspo", "epsilon": 0.05, "epsilon_high": 0.1},
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.05, "epsilon_high": 0.1},
    ),
    "cispo": ({"preset": "cispo", "epsilon_high": 0.1}, {"loss_type": "cispo", "epsilon_high": 1.1}),
    "sapo": ({"preset": "sapo"}, {"loss_type": "sapo"}),
    "dual_clip": ({"preset": "drgrpo", "dual_clip": 1.25}, {"loss_type": "dr_grpo", "delta": 1.25}),
    "entropy": (
        {"preset": "dapo", "epsilon_high": 0.2, "entropy_coef": 0.3},
        {"loss_type": "dapo", "entropy_coef": 0.3},
    ),
    **{
        mode: (
            {"preset": "drgrpo", "tis_c": 2, "sampler_correction": mode, "correction_band": "0.7,2"},
            {"loss_type": "dr_grpo", "vllm_importance_sampling_mode": mode, **_SAMPLED}
            | {"vllm_importance_sampling_clip_min": 0.7 if mode == "token_mask" else None},
        )
        for mode in ("token_truncate", "token_mask", "sequence_truncate", "sequence_mask")
    },
}


def trl_trainer(model, folder, settings):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    sizes = {"per_device_train_batch_size": 16, "num_generations": 4, "max_completion_length": 16}
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    config = GRPOConfig(output_dir=folder, temperature=0.7, **sizes, **plain, **settings)
    data = Dataset.from_list([{"prompt": "1"}] * 16)
    trainer = GRPOTrainer(model, lambda completions, **_: [], config, data, processing_class=make_tokenizer())
    trainer.use_vllm = "vllm_importance_sampling_mode" in settings  # its loss then corrects for the sampler
    trainer.current_gradient_accumulation_steps = 1
    model.train()
    return trainer


def trl_batch(groups, config, old_model, reference):
    pairs = [(group.prompt.token_ids.tolist(), each.completion) for group in groups for each in group.responses]
    rewards = [[each.score.reward for each in group.responses] for group in groups]

    def padded(rows, side="right"):
        return pad_sequence([torch.as_tensor(row) for row in rows], batch_first=True, padding_side=side)

    def scored(model):
        return padded(logprobs(model, prompt, each.token_ids.tolist(), 0.7).detach() for prompt, each in pairs)

    mask = padded([1] * each.length for _, each in pairs)
    return {
        "prompt_ids": padded((prompt for prompt, _ in pairs), "left"),
        "prompt_mask": padded(([1] * len(prompt) for prompt, _ in pairs), "left"),
        "completion_ids": padded(each.token_ids.tolist() for _, each in pairs),
        "completion_mask": mask,
        "advantages": torch.tensor([a for each in rewards for a in group_advantages(each, config.objective.advantage)]),
        "old_per_token_logps": scored(old_model),
        "ref_per_token_logps": scored(reference),
        "sampling_per_token_logps": padded(each.logprobs for _, each in pairs),
        "num_items_in_batch": mask.sum().float(),
    }


@pytest.mark.parametrize("method", METHODS)
def test_the_same_gradient_on_and_off_policy(world, models, tmp_path, method):
    flags, settings = METHODS[method]
    common = {"pretrain": models(), "ref_pretrain": models(seed=1), "tis_c": None, "learning_rate": 3e-3}
    config, learner = make_learner(world, **common | {"steps_per_generation": 1, "num_ppo_epochs": 2} | flags)
    groups = with_sampler_logprobs(make_groups(), models(), 0.7)
    snapshots, gradients = record_updates(learner)
    learner.train(groups, step=1)
    model = load(models())
    trainer = trl_trainer(model, tmp_path, settings)
    batch = trl_batch(groups, config, load(models()), load(models(seed=1)))
    named = {f"policy/model.{name}": each for name, each in model.named_parameters()}
    for snapshot, ours in zip(snapshots, gradients, strict=True):
        for name, parameter in named.items():
            parameter.data, parameter.grad = snapshot[name].clone(), None
        trainer._compute_loss(model, batch).backward()
        assert relative_error(ours, {name: each.grad for name, each in named.items()}) < 1e-4

"""TRL's own loss, given the same batch, has the same gradient, and its rewards give the same advantages."""

import runpy

import pytest
import torch
from harness import make_learner, read_jsonl, record_updates, relative_error, watch_rollouts, with_sampler_logprobs
from naive import group_advantages, load, logprobs
from tiny import make_groups, make_tokenizer, write_problems
from torch.nn.utils.rnn import pad_sequence

from grpocli.config.resolve import resolve
from grpocli.run import open_run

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


def trl_trainer(model, folder, settings, rewards=lambda completions, **_: []):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    sizes = {"per_device_train_batch_size": 16, "num_generations": 4, "max_completion_length": 16}
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    config = GRPOConfig(output_dir=folder, temperature=0.7, **sizes, **plain, **settings)
    data = Dataset.from_list([{"prompt": "1"}] * 16)
    trainer = GRPOTrainer(model, rewards, config, data, processing_class=make_tokenizer())
    trainer.use_vllm = "vllm_importance_sampling_mode" in settings  # its loss then corrects for the sampler
    trainer.current_gradient_accumulation_steps = 1
    model.train()
    return trainer


def trl_batch(groups, config, old_model, reference):
    pairs = [(group.prompt.token_ids.tolist(), each.trajectory) for group in groups for each in group.responses]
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


REWARD_FUNCTIONS = """
import zlib

def checksum(ids, salt):
    return zlib.crc32(bytes([*ids, salt]))

def plain(completion_ids, answer, log_metric, **_):
    log_metric("seen", len(completion_ids))
    pairs = zip(completion_ids, answer)
    return [None if checksum(ids, 0) % 5 < 2 else checksum(ids, int(gold)) % 7 for ids, gold in pairs]

async def longest_of_its_group(prompts, completion_ids, **_):
    def longest(prompt):
        return max(len(ids) for other, ids in zip(prompts, completion_ids) if other == prompt)

    pairs = zip(prompts, completion_ids)
    return [None if checksum(ids, 1) % 3 == 0 else len(ids) / longest(prompt) for prompt, ids in pairs]
"""


def trl_advantages(trainer, groups):
    """From TRL's whole scoring step, with its sampling replaced by these responses."""
    prompts = [group.prompt for group in groups for _ in group.responses]
    completions = [each.trajectory.token_ids.tolist() for group in groups for each in group.responses]
    trainer._generate_single_turn = lambda *_, **__: (completions, None, None)
    rows = [{"prompt": prompt.text, "answer": prompt.columns["answer"]} for prompt in prompts]
    return trainer._generate_and_score_completions(rows)["advantages"].tolist()


@pytest.mark.parametrize("partial_rollouts", [False, True])
@pytest.mark.parametrize(("advantage", "scale_rewards"), [("centred", "none"), ("standardised", "group")])
def test_rewards_with_none_give_the_same_advantages(
    world, flags, tmp_path, monkeypatch, partial_rollouts, advantage, scale_rewards
):
    monkeypatch.setattr("grpocli.objective.advantages.STD_EPSILON", 1e-4)  # TRL's
    path, weights = tmp_path / "functions.py", {"plain": 0.5, "longest_of_its_group": 2.0}
    path.write_text(REWARD_FUNCTIONS)
    flags |= {"reward_fn": [f"{path}:{name}@{weight}" for name, weight in weights.items()], "advantage": advantage}
    flags |= {"prompt_data": write_problems(tmp_path / "many.jsonl", 40), "partial_rollouts": partial_rollouts}
    with open_run(resolve(flags | {"generate_max_length": 64, "max_steps": 4, "learning_rate": 1e-4}), world) as run:
        rollouts = watch_rollouts(run)
        run.execute()

    functions = [runpy.run_path(str(path))[name] for name in weights]
    settings = {"scale_rewards": scale_rewards, "reward_weights": list(weights.values())}
    trainer = trl_trainer(load(flags["pretrain"]), tmp_path / "trl", settings, functions)
    dumps = [read_jsonl(dump) for dump in sorted((tmp_path / "run" / "rollouts").iterdir())]
    for groups, rows in zip(rollouts, dumps, strict=True):
        assert [row["advantage"] for row in rows] == pytest.approx(trl_advantages(trainer, groups), abs=1e-4)

    abstentions = {list(row["rewards"].values()).count(None) for rows in dumps for row in rows}
    assert abstentions == {0, 1, 2}
    last_steps = [{max(each.tokens_by_version) for each in group.responses} for step in rollouts for group in step]
    assert any(len(steps) > 1 for steps in last_steps) == partial_rollouts  # some group ended over several steps

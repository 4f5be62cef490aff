"""Two gloo ranks and every ZeRO stage give what one rank gives."""

from pathlib import Path

import pytest
from harness import (
    OFF_POLICY,
    TOLERANCE,
    compare_each,
    final_weights,
    largest_difference,
    make_learner,
    metrics_of,
    on_two_ranks,
    read_jsonl,
    train,
    train_each,
)
from sweep import sampled
from tiny import FIRST_PRESETS, REWARDS, make_groups, write_problems

from grpocli.config.resolve import resolve
from grpocli.errors import RunError
from grpocli.learner.sharding import Zero3Sharding
from grpocli.run import open_run
from grpocli.storage import checkpoint

STAGES = [{"zero_stage": stage} for stage in range(4)]


@pytest.mark.slow
def test_each_preset_on_two_ranks(models):
    common = {"pretrain": models(), "ref_pretrain": models(seed=1), "max_tokens_per_device": 30} | OFF_POLICY
    results = on_two_ranks(compare_each, make_groups(), [common | {"preset": preset} for preset in FIRST_PRESETS])
    assert all(error < TOLERANCE and clipped for error, clipped in results.values()), results


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_every_stage_gives_the_naive_gradient(world, models, ranks):
    extras = [
        {"zero_stage": 3, "gradient_checkpointing": True, "pretrain": models("wide")},
        *({"zero_stage": stage, "preset": "ppo", "pretrain": models("wide")} for stage in (2, 3)),
        {"zero_stage": 3, "preset": "ppo", "pretrain": models("hybrid")},
        *({"zero_stage": stage, "adam_offload": True} for stage in (1, 2, 3)),
    ]
    variants = [{"pretrain": models(), "max_tokens_per_device": 30} | OFF_POLICY | each for each in STAGES + extras]
    results = (
        compare_each(world, make_groups(), variants)
        if ranks == 1
        else on_two_ranks(compare_each, make_groups(), variants)
    )
    assert all(error < TOLERANCE for error, _ in results.values()), results


def test_a_rank_with_nothing_to_train_on_takes_part(models):
    (group,) = make_groups(1, size=3)
    lone = type(group)(group.prompt, group.responses[:2])  # two equal responses make one bundle
    variants = [{"pretrain": models(), "beta": 0, "num_samples": 2} | stage for stage in STAGES]
    results = on_two_ranks(compare_each, [lone, type(group)(group.prompt, group.responses[1:])], variants)
    assert all(error < TOLERANCE for error, _ in results.values()), results


@pytest.mark.parametrize("lora", [{}, pytest.param({"lora_rank": 2}, marks=pytest.mark.slow)], ids=["full", "lora"])
def test_ranks_and_stages_draw_the_same_samples(world, flags, tmp_path, lora):
    flags |= lora | {"eval_data": write_problems(tmp_path / "held.jsonl", 3, 50), "learning_rate": 1e-4, "l2": 0.1}
    train(world, flags)
    variants = {str(stage["zero_stage"]): stage for stage in STAGES} | {"swap": {"swap_optimizer": True}}
    on_two_ranks(train_each, flags, variants)
    for name in variants:
        folders = [Path(flags["run_dir"]), Path(f"{flags['run_dir']}-{name}")]
        for file in ("rollouts/step_00001.jsonl", "rollouts/step_00002.jsonl"):
            assert read_jsonl(folders[0] / file) == read_jsonl(folders[1] / file)
        for key in ("train/policy_grad_norm", "train/entropy", "train/pg_loss", "eval/held/score"):
            assert metrics_of(folders[1])[-1][key] == pytest.approx(metrics_of(folders[0])[-1][key], rel=1e-4)
        assert largest_difference(*map(final_weights, folders)) < 2e-5


def test_dynamic_sampling_when_one_rank_keeps_nothing(world, flags):
    flags |= {"reward_fn": f"{REWARDS}:first_problem_only", "dynamic_sampling": "filter", "learning_rate": 1e-4}
    train(world, flags)
    on_two_ranks(train_each, flags, {"two": {}})
    one, two = metrics_of(flags["run_dir"]), metrics_of(flags["run_dir"] + "-two")
    assert [each["dyn/n_kept"] for each in two] == [1, 1]
    assert [each["train/policy_grad_norm"] for each in two] == pytest.approx(
        [each["train/policy_grad_norm"] for each in one], rel=1e-4
    )


@pytest.mark.slow
def test_half_precision_on_two_ranks(models, flags):
    common = {"pretrain": models(), "beta": 0, "max_tokens_per_device": 30}
    variants = [common | {"bf16": True} | stage for stage in STAGES]
    results = on_two_ranks(compare_each, make_groups(), variants)
    assert all(1e-4 < error < 0.05 for error, _ in results.values()), results
    variants = {"float32": {}, "bf16": {"bf16": True, "zero_stage": 3}, "fp16": {"fp16": True}}
    on_two_ranks(train_each, flags | {"max_steps": 4, "save_ckpt": True, "learning_rate": 0}, variants)
    exact, *halves = (metrics_of(f"{flags['run_dir']}-{name}")[-1] for name in variants)
    for half in halves:
        assert half["train/entropy"] == pytest.approx(exact["train/entropy"], rel=0.05)
    assert halves[1]["train/policy_grad_norm"] == pytest.approx(exact["train/policy_grad_norm"], rel=0.01)


@pytest.mark.parametrize("stage", [2, *sampled([0, 3], 3, marks=[pytest.mark.slow])])
def test_a_checkpoint_moves_between_rank_counts(world, flags, stage):
    flags |= {"save_ckpt": True, "learning_rate": 1e-4, "preset": "ppo"}
    base = flags["run_dir"]
    train(world, flags, max_steps=4)
    train(world, flags, run_dir=f"{base}-up")
    on_two_ranks(train_each, flags, {"up": {"max_steps": 4, "zero_stage": stage}, "down": {"zero_stage": stage}})
    train(world, flags, run_dir=f"{base}-down", max_steps=4)
    for direction in ("up", "down"):
        assert largest_difference(final_weights(base), final_weights(f"{base}-{direction}")) < 1e-5


def resume_noting_checksums(world, flags):
    checked, checksum = [], checkpoint._checksum
    checkpoint._checksum = lambda path: checked.append(path.name) or checksum(path)
    checkpoint._SHARD_BYTES = 100_000
    train(world, flags, max_steps=1)
    train(world, flags)
    return world.gather([name for name in checked if name.startswith("shard")])


def test_the_ranks_share_a_checkpoints_writing_and_its_checksums(world, flags, tmp_path):
    flags |= {"save_ckpt": True, "learning_rate": 1e-4}
    first, second = on_two_ranks(resume_noting_checksums, flags)
    shards = sorted((Path(flags["run_dir"]) / "checkpoints" / "step_00001").glob("shard_*"))
    assert sorted(first + second) == [shard.name for shard in shards]
    assert abs(len(first) - len(second)) <= 1 < len(first)
    # A shard's number, modulo the ranks, is its writer.
    written = [sum(each.stat().st_size for each in shards if int(each.stem[-5:]) % 2 == rank) for rank in range(2)]
    assert written[0] == pytest.approx(written[1], rel=0.2)
    train(world, flags, run_dir=tmp_path / "unbroken")
    assert largest_difference(final_weights(tmp_path / "unbroken"), final_weights(flags["run_dir"])) < 1e-5


def fill_rank_ones_disk(world, flags):
    train(world, flags, max_steps=1)
    if world.rank == 1:
        Path.write_bytes = lambda *_: Path("/dev/full").write_text("full")
    with pytest.raises(RunError, match="No space left"):
        train(world, flags)


def test_one_ranks_failed_write_leaves_only_the_earlier_checkpoint(flags):
    on_two_ranks(fill_rank_ones_disk, flags | {"save_ckpt": True})
    assert [path.name for path in (Path(flags["run_dir"]) / "checkpoints").iterdir()] == ["step_00001"]


def load_sharded(world, pretrain):
    staged, shard = [], Zero3Sharding.shard

    def noting(self, decoder, dtype):
        staged.append({each.device.type for each in decoder.parameters()})
        shard(self, decoder, dtype)

    Zero3Sharding.shard = noting
    models = make_learner(world, pretrain=pretrain, zero_stage=3, ref_offload=True)[1].models
    held = [
        sum(each.ds_tensor.numel() + each.numel() for each in model.parameters())
        / sum(each.ds_numel for each in model.parameters())
        for model in (models.policy, models.reference)
    ]
    return world.gather((staged, held))


def test_zero_3_shards_the_model_and_the_reference_as_they_load(models):
    assert on_two_ranks(load_sharded, models()) == [([{"cpu"}] * 2, [0.5] * 2), ([{"meta"}] * 2, [0.5] * 2)]


def holdings(world, flags):
    with open_run(resolve(flags), world) as run:
        run._wake_and_report()
        responses = [each for group in run._generate().groups for each in group.responses]
    others = [each for each in responses if each.trajectory is None]
    return world.gather((sum(each.trajectory is not None for each in responses), any(each.text for each in others)))


def test_a_rank_holds_its_own_tokens_and_only_rank_0_the_others_text(flags):
    assert on_two_ranks(holdings, flags) == [(8, True), (8, False)]

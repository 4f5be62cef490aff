"""Whatever the family, what is saved is what was trained, under the names that it came with."""

import json
import shutil
from pathlib import Path

import naive
import pytest
import torch
from families import FAMILIES, WRAPPERS, load_original_class, rewrite_weights, write_family
from harness import final_weights, largest_difference, metrics_of, on_two_ranks, train, train_each
from peft import PeftModel
from safetensors.torch import load_file
from sweep import sampled
from tiny import make_groups

from grpocli.config.resolve import resolve
from grpocli.errors import RunError, UserError
from grpocli.model.weights import Weights
from grpocli.run import Run, open_run
from grpocli.storage import export
from grpocli.trajectory import Trajectory

GROUP = make_groups(1)[0]
# Longer than the short rotary table of phi3:longrope.
SAMPLE = Trajectory.made_up(GROUP.prompt.token_ids, GROUP.prompt.token_ids.repeat(2))
QUICK = ["qwen3_moe", "mixtral", "phi3:longrope", "qwen3_5", "mistral3"]
EVERY_FAMILY = [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in FAMILIES]


def logprobs(model):
    return naive.logprobs(model, SAMPLE.prompt.token_ids.tolist(), SAMPLE.token_ids.tolist(), 1.0)


def saved_folder(run_dir):
    return max((Path(run_dir) / "saved_models").iterdir())


def lora_flags(family):
    has_llama_names = family not in ("gpt2", "gpt_neox")
    return {"lora_rank": 2} | ({} if has_llama_names else {"target_modules": "all-linear"})


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_the_saved_model_is_the_learner_in_its_original_class(world, flags, tmp_path, family, lora):
    start = Path(write_family(tmp_path / "start", family))
    (start / "preprocessor_config.json").write_text('{"do_resize": false}')
    flags |= {"pretrain": start, "l2": 0.1, "rollout_batch_size": 2} | (lora_flags(family) if lora else {})
    with open_run(resolve(flags), world) as run:
        run.execute()
        learned = run.learner.models.policy([SAMPLE], 1.0)[0].cpu()
    saved = saved_folder(flags["run_dir"])
    before, after = load_file(start / "model.safetensors"), final_weights(flags["run_dir"])
    assert {name: each.shape for name, each in after.items()} == {name: each.shape for name, each in before.items()}
    assert type(load_original_class(saved)) is type(load_original_class(start))
    assert torch.allclose(logprobs(load_original_class(saved)), learned, atol=1e-4)
    assert not torch.allclose(logprobs(load_original_class(start)), learned, atol=1e-2)
    assert (saved / "preprocessor_config.json").read_text() == '{"do_resize": false}'
    towers = [name for name in before if any(word in name for word in ("visual", "vision", "projector"))]
    assert bool(towers) == (family in WRAPPERS)
    assert all(torch.equal(before[name], after[name]) for name in towers)
    if lora:
        adapted = PeftModel.from_pretrained(load_original_class(start), saved / "adapter")
        assert torch.allclose(logprobs(adapted), learned, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("family", sampled(["qwen3_moe", "qwen3_5", "mistral3"], "qwen3_moe"))
def test_zero_3_on_two_ranks_saves_what_one_rank_does(world, flags, tmp_path, family):
    flags |= {"pretrain": write_family(tmp_path / "start", family), "learning_rate": 1e-4, "beta": 0.1}
    variants = {"full": {"ref_update_steps": 1, "save_ckpt": True}, "lora": {"lora_rank": 2}}
    train_each(world, flags, variants)
    on_two_ranks(train_each, flags | {"zero_stage": 3, "run_dir": tmp_path / "sharded"}, variants)
    for name in variants:
        folders = f"{flags['run_dir']}-{name}", tmp_path / f"sharded-{name}"
        assert largest_difference(*map(final_weights, folders)) < 5e-5
        one, two = (metrics_of(folder)[-1]["train/kl3"] for folder in folders)
        assert two == pytest.approx(one, rel=0.02, abs=1e-10)


@pytest.mark.parametrize(
    "change",
    [
        lambda state: {name.removeprefix("model."): each for name, each in state.items()},
        lambda state: state | {"lm_head.weight": state["model.embed_tokens.weight"]},
        lambda state: state | {"mtp.fc.weight": torch.arange(6.0)},
    ],
    ids=["no_prefix", "tied_copy", "unloaded_head"],
)
def test_a_checkpoints_own_layout_is_kept(world, flags, tmp_path, change):
    train(world, flags, run_dir=tmp_path / "plain")
    rewrite_weights(start := shutil.copytree(flags["pretrain"], tmp_path / "start"), change)
    train(world, flags, pretrain=start)
    assert largest_difference(final_weights(flags["run_dir"]), change(final_weights(tmp_path / "plain"))) == 0


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda tensors: tensors[:-2], "is missing"),
        (lambda tensors: [(name.replace("mlp", "ffn"), each) for name, each in tensors], "ffn.* has no place"),
        (lambda tensors: [(name, each[1:]) for name, each in tensors], "of shape .* has no place"),
    ],
)
def test_a_broken_export_is_an_error_and_leaves_no_model(world, flags, monkeypatch, spoil, message):
    tensors = Weights.tensors
    monkeypatch.setattr(Weights, "tensors", lambda self, **options: iter(spoil(list(tensors(self, **options)))))
    with pytest.raises(RunError, match=message):
        train(world, flags, max_steps=1)
    assert not list(Path(flags["run_dir"]).glob("saved_models/*"))


def test_a_large_model_is_saved_in_several_files(world, flags, tmp_path, monkeypatch):
    train(world, flags, run_dir=tmp_path / "one")
    monkeypatch.setattr(export, "MODEL_FILE_BYTES", 100_000)
    train(world, flags)
    saved = saved_folder(flags["run_dir"])
    assert len(list(saved.glob("model-0000?-of-0000?.safetensors"))) > 1
    assert torch.equal(logprobs(naive.load(saved)), logprobs(naive.load(saved_folder(tmp_path / "one"))))
    train(world, flags, pretrain=saved, run_dir=tmp_path / "again", max_steps=1)


@pytest.mark.parametrize("family", sampled(["llama", "qwen3_moe"], "qwen3_moe"))
def test_training_continues_from_an_adapter_folder(world, flags, tmp_path, family):
    flags |= {"pretrain": write_family(tmp_path / "start", family)}
    train(world, flags, lora_rank=2, lora_alpha=8, run_dir=tmp_path / "first")
    flags |= {"pretrain": saved_folder(tmp_path / "first") / "adapter", "beta": 0.1}
    train(world, flags, learning_rate=0, run_dir=tmp_path / "still")
    assert largest_difference(final_weights(tmp_path / "first"), final_weights(tmp_path / "still")) == 0
    train(world, flags)
    first, second = (each["train/kl3"] for each in metrics_of(flags["run_dir"]))
    assert first < 1e-9 < 1e-5 < second, "the reference is the model that training started from"
    saved = saved_folder(flags["run_dir"])
    assert json.loads((saved / "adapter" / "adapter_config.json").read_text())["base_model_name_or_path"] == str(
        tmp_path / "start"
    )
    adapted = PeftModel.from_pretrained(naive.load(tmp_path / "start"), saved / "adapter")
    assert torch.allclose(logprobs(adapted), logprobs(naive.load(saved)), atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "changes", "message"),
    [
        ({}, {"lora_rank": 4}, "--lora_rank 2, not 4"),
        ({"use_dora": True}, {}, "no plain LoRA"),
        ({"base_model_name_or_path": "./gone"}, {}, "is an adapter.*gone.*no such folder"),
        ({"target_modules": ["q_proj"]}, {}, "does not fit its base"),
    ],
)
def test_an_adapter_that_cannot_be_continued(world, flags, tmp_path, settings, changes, message):
    train(world, flags, lora_rank=2, max_steps=1, run_dir=tmp_path / "first")
    config = saved_folder(tmp_path / "first") / "adapter" / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    with pytest.raises(UserError, match=message):
        train(world, flags, pretrain=config.parent, **changes)


def test_with_lora_the_reference_is_the_model_with_its_adapter_off(world, flags, tmp_path):
    flags |= {"lora_rank": 2, "beta": 0.1, "max_steps": 3}
    train(world, flags, ref_pretrain=flags["pretrain"], run_dir=tmp_path / "copy")
    with open_run(resolve(flags), world) as run:
        run.execute()
        assert run.learner.models.reference is run.learner.models.policy
    assert metrics_of(flags["run_dir"])[-1]["train/kl3"] > 1e-5
    assert largest_difference(final_weights(tmp_path / "copy"), final_weights(flags["run_dir"])) == 0


@pytest.mark.parametrize(
    ("family", "note"),
    [
        ("phi3", "q_proj, k_proj, v_proj, gate_proj, up_proj matched nothing, and LoRA leaves qkv_proj, gate_up_proj"),
        ("qwen3_5", "In this model LoRA leaves out_proj, in_proj_qkv"),
        ("qwen3_moe", None),
        ("llama", None),
    ],
)
def test_targets_that_match_nothing_and_layers_left_out_are_named(world, flags, tmp_path, capsys, family, note):
    with pytest.raises(SystemExit), pytest.MonkeyPatch.context() as patch:
        patch.setattr(Run, "__init__", lambda *_: exit())
        train(world, flags, pretrain=write_family(tmp_path / "start", family), lora_rank=2)
    console = capsys.readouterr().out
    assert note in console if note else "--target_modules" not in console


OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_models_own_code_runs_only_when_trusted(world, flags, tmp_path, monkeypatch):
    start = shutil.copytree(flags["pretrain"], tmp_path / "start")
    (start / "own.py").write_text(OWN_CODE)
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}}
    (start / "config.json").write_text(json.dumps(json.loads((start / "config.json").read_text()) | own))
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("it asked"))
    with pytest.raises(UserError, match=r"own Python code.*--trust_remote_code"):
        train(world, flags, pretrain=start)
    train(world, flags, pretrain=start, trust_remote_code=True)
    train(world, flags, pretrain=saved_folder(flags["run_dir"]), trust_remote_code=True, run_dir=tmp_path / "again")
    assert (saved_folder(tmp_path / "again") / "own.py").read_text() == OWN_CODE

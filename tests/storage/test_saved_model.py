"""A saved model is the one that was evaluated, in the files that it started from."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from harness import train
from safetensors.torch import load_file, save_file
from tiny import make_tokenizer
from transformers import AutoConfig, AutoModelForCausalLM

from grpocli.config.resolve import resolve
from grpocli.errors import UserError
from grpocli.run import open_run


def edit(path, drop=(), **changes):
    kept = {name: value for name, value in json.loads(path.read_text()).items() if name not in drop}
    path.write_text(json.dumps(kept | changes))


def last_model(flags):
    return max(Path(flags["run_dir"], "saved_models").iterdir())


def test_the_files_of_transformers_4_are_kept_but_for_the_precision(world, flags, tmp_path):
    start = shutil.copytree(flags["pretrain"], tmp_path / "start")
    edit(start / "config.json", ["rope_parameters", "dtype"], rope_theta=1e5, torch_dtype="bfloat16", mine=[1])
    edit(start / "config.json", transformers_version="4.44.0")
    edit(start / "tokenizer_config.json", ["backend"], tokenizer_class="PreTrainedTokenizerFast")
    train(world, flags, pretrain=start, max_steps=1)
    for name, changes in {"config.json": {"torch_dtype": "float32"}, "generation_config.json": {}}.items():
        assert json.loads((last_model(flags) / name).read_text()) == json.loads((start / name).read_text()) | changes
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        assert (last_model(flags) / name).read_bytes() == (start / name).read_bytes()


def write_fp8(folder, model_type, **shape):
    """In blocks of 128 × 128, as published models are. Returns the weights that it stands for."""
    sizes = {"vocab_size": 32, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "head_dim": 128}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "eos_token_id": 1}
    AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes, **heads, **shape)).save_pretrained(
        folder
    )
    make_tokenizer().save_pretrained(folder)
    dense = load_file(folder / "model.safetensors")
    stored = dict(dense)
    for name in [name for name in dense if name.endswith("_proj.weight")]:
        scale = dense[name].abs().max().view(1, 1) / 448
        stored |= {name: (dense[name] / scale).to(torch.float8_e4m3fn), f"{name}_scale_inv": scale}
        dense[name] = stored[name].float() * scale
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    method = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    edit(folder / "config.json", quantization_config=method)
    return dense


@pytest.mark.parametrize(
    ("model_type", "shape"),
    [("qwen3", {}), ("qwen3_moe", {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 128})],
)
def test_an_fp8_model_is_saved_dense(world, flags, tmp_path, model_type, shape):
    dense = write_fp8(tmp_path / "start", model_type, **shape)
    train(world, flags, pretrain=tmp_path / "start", max_steps=1, learning_rate=1e-4)
    saved = load_file(last_model(flags) / "model.safetensors")
    assert saved.keys() == dense.keys()
    assert 0 < max((saved[name] - dense[name]).abs().max() for name in dense) < 5e-4
    assert "quantization_config" not in json.loads((last_model(flags) / "config.json").read_text())


@pytest.mark.parametrize("method", [{"quant_method": "gptq", "bits": 4}, {"load_in_4bit": True}])
def test_other_quantised_models_are_refused_before_loading(world, flags, tmp_path, method):
    start = shutil.copytree(flags["pretrain"], tmp_path / "start")
    edit(start / "config.json", quantization_config=method)
    with pytest.raises(UserError, match=r"is quantised with (gptq|bitsandbytes)"):
        train(world, flags, pretrain=start)
    assert not Path(flags["run_dir"]).exists()


def test_a_small_adapter_in_half_precision_is_saved_and_evaluated_whole(world, flags, tmp_path):
    flags |= {"bf16": True, "lora_rank": 4, "learning_rate": 1e-5, "eval_data": flags["prompt_data"], "save_steps": 1}
    with open_run(resolve(flags), world) as run:
        run.execute()
        trained = {name: each.delta().detach().cpu() for name, each in run.weights.adapted.items()}
    start, saved = (load_file(Path(each, "model.safetensors")) for each in (flags["pretrain"], last_model(flags)))
    for name, delta in trained.items():
        assert (saved[name] - start[name].bfloat16().float() - delta).norm() < 0.01 * delta.float().norm()

    for name, model in {"step": last_model(flags), "run": flags["run_dir"]}.items():
        evaluating = flags | {"eval_only": True, "pretrain": model, "run_dir": tmp_path / "evaluations" / name}
        with open_run(resolve(evaluating), world) as run:
            run.execute()
            assert all(torch.equal(run.weights.adapted[name].delta().cpu(), each) for name, each in trained.items())

"""Settle the flags that depend on the machine, and refuse those that it cannot honour."""

from importlib.util import find_spec

from grpocli.config.config import Config
from grpocli.errors import UserError


def settle(config: Config, device: str, ranks: int) -> Config:
    """`config` with a definite device, precision and sampler."""
    sampler = config.sampler.sampler
    if sampler == "auto":
        sampler = "vllm" if device == "cuda" and find_spec("vllm") else "torch"
    bf16 = config.model.bf16
    if bf16 is None:
        bf16 = device == "cuda" and not config.model.fp16
    config = config.with_values(device=device, sampler=sampler, bf16=bf16)
    _check(config, ranks)
    return config


def _check(config: Config, ranks: int) -> None:
    sampler, replica = config.sampler, config.sampler.num_gpus_per_actor
    if sampler.sampler == "vllm" and not config.mode.print_plan and not find_spec("vllm"):
        raise UserError('--sampler vllm needs vLLM. Run pip install ".[vllm]" in the checkout, or use --sampler torch.')
    if sampler.sampler == "torch" and sampler.sync_params_every > 1:
        raise UserError("--sync_params_every needs --sampler vllm: the torch sampler shares the learner's weights.")
    if sampler.sampler == "torch" and replica > 1:
        raise UserError("--num_gpus_per_actor needs --sampler vllm: the torch sampler is not tensor-parallel.")
    if ranks % replica:
        raise UserError(f"--num_gpus_per_actor {replica} does not divide the {ranks} ranks. Change it or --gpus.")
    own_precision = {"bfloat16": "bf16", "float16": "fp16"}.get(config.dtype_name, "fp32")
    if config.engine.grad_accum_dtype not in ("fp32", own_precision):
        raise UserError(f"--grad_accum_dtype {config.engine.grad_accum_dtype} needs a model of that type. Use fp32.")

"""Settle the flags that depend on the machine, and refuse those that it cannot honour."""

from importlib.util import find_spec

from grpocli.config.config import Config
from grpocli.errors import UserError


def settle(config: Config, device: str, ranks: int, *, native_bf16: bool = True) -> Config:
    """`config` with a definite device, precision, sampler and choice of kernels."""
    model = config.model
    on_gpu = device == "cuda"
    sampler = config.sampler.sampler
    if sampler == "auto":
        sampler = "vllm" if on_gpu and find_spec("vllm") else "torch"
    if model.bf16 and not native_bf16:
        raise UserError("This GPU has no bfloat16 arithmetic. Pass --no-bf16 --fp16.")
    half_by_default = on_gpu and model.bf16 is None and not model.fp16
    config = config.with_values(
        device=device,
        sampler=sampler,
        bf16=bool(model.bf16 or (half_by_default and native_bf16)),
        fp16=model.fp16 or (half_by_default and not native_bf16),
        compile=on_gpu if model.compile is None else model.compile,
    )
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
    rollout, objective = config.rollout, config.objective
    if sampler.sampler == "vllm" and rollout.truncates and not (rollout.renormalise or config.mode.eval_only):
        uses_q = {
            "partial_rollouts": rollout.staleness_limit,
            "sampler_correction": objective.sampler_correction != "token_truncate",
            "surrogate": objective.surrogate == "dppo",
        }
        for name in (name for name, is_on in uses_q.items() if is_on):
            raise UserError(
                f"This --{name} needs the sampler's log-probs, which vLLM renormalises under --top_p and --top_k."
                " Add --renormalise, so that the learner does too."
            )
    if ranks % replica:
        raise UserError(f"--num_gpus_per_actor {replica} does not divide the {ranks} ranks. Change it or --gpus.")
    own_precision = {"bfloat16": "bf16", "float16": "fp16"}.get(config.dtype_name, "fp32")
    if config.engine.grad_accum_dtype not in ("fp32", own_precision):
        raise UserError(f"--grad_accum_dtype {config.engine.grad_accum_dtype} needs a model of that type. Use fp32.")

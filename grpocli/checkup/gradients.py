"""The learner's gradient, summed over the ranks by the real engine, against plain transformers in float32."""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from transformers import AutoModelForCausalLM

from grpocli.checkup.bench import TINY, Bench, Finding
from grpocli.learner.models import Models
from grpocli.model.loading import load_weights, set_training
from grpocli.trajectory import Trajectory

_WINDOWED: dict[str, Any] = TINY | {
    "use_sliding_window": True,
    "sliding_window": 50,
    "layer_types": ["full_attention", "sliding_attention"],
}
_LIMITS = {"float32": 1e-3, "float16": 0.02, "bfloat16": 0.06}  # relative errors
_LONGEST, _TEMPERATURE = 400, 0.7
_MOST_LOSS_SCALES = 20


def plain_gradients(bench: Bench) -> Finding:
    return _compare(bench, _load(bench, flash_attn=False, compile=False))


def flash_gradients(bench: Bench) -> Finding:
    if not bench.on_gpu or bench.dtype == torch.float32 or torch.cuda.get_device_capability() < (8, 0):
        return Finding.skipped("needs half precision on an Ampere GPU or newer")
    if not bench.config.model.flash_attn:
        return Finding.skipped("--no-flash_attn")
    models = _load(bench, compile=False)
    if bench.world.any(not models.policy.path.flash):
        return Finding.of(False, "flash attention failed at start-up")
    return _compare(bench, models)


def compiled_gradients(bench: Bench) -> Finding:
    """Tried on a CPU too, where a missing toolchain fails only a run that asks for --compile."""
    is_wanted = bool(bench.config.model.compile)
    if not is_wanted and "compile" in bench.config.given:
        return Finding.skipped("--no-compile")
    models = _load(bench, compile=True)
    compiler = models.policy.compiler
    if bench.world.any(compiler is None or bool(compiler.problems)):
        reason = "some kernels did not compile"
        return Finding.of(False, reason) if is_wanted else Finding.skipped(f"{reason}, and --compile is off")
    return _compare(bench, models)


def _load(bench: Bench, **kernels: Any) -> Models:
    """With Adam's first decay at 0 and no clipping, its first moment is the gradient."""
    exposed = {"adam_beta_1": 0, "max_norm": 0, "gradient_checkpointing": True}
    return bench.models(bench.flags(pretrain=bench.model("windowed", _WINDOWED), **exposed, **kernels), _LONGEST)


def _compare(bench: Bench, models: Models) -> Finding:
    packs = _packs(bench.world.rank)
    ours = _engine_gradient(models, packs)
    naive = _naive_gradient(bench, packs)
    error = ((ours - naive).norm() / naive.norm()).item()
    limit = _LIMITS[bench.config.dtype_name]
    all_agree = all(bench.world.gather(error <= limit))
    return Finding.of(all_agree, f"relative error {error:.1e} (limit {limit:g})")


def _packs(rank: int) -> list[list[Trajectory]]:
    """Two, of uneven responses that share their prompts."""
    rng = np.random.default_rng(rank)

    def tokens(most: int) -> Any:
        return rng.integers(_WINDOWED["vocab_size"], size=rng.integers(2, most), dtype=np.int32)

    prompts = [tokens(100) for _ in range(2)]
    return [[Trajectory.made_up(prompt, tokens(_LONGEST - 100)) for _ in range(3)] for prompt in prompts]


def _loss(logprobs: Tensor) -> Tensor:
    """Tokens weigh differently, so that a misplaced one shows."""
    return (logprobs * torch.linspace(-1, 2, len(logprobs), device=logprobs.device)).mean()


def _engine_gradient(models: Models, packs: list[list[Trajectory]]) -> Tensor:
    set_training(models.policy, True)
    for _ in range(_MOST_LOSS_SCALES):  # float16 may overflow until its loss scale has fallen
        for pack in packs:
            models.engine.backward(_loss(models.engine(pack, _TEMPERATURE)[0]))
        if models.engine.step(learning_rate=0.0) is not None:
            moments = [each for name, each in models.engine.state_tensors() if name.startswith("exp_avg/")]
            return torch.cat([each.flatten().cpu() for each in moments])
    return torch.tensor(torch.nan)


def _naive_gradient(bench: Bench, packs: list[list[Trajectory]]) -> Tensor:
    device = bench.world.device
    model = load_weights(AutoModelForCausalLM, bench.model("windowed", _WINDOWED), torch.float32, device)
    model.set_attn_implementation("eager")
    for pack in packs:
        logprobs = []
        for sample in pack:
            inputs, targets = (
                torch.tensor(ids.tolist(), device=device) for ids in (sample.context[:-1], sample.token_ids)
            )
            logits = model(input_ids=inputs[None]).logits[0, -len(targets) :]
            logprobs.append((logits / _TEMPERATURE).log_softmax(dim=-1).gather(1, targets[:, None])[:, 0])
        _loss(torch.cat(logprobs)).backward()
    gradient = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    dist.all_reduce(gradient)
    return gradient.cpu()

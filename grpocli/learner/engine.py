"""One module under DeepSpeed's ZeRO. Nothing else imports deepspeed."""

import logging
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from grpocli.cluster.world import World
from grpocli.config.memory.learner import reduction_bucket
from grpocli.config.sections import EngineConfig, OptimiserConfig
from grpocli.model.parts import whole_shape

MASTER, MOMENTS = "weight", ("exp_avg", "exp_avg_sq")


@cache
def import_deepspeed() -> Any:
    """Late, because it picks its accelerator on import."""
    import deepspeed

    # We use none of its compiled ops. Reading this table would probe them all, and on a CPU then build one.
    deepspeed.ops.__compatible_ops__ = {}
    if deepspeed.get_accelerator().device_name() == "cpu":
        # It asks for float16 instructions, but torch emulates them, so --fp16 can be tried on any machine.
        deepspeed.get_accelerator().is_fp16_supported = lambda: True
    deepspeed.utils.logger.setLevel(logging.ERROR)
    # Stage 1 prints its memory at start-up, whatever the logger's level.
    deepspeed.runtime.bf16_optimizer.see_memory_usage = lambda *_, **__: None
    # It calls collectives by their old names, which users can do nothing about.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    return deepspeed


class _GuardedAdamW(torch.optim.AdamW):
    """Clips, and skips non-finite gradients, as the ZeRO stages do and DeepSpeed's stage 0 does not."""

    max_norm: float
    overflow = False  # the two names that DeepSpeed reads
    _global_grad_norm = 0.0

    def step(self, closure: Any = None) -> Any:
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        self._global_grad_norm = nn.utils.clip_grad_norm_(parameters, self.max_norm or math.inf).item()
        self.overflow = not math.isfinite(self._global_grad_norm)
        return None if self.overflow else super().step(closure)


def deepspeed_config(
    config: EngineConfig, stage: int, max_norm: float, dtype: torch.dtype, trained_parameters: int, device: str
) -> Any:
    zero: dict[str, Any] = {"stage": stage, "reduce_bucket_size": reduction_bucket(device, trained_parameters)}
    if device == "cuda" and stage >= 2:
        zero["overlap_comm"] = True  # each bucket is reduced while backward computes the next
    if config.adam_offload:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": device == "cuda"}
    return {
        "train_micro_batch_size_per_gpu": 1,
        "managed_gradient_accumulation": False,
        "gradient_clipping": max_norm if stage else 0.0,
        "zero_optimization": zero,
        "zero_force_ds_cpu_optimizer": False,
        "bf16": {"enabled": dtype == torch.bfloat16},
        "fp16": {"enabled": dtype == torch.float16, "hysteresis": 1},
        # Without both, 64 packs summed in bfloat16 put a 1% error in the gradient.
        "data_types": {"grad_accum_dtype": config.grad_accum_dtype},
        "communication_data_type": config.grad_accum_dtype,
    }


def _drop_float32_copies(zero: Any, rank: int) -> None:
    """For a float32 model, ZeRO-2 holds the weights twice and the gradients twice. Once is enough."""
    for master, partitions in zip(
        zero.single_partition_of_fp32_groups, zero.parallel_partitioned_bit16_groups, strict=True
    ):
        master.data = partitions[rank].data
    zero._link_all_hp_params()
    # Sum gradients straight into the partition, as it does for half precision.
    zero._use_compact_grad_partition_buffer = lambda _group: True


class Engine:
    """A model with its optimiser, sharded over the ranks by DeepSpeed."""

    def __init__(self, module: nn.Module, config: EngineConfig, optimiser: OptimiserConfig, world: World) -> None:
        self._deepspeed = import_deepspeed()
        self._world = world
        self.parameters = {name: each for name, each in module.named_parameters() if each.requires_grad}
        dtype = next(module.parameters()).dtype
        self.stage = config.zero_stage or int(dtype != torch.float32)
        self._adam = self._build_adam(optimiser)
        trained = sum(math.prod(whole_shape(each)) for each in self.parameters.values())
        settings = deepspeed_config(config, self.stage, optimiser.max_norm, dtype, trained, world.device.type)
        # DeepSpeed casts buffers with the weights, but rotary frequencies are wrong in half precision.
        buffers = [
            (owner, name, each) for owner in module.modules() for name, each in owner.named_buffers(recurse=False)
        ]
        if self.stage == 3:
            self._gather_adapters_with_their_weights(module)
        self._engine = self._deepspeed.initialize(model=module, optimizer=self._adam, config=settings)[0]
        for owner, name, buffer in buffers:
            owner._buffers[name] = buffer
        if self.stage == 2 and dtype == torch.float32 and not (config.adam_offload or config.swap_optimizer):
            _drop_float32_copies(self._engine.optimizer, world.rank)
        self._scales_loss = dtype == torch.float16
        self._offloaded = False

    def _gather_adapters_with_their_weights(self, module: nn.Module) -> None:
        """peft reads the factors of fused experts without calling their modules, so ZeRO-3's hooks would miss them."""
        for each in module.modules():
            if hasattr(each, "parameter_name") and hasattr(each, "lora_A"):
                self._deepspeed.utils.set_z3_leaf_module(each, True)

    def _build_adam(self, config: OptimiserConfig) -> torch.optim.AdamW:
        by_decay: dict[float, list[Tensor]] = {}
        for parameter in self.parameters.values():
            is_matrix = len(whole_shape(parameter)) > 1
            by_decay.setdefault(config.l2 if is_matrix else 0.0, []).append(parameter)
        groups = [{"params": parameters, "weight_decay": decay} for decay, parameters in by_decay.items()]
        kind = torch.optim.AdamW if self.stage else _GuardedAdamW
        adam = kind(groups, lr=0.0, betas=(config.adam_beta_1, config.adam_beta_2), eps=config.adam_eps, fused=True)
        if isinstance(adam, _GuardedAdamW):
            adam.max_norm = config.max_norm
        return adam

    def __call__(self, *inputs: Any) -> Any:
        return self._engine(*inputs)

    def backward(self, loss: Tensor) -> None:
        """Add the gradient of this rank's part of a sum. Every rank must call it equally often."""
        # DeepSpeed averages over ranks.
        self._engine.backward(loss * self._world.size, scale_wrt_gas=False)

    def step(self, learning_rate: float) -> float | None:
        """Updates, and returns the gradient's norm before clipping; None if it was not finite and nothing changed."""
        for group in self._adam.param_groups:
            group["lr"] = learning_rate
        self._engine.step()
        return float(self._engine.get_global_grad_norm()) if self._engine.was_step_applied() else None

    def weights_are_finite(self) -> bool:
        """Of those that this rank holds."""
        held = [getattr(each, "ds_tensor", each).detach() for each in self.parameters.values()]
        extremes = [torch.stack(each.aminmax()).float() for each in held]  # NaN spreads to both
        return bool(torch.cat(extremes).isfinite().all())

    @property
    def is_finding_loss_scale(self) -> bool:
        """Whether skipped updates may just be float16's search for a scale that does not overflow."""
        return self._scales_loss and self._engine.optimizer.loss_scaler.cur_scale > 2

    def gathered(self, tensors: list[Tensor]) -> AbstractContextManager[Any]:
        return self._deepspeed.zero.GatheredParameters(tensors) if self.stage == 3 else nullcontext()

    def release_gathered(self) -> None:
        """ZeRO-3 gathers only what a rank lacks, so ranks that stopped at different points must start level."""
        if self.stage == 3:
            self._engine.empty_partition_cache()

    def offload(self) -> None:
        if not self._offloaded:
            kinds = self._deepspeed.runtime.zero.offload_config.OffloadStateTypeEnum
            pin = self._world.device.type == "cuda"
            self._engine.offload_states([kinds.optim_states, kinds.hp_params], pin_memory=pin)
            self._offloaded = True

    def reload(self) -> None:
        if self._offloaded:
            self._engine.reload_states()
            self._offloaded = False

    def counters(self) -> dict[str, Any]:
        steps = [int(state["step"]) for state in self._adam.state.values() if "step" in state]
        return {"adam_steps": max(steps, default=0), "loss_scaler": self._scaler_state()}

    def _scaler_state(self) -> dict[str, float]:
        names = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis") if self._scales_loss else ()
        return {name: getattr(self._engine.optimizer.loss_scaler, name) for name in names}

    def state_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Float32 master weights and Adam's moments, made whole one at a time. A collective."""
        self.reload()
        self._link_moments()
        utils = self._deepspeed.utils
        kinds = (MASTER, *MOMENTS) if self.counters()["adam_steps"] else (MASTER,)
        for name, parameter in self.parameters.items():
            for kind in kinds:
                if self.stage == 0:
                    tensor = self._replicated(parameter, kind)
                elif kind == MASTER:
                    tensor = utils.safe_get_full_fp32_param(parameter)
                else:
                    tensor = utils.safe_get_full_optimizer_state(parameter, kind)
                yield f"{kind}/{name}", tensor

    def restore(
        self, read: Callable[[str], Tensor], counters: dict[str, Any], any_output: Callable[[], Tensor]
    ) -> None:
        """The inverse of `state_tensors` and `counters`, for any rank count and stage. A collective."""
        self._restore_kind(MASTER, read)
        self.idle_update(any_output(), counters)
        if counters["adam_steps"]:
            for kind in MOMENTS:
                self._restore_kind(kind, read)

    def idle_update(self, output: Tensor, counters: dict[str, Any]) -> None:
        """Collective: creates Adam's state and copies the masters into the working weights, then sets the counters."""
        self.backward(output.sum() * 0.0)
        self.step(learning_rate=0.0)
        self._link_moments()
        for state in self._adam.state.values():
            state["step"].fill_(counters["adam_steps"])
        for name, value in counters["loss_scaler"].items() if self._scales_loss else ():
            setattr(self._engine.optimizer.loss_scaler, name, value)

    def _restore_kind(self, kind: str, read: Callable[[str], Tensor]) -> None:
        utils, world = self._deepspeed.utils, self._world
        set_master, set_moment = utils.safe_set_full_fp32_param, utils.safe_set_full_optimizer_state
        if self.stage == 3:
            set_master, set_moment = utils.safe_set_local_fp32_param, utils.safe_set_local_optimizer_state
        for name, parameter in self.parameters.items():
            value = read(f"{kind}/{name}")  # mapped from its file, so only this rank's part is ever read
            if self.stage == 3:
                # Its setters for whole tensors fail on one that does not divide among the ranks.
                size = math.ceil(value.numel() / world.size)
                part = value.flatten()[world.rank * size :][:size]
                value = nn.functional.pad(part, (0, size - len(part))).to(world.device)
            if self.stage == 0:
                self._replicated(parameter, kind).copy_(value)
            elif kind == MASTER:
                set_master(parameter, value)
            else:
                set_moment(parameter, value, kind)

    def _link_moments(self) -> None:
        """Stages 1 and 2 index Adam's state after the first parameter group's step, and so miss later groups."""
        if relink := getattr(self._engine.optimizer, "_relink_hp_params_optimizer_state", None):
            relink()

    def _replicated(self, parameter: Tensor, kind: str) -> Tensor:
        return parameter.detach() if kind == MASTER else self._adam.state[parameter][kind]

"""The real learner under real DeepSpeed, at full size on the meta device: a judge of the memory plan.

It takes over torch.distributed and DeepSpeed's accelerator, so each trace needs a process of its own.

python tests/helpers/traced_learner.py Qwen3-8B 80 gpus=8 lora_rank=32   prints the traced peak beside the plan's
"""

import os
import sys
import tempfile
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from unittest.mock import Mock

import torch
import torch.distributed as dist
import torch.distributed._tools.fake_collectives
import torch.nn.functional as F
from meta_memory import MetaMemory
from planned import asked, cards
from published import write_config
from torch.testing._internal.distributed.fake_pg import FakeStore

from grpocli.cluster.world import World
from grpocli.config.memory.planner import plan_memory, shortfalls
from grpocli.config.memory.sizes import GIB, largest_pack, longest_sequence
from grpocli.config.views import LearnerConfig
from grpocli.learner import engine
from grpocli.learner.learner import Learner
from grpocli.learner.models import Models
from grpocli.model import compiler, loading, metadata, probe
from grpocli.rollout.dry_run import made_up_groups
from grpocli.startup.rehearsal import confirm_plan

META = torch.device("meta")


@dataclass(frozen=True)
class Trace:
    """Bytes of the learner alone."""

    planned: dict  # by phase
    loading: int
    training: int
    generating: int
    config: object


class _Alone(World):
    """Rank 0 of a world in which every other rank says the same, and holds no response."""

    def _gather(self, value):
        return [value] * self.size

    def exchange(self, parcels):
        return parcels[:1]


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):
    """The kernels that CUDA chooses. On the meta device torch takes the one that holds every score."""
    if attn_mask is None and query.dtype != torch.float32:
        return torch.ops.aten._scaled_dot_product_flash_attention(query, key, value, 0.0, is_causal, scale=scale)[0]
    key, value = (
        each.repeat_interleave(query.shape[1] // key.shape[1], 1) if enable_gqa else each for each in (key, value)
    )
    if attn_mask is not None:
        attn_mask = attn_mask.to(query.dtype).expand(*query.shape[:3], -1)
    efficient = torch.ops.aten._scaled_dot_product_efficient_attention
    return efficient(query, key, value, attn_mask, True, 0.0, is_causal, scale=scale)[0]


def _skeleton(memory, loader, name, dtype, device, trusted):
    with META:
        build = memory.as_one_kernel(lambda: loader.from_config(metadata.load_config("pretrain", name), dtype=dtype))
        model = build().eval()
    memory.count([*model.parameters(), *model.buffers()])
    return model


def _take_the_meta_device_for_a_gpu(memory, ranks, rank):
    os.environ.update(LOCAL_RANK="0", DS_ACCELERATOR="cpu")
    dist.init_process_group("fake", rank=rank, world_size=ranks, store=FakeStore())
    accelerator = engine.import_deepspeed().get_accelerator()
    accelerator.device_name = accelerator.current_device_name = accelerator.current_device = lambda *_: "meta"
    accelerator.available_memory = lambda *_: 2**50
    settings = engine.deepspeed_config
    engine.deepspeed_config = lambda *parts: settings(*parts[:-1], "cuda")
    sys.modules["torch.optim.adam"]._device_dtype_check_for_fused = lambda _: None
    torch.autocast = lambda *_, **__: nullcontext()  # which knows no meta device, and is only ever switched off
    F.scaled_dot_product_attention = _attention
    compiler.compiled = memory.as_one_kernel
    compiler.differs = probe.differs = lambda *_: False  # there are no values to compare
    locate = loading.locate
    loading.locate, loading.StateDictAdapter = lambda flag, name, weights: locate(flag, name), Mock()
    loading.load_weights = partial(_skeleton, memory)
    torch.cuda.reset_peak_memory_stats, torch.cuda.max_memory_allocated = memory.reset_peak, lambda: memory.peak
    torch.cuda.memory_allocated = lambda: memory.live
    Learner._check_weights = lambda _: None


def _two_full_packs(config, footprint, world):
    """For each rank, in sequences as long as the plan allows. The second meets the gradient of the first."""
    pack, longest = largest_pack(config), longest_sequence(config)
    rows = -(-pack // longest)
    length = pack // rows
    sizes = {"dry_run_prompt_len": 1, "dry_run_response_len": length - 1, "num_samples": 2}
    sized = config.with_values(**sizes, rollout_batch_size=rows * world.size)
    return made_up_groups(sized, footprint.shape.vocabulary, replace(world, size=1))


def trace(model, gib, *, rehearses=False, activation_factor=1.0, **flags):
    """Plans a run for GPUs of `gib` GiB, then loads it and trains a step. `activation_factor` misleads the plan."""
    with tempfile.TemporaryDirectory() as folder, MetaMemory(gib * GIB) as memory:
        unplanned = asked(pretrain=write_config(folder, model), **flags)
        footprint = replace(cards(model, gib, ranks := unplanned.cluster.gpus), activation_factor=activation_factor)
        config = plan_memory(unplanned, footprint)
        assert not shortfalls(config, footprint), shortfalls(config, footprint)
        assert not config.engine.adam_offload, "it would take real memory of the host"
        _take_the_meta_device_for_a_gpu(memory, ranks, rank=0)
        world = _Alone(0, ranks, META, 1, None, None)
        memory.reset_peak()
        loader = loading.ModelLoader(config.model, getattr(torch, config.dtype_name), META, longest_sequence(config))
        learner = Learner(config.view(LearnerConfig), Models(config.view(LearnerConfig), loader, world), world, 2)
        loading_peak = memory.peak
        if rehearses:
            config = confirm_plan(unplanned, config, footprint, learner, world)
        groups = _two_full_packs(config, footprint, world)
        learner._optimiser = replace(config.optimiser, train_batch_size=sum(len(each.responses) for each in groups))
        learner.rehearse(2, 2)  # creates Adam's state
        memory.reset_peak()
        learner.train(groups, step=1)
        unswapped = config.with_values(swap_optimizer=False, ref_offload=False)  # nothing can leave the meta device
        planned = {
            "generate": sum(footprint.learner(unswapped).while_generating().values()),
            "train": sum(footprint.learner(config).while_training().values()),
        }
        return Trace(planned, loading_peak, memory.peak, memory.live, config)


if __name__ == "__main__":
    name, size, *words = sys.argv[1:]
    found = trace(name, float(size), **dict(word.split("=") for word in words))
    engine_flags, planned = found.config.engine, found.planned["train"]
    print(
        f"{name} {' '.join(words)}: training peaks at {found.training / GIB:.1f} GiB, which is"
        f" {found.training / planned:.2f} of the plan's {planned / GIB:.1f}; loading {found.loading / GIB:.1f};"
        f" idle {found.generating / GIB:.1f}; ZeRO-{engine_flags.zero_stage}, packs of"
        f" {largest_pack(found.config):,}, {found.config.recompute}"
    )

"""A GPU on paper, on which vLLM's own code starts a full-size engine, and accepts or refuses its memory.

The engine, its config, the model, the adapter's places, the cache's blocks and every refusal are vLLM's. Its tensors
live on the meta device, where they are counted. Import this before vllm, in a process of its own.
"""

import os
from types import SimpleNamespace
from unittest.mock import Mock

os.environ.update(TORCH_COMPILE_DISABLE="1", LOCAL_RANK="0", VLLM_LOGGING_LEVEL="ERROR")

import torch
import torch.distributed as dist
import vllm.platforms
from torch.testing._internal.distributed.fake_pg import FakeStore
from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum

from grpocli.config.views import VllmConfig
from grpocli.inference import vllm_sampler


def _always(value):
    return classmethod(lambda *_, **__: value)


class PaperPlatform(Platform):
    """It answers as an H100 does, but for its size."""

    _enum = PlatformEnum.OOT
    device_name, device_type, dispatch_key, dist_backend = "meta", "meta", "CPU", "fake"
    simple_compile_backend = "eager"
    total_memory = free_memory = untraced_memory = 0
    worker = ""

    get_punica_wrapper = _always("vllm.lora.punica_wrapper.punica_cpu.PunicaWrapperCPU")
    get_mla_prefill_backend_cls, num_compute_units = _always(Mock()), _always(132)
    get_device_capability = _always(DeviceCapability(9, 0))
    get_device_name = current_device = _always("meta")
    import_kernels = is_pin_memory_available = _always(False)
    is_sleep_mode_available = is_cumem_allocator_available = _always(True)
    support_hybrid_kv_cache = support_static_graph_mode = opaque_attention_op = _always(True)

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        if attn_selector_config.use_mla:
            return "vllm.v1.attention.backends.mla.triton_mla.TritonMLABackend"
        return "vllm.v1.attention.backends.triton_attn.TritonAttentionBackend"

    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.parallel_config.worker_cls = cls.worker

    @classmethod
    def get_device_total_memory(cls, device_id=0):
        return cls.total_memory


vllm.platforms.current_platform = PaperPlatform()


def start_on_paper(config, size, chat_format, *, total, free, untraced=0, worker="paper_worker.PaperWorker"):
    """Our own sampler, started as on a GPU of `total` bytes. `untraced` is charged for what no trace can show."""
    from vllm.distributed import parallel_state
    from vllm.distributed.device_communicators.shm_broadcast import MessageQueue
    from vllm.model_executor.models import registry

    PaperPlatform.total_memory, PaperPlatform.free_memory = total, free
    PaperPlatform.untraced_memory, PaperPlatform.worker = untraced, worker
    ranks, new_group, locate = config.sampler.num_gpus_per_actor, dist.new_group, vllm_sampler.locate
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    dist.new_group = lambda members=None, **_: new_group(members, backend="fake")
    # These two would ask the other ranks, which do not exist.
    MessageQueue.create_from_process_group = _always(None)
    parallel_state.in_the_same_node_as = lambda *_, **__: [True] * ranks
    registry._run_in_subprocess = lambda inspect: inspect()  # which would import everything again
    vllm_sampler.locate = lambda flag, name, weights=False: locate(flag, name)
    torch.accelerator.empty_cache = torch.accelerator.empty_host_cache = lambda: None
    world = SimpleNamespace(rank=0, size=ranks, device=torch.device("meta"))
    return vllm_sampler.VllmSampler(config.view(VllmConfig), chat_format, size, world)


def worker_of(sampler):
    return sampler.llm.llm_engine.engine_core.engine_core.model_executor.driver_worker.worker

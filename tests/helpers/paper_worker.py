"""vLLM's worker on the paper GPU. It loads and profiles as the real one does, and runs no kernel."""

import math
from types import SimpleNamespace
from unittest.mock import Mock

import torch
from meta_memory import MetaMemory
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.worker.gpu import attn_utils
from vllm.v1.worker.gpu.sample import penalties
from vllm.v1.worker.lora_model_runner_mixin import LoRAModelRunnerMixin
from vllm.v1.worker.utils import request_memory
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

META = torch.device("meta")


class PaperWorker(WorkerBase):
    def init_device(self):
        init_distributed_environment(self.parallel_config.world_size, 0, "env://", 0, "fake")
        ensure_model_parallel_initialized(self.parallel_config.tensor_parallel_size, 1)
        card = {"total_memory": current_platform.total_memory, "free_memory": current_platform.free_memory}
        self.requested = request_memory(SimpleNamespace(**card, device_=META), self.cache_config)
        self.memory = MetaMemory()

    def load_model(self, **_):
        with set_current_vllm_config(self.vllm_config), set_default_torch_dtype(self.model_config.dtype), META:
            self.model = initialize_model(self.vllm_config)
            self.memory.count([*self.model.parameters(), *self.model.buffers()])
            with self.memory:
                self._penalties = self._penalty_table()
                self._transient = self._profile() + self._experts_workspace()
                if self.lora_config:  # after the profile, since an adapter's products need their kernels
                    LoRAModelRunnerMixin().load_lora_model(self.model, self.vllm_config, META)

    def _penalty_table(self):
        penalties.UvaBackedTensor = lambda *_, **__: Mock()  # these are on the host
        sizes = {"max_num_reqs": self.scheduler_config.max_num_seqs, "vocab_size": self.vocab_size}
        return penalties.PenaltiesState(self.vllm_config, SimpleNamespace(**sizes, device=META))

    @torch.inference_mode()
    def _profile(self):
        """The largest batch through the model, then log-probs for the most sequences."""
        tokens, before = self.scheduler_config.max_num_batched_tokens, self.memory.live
        for gate in (each for each in self.model.modules() if type(each).__name__.endswith("AndMul")):
            gate.forward = self.memory.as_one_kernel(gate.forward)
        self.memory.reset_peak()
        ids = torch.zeros(tokens, dtype=torch.long)
        with set_forward_context(None, self.vllm_config, num_tokens=tokens):
            hidden = self.model(ids, ids.expand(3, -1) if self.model_config.uses_mrope else ids)
        self.model.compute_logits(hidden[: self.scheduler_config.max_num_seqs]).float().log_softmax(dim=-1)
        return self.memory.peak - before

    def _experts_workspace(self):
        """The kernel's buffers, by its own formula."""
        layer = next((each for each in self.model.modules() if hasattr(each, "w13_weight")), None)
        if layer is None:
            return 0
        experts, gate_and_up, hidden = layer.w13_weight.shape
        sizes = self.scheduler_config.max_num_batched_tokens, gate_and_up, hidden, layer.top_k, experts, experts
        first, second, _ = TritonExperts.workspace_shapes(TritonExperts, *sizes, None, layer.activation)
        return (math.prod(first) + math.prod(second)) * layer.w13_weight.itemsize

    def determine_available_memory(self):
        return int(self.requested - self.memory.live - self._transient - current_platform.untraced_memory)

    def get_kv_cache_spec(self):
        with set_current_vllm_config(self.vllm_config):
            return attn_utils.get_kv_cache_spec(self.vllm_config)

    def get_kv_cache_layer_configs(self):  # the same question, as vLLM 0.36 asks it
        with set_current_vllm_config(self.vllm_config):
            return attn_utils.get_kv_cache_layer_configs(self.vllm_config)

    def initialize_from_config(self, caches):
        """Here it refuses more sequences than it has recurrent states for."""
        self.compilation_config.resolve_cudagraph_mode_and_sizes(
            AttentionCGSupport.ALWAYS,
            None,
            kv_cache_config=caches,
            max_num_reqs=self.scheduler_config.max_num_seqs,
        )

    def compile_or_warm_up_model(self):
        return CompilationTimes(0, 0)

    def get_supported_tasks(self):
        return ("generate",)

    def get_model(self):
        return self.model

    def _nothing(self, *_, **__):
        pass

    sleep = wake_up = reset_encoder_cache = _nothing

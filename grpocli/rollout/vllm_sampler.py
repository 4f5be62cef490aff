"""A vLLM engine inside this process. Nothing else imports vllm."""

import logging
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from grpocli.cluster.world import World
from grpocli.config.config import Config
from grpocli.errors import RunError, first_line
from grpocli.model.metadata import Vocabulary
from grpocli.model.weights import Weights
from grpocli.records import Completion, Prompt
from grpocli.rollout.sampler import Finished, Sampling

_STEPS_BETWEEN_STOP_CHECKS = 16


def _prepare_environment(world: World) -> None:
    os.environ.update(RANK=str(world.rank), WORLD_SIZE=str(world.size), VLLM_ENABLE_V1_MULTIPROCESSING="0")
    # vLLM insists on an address, though it joins the process group that already exists.
    defaults = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "VLLM_NO_USAGE_STATS": "1"}
    defaults["VLLM_LOGGING_LEVEL"] = "WARNING"
    if world.device.type == "cpu":
        defaults |= {"TORCH_COMPILE_DISABLE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    for name, value in defaults.items():
        os.environ.setdefault(name, value)


def engine_arguments(config: Config, context: int, cache_bytes: float, rank: int) -> dict[str, Any]:
    sampler = config.sampler
    arguments = {
        "model": config.model.pretrain,
        "tokenizer": config.model.tokenizer or config.model.pretrain,
        "dtype": config.dtype_name,
        "distributed_executor_backend": "external_launcher",
        "tensor_parallel_size": sampler.num_gpus_per_actor,
        "seed": (config.optimiser.seed + rank // sampler.num_gpus_per_actor) % 2**32,
        "max_model_len": context,
        "enable_prefix_caching": sampler.enable_prefix_caching,
        "logprobs_mode": "processed_logprobs",  # the default ignores the temperature
        "generation_config": "vllm",  # or the model's own sampling defaults would apply
        "gpu_memory_utilization": sampler.vllm_gpu_ratio,
    }
    if config.cluster.device == "cpu":
        # Splitting a seeded request's prefill makes vLLM rewind its generator, which only CUDA's can do.
        arguments["enable_chunked_prefill"] = False
        return arguments | {"enforce_eager": True, "kv_cache_memory_bytes": int(cache_bytes)}
    return arguments | {"enable_sleep_mode": sampler.vllm_sleep}


class VllmSampler:
    def __init__(self, config: Config, vocabulary: Vocabulary, context: int, cache_bytes: float, world: World) -> None:
        _prepare_environment(world)
        from vllm import LLM

        # Rotary tables are no weights and stay as they are, but each reload would warn that they failed to load.
        reloading = logging.getLogger("vllm.model_executor.model_loader.reload.layerwise")
        reloading.addFilter(lambda record: "RotaryEmbedding: Failed" not in record.getMessage())
        self._config, self._vocabulary, self._context = config.sampler, vocabulary, context
        self._asleep, self._request_numbers = False, count()
        try:
            self.llm = LLM(**engine_arguments(config, context, cache_bytes, world.rank))
        except ValueError as error:
            raise RunError(
                f"vLLM did not start ({first_line(error)})."
                " Check --vllm_gpu_ratio and --max_model_len, or use --sampler torch."
            ) from error

    def wake(self, weights: Weights | None) -> float:
        """The weights wake and load before the KV cache does, which leaves room for gathering them."""
        if self._asleep:
            self.llm.wake_up(tags=["weights"])
        started = time.perf_counter()
        if weights is not None:
            self._load(weights)
        seconds = time.perf_counter() - started
        # A half-awake engine would loop for ever in generate.
        if self._asleep and not self.llm.wake_up(tags=["kv_cache"]):
            raise RunError("vLLM did not wake fully. Run without --vllm_sleep.")
        self._asleep = False
        if not self.llm.reset_prefix_cache():
            raise RunError("vLLM kept a stale prefix cache. Run without --enable_prefix_caching.")
        return seconds

    def _load(self, weights: Weights) -> None:
        # All in one call: each call treats what it is not given as absent, and corrupts the model.
        tensors = weights.tensors()
        self.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": tensors})
        if next(tensors, None) is not None:
            raise RunError("vLLM did not take all of the model's weights. Use --sampler torch for this model.")

    def sleep(self) -> None:
        if self._config.vllm_sleep and not self._asleep:
            # Level 2 discards the weights; level 1 parks them on the CPU for a wake that brings no new ones.
            self.llm.sleep(level=2 if self._config.sync_params_every == 1 else 1)
            self._asleep = True

    def generate(self, prompts: Sequence[Prompt], sampling: Sampling, stop: Callable[[], bool]) -> Iterator[Finished]:
        assert not self._asleep, "wake the sampler first"
        engine, pending = self.llm.llm_engine, {}
        # One request per sample: each has its own seed, and is graded as soon as it ends.
        for index, prompt in enumerate(prompts):
            token_ids = prompt.token_ids.tolist()
            for sample in range(sampling.n):
                pending[request := str(next(self._request_numbers))] = (index, sample)
                engine.add_request(request, {"prompt_token_ids": token_ids}, self._parameters(prompt, sample, sampling))
        for step in count():
            if not engine.has_unfinished_requests():
                return
            if step % _STEPS_BETWEEN_STOP_CHECKS == 0 and self._replica_agrees(stop()):
                engine.abort_request(list(pending))
                return
            for request_output in engine.step():
                if request_output.finished:
                    yield Finished(*pending.pop(request_output.request_id), _completion(request_output.outputs[0]))

    def _parameters(self, prompt: Prompt, sample: int, sampling: Sampling) -> Any:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        return SamplingParams(
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=max(0, sampling.top_k),
            max_tokens=sampling.limit_for(prompt, self._context),
            seed=sampling.seed_for(prompt, sample),
            stop=list(sampling.stop_strings),
            stop_token_ids=sorted(self._vocabulary.stop_ids),
            detokenize=bool(sampling.stop_strings),
            skip_special_tokens=False,
            logprobs=0,
            flat_logprobs=True,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )

    def _replica_agrees(self, stop: bool) -> bool:
        """Tensor-parallel ranks must leave the loop at the same step."""
        if self._config.num_gpus_per_actor == 1:
            return stop
        from vllm.distributed import get_tp_group

        votes = torch.tensor(int(stop))
        dist.all_reduce(votes, group=get_tp_group().cpu_group)
        return bool(votes)


def shut_down_vllm() -> None:
    """Call last: it takes torch's process groups down too."""
    if "vllm" in sys.modules:
        from vllm.distributed import destroy_distributed_environment, destroy_model_parallel

        destroy_model_parallel()
        destroy_distributed_environment()


def _completion(output: Any) -> Completion:
    if output.finish_reason not in ("stop", "length"):
        raise RunError(f"vLLM ended a response with {output.finish_reason!r}. Its log above says why.")
    token_ids, logprobs = np.array(output.token_ids, np.int32), np.array(output.logprobs.logprobs, np.float32)
    return Completion(token_ids, logprobs, truncated=output.finish_reason == "length")

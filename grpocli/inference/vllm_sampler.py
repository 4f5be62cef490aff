"""A vLLM engine inside this process. Nothing else imports vllm."""

import difflib
import inspect
import logging
import multiprocessing.util
import os
import sys
import tempfile
import time
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from grpocli.cluster.world import World
from grpocli.config.memory.vllm import LORA_RANKS, sleep_level
from grpocli.config.values import vllm_arguments
from grpocli.config.views import VllmConfig
from grpocli.errors import RunError, UserError, first_line
from grpocli.inference.sampler import Batch, SamplingParams
from grpocli.inference.vllm_batch import VllmBatch
from grpocli.inference.vllm_inputs import EngineSize, engine_arguments, write_adapter
from grpocli.inference.vllm_pictures import PicturePrompts
from grpocli.inference.vllm_weights import reload_weights
from grpocli.model.source import locate
from grpocli.model.vision.processor import PictureProcessor
from grpocli.model.weights import Weights
from grpocli.prompts.chat_format import ChatFormat
from grpocli.trajectory import Trajectory

log = logging.getLogger(__name__)

_ADAPTER_ID = 1

# Collecting a sleeping engine frees its memory pools twice (vllm 36651), so each stays referenced until it wakes.
_sleeping: set["VllmSampler"] = set()


def _prepare_environment(world: World) -> None:
    os.environ.update(RANK=str(world.rank), WORLD_SIZE=str(world.size), VLLM_ENABLE_V1_MULTIPROCESSING="0")
    # vLLM insists on an address, though it joins the process group that already exists.
    defaults = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "VLLM_NO_USAGE_STATS": "1"}
    defaults["VLLM_LOGGING_LEVEL"] = "WARNING"
    if world.device.type == "cpu":
        defaults |= {"TORCH_COMPILE_DISABLE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    for name, value in defaults.items():
        os.environ.setdefault(name, value)


def check_vllm(config: VllmConfig, world: World) -> None:
    """Refuse what the engine would only fail on after the learner has loaded."""
    replica = config.sampler.num_gpus_per_actor
    if world.device.type == "cuda" and torch.cuda.device_count() < replica:
        raise UserError(
            f"--num_gpus_per_actor {replica} needs each rank to see that many GPUs, and this one sees"
            f" {torch.cuda.device_count()}. Under Slurm, ask for --gpus-per-node in place of --gpus-per-task."
        )
    if given := vllm_arguments(config.sampler.vllm_args):
        _prepare_environment(world)
        from vllm import LLM, EngineArgs

        known = {*inspect.signature(EngineArgs).parameters, *inspect.signature(LLM.__init__).parameters}
        for name in sorted(given.keys() - known):
            close = difflib.get_close_matches(name, known, n=1)
            fix = f"Did you mean {close[0]}?" if close else "Remove it."
            raise UserError(f"--vllm_args: vLLM's engine has no argument {name!r}. {fix}")


def _arguments_for_model(config: VllmConfig, arguments: dict[str, Any]) -> dict[str, Any]:
    """Those that depend on what vLLM can do for this model."""
    from vllm import EngineArgs
    from vllm.model_executor.model_loader.utils import get_model_cls
    from vllm.model_executor.models import supports_lora

    describing = """
        model tokenizer tokenizer_mode config_format seed trust_remote_code dtype hf_overrides model_impl
        language_model_only
    """.split()
    model = EngineArgs(**{name: arguments[name] for name in describing if name in arguments}).create_model_config()
    found: dict[str, Any] = {}
    needs_chunked_prefill = model.is_hybrid and arguments.get("enable_chunked_prefill") is False
    if arguments["enable_prefix_caching"] and (needs_chunked_prefill or not model.is_prefix_caching_supported):
        log.info("Prefix caching is off: vLLM cannot do it for this model on this device.")
        found["enable_prefix_caching"] = False
    rank = config.model.lora_rank
    if rank > LORA_RANKS[-1]:
        _note_merging(f"its ranks end at {LORA_RANKS[-1]}")
    elif rank and model.is_moe:
        _note_merging("this model is a mixture of experts")
    elif rank and not supports_lora(get_model_cls(model)):
        _note_merging("it has no LoRA support for this model")
    elif rank:
        found |= {"enable_lora": True, "max_lora_rank": min(each for each in LORA_RANKS if each >= rank)}
    if not found.get("enable_lora") and sleep_level(config.sampler) == 2 and arguments["load_format"] == "hf":
        found["load_format"] = "dummy"  # the first wake replaces every weight, so reading them would be wasted
    if "enable_extensible_kv_cache" in inspect.signature(EngineArgs).parameters:
        found["enable_extensible_kv_cache"] = False  # it would cap torch's allocator for the learner too
    return found


def _note_merging(reason: str) -> None:
    log.info(f"vLLM gets merged weights, in which half precision rounds small changes away: {reason}.")


def _unused_adapter_layers(model: Any) -> set[str]:
    """vLLM passes over an adapter's layers that it finds no place for."""
    manager = model.lora_manager
    return manager.get_adapter(_ADAPTER_ID).loras.keys() - manager.modules.keys()


def _keep_cpu_replicas_on_gloo() -> None:
    """vLLM's shared memory would have one name in every job on the machine, and outlive this one."""
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

    CpuCommunicator._all_group_ranks_share_shm_group_name = lambda _: False


def _use_threads(threads: int) -> None:
    if threads != torch.get_num_threads():  # on a CPU they are the same, and vLLM warns of any call
        torch.set_num_threads(threads)


def _use_stream(stream: Any) -> None:
    """vLLM makes a stream of its own the current one, but DeepSpeed's overflow check orders only the default one."""
    if stream is not None:
        torch.cuda.synchronize()
        torch.cuda.set_stream(stream)


class VllmSampler:
    """A vLLM engine on this rank's device, which gets the learner's weights each time that it wakes."""

    def __init__(
        self,
        config: VllmConfig,
        chat_format: ChatFormat,
        size: EngineSize,
        world: World,
        pictures: PictureProcessor | None = None,
    ) -> None:
        _prepare_environment(world)
        from vllm import LLM

        if world.device.type == "cpu":
            _keep_cpu_replicas_on_gloo()
        self._config, self._chat_format = config.sampler, chat_format
        self._sleep_level = sleep_level(config.sampler)
        self._request_numbers = count()
        self._learner_threads = torch.get_num_threads()
        arguments = engine_arguments(config, size, world.rank)
        arguments["model"] = str(locate("pretrain", arguments["model"], weights=True).folder)
        arguments["tokenizer"] = str(locate("tokenizer", arguments["tokenizer"]).tokenizer_folder)
        pictures = pictures if size.pictures else None
        if pictures:  # It measures its memory on the largest picture that these allow.
            arguments.setdefault("mm_processor_kwargs", pictures.family.options(pictures.highest_resolution))
        try:
            arguments |= _arguments_for_model(config, arguments)
            self.llm = LLM(**arguments)
        except ValueError as error:
            raise RunError(
                f"vLLM did not start ({' '.join(str(error).split())[:400]})."
                " Check --vllm_gpu_ratio, --max_model_len and --vllm_args, or use --sampler torch."
            ) from error
        self._picture_prompts = PicturePrompts(self.llm.renderer, pictures) if pictures else None
        self._engine_stream = torch.cuda.current_stream() if world.device.type == "cuda" else None
        self._engine_threads = torch.get_num_threads()
        self._serves_adapter = arguments.get("enable_lora", False)
        self._holds_base = True  # the frozen weights under an adapter, which it has just read itself
        self._adapter: Any = None
        if not self._serves_adapter:
            self.sleep()  # so that the first weights, too, load while the cache's room is free

    def wake(self, weights: Weights | None) -> float:
        """The weights wake and load before the KV cache does, which leaves room for gathering them."""
        _use_threads(self._engine_threads)
        _use_stream(self._engine_stream)
        was_asleep = self in _sleeping
        if was_asleep:
            self.llm.wake_up(tags=["weights"])
        started = time.perf_counter()
        if weights is not None:
            self._load(weights)
        seconds = time.perf_counter() - started
        # A half-awake engine would loop for ever in generate.
        if was_asleep and not self.llm.wake_up(tags=["kv_cache"]):
            raise RunError("vLLM did not wake fully. Run without --vllm_sleep.")
        _sleeping.discard(self)
        if not self.llm.reset_prefix_cache():
            raise RunError("vLLM kept a stale prefix cache. Run with --no-enable_prefix_caching.")
        if self._picture_prompts:  # Loading weights has emptied it, and the scheduler has to know.
            self.llm.llm_engine.reset_encoder_cache()
        return seconds

    def _load(self, weights: Weights) -> None:
        if self._serves_adapter and weights.adapted:  # --eval_only makes no new one
            if not self._holds_base:
                self._reload(weights, merged=False)
                self._holds_base = True
            try:
                self._load_adapter(weights)
                return
            except ValueError as error:
                _note_merging(f"it cannot serve this adapter ({first_line(error)})")
                self._serves_adapter, self._adapter = False, None
        self._reload(weights, merged=True)

    def _reload(self, weights: Weights, *, merged: bool) -> None:
        reload_weights(self.llm, weights.checkpoint_tensors(merged=merged))

    def _load_adapter(self, weights: Weights) -> None:
        from vllm.lora.request import LoRARequest

        with tempfile.TemporaryDirectory() as folder:  # vLLM reads adapters only from files, and then keeps them
            write_adapter(Path(folder), weights)
            self._adapter = LoRARequest("policy", _ADAPTER_ID, folder)
            self.llm.llm_engine.remove_lora(_ADAPTER_ID)
            self.llm.llm_engine.add_lora(self._adapter)
        if unused := self.llm.apply_model(_unused_adapter_layers)[0]:
            raise ValueError(f"it would ignore {min(unused)}")

    def sleep(self) -> None:
        if self._config.vllm_sleep and self not in _sleeping:
            self.llm.sleep(level=self._sleep_level)
            self._holds_base &= self._sleep_level == 1
            _sleeping.add(self)
        _use_threads(self._learner_threads)
        _use_stream(self._engine_stream and torch.cuda.default_stream())

    def open_batch(self, sampling: SamplingParams, slots: int | None = None) -> Batch:
        assert self not in _sleeping, "wake the sampler first"
        stops = sampling.stops_of(self._chat_format)
        request = partial(self._request, sampling, stops)
        return VllmBatch(self.llm.llm_engine, request, self._replica_agrees, sampling.policy_version, stops)

    def _request(self, sampling: SamplingParams, stops: ChatFormat, trajectory: Trajectory) -> str:
        """One request for each trajectory, so that it has its own seed and is graded as soon as it ends."""
        import vllm
        from vllm.inputs import tokens_input

        parameters = vllm.SamplingParams(
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=max(0, sampling.top_k),
            max_tokens=trajectory.turn_limit - trajectory.sampled,
            seed=sampling.seed_for(trajectory),
            stop_token_ids=sorted(stops.stop_ids),
            ignore_eos=True,  # the ids above are all that may end a response
            detokenize=False,
            logprobs=0,
        )
        if self._picture_prompts and trajectory.prompt.pictures:
            context = self._picture_prompts.engine_input(trajectory)
        else:
            context = tokens_input(trajectory.context.tolist())
        name = str(next(self._request_numbers))
        return self.llm.llm_engine.add_request(name, context, parameters, lora_request=self._adapter)

    def _replica_agrees(self, stop: bool) -> bool:
        """Tensor-parallel ranks must leave the loop at the same step."""
        if self._config.num_gpus_per_actor == 1:
            return stop
        from vllm.distributed import get_tp_group

        votes = torch.tensor(int(stop))
        dist.all_reduce(votes, group=get_tp_group().cpu_group)
        return bool(votes)


def exit_if_vllm_sleeps(status: int) -> None:
    """End the process without Python's teardown, where an abort would replace `status` and stop a requeue."""
    if _sleeping:
        multiprocessing.util._run_finalizers()  # type: ignore[attr-defined]  # or its semaphores are reported as leaked
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


def shut_down_vllm() -> None:
    """Call last: it takes torch's process groups down too."""
    if "vllm" in sys.modules:
        from vllm.distributed import destroy_distributed_environment, destroy_model_parallel

        destroy_model_parallel()
        destroy_distributed_environment()

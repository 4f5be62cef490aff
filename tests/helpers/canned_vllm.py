"""vLLM's real engine on the paper GPU, scheduling ahead as on a real one, around a model that makes its tokens up.

python tests/helpers/canned_vllm.py   times the host's work for each decoding step
"""

import paper_gpu  # isort: skip

import tempfile
import time
import zlib
from dataclasses import replace

import numpy as np
import torch
from paper_worker import PaperWorker
from planned import asked
from published import write_config
from tiny import make_prompt, make_tokenizer
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.reload.inplace import reload_weights
from vllm.v1.outputs import LogprobsLists, ModelRunnerOutput
from vllm.v1.worker.lora_model_runner_mixin import LoRAModelRunnerMixin

from grpocli.config.memory.sizes import GIB
from grpocli.config.memory.vllm import EngineLimits
from grpocli.inference.sampler import SamplingParams
from grpocli.inference.vllm_inputs import EngineSize
from grpocli.prompts.chat_format import ChatFormat
from grpocli.trajectory import Trajectory


def next_token(prompt_start, position, vocabulary):
    """With its log-prob. It depends on nothing that a pause or a preemption could change."""
    code = zlib.crc32(f"{prompt_start} {position}".encode())
    return code % vocabulary, -(code % 64) / 8


class CannedWorker(PaperWorker):
    cache_bytes = preemptions = 0
    seconds = 0.0  # of making tokens up, which is no work of vLLM's or ours

    def determine_available_memory(self):
        self._prompt_starts = {}
        return self.cache_bytes

    def execute_model(self, scheduled):
        started, cached = time.process_time(), scheduled.scheduled_cached_reqs
        self.preemptions += len(scheduled.preempted_req_ids or ())
        computed = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        for new in scheduled.scheduled_new_reqs:
            self._prompt_starts[new.req_id] = tuple(new.prompt_token_ids[:3])
            computed[new.req_id] = new.num_computed_tokens
        names, vocabulary = list(scheduled.num_scheduled_tokens), self.vocab_size
        drawn = [
            next_token(self._prompt_starts[name], computed[name] + count, vocabulary)
            for name, count in scheduled.num_scheduled_tokens.items()
        ]
        tokens, logprobs = (np.array([[each[part]] for each in drawn]) for part in (0, 1))
        figures = LogprobsLists(tokens, logprobs, np.ones(len(names), int))
        parts = {"req_ids": names, "sampled_token_ids": tokens.tolist(), "logprobs": figures}
        if "req_id_to_index" in ModelRunnerOutput.__dataclass_fields__:  # until vLLM 0.36
            parts["req_id_to_index"] = {name: at for at, name in enumerate(names)}
        self._output = ModelRunnerOutput(**parts)
        self.seconds += time.process_time() - started
        return self._output

    def sample_tokens(self, grammar_output):
        return self._output


class LoadingWorker(CannedWorker, LoRAModelRunnerMixin):
    """It holds real weights on the host, which vLLM's own code loads and reloads."""

    def load_model(self, **_):
        self.load_config.device = self.device_config.device = "cpu"
        with set_current_vllm_config(self.vllm_config):
            self.model = get_model(vllm_config=self.vllm_config)
            if self.lora_config:
                self.load_lora_model(self.model, self.vllm_config, torch.device("cpu"))

    def reload_weights(self, weights_iterator):
        with set_current_vllm_config(self.vllm_config):
            reload_weights(self.vllm_config, self.model, weights_iterator, None, True)

    add_lora, remove_lora = LoRAModelRunnerMixin.add_lora, LoRAModelRunnerMixin.remove_lora


def canned_sampler(model, cache_bytes, context, worker=CannedWorker, **flags):
    """One for each process. Its `_chat_format` may be replaced between batches."""
    CannedWorker.cache_bytes = cache_bytes
    config = asked(pretrain=model, gpus=1, vllm_gpu_ratio=0.5, vllm_sleep=True, **flags)
    size, chat_format = EngineSize(context, 0, EngineLimits(256, 8192)), ChatFormat(make_tokenizer(), frozenset())
    card = {"total": 80 * GIB, "free": 80 * GIB}
    sampler = paper_gpu.start_on_paper(config, size, chat_format, **card, worker=f"{__name__}.{worker.__name__}")
    sampler.wake(None)
    assert sampler.llm.llm_engine.engine_core.engine_core.batch_queue is not None
    return sampler


def trajectories(count, limit):
    prompts = [np.array([4 + key % 20, 4 + key // 20, 5], np.int32) for key in range(count)]
    return [Trajectory(make_prompt(key, ids), turn_limit=limit) for key, ids in enumerate(prompts)]


def host_milliseconds(sampler, batch, requests=128, steps=200):
    """For each decoding step."""
    worker = paper_gpu.worker_of(sampler)
    batch.add(trajectories(requests, steps))
    started = time.process_time() - worker.seconds
    list(batch.advance(lambda: False))
    elapsed = time.process_time() - worker.seconds - started
    batch.close()
    return 1000 * elapsed / steps


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        make_tokenizer().save_pretrained(folder)
        timed = canned_sampler(write_config(folder, "Qwen2.5-1.5B"), 20 * GIB, 4096)
    for stop_strings in ((), ("</answer>",)):
        timed._chat_format = replace(timed._chat_format, stop_strings=stop_strings)
        best = min(host_milliseconds(timed, timed.open_batch(SamplingParams(1, 200))) for _ in range(7))
        print(f"{best:.2f} ms a step with the stop strings {stop_strings}")

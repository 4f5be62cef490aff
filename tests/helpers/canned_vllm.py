"""vLLM's real scheduler and output processor, scheduling ahead as on a GPU, around a model that makes its tokens up.

python tests/helpers/canned_vllm.py MODEL   times the host's work for each decoding step
"""

import os
import sys
import time
import zlib
from concurrent.futures import Future

import numpy as np
from vllm.v1.executor.uniproc_executor import ExecutorWithExternalLauncher
from vllm.v1.outputs import LogprobsLists, ModelRunnerOutput

from grpocli.cluster.placement import Placement
from grpocli.cluster.world import join
from grpocli.config.hardware import settle
from grpocli.config.resolve import resolve
from grpocli.inference import vllm_sampler
from grpocli.inference.sampler import SamplingParams
from grpocli.model.tokenizer import load_tokenizer
from grpocli.prompts.chat_format import ChatFormat
from grpocli.records import Prompt
from grpocli.trajectory import Trajectory


def next_token(prompt_start, position, vocabulary):
    """With its log-prob. It depends on nothing that a pause or a preemption could change."""
    code = zlib.crc32(f"{prompt_start} {position}".encode())
    return code % vocabulary, -(code % 64) / 8


class CannedExecutor(ExecutorWithExternalLauncher):
    """A real worker answers at start-up, and is never asked to run a batch."""

    preemptions = 0

    def _init_executor(self):
        super()._init_executor()
        self.vllm_config.scheduler_config.async_scheduling = True  # the CPU platform has just turned it off
        self._requests, self._vocabulary = {}, self.model_config.get_vocab_size()

    def execute_model(self, scheduled, non_block=False):
        type(self).preemptions += len(scheduled.preempted_req_ids or ())
        computed = dict(
            zip(
                scheduled.scheduled_cached_reqs.req_ids,
                scheduled.scheduled_cached_reqs.num_computed_tokens,
                strict=True,
            )
        )
        for new in scheduled.scheduled_new_reqs:
            self._requests[new.req_id] = tuple(new.prompt_token_ids[:3])
            computed[new.req_id] = new.num_computed_tokens
        names = list(scheduled.num_scheduled_tokens)
        drawn = [
            next_token(self._requests[name], computed[name] + count, self._vocabulary)
            for name, count in scheduled.num_scheduled_tokens.items()
        ]
        tokens, logprobs = (np.array([[each[part]] for each in drawn]) for part in (0, 1))
        figures = LogprobsLists(tokens, logprobs, np.ones(len(names), int))
        self._output = ModelRunnerOutput(names, {name: at for at, name in enumerate(names)}, tokens.tolist(), figures)
        return self.sample_tokens(None)

    def sample_tokens(self, grammar_output, non_block=False):
        (future := Future()).set_result(self._output)
        return future


def canned_sampler(model, cache_bytes, context):
    """One for each process. Its `_chat_format` may be replaced between batches."""
    os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "0"
    stock = vllm_sampler.engine_arguments
    changes = {"distributed_executor_backend": CannedExecutor, "max_num_seqs": 1024}
    vllm_sampler.engine_arguments = lambda *parts: stock(*parts) | changes
    config = settle(resolve({"pretrain": model, "prompt_data": "unused", "sampler": "vllm"}), "cpu", 1)
    chat_format = ChatFormat(load_tokenizer("pretrain", model), frozenset())
    sampler = vllm_sampler.VllmSampler(config, chat_format, context, cache_bytes, join(Placement(), "cpu"))
    assert sampler.llm.llm_engine.engine_core.engine_core.batch_queue is not None
    return sampler


def trajectories(count, limit):
    prompts = [Prompt(key, "", "", np.array([4 + key % 20, 4 + key // 20, 5], np.int32), ()) for key in range(count)]
    return [Trajectory(prompt, turn_limit=limit) for prompt in prompts]


def time_the_host(model, requests=128, steps=100):
    sampler = canned_sampler(model, 2**31, 512)
    tokenizer = sampler._chat_format.tokenizer
    for stops in ((), ("</answer>",)) * 4:
        sampler._chat_format = chat_format = ChatFormat(tokenizer, frozenset(), stops)
        assert chat_format.may_end_stop_string is not None  # a run works this out once
        batch = sampler.open_batch(SamplingParams(1, steps))
        batch.add(trajectories(requests, steps))
        started = time.process_time()
        list(batch.advance(bool))
        print(f"{1000 * (time.process_time() - started) / steps:.2f} ms a step with the stop strings {stops}")


if __name__ == "__main__":
    time_the_host(sys.argv[1])

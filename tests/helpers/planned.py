"""Runs of published models, as they would be planned for GPUs that are not at hand."""

import tempfile
from functools import cache

from published import write_config

from grpocli.config.hardware import settle
from grpocli.config.memory.footprint import Footprint
from grpocli.config.memory.sizes import GIB
from grpocli.config.resolve import resolve
from grpocli.startup.memory import shape_of

GPU_RUN = {"pretrain": "unused", "prompt_data": "unused", "print_plan": True, "sampler": "vllm", "preset": "drgrpo"}
GPU_RUN |= {"gpus": 8, "generate_max_length": 4096}


def asked(**flags):
    """The config before it is planned."""
    config = resolve(GPU_RUN | flags)
    return settle(config, "cuda", config.cluster.gpus * config.cluster.num_groups)


@cache
def shape(model):
    with tempfile.TemporaryDirectory() as folder:
        return shape_of("pretrain", write_config(folder, model), trusted=False)


def cards(model, gib=80, gpus=8):
    return Footprint(shape(model), gpus, gib * GIB)

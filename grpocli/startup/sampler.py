"""Start the sampler that the flags choose, at the size that the memory plan gives it."""

from dataclasses import replace

import torch

from grpocli.cluster.world import World
from grpocli.config.config import Config
from grpocli.config.memory.footprint import Footprint, cache_bytes, uses_vllm_on_gpu
from grpocli.config.views import VllmConfig
from grpocli.inference.sampler import Sampler
from grpocli.inference.torch_sampler import TorchSampler
from grpocli.inference.vllm_inputs import EngineSize
from grpocli.inference.vllm_sampler import VllmSampler
from grpocli.model.decoder import Policy
from grpocli.model.loading import ModelLoader
from grpocli.model.vision.processor import PictureProcessor
from grpocli.prompts.chat_format import ChatFormat


def start_sampler(
    config: Config,
    footprint: Footprint,
    stops: ChatFormat,
    loader: ModelLoader,
    pictures: PictureProcessor,
    world: World,
) -> Sampler:
    if config.sampler.sampler == "vllm":
        return VllmSampler(config.view(VllmConfig), stops, engine_size(config, footprint), world, pictures)
    sharded = config.engine.zero_stage == 3 and not config.mode.eval_only
    loader = replace(loader, make_tower=None)  # the learner's serves the replica too
    replica = loader.frozen(config.model.pretrain, "sampler's model", with_lora=True) if sharded else None
    return TorchSampler(stops, cache_bytes(config), replica, graphs=bool(config.model.compile))


def engine_size(config: Config, footprint: Footprint) -> EngineSize:
    return EngineSize(
        footprint.longest_sample(config), cache_bytes(config), footprint.vllm(config).limits, footprint.pictures
    )


def model_to_evaluate(config: Config, loader: ModelLoader) -> Policy:
    """vLLM only reads this copy's weights, so beside it the copy stays on the host."""
    if uses_vllm_on_gpu(config):
        loader = replace(loader, config=replace(loader.config, compile=False), device=torch.device("cpu"))
    return loader.frozen(config.model.pretrain, "model")

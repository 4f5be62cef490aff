"""Start the sampler that the flags choose, at the size that the memory plan gives it."""

from grpocli.cluster.world import World
from grpocli.config.config import Config
from grpocli.config.memory import Footprint, cache_bytes
from grpocli.config.views import VllmConfig
from grpocli.inference.sampler import Sampler
from grpocli.inference.torch_sampler import TorchSampler
from grpocli.inference.vllm_sampler import VllmSampler
from grpocli.model.loading import ModelLoader
from grpocli.prompts.chat_format import ChatFormat


def start_sampler(
    config: Config, footprint: Footprint, stops: ChatFormat, loader: ModelLoader, world: World
) -> Sampler:
    cache = cache_bytes(config)
    if config.sampler.sampler == "vllm":
        return VllmSampler(config.view(VllmConfig), stops, footprint.context, cache, world)
    sharded = config.engine.zero_stage == 3 and not config.mode.eval_only
    replica = loader.frozen(config.model.pretrain, "sampler's model", with_lora=True) if sharded else None
    return TorchSampler(stops, cache, replica, graphs=bool(config.model.compile))

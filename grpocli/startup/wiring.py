"""Build the parts of a run as the flags describe them."""

from collections.abc import Callable
from contextlib import nullcontext

import torch

from grpocli.cluster.world import World
from grpocli.config.config import Config
from grpocli.config.memory import cache_bytes
from grpocli.config.values import source_shares, unescape
from grpocli.config.views import LearnerConfig, ModelsConfig, VllmConfig
from grpocli.learner.learner import Learner
from grpocli.learner.models import Models
from grpocli.model.loading import ModelLoader
from grpocli.model.reward_model import RewardModel
from grpocli.model.weights import Weights
from grpocli.prompts.history import History
from grpocli.prompts.problems import Problems
from grpocli.prompts.stream import PromptStream
from grpocli.reward.process import ProcessScorer, names_a_model
from grpocli.rollout.decoding.sampler import TorchSampler
from grpocli.rollout.generation import Replicas, ResponseGenerator
from grpocli.rollout.labels import Labeller
from grpocli.rollout.sampler import Sampler, Sampling
from grpocli.rollout.scheduler import Scheduler
from grpocli.rollout.vllm_sampler import VllmSampler
from grpocli.startup.inputs import Inputs


def model_loader(config: Config, inputs: Inputs, world: World) -> ModelLoader:
    return ModelLoader(config.model, getattr(torch, config.dtype_name), world.device, inputs.context)


def build_learner(config: Config, inputs: Inputs, world: World) -> Learner:
    models = Models(config.view(ModelsConfig), model_loader(config, inputs, world), world)
    return Learner(config.view(LearnerConfig), models, world, inputs.total_steps)


def untrained_weights(config: Config, inputs: Inputs, world: World) -> Weights:
    return Weights(model_loader(config, inputs, world).frozen(config.model.pretrain, "model"), lambda _: nullcontext())


def build_generator(config: Config, inputs: Inputs, world: World, stop: Callable[[], bool]) -> ResponseGenerator:
    reward, source = config.reward, inputs.step_source
    if reward.process_reward and names_a_model(reward.process_reward) and not config.mode.eval_only:
        dtype = getattr(torch, config.dtype_name)
        source = RewardModel(
            reward.process_reward,
            unescape(reward.process_separator),
            dtype,
            world.device,
            config.model.trust_remote_code,
        )
    process_scorer = ProcessScorer(source, reward.process_separator, inputs.chat_format.decode) if source else None
    sampler = _build_sampler(config, inputs, world)
    return ResponseGenerator(
        sampler, inputs.scorer, process_scorer, inputs.chat_format, world, config.sampler.num_gpus_per_actor, stop
    )


def _build_sampler(config: Config, inputs: Inputs, world: World) -> Sampler:
    capacity = torch.cuda.get_device_properties(world.device).total_memory if world.device.type == "cuda" else 0
    cache = cache_bytes(config, capacity)
    if config.sampler.sampler == "vllm":
        return VllmSampler(config.view(VllmConfig), inputs.chat_format, inputs.context, cache, world)
    sharded = config.engine.zero_stage == 3 and not config.mode.eval_only
    loader = model_loader(config, inputs, world)
    replica = loader.frozen(config.model.pretrain, "sampler's model", with_lora=True) if sharded else None
    return TorchSampler(inputs.chat_format, inputs.context, cache, replica, graphs=bool(config.model.compile))


def build_scheduler(config: Config, problems: Problems, labeller: Labeller, world: World) -> Scheduler:
    stream = PromptStream(problems, config.optimiser.seed, source_shares(config.data))
    history = History(config.rollout, distinct_problems=len(set(problems.ids)))
    return Scheduler(config.rollout, stream, history, labeller, Replicas(world, config.sampler.num_gpus_per_actor))


def training_sampling(config: Config, inputs: Inputs, step: int, weights_step: int | None = None) -> Sampling:
    """For step `step`, from the weights of the step before unless the sampler lags."""
    flags = config.rollout
    return Sampling(
        n=flags.num_samples,
        max_tokens=flags.generate_max_length,
        temperature=flags.temperature,
        top_p=flags.top_p,
        top_k=flags.top_k,
        stop_strings=inputs.chat_format.stop_strings,
        seed=(config.optimiser.seed, step, 0),
        weights_step=step - 1 if weights_step is None else weights_step,
        renormalised=flags.renormalise,
        thinking_budget=flags.thinking_budget,
        closing_ids=inputs.closing_ids,
    )


def dry_sampling(config: Config) -> Sampling:
    flags, length = config.rollout, config.mode.dry_run_response_len
    return Sampling(flags.num_samples, length, flags.temperature, flags.top_p, flags.top_k, to_the_limit=True)


def evaluation_sampling(config: Config, inputs: Inputs, step: int) -> Sampling:
    flags = config.evaluation
    return Sampling(
        n=flags.eval_n,
        max_tokens=flags.eval_generate_max_length or inputs.context,
        temperature=flags.eval_temperature,
        top_p=flags.eval_top_p,
        top_k=flags.eval_top_k,
        stop_strings=inputs.chat_format.stop_strings,
        seed=(config.optimiser.seed, step, 1),
        weights_step=step,
        thinking_budget=config.rollout.thinking_budget,
        closing_ids=inputs.closing_ids,
    )


def group_labeller(config: Config, inputs: Inputs) -> Labeller:
    process_weight = config.objective.process_reward_weight if config.reward.process_reward else None
    counts_outcomes = config.objective.outcome_weight > 0 or not config.reward.process_reward
    return Labeller(inputs.scorer.highest_outcome, process_weight, counts_outcomes)

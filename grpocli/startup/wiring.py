"""Build the parts of a run as the flags describe them."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import torch

from grpocli.cluster.replicas import Replicas
from grpocli.cluster.world import World
from grpocli.config.config import Config
from grpocli.config.memory.footprint import Footprint
from grpocli.config.memory.sizes import cached_picture_tokens
from grpocli.config.values import source_shares, unescape
from grpocli.config.views import LearnerConfig
from grpocli.inference.sampler import Sampler, SamplingParams
from grpocli.learner.learner import Learner
from grpocli.learner.models import Models
from grpocli.model.loading import ModelLoader
from grpocli.model.reward_model import RewardModel
from grpocli.model.vision.tower import Tower
from grpocli.model.weights import Weights
from grpocli.prompts.history import History
from grpocli.prompts.stream import Pool, PromptStream
from grpocli.reward.pending import TrainerState
from grpocli.reward.process import ProcessScorer, names_a_model
from grpocli.reward.scorer import Scorer
from grpocli.rollout.dry_run import MadeUpProblems
from grpocli.rollout.labels import Labeller
from grpocli.rollout.scheduler import Scheduler
from grpocli.solutions.hints import Hints
from grpocli.startup.inputs import Inputs
from grpocli.startup.sampler import model_to_evaluate, start_sampler
from grpocli.tools.transcript import transcribe


def model_loader(config: Config, inputs: Inputs, world: World) -> ModelLoader:
    loader = ModelLoader(config.model, getattr(torch, config.dtype_name), world.device, inputs.context)
    cached = cached_picture_tokens(config, world.size)
    make_tower = partial(Tower, processor=inputs.pictures, cached_tokens=cached, beat=world.heartbeat.beat)
    return replace(loader, make_tower=make_tower) if inputs.picture_sizes else loader


def build_learner(config: Config, inputs: Inputs, world: World) -> Learner:
    models = Models(config.view(LearnerConfig), model_loader(config, inputs, world), world)
    return Learner(config.view(LearnerConfig), models, world, inputs.total_steps)


def untrained_weights(config: Config, inputs: Inputs, world: World) -> Weights:
    return Weights(model_to_evaluate(config, model_loader(config, inputs, world)), lambda _: nullcontext())


def build_scorer(config: Config, inputs: Inputs, world: World) -> Scorer:
    return Scorer(
        config.reward,
        inputs.rewards,
        length_limit=config.rollout.generate_max_length,
        workers=inputs.grader_workers,
        decode=inputs.chat_format.decode,
        thinking_ends=inputs.chat_format.thinking.ends,
        transcribe=partial(transcribe, inputs.partners.turn_format.reader) if inputs.partners else None,
        run_python=inputs.sandbox.run_python if inputs.sandbox else None,
        process_scorer=_process_scorer(config, inputs, world),
        trainer_state=TrainerState(max_steps=max(1, inputs.total_steps), num_train_epochs=config.data.num_prompt_epoch),
    )


def _process_scorer(config: Config, inputs: Inputs, world: World) -> ProcessScorer | None:
    reward, source = config.reward, inputs.step_source
    if reward.process_reward and names_a_model(reward.process_reward) and not config.mode.eval_only:
        separator, dtype = unescape(reward.process_separator), getattr(torch, config.dtype_name)
        source = RewardModel(reward.process_reward, separator, dtype, world.device, config.model.trust_remote_code)
    return ProcessScorer(source, reward.process_separator, inputs.chat_format.decode) if source else None


def build_sampler(config: Config, inputs: Inputs, footprint: Footprint, world: World) -> Sampler:
    stops = inputs.chat_format
    if inputs.partners:
        stops = replace(stops, stop_strings=stops.stop_strings + inputs.partners.turn_format.reader.pauses)
    return start_sampler(config, footprint, stops, model_loader(config, inputs, world), inputs.pictures, world)


def build_scheduler(config: Config, inputs: Inputs, labeller: Labeller, world: World) -> Scheduler:
    problems: Pool = inputs.problems or MadeUpProblems(config, inputs.vocabulary_size)
    stream = PromptStream(problems, config.optimiser.seed, source_shares(config.data))
    history = History(config.rollout, distinct_problems=len(set(problems.ids)))
    replicas = Replicas(world, config.sampler.num_gpus_per_actor)
    hints = Hints(inputs.hint_cutter, inputs.problems, stream) if inputs.hint_cutter and inputs.problems else None
    in_flight = config.responses_in_flight(replicas.count)
    return Scheduler(config.rollout, stream, history, labeller, replicas, in_flight, hints)


def training_sampling(config: Config, step: int, policy_version: int) -> SamplingParams:
    flags = config.rollout
    sizes, seed = (flags.num_samples, flags.generate_max_length), (config.optimiser.seed, step, 0)
    return SamplingParams(*sizes, flags.temperature, flags.top_p, flags.top_k, seed, policy_version, flags.renormalise)


def evaluation_sampling(config: Config, inputs: Inputs, step: int) -> SamplingParams:
    flags = config.evaluation
    sizes, seed = (flags.eval_n, flags.eval_generate_max_length or inputs.context), (config.optimiser.seed, step, 1)
    return SamplingParams(*sizes, flags.eval_temperature, flags.eval_top_p, flags.eval_top_k, seed, step)


def group_labeller(config: Config) -> Labeller:
    process_weight = config.objective.process_reward_weight if config.reward.process_reward else None
    counts_outcomes = config.objective.outcome_weight > 0 or not config.reward.process_reward
    return Labeller(process_weight, counts_outcomes)

"""Read and check everything that a run needs but the weights, so that bad input fails in seconds.

Nothing here changes afterwards. The scorer and the environment are built from it once the models have loaded.
"""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from grpocli.cluster.world import World
from grpocli.config.config import Config
from grpocli.config.memory.sizes import PictureSizes
from grpocli.config.sections import ModeConfig, RewardConfig
from grpocli.errors import UserError
from grpocli.model.reward_model import check_reward_model
from grpocli.model.source import locate
from grpocli.model.tokenizer import load_tokenizer
from grpocli.model.vision.processor import PictureProcessor
from grpocli.objective.plugins import enter_plugins
from grpocli.prompts.arrow import HubDatasets
from grpocli.prompts.chat_format import ChatFormat, read_chat_format
from grpocli.prompts.encoder import PromptEncoder
from grpocli.prompts.loading import DataLoader
from grpocli.prompts.problems import Problems
from grpocli.prompts.tasks import TaskResolver
from grpocli.reward.process import PluginSource, StepSource, arithmetic_source, function_source, names_a_model
from grpocli.reward.rewards import Rewards, reward_names
from grpocli.rollout.dry_run import DRY_RUN_STEPS
from grpocli.sandbox.capacity import Host
from grpocli.sandbox.python import PythonSandbox
from grpocli.solutions.demonstrations import Demonstrations
from grpocli.solutions.hints import HintCutter
from grpocli.startup.data import Data, evaluation_limit, read_data
from grpocli.startup.environment import single_turn, start_sandbox
from grpocli.startup.models import check_models, check_teachers_tokenizer
from grpocli.startup.pictures import check_pictures
from grpocli.startup.prompt_checks import check_prompts
from grpocli.startup.reward_checks import check_named_sources, check_rewards
from grpocli.startup.solutions import checked_hint_cutter
from grpocli.tools.partners import Partners, load_partners


@dataclass(frozen=True)
class Inputs:
    """All that start-up has read and checked."""

    config: Config  # with the values that were worked out from the model and the data
    chat_format: ChatFormat
    encoder: PromptEncoder
    vocabulary_size: int
    data: Data
    picture_sizes: PictureSizes | None  # None where the data has no picture
    rewards: Rewards
    partners: Partners | None
    sandbox: PythonSandbox | None  # None unless a tool or a reward runs the model's code
    hint_cutter: HintCutter | None  # under --hints
    demonstrations: Demonstrations | None  # under --preset sft
    step_source: StepSource | None  # None also for a reward model, which loads with the others
    grader_workers: int
    context: int  # the longest sequence that this run can meet
    total_steps: int
    objective_sources: dict[str, bytes]  # the text of its plug-ins, by flag

    @property
    def problems(self) -> Problems | None:
        """Those to train on."""
        return self.data.problems

    @property
    def pictures(self) -> PictureProcessor:
        return self.encoder.pictures

    def close(self) -> None:
        if self.partners:
            self.partners.close()
        if self.sandbox:
            self.sandbox.close()


def load_inputs(config: Config, grader_workers: int, world: World | None = None) -> Inputs:
    """Given a `world`, a collective."""
    is_made_up = config.mode.dry_run
    if is_made_up:  # nothing answers or interrupts a made-up response
        config = config.with_values(tool=(), env=None, thinking_budget=None)
    objective_sources = {} if config.mode.eval_only else enter_plugins(config.objective, reward_names(config.reward))
    step_source = _step_source(config.reward, config.model.trust_remote_code)
    model_config, context = check_models(config)
    vocabulary_size = model_config.get_text_config().vocab_size
    config = config.with_pins(date=config.pins.date or (world.on_main(_now) if world else _now()))
    chat_format = read_chat_format(config, model_config, _load_tokenizer(config, vocabulary_size))
    capacity = Host.measure(world.ranks_on_this_node() if world else 1).capacity()
    if partners := load_partners(config, chat_format, capacity):
        chat_format = partners.turn_format.chat_format
    max_inserted = single_turn(config, chat_format).max_inserted
    context -= max_inserted

    rewards = Rewards(config.reward, has_teacher=bool(config.objective.teacher))
    step_plugins = [step_source.plugin] if isinstance(step_source, PluginSource) else []
    sandbox = start_sandbox(config, partners, [*rewards.plugins.values(), *step_plugins], capacity)
    folder = locate("pretrain", config.model.pretrain).folder
    pictures = PictureProcessor(config.data, model_config, folder, chat_format.tokenizer)
    encoder, hub = PromptEncoder(config, chat_format, pictures), HubDatasets(config.pins.revisions, world)
    tasks = TaskResolver(config, rewards, encoder)
    opener = partners.env.with_question if partners and partners.env else None
    loader = DataLoader(config, encoder, tasks, hub, opener)
    turn_format = partners.turn_format if partners else None
    demonstrations = Demonstrations(config, chat_format, turn_format, pictures) if config.objective.imitates else None
    data = _made_up_data(config.mode, context) if is_made_up else read_data(config, loader, context, demonstrations)
    config = config.with_pins(revisions=hub.commits, prompting=[each.to_json() for each in tasks.trained])
    config = config.with_values(
        answer_format=tasks.answer_format, eval_generate_max_length=evaluation_limit(config, context)
    )
    check_named_sources(config, tasks.sources)
    check_rewards(config, rewards, step_source, data)
    check_prompts(config, chat_format, data.sets)
    return Inputs(
        config=config,
        chat_format=chat_format,
        encoder=encoder,
        vocabulary_size=vocabulary_size,
        data=data,
        picture_sizes=check_pictures(config, data, pictures, model_config),
        rewards=rewards,
        partners=partners,
        sandbox=sandbox,
        hint_cutter=checked_hint_cutter(config, data.problems, chat_format, turn_format),
        demonstrations=demonstrations,
        step_source=step_source,
        grader_workers=grader_workers,
        context=data.longest + max_inserted,
        total_steps=data.total_steps,
        objective_sources=objective_sources,
    )


def _now() -> str:
    return datetime.now().isoformat(timespec="seconds")


def _step_source(config: RewardConfig, trusted: bool) -> StepSource | None:
    source = config.process_reward
    if source is None:
        return None
    if names_a_model(source):
        check_reward_model(source, trusted)
        return None
    return arithmetic_source if source == "arithmetic" else function_source(source, config.reward_inputs)


def _load_tokenizer(config: Config, vocabulary_size: int) -> Any:
    model = config.model
    flag = "tokenizer" if model.tokenizer else "pretrain"
    tokenizer = load_tokenizer(flag, model.tokenizer or model.pretrain, model.trust_remote_code)
    if model.tokenizer and len(tokenizer) > vocabulary_size:
        raise UserError(
            f"--tokenizer has {len(tokenizer)} tokens and the model only {vocabulary_size}. Use the model's own."
        )
    if config.objective.teacher and not config.mode.eval_only:
        check_teachers_tokenizer(config.objective.teacher, tokenizer, model.trust_remote_code)
    return tokenizer


def _made_up_data(mode: ModeConfig, context: int) -> Data:
    length = mode.dry_run_prompt_len + mode.dry_run_response_len
    if length > context:
        raise UserError(f"The dry run's {length} tokens exceed the context of {context}. Lower --dry_run_*_len.")
    return Data(longest=length, total_steps=DRY_RUN_STEPS)

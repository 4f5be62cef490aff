"""Resolve what answers the model's turns, and build the environment from that."""

from dataclasses import dataclass

from grpocli.config.config import Config
from grpocli.prompts.chat_format import ChatFormat
from grpocli.rollout.conversation import Conversation
from grpocli.rollout.environments import Environment, ThinkingBudget
from grpocli.tools.dialects import FENCED, PYTHON
from grpocli.tools.gym import GymEnv
from grpocli.tools.toolbox import Toolbox
from grpocli.tools.turn_format import TurnFormat, choose_turn_format


@dataclass(frozen=True)
class Partners:
    """The tools and the environment that answer the model, and the notation in which they do."""

    turn_format: TurnFormat  # its chat format tells the model of the tools
    toolbox: Toolbox
    env: GymEnv | None


def load_partners(config: Config, chat_format: ChatFormat, cores: int) -> Partners | None:
    """None where a response is a single turn."""
    if not config.has_turns:
        return None
    toolbox, env = Toolbox(config.tools), GymEnv(config.reward.env) if config.reward.env else None
    turn_format = choose_turn_format(config, chat_format, toolbox.schemas)
    if PYTHON in toolbox.schemas or turn_format.dialect is FENCED:
        toolbox.start_sandbox(cores)
    return Partners(turn_format, toolbox, env)


def single_turn(config: Config, chat_format: ChatFormat) -> Environment:
    budget = config.rollout.thinking_budget
    return ThinkingBudget(budget, chat_format) if budget else Environment()


def build_environment(config: Config, chat_format: ChatFormat, partners: Partners | None) -> Environment:
    """`config` has the run's seed by now."""
    if partners is None:
        return single_turn(config, chat_format)
    return Conversation(config, partners.turn_format, partners.toolbox, partners.env)

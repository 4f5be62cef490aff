"""Build the environment that the flags describe."""

from grpocli.config.config import Config
from grpocli.prompts.chat_format import ChatFormat
from grpocli.rollout.conversation import Conversation
from grpocli.rollout.environments import Environment, ThinkingBudget
from grpocli.tools.dialects import FENCED, PYTHON
from grpocli.tools.gym import GymEnv
from grpocli.tools.toolbox import Toolbox
from grpocli.tools.turn_format import choose_turn_format


def build_environment(config: Config, chat_format: ChatFormat, cores: int) -> tuple[Environment, ChatFormat]:
    """With the chat format as it is once the prompts tell of the tools."""
    if config.mode.dry_run:
        return Environment(), chat_format
    if not config.has_turns:
        budget = config.rollout.thinking_budget
        return ThinkingBudget(budget, chat_format) if budget else Environment(), chat_format
    toolbox, env = Toolbox(config.tools), GymEnv(config.reward.env) if config.reward.env else None
    turn_format = choose_turn_format(config, chat_format, toolbox.schemas)
    if PYTHON in toolbox.schemas or turn_format.dialect is FENCED:
        toolbox.start_sandbox(cores)
    return Conversation(config, turn_format, toolbox, env), turn_format.chat_format

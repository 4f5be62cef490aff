"""Start the sandbox if anything needs it, and build the environment from what answers the model's turns."""

from collections.abc import Iterable

from grpocli.config.config import Config
from grpocli.prompts.chat_format import ChatFormat
from grpocli.reward.plugins import Plugin
from grpocli.rollout.conversation import Conversation
from grpocli.rollout.environments import Environment, ThinkingBudget
from grpocli.sandbox.capacity import Capacity
from grpocli.sandbox.python import PythonSandbox
from grpocli.tools.partners import Partners
from grpocli.tools.toolbox import CHARACTERS_PER_TOKEN


def start_sandbox(
    config: Config, partners: Partners | None, plugins: Iterable[Plugin], capacity: Capacity
) -> PythonSandbox | None:
    """Tools and rewards share it, and so its bounds. Raises UserError unless the confinement is proven."""
    if not ((partners and partners.runs_python) or any(plugin.runs_python for plugin in plugins)):
        return None
    most_characters = CHARACTERS_PER_TOKEN * config.tools.max_tool_output
    return PythonSandbox(config.tools.tool_timeout, most_characters, capacity=capacity)


def single_turn(config: Config, chat_format: ChatFormat) -> Environment:
    budget = config.rollout.thinking_budget
    return ThinkingBudget(budget, chat_format) if budget else Environment()


def build_environment(
    config: Config, chat_format: ChatFormat, partners: Partners | None, sandbox: PythonSandbox | None
) -> Environment:
    """`config` has the run's seed by now."""
    return Conversation(config, partners, sandbox) if partners else single_turn(config, chat_format)

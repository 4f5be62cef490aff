"""Load the tools and the environment that answer the model."""

from dataclasses import dataclass

from grpocli.config.config import Config
from grpocli.prompts.chat_format import ChatFormat
from grpocli.sandbox.capacity import Capacity
from grpocli.tools.dialects import PYTHON
from grpocli.tools.gym import GymEnv
from grpocli.tools.main_thread import MainThread
from grpocli.tools.toolbox import Toolbox
from grpocli.tools.turn_format import TurnFormat, choose_turn_format


@dataclass(frozen=True)
class Partners:
    """The tools and the environment that answer the model, and the notation in which they do."""

    turn_format: TurnFormat  # its chat format tells the model of the tools
    toolbox: Toolbox
    env: GymEnv | None
    main_thread: MainThread
    threads: int  # the responses that they may be at work on at once

    @property
    def runs_python(self) -> bool:
        return PYTHON in self.toolbox.schemas or self.turn_format.reader.runs_fences

    def close(self) -> None:
        self.main_thread.close()
        if self.env:
            self.env.close()


def load_partners(config: Config, chat_format: ChatFormat, capacity: Capacity) -> Partners | None:
    """None where a response is a single turn."""
    if not config.has_turns:
        return None
    main_thread = MainThread()
    toolbox = Toolbox(config.tools, capacity.hung_calls, main_thread)
    env = GymEnv(config.reward.env, main_thread) if config.reward.env else None
    return Partners(choose_turn_format(config, chat_format, toolbox.schemas), toolbox, env, main_thread, capacity.calls)

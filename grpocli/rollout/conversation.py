"""The environment of a run with tools or --env. Calls and steps run on threads, while other responses decode."""

import zlib
from concurrent.futures import Future, ThreadPoolExecutor

from grpocli.config.config import Config
from grpocli.rollout.environments import Environment, NextTurn
from grpocli.tools.dialects import PYTHON, Call
from grpocli.tools.gym import Episode, GymEnv
from grpocli.tools.toolbox import Toolbox
from grpocli.tools.turn_format import TurnFormat
from grpocli.trajectory import Key, Reply, Trajectory

_THREADS = 256
# A reply joins its response this share of the length limit after the call, whenever it comes.
_DELAY_SHARE, _SHORTEST_DELAY, _LONGEST_DELAY = 1 / 16, 4, 64
_CUT = "\n[...]\n"


class Conversation(Environment):
    """Answers a turn that holds calls with their results, and any other with the environment's next observation.

    A response's variables and its episode live for one step. One that is carried over gets them back by a replay of its
    turns, just as after a restart, so a resumed run cannot differ.
    """

    def __init__(self, config: Config, turn_format: TurnFormat, toolbox: Toolbox, env: GymEnv | None) -> None:
        self.turn_format, self.toolbox, self.env = turn_format, toolbox, env
        self.seed, self._config = config.optimiser.seed, config.tools
        delay = int(_DELAY_SHARE * config.rollout.generate_max_length)
        self.delay = min(_LONGEST_DELAY, max(_SHORTEST_DELAY, delay))
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="tool")
        self._states: dict[Key, _State] = {}

    def step(self, trajectory: Trajectory, room: int) -> NextTurn | Future[NextTurn]:
        if trajectory.truncated and self.env is None:
            return NextTurn()
        chat_format = self.turn_format.chat_format
        *earlier, text = map(chat_format.decode, trajectory.turns())
        calls = self.turn_format.calls_in(text)
        is_cut_off = trajectory.truncated or bool(calls and len(earlier) + 1 >= self._config.max_turns)
        if is_cut_off and self.env is None:
            return NextTurn(is_cut_off=True)
        if not (calls or is_cut_off):
            has_ended = trajectory.token_ids[-1] in chat_format.stop_ids
            if not (has_ended or chat_format.ends_in_stop_string(trajectory.end_of_turn(chat_format.stop_reach))):
                return NextTurn([])  # it paused at a fence that closes no Python block
            if self.env is None:
                return NextTurn()
        if trajectory.key not in self._states:
            self._states[trajectory.key] = _State(self, trajectory)
        if is_cut_off:
            return self._threads.submit(self._charge, self._states[trajectory.key], earlier, text)
        return self._threads.submit(self._answer, self._states[trajectory.key], earlier, text, calls, room)

    def forget(self, trajectory: Trajectory) -> None:
        if state := self._states.pop(trajectory.key, None):
            state.close()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _answer(self, state: "_State", earlier: list[str], text: str, calls: list[Call], room: int) -> NextTurn:
        state.catch_up(earlier)
        end, is_last = state.trajectory.length, len(earlier) + 1 >= self._config.max_turns
        if calls:
            outcomes = [self.toolbox.run(call, state.session) for call in calls]
            results = [self._shortened(each.text) for each in outcomes]
            reply = Reply(end, "tool", results, [each.status for each in outcomes])
            inserted = self.turn_format.after_calls(text, calls, results)
            if self.env and len(inserted) >= room:
                return NextTurn(None, reply._replace(reward=state.penalty(text)), is_cut_off=True)
            return NextTurn(inserted, reply)
        observation, reward, terminated, truncated = state.episode().step(text)
        reply = Reply(end, "user", [observation], [], reward)
        if terminated or truncated or is_last:
            return NextTurn(None, reply, is_cut_off=not terminated)
        return NextTurn(self.turn_format.after_action(observation), reply)

    def _charge(self, state: "_State", earlier: list[str], text: str) -> NextTurn:
        state.catch_up(earlier)
        return NextTurn(None, Reply(state.trajectory.length, "user", [], [], state.penalty(text)), is_cut_off=True)

    def _shortened(self, text: str) -> str:
        """Both ends stay, since an error or a final value comes last."""
        chat_format, most = self.turn_format.chat_format, self._config.max_tool_output
        half = self.toolbox.most_characters // 2
        text = text if len(text) <= 2 * half else text[:half] + text[-half:]
        ids = chat_format.encode(text.encode(errors="replace").decode())
        if len(ids) <= most:
            return text
        kept = max(1, (most - len(chat_format.encode(_CUT))) // 2)
        return chat_format.spell(ids[:kept]) + _CUT + chat_format.spell(ids[-kept:])


class _State:
    """One response's Python variables and its episode."""

    def __init__(self, conversation: Conversation, trajectory: Trajectory) -> None:
        self._conversation, self.trajectory = conversation, trajectory
        self.session = conversation.toolbox.session(zlib.crc32(repr((conversation.seed, trajectory.key)).encode()))
        self._episode: Episode | None = None
        self._is_current = False

    def episode(self) -> Episode:
        if self._episode is None:
            assert self._conversation.env is not None
            self._episode = Episode(self._conversation.env, self.trajectory.prompt.columns)
        return self._episode

    def penalty(self, text: str) -> float:
        """A turn that is cut off earns nothing, but bears its penalty, or running into the limit would pay."""
        return min(0.0, self.episode().step(text).reward)

    def catch_up(self, earlier: list[str]) -> None:
        """Replays the turns of earlier steps. What they gave is in the trajectory already, so this drops it."""
        if self._is_current:
            return
        self._is_current, code = True, list[Call]()
        for text, reply in zip(earlier, self.trajectory.replies, strict=True):
            if reply.role == "user":
                self.episode().step(text)
            for call, status in zip(self._conversation.turn_format.calls_in(text), reply.statuses, strict=True):
                if call.name == PYTHON:
                    code = [] if status == "timeout" else [*code, call]  # a timeout loses the variables
        for call in code:
            self._conversation.toolbox.run(call, self.session)

    def close(self) -> None:
        if self.session:
            self.session.close()
        if self._episode:
            self._episode.close()

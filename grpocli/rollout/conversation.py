"""The environment of a run with tools or --env. Calls and steps run on threads, while other responses decode."""

import zlib
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, repeat

from grpocli.config.config import Config
from grpocli.rollout.environments import Environment, NextTurn
from grpocli.sandbox.python import PythonSandbox
from grpocli.tools.gym import Episode
from grpocli.tools.partners import Partners
from grpocli.tools.toolbox import CHARACTERS_PER_TOKEN
from grpocli.tools.transcript import read_turns
from grpocli.tools.turn_reader import Turn
from grpocli.trajectory import Key, Reply, Trajectory

# A reply joins its response this share of the length limit after the call, whenever it comes.
_DELAY_SHARE, _SHORTEST_DELAY, _LONGEST_DELAY = 1 / 16, 4, 64
_CUT = "\n[...]\n"


class Conversation(Environment):
    """Answers a turn that holds calls with their results, and any other with the environment's next observation.

    A response's variables and its episode live for one step. One that is carried over gets them back by a replay of its
    turns, just as after a restart, so a resumed run cannot differ.
    """

    def __init__(self, config: Config, partners: Partners, sandbox: PythonSandbox | None) -> None:
        self._partners, self._format, self._reader = partners, partners.turn_format, partners.turn_format.reader
        self._sandbox = sandbox if partners.runs_python else None
        self._seed, self._config = config.optimiser.seed, config.tools
        delay = int(_DELAY_SHARE * config.rollout.generate_max_length)
        self.delay = min(_LONGEST_DELAY, max(_SHORTEST_DELAY, delay))
        self._threads = ThreadPoolExecutor(partners.threads, thread_name_prefix="turn")
        self._states: dict[Key, _State] = {}

    def step(self, trajectory: Trajectory, room: int) -> NextTurn | Future[NextTurn]:
        has_env = self._partners.env is not None
        if trajectory.truncated and not has_env:
            return NextTurn()
        turns = read_turns(self._reader, trajectory)
        *earlier, turn = (turn for _, turn in turns)
        if not (trajectory.truncated or turn.is_fenced or self._has_ended(trajectory)):
            return NextTurn([])  # It has paused at a fence that closes no block to be run.
        is_last = len(turns) >= self._config.max_turns
        is_cut_off = trajectory.truncated or (is_last and bool(turn.calls))
        if not has_env and (is_cut_off or not turn.calls):
            return NextTurn(is_cut_off=is_cut_off)
        state = self._state_of(trajectory, earlier)
        if is_cut_off:
            is_thought = not turn.ends_thinking and self._reader.begins_in_thought(earlier[-1] if earlier else None)
            return self._threads.submit(self._charge, state, trajectory, "" if is_thought else _action(turn))
        if turn.calls:
            return self._threads.submit(self._run_calls, state, trajectory, turns[-1][0], turn, room)
        return self._threads.submit(self._act, state, trajectory, _action(turn), is_last)

    def wait(self, reply: Future[NextTurn], seconds: float) -> bool:
        return self._partners.main_thread.wait(reply, seconds)

    def forget(self, trajectory: Trajectory) -> None:
        if state := self._states.pop(trajectory.key, None):
            state.close()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._partners.main_thread.close()

    def _has_ended(self, trajectory: Trajectory) -> bool:
        chat_format = self._format.chat_format
        at_stop_token = trajectory.token_ids[-1] in chat_format.stop_ids
        return at_stop_token or chat_format.ends_in_stop_string(trajectory.end_of_turn(chat_format.stop_reach))

    def _state_of(self, trajectory: Trajectory, earlier: list[Turn]) -> "_State":
        if trajectory.key not in self._states:
            seed = zlib.crc32(repr((self._seed, trajectory.key)).encode())
            state = self._states[trajectory.key] = _State(self._partners, self._sandbox, trajectory, seed)
            for turn, reply in zip(earlier, trajectory.replies, strict=True):
                state.recall(turn, reply)
        return self._states[trajectory.key]

    def _run_calls(self, state: "_State", trajectory: Trajectory, text: str, turn: Turn, room: int) -> NextTurn:
        outcomes = [self._partners.toolbox.run(call, state.session) for call in turn.calls]
        results = [self._shortened(each.text) for each in outcomes]
        statuses: list[str] = [each.status for each in outcomes]
        recorded = [list(each.function_results) for each in outcomes]
        reply = Reply(trajectory.length, "tool", results, statuses, function_results=recorded)
        inserted = self._format.after_calls(text, turn, results, ended_with=trajectory.token_ids[-1])
        if state.episode and len(inserted) >= room:
            return NextTurn(None, reply._replace(reward=state.penalty(_action(turn))), is_cut_off=True)
        return NextTurn(inserted, reply)

    def _act(self, state: "_State", trajectory: Trajectory, action: str, is_last: bool) -> NextTurn:
        assert state.episode is not None
        observation, reward, terminated, truncated = state.episode.step(action)
        reply = Reply(trajectory.length, "user", [observation], [], reward)
        if terminated or truncated or is_last:
            return NextTurn(None, reply, is_cut_off=not terminated)
        return NextTurn(self._format.after_action(observation, ended_with=trajectory.token_ids[-1]), reply)

    def _charge(self, state: "_State", trajectory: Trajectory, action: str) -> NextTurn:
        return NextTurn(None, Reply(trajectory.length, "user", [], [], state.penalty(action)), is_cut_off=True)

    def _shortened(self, text: str) -> str:
        """Both ends stay, since an error or a final value comes last."""
        chat_format, most = self._format.chat_format, self._config.max_tool_output
        half = CHARACTERS_PER_TOKEN * most // 2
        text = text if len(text) <= 2 * half else text[:half] + text[-half:]
        ids = chat_format.encode(text.encode(errors="replace").decode())
        if len(ids) <= most:
            return text
        kept = max(1, (most - len(chat_format.encode(_CUT))) // 2)
        return chat_format.spell(ids[:kept]) + _CUT + chat_format.spell(ids[-kept:])


def _action(turn: Turn) -> str:
    """An environment is never given the model's thinking."""
    return "" if turn.is_thought else turn.said


class _State:
    """One response's Python variables and its episode. Neither costs anything before its first use."""

    def __init__(self, partners: Partners, sandbox: PythonSandbox | None, trajectory: Trajectory, seed: int) -> None:
        self._toolbox = partners.toolbox
        self.session = sandbox.session(seed, partners.toolbox.functions) if sandbox else None
        self.episode = Episode(partners.env, trajectory.prompt.columns) if partners.env else None

    def recall(self, turn: Turn, reply: Reply) -> None:
        """Takes on a turn of an earlier step. What that gave is in the trajectory already."""
        if reply.role == "user" and self.episode:
            self.episode.recall(_action(turn))
        # Where no results were recorded, the replay calls the user's functions again.
        recorded = chain(reply.function_results, repeat(()))
        for call, status, results in zip(turn.calls, reply.statuses, recorded, strict=False):
            self._toolbox.recall(call, status, results, self.session)

    def penalty(self, action: str) -> float:
        """A turn that is cut off earns nothing, but bears its penalty, or running into the limit would pay."""
        assert self.episode is not None
        return min(0.0, self.episode.step(action).reward)

    def close(self) -> None:
        if self.session:
            self.session.close()
        if self.episode:
            self.episode.close()

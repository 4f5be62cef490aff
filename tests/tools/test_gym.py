"""What an environment is given and what the model reads of it, under every real chat template."""

import random
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from sweep import sampled
from talks import chat_format_of
from tiny import REWARDS

from grpocli.errors import RunError, UserError
from grpocli.prompts.columns import ENV_QUESTION
from grpocli.tools import gym
from grpocli.tools.main_thread import MainThread
from grpocli.tools.observations import read_step

TOOLS = REWARDS.with_name("tools.py")
TEMPLATES = sorted(path.stem for path in Path(find_spec("trl").origin).with_name("chat_templates").glob("*.jinja"))
ASKING = {"role": "user", "content": "Qxqx"}


def own_turn(chat_format, answer, thought):
    """What a model of this family samples: its template's rendering of one turn, up to the token that stops it."""
    chat, thinking = chat_format.chat, chat_format.thinking
    message = {"role": "assistant", "content": answer}
    fields = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), thought) if thought else {}
    turn = chat._probe([ASKING, message | fields], chat._needs_parts).partition("Qxqx")[2]
    before, _, after = turn.partition(answer)
    before = before.removeprefix(chat.after_question) if before.startswith(chat.after_question) else ""
    if thought and thinking.is_known and thought not in before:  # The template drops all thinking from the history.
        opening = {"</think>": "<think>", "[/THINK]": "[THINK]", "<channel|>": "<|channel>thought\n"}[thinking.ends[0]]
        before = ("" if opening in chat.after_question else opening) + thought + thinking.closing
    ids = chat_format.encode(after + chat.after_answer[1])
    end = next(place for place, token in enumerate(ids) if token in chat_format.stop_ids)
    return before + answer + chat_format.spell(ids[: end + 1])


@pytest.mark.parametrize("thinks", [True, False], ids=["thinking", "direct"])
@pytest.mark.parametrize(
    "template",
    sampled(TEMPLATES, "qwen3", "qwen3_5_think", "gptoss", "gemma4", "glm4moe", "inkling", "mistral_medium_3_5_v2"),
)
def test_three_turns_give_the_bare_actions_and_hold_the_templates_own_turns(talk, template, thinks):
    chat_format = chat_format_of(template, enable_thinking=thinks, thinking=thinks)
    playing, history = talk(chat_format, env=f"{TOOLS}:Parrot", max_turns=3), [ASKING]
    for action in ("Axax1", "Axax2", "Axax3"):
        turn = own_turn(chat_format, action, "Txtx" if thinks else "")
        inserted = playing.say(turn)
        assert playing.results[-1] == f"Heard {action!r}."
        history += [{"role": "assistant", "content": action}, {"role": "user", "content": playing.results[-1]}]
        if action != "Axax3":
            own = chat_format.chat.render(history).partition(action)[2]
            # gpt-oss, for one, ends a turn with another token than it has in the history.
            written = len(chat_format.encode(turn.partition(action)[2]))
            assert chat_format.encode(inserted) == chat_format.encode(own)[written:]
    assert inserted is None


@pytest.mark.parametrize(
    ("template", "turn", "begins"),
    [
        ("qwen2_5", "7 STOP", "<|im_end|>\n<|im_start|>user\n"),
        ("qwen2_5", "7<|endoftext|>", "\n<|im_start|>user\n"),
        ("glm4moe", "7<|endoftext|>", "<|user|>\n"),
        ("gptoss", "<|channel|>final<|message|>7 STOP", "<|end|><|start|>user"),
    ],
)
def test_a_turn_that_ends_otherwise_is_still_followed_by_a_whole_users_turn(talk, template, turn, begins):
    chat_format = replace(chat_format_of(template), stop_strings=("STOP",))
    assert talk(chat_format, env=f"{TOOLS}:Parrot").say(turn).startswith(begins)


@pytest.mark.parametrize(
    ("template", "turn", "action"),
    [
        ("qwen3", "<think>Perhaps 5", ""),
        ("qwen3_5_think", "Perhaps 5", ""),
        ("gptoss", "<|channel|>analysis<|message|>Perhaps 5", ""),
        ("qwen3", "<think>Perhaps 5</think>\n\n    return 4", "    return 4"),
        ("qwen2_5", " 5", " 5"),
    ],
)
def test_a_turn_that_is_cut_off_gives_none_of_its_thinking_either(talk, monkeypatch, template, turn, action):
    playing, actions = talk(template, env=f"{TOOLS}:Parrot"), []
    monkeypatch.setattr(playing.partners.env.factory, "step", lambda _, got: actions.append(got) or ("", -1, 1, 0, {}))
    assert (playing.say(turn, is_cut_off=True), actions) == (None, [action])


def test_a_template_without_a_second_turn_is_refused(talk):
    chat_format = chat_format_of("qwen2_5")
    chat_format.tokenizer.chat_template = "<|im_start|>{{ messages[0].content }}<|im_end|>"
    with pytest.raises(UserError, match="second turn"):
        talk(chat_format, env=f"{TOOLS}:Parrot")


def test_an_environment_that_uses_signals_moves_to_the_main_thread_with_its_state_intact(talk):
    playing = talk("qwen2_5", env=f"{TOOLS}:Alarmed")
    for _ in range(2):
        playing.say("go<|im_end|>")
        playing.say("go<|im_end|>")
        playing.carry_over()
    assert (playing.results, playing.partners.env.uses_signals) == (["1", "2", "3", "4"], True)


@pytest.fixture
def questions(monkeypatch):
    def of(factory, count=1):
        factory.step = None
        monkeypatch.setattr(gym, "load_function", lambda *_: (factory, b""))
        env = gym.GymEnv("game.py:Game", MainThread())
        return [env.with_question({"level": 2}, seed)[ENV_QUESTION] for seed in range(count)]

    return of


def resetting_to(observation):
    return type("Game", (), {"reset": lambda self, seed: observation})


def test_a_reset_that_takes_any_keyword_gets_the_seed(questions):
    assert questions(type("Game", (), {"reset": lambda self, **kwargs: str(kwargs)})) == ["{'seed': 0}"]


@pytest.mark.parametrize(
    "returned",
    ["Ask.", ("Ask.", {}), SimpleNamespace(prompt="Ask.", metadata={"answer": 7}), ({"text": "Ask.", "answer": 7}, {})],
)
def test_only_the_text_of_an_observation_is_read(questions, returned):
    assert questions(resetting_to(returned)) == ["Ask."]


@pytest.mark.parametrize("observation", [np.zeros(3), 0, {"answer": 7}, SimpleNamespace(metadata={"answer": 7})])
def test_an_observation_that_is_no_text_is_refused_at_start_up(questions, observation):
    with pytest.raises(UserError, match=r"--env game.py:Game .* from reset.* Return text"):
        questions(resetting_to((observation, {})))


def test_a_step_needs_text_only_where_the_model_reads_it():
    assert read_step("Game", (np.zeros(3), 1, True, False, {})).observation == ""
    with pytest.raises(RunError, match="ndarray from step"):
        read_step("Game", (np.zeros(3), 1, False, False, {}))


def test_start_up_builds_an_environment_only_a_few_times(questions):
    class Game:
        built = 0

        def __init__(self, level, seed=0):
            Game.built += 1

        def reset(self, seed):
            return str(random.random())

    assert questions(Game, 300) == [str(random.Random(seed).random()) for seed in range(300)]
    assert Game.built <= 10


def test_an_environment_that_is_not_the_same_after_a_second_reset_is_built_for_each_row(questions):
    class Seeded:
        def __init__(self, seed):
            self.seed = seed

        def reset(self):
            return str(self.seed)

    class Once:
        def reset(self, seed):
            assert not vars(self)
            self.question = str(seed)
            return self.question

    assert questions(Seeded, 20) == questions(Once, 20) == list(map(str, range(20)))

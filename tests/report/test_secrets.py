"""No password, key or token reaches a run's files or its output."""

import json
import sys
from pathlib import Path

import pytest
from harness import Command, arguments, read_jsonl
from reciters import real_template, write_reciter

from grpocli.redaction import redact, redact_data, redact_error, redact_exception
from grpocli.report import wandb_log
from grpocli.user_code import failure_of

SECRET = "s3cr3t" + "0123456789abcdef" * 2 + "00"
PLANTED_FLAGS = {
    "vllm_args": json.dumps({"hf_token": SECRET + "a", "model_loader_extra_config": {"s3_secret_key": SECRET + "b"}}),
    "chat_template_kwargs": json.dumps({"api_key": SECRET + "c"}),
    "wb_group": f"https://me:{SECRET}d@localhost/group",
}
PLANTED_VARIABLES = {
    "HF_TOKEN": SECRET + "e",
    "WANDB_API_KEY": SECRET,
    "JUDGE_API_KEY": SECRET + "f\r",
    "SERPER_KEY": SECRET + "j",
    "OPENAI_API_KEY": SECRET + "g",
    "JUDGE_URL": f"http://me:{SECRET}h@127.0.0.1:9/v1",
    "HF_ENDPOINT": f"http://me:{SECRET}i@127.0.0.1:9",
}


def run_with_secrets(flags, log):
    words = arguments(flags)
    command = Command(flags, log, PLANTED_VARIABLES, prepare=_TypedAs(words))
    return command.wait(), command.output


class _TypedAs:
    """Gives the process the command line that a shell would."""

    def __init__(self, words):
        self.words = words

    def __call__(self):
        sys.argv[1:] = self.words


def test_planted_secrets_are_in_no_file_and_no_output(flags, tmp_path):
    flags |= PLANTED_FLAGS | {"prompt_template": "chat", "use_wb": True, "use_tb": True, "save_ckpt": True}
    outputs = [run_with_secrets(flags | changes, tmp_path / "log") for changes in ({}, {"max_steps": 3})]
    outputs.append(run_with_secrets(flags | {"vllm_args": "{}", "learning_rate": 1}, tmp_path / "log"))
    assert [status for status, _ in outputs] == [0, 0, 2], outputs
    assert not [output for _, output in outputs if SECRET in output]
    files = [path for path in Path(flags["run_dir"]).rglob("*") if path.is_file()]
    assert any(path.suffix == ".wandb" for path in files)
    assert [path for path in files if SECRET.encode() in path.read_bytes()] == []


@pytest.mark.parametrize(
    "changes",
    [
        {"use_wb": SECRET},
        {"vllm_args": f'{{"hf_token": "{SECRET}z",}}'},
        {"prompt_data": f"https://me:{SECRET}z@127.0.0.1:9/rows.jsonl"},
        {"pretrain": f"https://127.0.0.1:9/model?token={SECRET}z"},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_a_refusal_does_not_quote_a_secret(flags, tmp_path, changes):
    command = Command(flags | changes, tmp_path / "log")
    assert command.wait() == 2
    assert SECRET not in command.output


def test_names_that_only_look_secret_stay():
    text = '{"eos_token": "<|endoftext|>", "input_key": "the_question"}'
    assert redact(text) == text


def print_wandbs_mode():
    import wandb

    print("mode:", wandb_log._mode(wandb))
    sys.exit()


@pytest.mark.parametrize(
    ("settings", "netrc_host", "mode"),
    [
        ("", None, "offline"),
        ("base_url = http://127.0.0.1:9", "127.0.0.1:9", "online"),
        ("base_url = http://127.0.0.1:9", "127.0.0.1:8", "offline"),
        ("base_url = http://127.0.0.1:9\nmode = offline", "127.0.0.1:9", "offline"),
    ],
)
def test_wandbs_mode_host_and_key_come_from_its_own_settings(tmp_path, settings, netrc_host, mode):
    """No run is started, so nothing is sent."""
    (tmp_path / "settings").write_text(f"[default]\n{settings}\n")
    (tmp_path / "netrc").write_text(f"machine {netrc_host} login user password {'0' * 40}\n" if netrc_host else "")
    places = {"WANDB_CONFIG_DIR": str(tmp_path), "NETRC": str(tmp_path / "netrc")}
    command = Command({}, tmp_path / "log", places | {"WANDB_MODE": None, "WANDB_API_KEY": None}, print_wandbs_mode)
    command.succeed()
    assert f"mode: {mode}" in command.output


# Its own key is in no variable and no flag, so only its surroundings show it for one.
LEAKY = f'''
import os
OWN = "{SECRET}k"
TOLD = f"{{os.environ['SERPER_KEY']}} and {{os.environ['HF_TOKEN']}} at http://127.0.0.1:9/?api_key={{OWN}}"
def fail(*_):
    raise PermissionError(f"Refused: {{TOLD}} with Bearer {{OWN}}")
def search(hides: bool) -> str:
    """Search.

    Args:
        hides: Whether to return the error.
    """
    return TOLD if hides else fail()
def reward(completions, **_):
    if os.environ["FAILS"] == "reward":
        fail()
    return [{{"score": 0, "error": [f"{{TOLD}} with Bearer {{OWN}}"]}} for _ in completions]
class Game:
    def reset(self, seed):
        return fail() if os.environ["FAILS"] == "reset" else f"Ask {{TOLD}}", {{}}
    def step(self, action):
        return fail() if os.environ["FAILS"] == "step" else TOLD, 0.0, True, False, {{}}
'''
CALLS = {
    "native": "".join(
        f'<tool_call>{{"name": "search", "arguments": {{"hides": {hides}}}}}</tool_call>' for hides in ("true", "false")
    ),
    "fenced": "```python\nprint(search(True))\ntry: search(False)\nexcept OSError as e: print(str(e)[::-1]);raise\n```",
}


@pytest.mark.parametrize(
    ("notation", "fails"),
    [
        ("fenced", ""),
        pytest.param("native", "", marks=pytest.mark.slow),
        *(pytest.param(each, fails, marks=pytest.mark.slow) for each in CALLS for fails in ("reward", "step")),
        pytest.param("native", "reset", marks=pytest.mark.slow),
    ],
)
def test_secrets_from_tools_environments_and_rewards_reach_no_model_and_no_file(flags, tmp_path, notation, fails):
    (leaky := tmp_path / "leaky.py").write_text(LEAKY)
    flags |= {"tool": f"{leaky}:search", "env": f"{leaky}:Game", "reward_fn": f"{leaky}:reward", "max_turns": 2}
    flags |= {"pretrain": write_reciter(tmp_path / "model", [CALLS[notation], "<|im_end|>"], real_template("qwen2_5"))}
    flags |= {"prompt_template": "chat", "tool_format": notation, "prompt_max_length": 2000, "max_steps": 1}
    flags |= {"generate_max_length": 600, "rollout_batch_size": 1, "num_samples": 2}
    command = Command(flags, tmp_path / "log", PLANTED_VARIABLES | {"FAILS": fails})
    assert command.wait() == {"": 0, "reset": 2}.get(fails, 1), command.output
    stored = b"".join(path.read_bytes() for path in Path(flags["run_dir"]).rglob("*") if path.is_file())
    for spelling in (SECRET, SECRET[::-1]):  # The model's code prints what it reads backwards.
        assert spelling not in command.output
        assert spelling.encode() not in stored
    shown = command.output if fails else str(read_jsonl(Path(flags["run_dir"], "rollouts", "step_00001.jsonl")))
    assert "PermissionError: Refused: REDACTED and REDACTED" in " ".join(shown.split())


def test_what_a_task_makes_up_and_what_only_looks_like_a_key_stay():
    data = '{"password": "the-door-code-1234", "url": "http://shop.test/?key=red"}'
    error = "Missing key: language_model.model.layers.0.mlp.weight, for token <|reserved_special_token_10|>"
    assert (redact_data(data), redact_error(error)) == (data, error)


@pytest.mark.parametrize(
    ("message", "secret"),
    [
        ("401 for url: https://weather.test/v1?q=Oslo&appid={}", "0123456789abcdef" * 2),
        ("No access to https://chat.test/bot123:{}/send", "AAb1Cd2eFg3hIj4-kL5mNo6pQr7sTu8vWx9"),
        ("The credentials {} were refused", "0123456789abcdef" * 2),
        ("Unknown client {}", "qwertyu1opasdfg2jklzxcv3nmqwerty"),
        ("Cannot connect with host=db password={} user=me", "swordfish"),
        ("Cannot connect with password='{}'", "two words"),
        ("Sent Cookie: {} and got 403", "theme=dark; id=made-up"),
        ("Sent Bearer {} and got 403", "made.up-123"),
        ("{} has expired", "eyJtYWRlIjoxfQ.eyJ1cCI6Mn0.c2ln"),
    ],
)
def test_a_secret_of_any_shape_is_hidden_in_an_exception(message, secret):
    assert redact_exception(message.format(secret)) == message.format("REDACTED")
    failure = failure_of("A reward", OSError(message.format(secret)))
    assert str(failure) == f"A reward raised OSError: {message.format('REDACTED')}"


def test_names_and_numbers_in_an_exception_stay():
    message = (
        f"Qwen3ForCausalLM in Qwen/Qwen2.5-Math-1.5B-Instruct: unexpected token: foo, eos_token=<|im_end|>, {3**50}"
        f", {1e-5 / 3}, {'ab' * 10}, api_key=None"
    )
    assert redact_exception(message) == message


def test_a_password_in_a_variable_is_hidden_but_a_setting_is_not(monkeypatch):
    for name, value in {"DB_PASS": "made-up-99", "PGPASSWORD": "swordfish", "FIRST_PASS": "optimise"}.items():
        monkeypatch.setenv(name, value)
    assert redact_data("made-up-99, swordfish, optimise") == "REDACTED, REDACTED, optimise"

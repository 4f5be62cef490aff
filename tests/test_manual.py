"""The manual's worked examples, run as they are printed."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from harness import metrics_of, train
from tiny import ROOT

from grpocli.errors import UserError


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.slow
@pytest.mark.sweep
def test_the_study(tmp_path):
    """It downloads the 135M model, and trains it on fewer seeds and steps than the page does."""
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "HF_HUB_OFFLINE": "0"}
    script = "".join(blocks("study.md", "bash")).replace("in 1 2 3", "in 1 2")
    script = script.replace("--rollout_batch_size 8 --max_steps 8", "--rollout_batch_size 4 --max_steps 1")
    done = subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    assert len(re.findall(r"^--learning_rate \S+ +1, 2 +\d +[\d.]+% ± ", done.stdout, re.MULTILINE)) == 2
    assert (tmp_path / "compare.html").exists()
    assert "\\boxed{" in done.stdout.splitlines()[-1]


def test_the_example_plugins_are_short_and_train(world, flags, tmp_path):
    advantage, surrogate = blocks("extending.md", "python")
    assert len(surrogate.splitlines()) < 15
    (tmp_path / "mine.py").write_text(advantage + surrogate)
    plugins = {"advantage": f"{tmp_path}/mine.py:ranked", "surrogate": f"{tmp_path}/mine.py:forking_tokens"}
    train(world, flags | plugins, num_samples=8, max_steps=8, steps_per_generation=2, learning_rate=3e-3)
    first, *_, last = metrics_of(flags["run_dir"])
    assert last["actor/rewards"] > first["actor/rewards"] + 0.05
    assert 0.2 <= first["train/kept"] < 0.5


def test_an_advantage_can_read_each_functions_reward(world, flags, tmp_path):
    (tmp_path / "own.py").write_text("def second(inputs):\n    return inputs.rewards_by_function['sevens'] + 5\n")
    flags |= {"advantage": f"{tmp_path}/own.py:second", "max_steps": 1}
    with pytest.raises(UserError, match="KeyError: 'sevens'"):
        train(world, flags, reward_fn="math")
    train(world, flags, reward_fn=[f"{flags['reward_fn']}@0", "math"])
    (metrics,) = metrics_of(flags["run_dir"])
    assert metrics["train/adv_mean"] == pytest.approx(5 + metrics["reward/sevens/mean"])


def test_the_example_tool_and_environment_load_and_play(world, flags, tmp_path):
    (tmp_path / "own.py").write_text("".join(blocks("tools.md", "python")))
    train(
        world, flags, tool=f"{tmp_path}/own.py:gcd", env=f"{tmp_path}/own.py:Guess", generate_max_length=80, max_steps=1
    )
    assert metrics_of(flags["run_dir"])[-1]["actor/turns"] > 1


def test_the_manual_stays_short():
    pages = [ROOT / "README.md", *(page for page in (ROOT / "docs").glob("*.md") if page.name != "flags.md")]
    assert sum(len(page.read_text().split()) for page in pages) < 16_500


@pytest.mark.slow
def test_a_program_can_launch_one_run_after_another(flags, tmp_path):
    runs = [flags | {"run_dir": tmp_path / name, "max_steps": 1} for name in "ab"]
    program = (
        "import json, sys\nfrom grpocli.commands.launch import launch\nfrom grpocli.config.resolve import resolve\n"
    )
    program += "for flags in json.loads(sys.argv[1]):\n    assert launch(resolve(flags)) == 0"
    subprocess.run([sys.executable, "-c", program, json.dumps(runs, default=str)], check=True)
    assert metrics_of(tmp_path / "b")[-1]["step"] == 1

"""Runs that earlier releases stored open whole, keep their flags' values, and go on under today's code.

Never regenerate a fixture: each stands for what users have stored.
"""

import json
import shutil
from pathlib import Path

import pytest
from harness import claim, final_weights, interrupt, largest_difference, metrics_of, read_jsonl, train
from results import results_in
from safetensors.torch import load_file
from sweep import sampled
from tiny import ROOT

from grpocli import __version__
from grpocli.config.memory.planner import PLANNED
from grpocli.config.resolve import resolve
from grpocli.errors import UserError
from grpocli.run import open_run


def test_a_run_folder_of_format_version_1_still_resumes(world, tmp_path, monkeypatch):
    """Never regenerate this fixture: it stands for what users have stored."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests" / "format_v1", tmp_path / "fixture"))
    train(world, json.loads(Path("flags.json").read_text()), max_steps=4)
    assert largest_difference(final_weights("run"), final_weights("expected")) < 1e-5
    assert [each["step"] for each in metrics_of("run")] == [1, 2, 3, 4]


def test_a_wrapper_that_was_trained_as_its_text_model_still_resumes(world, tmp_path, monkeypatch):
    """Another fixture never to regenerate. Its checkpoint names the tensors without the wrapper."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests" / "format_v1_wrapper", tmp_path / "fixture"))
    train(world, json.loads(Path("flags.json").read_text()), max_steps=2)
    expected, saved = load_file("expected.safetensors"), final_weights("run")
    assert largest_difference(expected, {name: saved[name] for name in expected}) < 1e-5


def test_a_checkpoint_of_format_version_2_still_resumes_its_responses_in_flight(world, tmp_path, monkeypatch):
    """Another fixture never to regenerate."""
    for name in ("format_v1", "format_v2"):
        shutil.copytree(ROOT / "tests" / name, tmp_path / name)
    monkeypatch.chdir(tmp_path / "format_v2")
    train(world, json.loads(Path("flags.json").read_text()), max_steps=5)
    assert largest_difference(load_file("expected.safetensors"), final_weights("run")) < 1e-5


EARLIER_DEFAULTS = json.loads((ROOT / "tests" / "format_v2_defaults" / "flags.json").read_text())


@pytest.fixture
def earlier_defaults(tmp_path, monkeypatch):
    """Runs of release 0.1, stopped after their first step."""
    for fixture in ("format_v1", "format_v2_defaults"):
        shutil.copytree(ROOT / "tests" / fixture, tmp_path / fixture)
    monkeypatch.chdir(tmp_path / "format_v2_defaults")


# The prompts of "chat" now ask for an answer format, so it ends with other weights.
@pytest.mark.parametrize("name", sampled([name for name in EARLIER_DEFAULTS if name != "chat"], "bare", "ppo"))
def test_a_run_of_earlier_defaults_ends_as_it_would_have(world, earlier_defaults, name):
    train(world, EARLIER_DEFAULTS[name])
    assert largest_difference(load_file(f"{name}.safetensors"), final_weights(name)) < 1e-6


@pytest.mark.parametrize("name", EARLIER_DEFAULTS)
def test_a_run_keeps_the_defaults_and_the_preset_that_it_began_with(world, earlier_defaults, name):
    began_with = json.loads(Path(name, "config.json").read_text())["flags"]
    assert claim(world, EARLIER_DEFAULTS[name]).checkpoint.step == 1
    now = json.loads(Path(name, "config.json").read_text())["flags"]
    unused = PLANNED.keys() | {"train_batch_size_per_device"}
    unused |= set() if began_with["eval_data"] else {"eval_generate_max_length"}
    assert {flag for flag, value in began_with.items() if now.get(flag, value) != value} <= unused


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """The flags of two runs of release 0.2, which were stopped after two steps with responses in flight."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests" / "format_v2_tools", tmp_path / "fixture"))
    return json.loads(Path("flags.json").read_text())


def record_of(run):
    return json.loads(Path(run, "config.json").read_text())


def test_a_run_with_tools_opens_whole_and_is_evaluated_again_once(world, stored, capsys):
    results, began_with = results_in("tools"), record_of("tools")["flags"]
    saved = load_file("tools/checkpoints/step_00002/shard_00000.safetensors")
    with open_run(resolve(stored["tools"]), world) as run:  # it ends before it has done anything
        state = dict(run.learner.models.state_tensors())
        assert largest_difference(saved, {name: each.cpu() for name, each in state.items()}) == 0
        carried = [(each.length, len(each.replies)) for each in run.scheduler.in_flight.trajectories]
        assert carried == [(3, 0), (7, 0), (3, 0), (36, 1), (6, 0), (35, 1), (12, 0), (39, 2)]
        assert sum(run.scheduler.history[each].visits for each in run.inputs.problems.ids) == 4
    interrupt(world, stored["tools"], 4)
    train(world, stored["tools"])
    output = capsys.readouterr().out
    assert output.count(f"0.2.0 and goes on under {__version__}") == output.count("CHANGELOG.md") == 1
    assert [each["step"] for each in metrics_of("tools") if "eval/validation/accuracy" in each] == [0, 2, 6]
    assert results <= results_in("tools")
    now = record_of("tools")["flags"]
    assert {name for name, value in began_with.items() if now[name] != value} == set()


def test_a_run_whose_rows_are_now_read_otherwise_goes_on_and_keeps_its_held_out_rows(world, stored, capsys):
    """Release 0.2 trained on the rows whose gold is "proof", and held two of them out."""
    held_out = {row["problem"] for row in read_jsonl("reread/validation.jsonl") if row["answer"] != "proof"}
    with open_run(resolve(stored["reread"]), world) as run:
        assert [each.length for each in run.scheduler.in_flight.trajectories] == [0] * 8
        run.execute()
    assert "the training data has changed" in capsys.readouterr().out
    assert {row["problem"] for row in read_jsonl("reread/validation.jsonl")} == held_out
    rows = [row for step in range(3, 8) for row in read_jsonl(f"reread/rollouts/step_{step:05d}.jsonl")]
    assert {row["answer"] for row in rows} == {"7"} and held_out.isdisjoint(row["question"] for row in rows)
    assert (record_of("reread")["flags"]["learning_rate"], metrics_of("reread")[-1]["step"]) == (1e-6, 7)


def test_an_edit_to_plain_data_is_still_refused_under_another_release(world, stored):
    Path("sums.jsonl").write_text(Path("sums.jsonl").read_text().replace("0 + 7", "0 + 8"))
    with pytest.raises(UserError, match="the training data has changed"):
        train(world, stored["tools"])


def test_a_carried_response_whose_prompt_has_changed_is_sampled_again(world, flags, monkeypatch):
    flags |= {"fast": True, "prompt_template": "plain", "generate_max_length": 40, "max_steps": 3}
    interrupt(world, flags, 2)

    def carried_tokens():
        with open_run(resolve(flags), world) as run:
            lengths = [each.length for each in run.scheduler.in_flight.trajectories]
            assert lengths
            return sum(lengths)

    assert carried_tokens() > 0
    monkeypatch.setattr("grpocli.prompts.encoder.INSTRUCTIONS", {"boxed": "Box it."})
    assert carried_tokens() == 0
    train(world, flags)
    assert all("Box it." in row["prompt"] for row in read_jsonl(f"{flags['run_dir']}/rollouts/step_00003.jsonl"))

"""However a run ends, nothing earlier changes, and the same command finishes as an unbroken run does."""

import errno
import itertools
import json
import os
import random
import shlex
import shutil
import signal
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest
from harness import Command, Job, final_weights, kill_at, largest_difference, metrics_of, on_two_ranks, train
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from results import results_in
from tiny import REWARDS, write_problems

from grpocli import cli
from grpocli.cluster.signals import STOP_SIGNALS
from grpocli.config.resolve import resolve
from grpocli.errors import AlreadyFinished, Interrupted, RunError, Stop, UserError
from grpocli.learner.learner import Learner
from grpocli.loop import endings
from grpocli.report.phases import Phases
from grpocli.run import open_run

PHASES = ["wake", "evaluate", "generate", "sleep", "train", "save"]
LOGS = ["metrics.jsonl", "rollouts", "eval_results", "report.html"]
ENDINGS = [
    *itertools.product([*(each.name for each in STOP_SIGNALS), "exception", "closed_pipe"], PHASES),
    *itertools.product(["raise", "exit"], ["generate", "evaluate"]),
    *((output, "train") for output in [*LOGS, "saved_models", "checkpoints"]),
]
HARMLESS = ["closed_pipe", *LOGS]


@pytest.fixture
def flags(flags, tmp_path):
    """Every step has every phase."""
    held = write_problems(tmp_path / "held.jsonl", 2, start=50)
    every_step = {"save_steps": 1, "eval_steps": 1, "eval_data": held, "max_save_num": 999, "steps_per_generation": 2}
    return flags | every_step | {"reward_fn": f"{REWARDS}:faulty", "learning_rate": 1e-4, "rollout_batch_size": 2}


def fail_writes_of(output):
    def hook(event, details):
        if event in ("open", "os.rename") and not (event == "open" and details[1] in ("r", None)):
            target = Path(str(details[1] if event == "os.rename" else details[0]))
            if output in (target.name, target.parent.name):
                raise OSError(errno.ENOSPC, "No space left on device")

    sys.addaudithook(hook)


def strike(kind):
    if kind.startswith("SIG"):
        os.kill(os.getpid(), signal.Signals[kind])
    elif kind == "exception":
        raise ZeroDivisionError("a bug")
    elif kind in ("raise", "exit"):
        os.environ["REWARD_FAULT"] = kind
    elif kind == "closed_pipe":
        reader, writer = os.pipe()
        os.close(reader)
        os.dup2(writer, 1)
        os.dup2(writer, 2)
    else:
        fail_writes_of(kind)


def inject(kind, phase):
    """At the first such phase after one step. A run that survives it is stopped at its next rollout but one."""
    enter, trained = Phases.__call__, []
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup, which a run would honour

    @contextmanager
    def entering(self, name):
        with enter(self, name) as progress:
            if name == phase and len(trained) == 1 and not os.environ.get("STRUCK"):
                os.environ["STRUCK"] = "yes"
                strike(kind)
            elif name == "generate" and len(trained) == 2:
                os.kill(os.getpid(), signal.SIGTERM)
            yield progress
        trained.extend([name] * (name == "train"))

    Phases.__call__ = entering


@pytest.mark.parametrize(
    ("ranks", "count"),
    [
        (1, 4),
        pytest.param(2, 4, marks=pytest.mark.slow),
        *(pytest.param(ranks, len(ENDINGS), marks=pytest.mark.sweep) for ranks in (1, 2)),
    ],
)
def test_each_ending_at_each_phase(flags, tmp_path, ranks, count):
    """One run suffers them all in turn."""
    rng, folder, step = random.Random(ranks), Path(flags["run_dir"]), 0
    flags |= {"max_steps": 2 * count + 1}
    for kind, phase in rng.sample(ENDINGS, count):
        before = results_in(folder)
        victim = 0 if kind in (*HARMLESS, "saved_models", "checkpoints") else rng.randrange(ranks)
        job = Job(flags, tmp_path, ranks, {victim: partial(inject, kind, phase)})
        is_stopped = kind.startswith("SIG") or kind in HARMLESS
        assert job.wait() == [75 if is_stopped else 1] * ranks, (kind, phase, job.output)
        assert before <= results_in(folder), (kind, phase)
        assert (kind == "exception") == ("Traceback" in job.output), (kind, phase, job.output)
        if kind != "checkpoints":
            trained_twice = kind in (*HARMLESS, "saved_models") or (is_stopped and phase in ("sleep", "train"))
            step += 2 if trained_twice else 1
            assert max((folder / "checkpoints").iterdir()).name == f"step_{step:05d}", (kind, phase, job.output)
    before = results_in(folder)
    assert Job(flags, tmp_path, ranks).wait() == [0] * ranks
    assert before <= results_in(folder)
    assert Job(flags | {"run_dir": tmp_path / "unbroken"}, tmp_path, ranks).wait() == [0] * ranks
    assert largest_difference(final_weights(folder), final_weights(tmp_path / "unbroken")) == 0
    assert [each["step"] for each in metrics_of(folder)] == list(range(2 * count + 2))


COMMANDS = st.tuples(
    st.sampled_from(["run", "kill", "kill", "extend", "fork", "evaluate", "dry_run", "changed", "reseeded"]),
    st.sampled_from(["ab", "ba"]),
    st.booleans(),
    st.integers(0, 100),
)


@pytest.mark.slow
@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(COMMANDS, min_size=5, max_size=8))
def test_no_sequence_of_commands_loses_a_result(world, flags, tmp_path, commands):
    folders = {name: tmp_path / name / "run" for name in "ab"}
    for folder in folders.values():
        shutil.rmtree(folder, ignore_errors=True)
    for verb, (name, other), keeps_checkpoints, moment in commands:
        before = {each: results_in(folder) for each, folder in folders.items()}
        command = flags | {"run_dir": folders[name], "max_steps": 3, "save_ckpt": keeps_checkpoints}
        command |= {
            "kill": {"checkpoint_minutes": 1e-9 * (moment % 2)},
            "extend": {"max_steps": 4},
            "fork": {"resume_dir": folders[other], "max_steps": 5},
            "evaluate": {"eval_only": True},
            "dry_run": {"dry_run": True, "dry_run_prompt_len": 3, "dry_run_response_len": 3},
            "changed": {"learning_rate": 1e-3},
            "reseeded": {"seed": 7},
        }.get(verb, {})
        if verb == "kill":
            status = Command(command, tmp_path / "log", prepare=partial(kill_at, moment)).wait()
            assert status in (0, 2, -signal.SIGKILL), (tmp_path / "log").read_text()
        else:
            try:
                train(world, command)
            except (AlreadyFinished, UserError):
                assert results_in(folders[name]) == before[name]
        assert before[name] <= results_in(folders[name])
        assert before[other] == results_in(folders[other])


def test_a_reward_that_raises_at_the_last_step_leaves_the_step_before(world, flags, monkeypatch):
    flags |= {"save_steps": -1, "eval_data": None, "max_steps": 3}

    def break_the_reward_after_step_2():
        if run.store.step == 2:
            monkeypatch.setenv("REWARD_FAULT", "exit")

    with (
        pytest.raises(RunError, match=r"faulty raised SystemExit[\s\S]*Saved .*step_00002[\s\S]*model is saved"),
        open_run(resolve(flags), world, stop=break_the_reward_after_step_2) as run,
    ):
        run.execute()
    assert [path.name for path in Path(flags["run_dir"]).glob("[cs]*/*")] == ["step_00002"] * 2


def test_a_failure_between_a_steps_updates_saves_no_half_step(world, flags, monkeypatch):
    backward = Learner._backward
    monkeypatch.setattr(
        Learner, "_backward", lambda self, *rest: backward(self, *rest) if self.counts.applied < 3 else 1 / 0
    )
    with pytest.raises(ZeroDivisionError, match="already moved on from step 1"):
        train(world, flags)
    assert not (Path(flags["run_dir"]) / "checkpoints").exists()


def fail_alone_in_backward(world, flags):
    endings._SECONDS_TO_AGREE = 1
    if world.rank == 0:
        Learner._backward = lambda *_: 1 / 0
        with pytest.raises(ZeroDivisionError, match="inside a collective"):
            train(world, flags)
        os._exit(7)
    train(world, flags)


def test_a_rank_that_fails_inside_a_collective_does_not_wait_for_ever(flags):
    assert on_two_ranks(fail_alone_in_backward, flags, expected_status=7) is None


def fail_alone_with_other_weights_gathered(world, flags):
    with open_run(resolve(flags), world) as run:
        wake = run.sampler.wake

        def waking(weights):
            seconds = wake(weights)
            if run.store.step == 1:
                small = weights.policy.model.model.norm.weight
                small.all_gather()
                if world.rank == 1:
                    raise RunError("Only here.")
                small.partition()
            return seconds

        run.sampler.wake = waking
        with pytest.raises(Stop, match=r"Only here[\s\S]*model is saved"):
            run.execute()


@pytest.mark.slow
def test_zero_3_saves_after_its_ranks_stopped_at_different_points(world, flags, tmp_path):
    flags |= {"save_steps": -1, "zero_stage": 3}
    on_two_ranks(fail_alone_with_other_weights_gathered, flags)
    train(world, flags, max_steps=1, run_dir=tmp_path / "unbroken")
    assert largest_difference(final_weights(flags["run_dir"]), final_weights(tmp_path / "unbroken")) < 2e-5


def test_weights_that_are_not_finite_are_never_saved(world, flags):
    with pytest.raises(RunError, match="infinite or NaN"):
        train(world, flags, learning_rate=1e308, max_steps=1, steps_per_generation=1)
    assert not list(Path(flags["run_dir"]).glob("[cs]*/*"))


def test_a_record_that_cannot_be_finished_leaves_a_checkpoint_to_finish_from(world, flags, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(RunError, match="Cannot write"):
        patch.setattr(
            "grpocli.report.reporter.write_record", lambda *_: (_ for _ in ()).throw(RunError("Cannot write"))
        )
        train(world, flags)
    before = results_in(flags["run_dir"])
    train(world, flags)
    assert results_in(flags["run_dir"]) == before


def ignore_hangups():
    inject("SIGHUP", "wake")
    signal.signal(signal.SIGHUP, signal.SIG_IGN)


def test_under_nohup_a_hangup_ends_nothing(flags, tmp_path):
    Command(flags, tmp_path / "log", prepare=ignore_hangups).succeed()


def kill_after(steps):
    enter, trained = Phases.__call__, itertools.count()

    def entering(self, name):
        if name == "train" and next(trained) == steps:
            os.kill(os.getpid(), signal.SIGKILL)
        return enter(self, name)

    Phases.__call__ = entering


@pytest.mark.slow
def test_after_kill_9_a_new_run_prints_the_command_that_resumes_its_twin(world, flags, tmp_path, capsys):
    flags |= {"save_steps": -1, "max_steps": 4, "checkpoint_minutes": 1e-9, "save_path": tmp_path / "my runs"}
    unbroken = flags.pop("run_dir")
    assert (
        Command(flags | {"rnd_seed": True}, tmp_path / "log", prepare=partial(kill_after, 3)).wait() == -signal.SIGKILL
    )
    (twin,) = (tmp_path / "my runs").iterdir()
    assert os.listdir(twin / "checkpoints") == ["step_00003"]
    train(world, flags, rnd_seed=True, learning_rate=1e-3, max_steps=1)
    assert "unfinished" not in capsys.readouterr().out
    train(world, flags, rnd_seed=True)
    command = capsys.readouterr().out.partition("unfinished at step 3. To continue that one:\n")[2].splitlines()[0]
    assert os.listdir(max((tmp_path / "my runs").iterdir(), key=os.path.getmtime) / "checkpoints") == ["step_00004"]
    with pytest.raises(SystemExit, match="0"):
        cli.build_app(lambda config: train(world, {name: config.values()[name] for name in config.given}) or 0)(
            args=shlex.split(command)[1:]
        )
    train(world, flags, run_dir=unbroken, seed=json.loads((twin / "config.json").read_text())["seed"])
    assert largest_difference(final_weights(twin), final_weights(unbroken)) == 0


def test_a_rolling_checkpoint_displaces_none_that_was_asked_for(world, flags):
    flags |= {"save_steps": 2, "save_ckpt": True, "max_save_num": 2, "checkpoint_minutes": 1e-9, "max_steps": 9}
    with pytest.raises(Interrupted), open_run(resolve(flags), world, lambda: run.store.step == 5) as run:
        run.execute()
    assert sorted(os.listdir(Path(flags["run_dir"]) / "checkpoints")) == ["step_00002", "step_00004", "step_00005"]


def test_an_attempt_without_a_checkpoint_is_moved_aside_whole(world, flags, tmp_path):
    assert Command(flags | {"max_steps": 3}, tmp_path / "log", prepare=partial(kill_after, 2)).wait() == -signal.SIGKILL
    folder = Path(flags["run_dir"])
    before = {path.relative_to(folder): path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}
    train(world, flags, max_steps=1)
    assert all((folder / "attempts" / "001" / name).read_bytes() == data for name, data in before.items())
    assert os.listdir(folder / "saved_models") == ["step_00001"]


def test_a_run_cannot_be_forked_into_a_folder_with_results(world, flags, tmp_path):
    train(world, flags, run_dir=tmp_path / "other", seed=1, save_ckpt=True)
    train(world, flags)
    before = results_in(flags["run_dir"])
    with pytest.raises(UserError, match="did not start from"):
        train(world, flags, resume_dir=tmp_path / "other", max_steps=8)
    assert results_in(flags["run_dir"]) == before


def test_one_slurm_job_may_make_many_runs(world, flags, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "12")
    flags |= {"run_dir": None, "save_path": tmp_path / "runs", "wb_run_name": "x", "max_steps": 1}
    dry = {"dry_run": True, "dry_run_prompt_len": 3, "dry_run_response_len": 3}
    for changes in ({}, {"seed": 1}, dry, dry, {"eval_only": True}, {"eval_only": True}):
        train(world, flags, **changes)
    assert sorted(os.listdir(tmp_path / "runs")) == ["x_12", *(f"x_12_{n}" for n in range(2, 7))]
    with pytest.raises(AlreadyFinished, match="x_12_2"):
        train(world, flags, seed=1)

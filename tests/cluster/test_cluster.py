"""Real processes: launchers, signals, failures, wandb and Slurm."""

import json
import os
import re
import shutil
import signal
import struct
import subprocess
import sys
import time
from pathlib import Path

import pytest
from harness import (
    Command,
    all_gone,
    arguments,
    final_weights,
    free_port,
    largest_difference,
    metrics_of,
    train,
    wait_until,
)
from slurm_cluster import slurm_cluster
from sweep import sampled
from tiny import REWARDS, ROOT

ENDLESS = {"max_steps": 400, "reward_fn": f"{REWARDS}:slow", "learning_rate": 1e-5}


def checkpoint_step(flags):
    (checkpoint,) = (Path(flags["run_dir"]) / "checkpoints").iterdir()
    return int(checkpoint.name.removeprefix("step_"))


@pytest.mark.parametrize(
    "number", sampled([signal.SIGTERM, signal.SIGUSR1, signal.SIGINT], signal.SIGTERM, signal.SIGINT)
)
def test_a_signal_saves_and_exits_75(flags, tmp_path, number):
    command = Command(flags | ENDLESS, tmp_path / "log")
    command.wait_for_step(2)
    second = Command(flags | ENDLESS, tmp_path / "second")
    assert (second.wait(), "Another run is using" in second.output) == (2, True)
    os.kill(command.process.pid, number)
    assert command.wait() == 75, command.output
    assert checkpoint_step(flags) == metrics_of(flags["run_dir"])[-1]["step"]


def test_bad_input_exits_2_without_a_traceback(flags, tmp_path):
    command = Command(flags | {"prompt_data": "missing.jsonl"}, tmp_path / "log")
    assert command.wait() == 2
    assert "Error: There is no file" in command.output
    assert "Traceback" not in command.output


@pytest.mark.slow
def test_two_jobs_at_once_on_loopback_only(flags, tmp_path):
    flags |= {"gpus": 2, "reward_fn": f"{REWARDS}:records_ports"}
    environment = {"PORTS_FILE": str(tmp_path / "ports")}
    jobs = [Command(flags | {"run_dir": tmp_path / name}, tmp_path / f"{name}.log", environment) for name in "ab"]
    for job in jobs:
        job.succeed()
    assert largest_difference(final_weights(tmp_path / "a"), final_weights(tmp_path / "b")) == 0
    assert set((tmp_path / "ports").read_text().split()) == {"127.0.0.1"}
    assert jobs[0].output.count("step 1/2") == 1


def test_the_launcher_passes_a_signal_on(flags, tmp_path):
    command = Command(flags | ENDLESS | {"gpus": 2}, tmp_path / "log")
    command.wait_for_step(1)
    os.kill(command.process.pid, signal.SIGUSR1)
    assert command.wait() == 75, command.output
    assert checkpoint_step(flags) >= 1


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["rank", "launcher"])
def test_a_killed_process_ends_the_job_with_no_orphans(flags, tmp_path, victim):
    command = Command(flags | ENDLESS | {"gpus": 2}, tmp_path / "log", {"COLD_RANKS": "1"})
    command.wait_for_step(1)
    processes = command.descendants()
    ranks = [process for process in processes if "spawn_main" in " ".join(process.cmdline())]
    os.kill(ranks[-1].pid if victim == "rank" else command.process.pid, signal.SIGKILL)
    assert command.wait(seconds=120) == (1 if victim == "rank" else -signal.SIGKILL)
    wait_until(lambda: all_gone(processes), seconds=120)
    assert victim == "launcher" or "rank 1" in command.output


def two_nodes(flags, tmp_path):
    flags |= {"num_groups": 2, "master_addr": "127.0.0.1", "master_port": free_port()}
    return [Command(flags | {"group_rank": node}, tmp_path / f"node{node}") for node in range(2)]


def test_two_nodes_on_loopback(world, flags, tmp_path):
    flags |= {"learning_rate": 1e-4}
    train(world, flags, run_dir=tmp_path / "one")
    for node in two_nodes(flags, tmp_path):
        node.succeed()
    assert largest_difference(final_weights(tmp_path / "one"), final_weights(flags["run_dir"])) < 1e-5


def test_one_nodes_failure_ends_the_other_and_only_the_first_error_shows(flags, tmp_path):
    first, second = two_nodes(flags | {"reward_fn": f"{REWARDS}:raises_on_rank_one"}, tmp_path)
    assert (second.wait(), first.wait(seconds=120)) == (1, 1)
    assert re.search(r"raised KeyError[\s\S]*rewards.py\", line", second.output)
    assert "Traceback" not in first.output


@pytest.mark.slow
def test_ranks_join_under_torchrun(flags):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*launcher, f"--master-port={free_port()}", "-m", "grpocli", *arguments(flags)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "2 × cpu" in done.stdout


def wandb_history(folder):
    """The rows in offline run files, which are LevelDB logs of protocol buffers."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(Path(folder).glob("wandb/offline-run-*/*.wandb")):
        data, position, payload = path.read_bytes(), 7, b""
        while position + 7 <= len(data):
            _, length, kind = struct.unpack_from("<IHB", data, position)
            payload += data[position + 7 : (position := position + 7 + length)]
            if (left := -position % 32768) < 7:
                position += left
            if kind in (1, 4):
                record, payload = Record.FromString(payload), b""
                if record.HasField("history"):
                    yield path.name, {item.key or item.nested_key[0]: item.value_json for item in record.history.item}


@pytest.mark.slow
def test_wandb_is_one_offline_run_across_restarts(flags, tmp_path):
    flags |= {"use_wb": True, "save_ckpt": True, "save_steps": 2, "max_steps": 3}
    no_key = {"WANDB_MODE": None, "WANDB_API_KEY": None, "HOME": str(tmp_path), "NETRC": str(tmp_path / "netrc")}
    (first := Command(flags, tmp_path / "log", no_key)).succeed()
    (sync,) = re.findall(r"wandb sync .*?run-\*", " ".join(first.output.split()))
    (offline,) = Path(flags["run_dir"]).glob("wandb/offline-run-*")
    began_online = shutil.copytree(offline, offline.with_name(offline.name.removeprefix("offline-")))
    listed = subprocess.run(f"{sys.executable} -m {sync} --dry-run", shell=True, capture_output=True, text=True)
    assert "Would sync 2 run" in listed.stdout + listed.stderr
    shutil.rmtree(began_online)
    assert "Warning: wandb" not in first.output
    (Path(flags["run_dir"]) / "checkpoints" / "step_00003" / "checkpoint.json").unlink()  # so step 3 runs twice
    time.sleep(1)  # wandb names its folder by the second
    Command(flags | {"max_steps": 5}, tmp_path / "log", no_key).succeed()
    names, rows = zip(*wandb_history(flags["run_dir"]), strict=True)
    assert len(set(names)) == 1
    assert [int(row["_step"]) for row in rows] == [1, 2, 3, 4, 5]
    assert json.loads(rows[-1]["actor/rewards"]) == pytest.approx(metrics_of(flags["run_dir"])[-1]["actor/rewards"])
    assert "samples" in rows[-1]


@pytest.mark.slurm
def test_the_sbatch_script_through_a_signal_a_requeue_and_a_finish(flags, tmp_path):
    del flags["run_dir"]
    flags |= {
        "max_steps": 25,
        "max_silent_steps": 25,  # the recipe's seed is random, and some learn this task in ten steps
        "reward_fn": f"{REWARDS}:slow",
        "train_batch_size": 8,
        "eval_steps": -1,
        "save_path": tmp_path,
    }
    log = tmp_path / "job.log"
    resources = ["--ntasks-per-node=2", "--gpus-per-node=2", "--cpus-per-task=1", f"--output={log}"]
    with slurm_cluster() as slurm:
        words = [
            "sbatch",
            "--parsable",
            *resources,
            "shell/math_rl.sbatch",
            *arguments(flags),
            "--no-bf16",
            "--no-use-wb",
        ]
        job = slurm(*words, cwd=ROOT).strip()

        def has_ended():
            return re.search("JobState=(COMPLETED|FAILED)", slurm("scontrol", "show", "job", job))

        wait_until(lambda: (log.exists() and "step  2/25" in log.read_text()) or has_ended())
        slurm("scancel", "--signal=USR1", job)
        wait_until(has_ended, seconds=300)
        state = slurm("scontrol", "show", "job", job)
    assert "JobState=COMPLETED" in state, log.read_text()
    assert "Restarts=1" in state
    assert all(text in log.read_text() for text in ("2 × cpu", "Stopped by a signal", "Resumed from"))
    (folder,) = tmp_path.glob(f"*_{job}")
    assert [each["step"] for each in metrics_of(folder)] == list(range(1, 26))


@pytest.mark.slurm
def test_the_study_script_runs_each_preset_with_each_seed(tmp_path, monkeypatch):
    (recipe := tmp_path / "recipe.sh").write_text(f'echo "$*" >> {tmp_path}/runs')
    for name, value in {"RECIPE": str(recipe), "PRESETS": "grpo dapo", "SEEDS": "4 5"}.items():
        monkeypatch.setenv(name, value)
    resources = ["--ntasks-per-node=1", "--gpus-per-node=1", "--cpus-per-task=1", "--mem=100", "--output=/dev/null"]
    with slurm_cluster() as slurm:
        slurm("sbatch", "--wait", "--array=0-3", *resources, "shell/study.sbatch", cwd=ROOT)
    runs = re.findall(r"--preset (\w+) --seed (\d) --no-rnd_seed", (tmp_path / "runs").read_text())
    assert sorted(runs) == [("dapo", "4"), ("dapo", "5"), ("grpo", "4"), ("grpo", "5")]


@pytest.mark.slurm
def test_the_last_task_of_an_array_requeues_only_itself(tmp_path, monkeypatch):
    """That task has the whole array's job id."""
    (recipe := tmp_path / "recipe.sh").write_text(f"""
        cd {tmp_path}
        echo "$SLURM_ARRAY_TASK_ID" >> starts
        trap 'exit 75' USR1
        [ "${{SLURM_RESTART_COUNT:-0}}" = 0 ] || touch done
        until [ -e done ]; do sleep 0.1; done
    """)
    for name, value in {"RECIPE": str(recipe), "PRESETS": "grpo", "SEEDS": "4 5"}.items():
        monkeypatch.setenv(name, value)
    resources = ["--ntasks-per-node=1", "--gpus-per-node=1", "--cpus-per-task=1", "--mem=100", "--output=/dev/null"]
    starts = tmp_path / "starts"
    with slurm_cluster() as slurm:
        job = slurm("sbatch", "--parsable", "--array=0-1", *resources, "shell/study.sbatch", cwd=ROOT).strip()
        wait_until(lambda: starts.exists() and len(starts.read_text().split()) == 2)
        slurm("scancel", "--signal=USR1", "--batch", f"{job}_1")
        wait_until(lambda: not slurm("squeue", "--noheader").strip(), seconds=300)
    assert sorted(starts.read_text().split()) == ["0", "1", "1"]

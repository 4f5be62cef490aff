import gc
import os
import random
import tempfile
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
from device import DEVICE, PLAIN
from hypothesis import settings

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1")
os.environ["DS_ACCELERATOR"] = DEVICE  # DeepSpeed chooses on import
os.environ["HF_MODULES_CACHE"] = os.path.join(tempfile.gettempdir(), f"grpo-train-tests-{os.getuid()}")
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=150, database=None)
settings.load_profile("quick")
gc.set_threshold(50_000)  # imports and models make many objects and little garbage


def pytest_addoption(parser):
    parser.addoption("--sample", type=int, help="run only this many of the selected tests")
    parser.addoption("--sample-seed", default="", help="chooses them")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if count := config.getoption("sample"):
        chosen = random.Random(config.getoption("sample_seed")).sample(items, min(count, len(items)))
        items[:] = [item for item in items if item in chosen]


def pytest_unconfigure():
    gc.unfreeze()  # or vLLM's extensions report leaks at exit


@pytest.fixture(scope="module", autouse=True)
def frozen_imports():
    """DeepSpeed collects garbage at every swap of the optimiser, and need not visit what earlier tests imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def unsynced_files():
    """Waiting for the disk takes a fifth of a tiny run, and matters only in a power cut. A `Command` still waits."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: None)
        yield


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """`models("qwen2")` is the folder of a tiny model of that kind."""
    from tiny import write_model

    root = tmp_path_factory.mktemp("models")

    def folder(kind="llama", seed=0):
        path = root / f"{kind}-{seed}"
        if not path.exists():
            write_model(path, kind, seed)
        return str(path)

    return folder


@pytest.fixture(scope="session")
def world():
    from grpocli.cluster.placement import Placement
    from grpocli.cluster.world import join

    return join(Placement(), DEVICE)


@pytest.fixture(scope="session")
def grader():
    from grpocli.answers.grader import Grader

    with Grader() as shared:
        yield shared


@pytest.fixture(scope="session", autouse=True)
def shared_graders():
    """A grading process takes two seconds to start, so runs in this process share one. A `Command` has its own."""
    from grpocli.answers.grader import Grader

    with ExitStack() as open_graders, pytest.MonkeyPatch.context() as patch:

        @cache
        def shared(*arguments):
            grader = open_graders.enter_context(Grader(*arguments))
            return SimpleNamespace(submit=grader.submit, same=grader.same, close=lambda: None)

        patch.setattr("grpocli.reward.scorer.Grader", shared)
        yield


@pytest.fixture
def flags(models, tmp_path):
    """A run of a few seconds whose reward always varies."""
    from tiny import REWARDS, write_problems

    return PLAIN | {
        "pretrain": models(),
        "prompt_data": write_problems(tmp_path / "train.jsonl", 8),
        "prompt_template": "no",
        "reward_fn": f"{REWARDS}:sevens",
        "device": DEVICE,
        "rollout_batch_size": 4,
        "num_samples": 4,
        "generate_max_length": 8,
        "eval_generate_max_length": 8,
        "num_prompt_epoch": 200,
        "max_steps": 2,
        "beta": 0,
        "learning_rate": 1e-2,
        "lr_scheduler": "constant",
        "run_dir": str(tmp_path / "run"),
    }


@pytest.fixture(scope="session")
def finished(world, tmp_path_factory):
    """`finished(flags)` is the folder of a whole run. Tests with equal flags and files share it, to read only."""
    from harness import train

    folders = {}

    def folder(flags):
        contents = {name: Path(value).read_text() for name, value in flags.items() if os.path.isfile(str(value))}
        key = repr(sorted((flags | contents | {"run_dir": None}).items()))
        if key not in folders:
            path = tmp_path_factory.mktemp("finished")
            train(world, flags, run_dir=path)
            folders[key] = path
        return folders[key]

    return folder

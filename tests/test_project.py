"""The shape of the code, and docs that must follow it."""

import ast
import configparser
import importlib
import re
import sys
from functools import cache
from graphlib import TopologicalSorter
from operator import attrgetter

import pytest
import torch
from tiny import ROOT, make_groups

from grpocli.config import reference
from grpocli.config.config import FLAGS
from grpocli.config.resolve import resolve

# Each may import only those before it.
LAYERS = """
    __init__ errors records user_code uncertainty config cluster objective model answers
    reward prompts rollout learner storage report startup loop run checkup commands cli __main__ released
""".split()
SOURCES = sorted((ROOT / "grpocli").rglob("*.py"))
PAGES = [ROOT / "README.md", ROOT / "data" / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@cache
def imports(path):
    names = []
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
    return names


def test_imports_run_one_way():
    graph = {".".join(path.relative_to(ROOT).with_suffix("").parts): set(imports(path)) for path in SOURCES}
    for module, imported in graph.items():
        for name in imported & graph.keys():
            assert LAYERS.index(name.split(".")[1]) <= LAYERS.index(module.split(".")[1]), f"{module} imports {name}"
    TopologicalSorter(graph).prepare()  # raises on a cycle


@pytest.mark.parametrize(
    "library", ["deepspeed", "vllm", "wandb", "math_verify", "datasets", "peft", "typer", "rich", "tensorboard"]
)
def test_each_outside_library_stands_behind_one_file(library):
    assert len([path for path in SOURCES if any(name.split(".")[0] == library for name in imports(path))]) == 1


def test_every_imported_package_is_declared():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    lines = (setup["options"]["install_requires"] + setup["options.extras_require"]["vllm"]).split()
    declared = {re.match(r"[\w-]+", line)[0].replace("-", "_") for line in lines}
    imported = {name.split(".")[0] for path in SOURCES for name in imports(path)}
    assert imported - sys.stdlib_module_names - declared == {"grpocli"}


def test_the_flag_reference_is_current():
    assert (ROOT / "docs" / "flags.md").read_text() == reference.markdown() + "\n"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_docs_link_to_files_that_exist(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_messages_name_flags_that_exist():
    known = {*FLAGS, *(flag.alias for flag in FLAGS.values()), "help", "no", "dry_run_"}
    named = {
        name for path in SOURCES for name in re.findall(r"(?<![\w-])--([a-z][a-z_0-9]+)(?![\w-])", path.read_text())
    }
    assert named - known - {"no_"} == set()


RELEASED = [line.split() for line in (ROOT / "tests" / "released_names.txt").read_text().splitlines()]


def test_every_released_name_is_still_importable():
    for module, *names in RELEASED:
        if module != "grpocli.reward.algebra":  # it changes latex2sympy for the whole process
            for name in names:
                assert attrgetter(name)(importlib.import_module(module)) is not None
    assert importlib.import_module("grpocli.rollout.kv_cache") is importlib.import_module(
        "grpocli.rollout.decoding.kv_cache"
    )
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("grpocli.never_was")


def test_the_package_does_not_use_its_old_names():
    importers = [path.name for path in SOURCES if "grpocli.released" in imports(path)]
    old = {module for module, *_ in RELEASED if not (ROOT / f"{module.replace('.', '/')}.py").exists()}
    assert (importers, [name for path in SOURCES for name in imports(path) if name in old]) == ([], [])


def test_a_program_written_for_the_first_release(world, flags):
    from grpocli.preflight import preflight
    from grpocli.storage.saver import RunState, Saver
    from grpocli.wiring import model_loader

    from grpocli.learner.learner import Learner, Lesson
    from grpocli.learner.models import Models
    from grpocli.objective.losses import clipped

    for expected in (RunState(), RunState(1, prompts_drawn=4)):
        with preflight(resolve(flags | {"save_ckpt": True, "max_logprob_gap": 10}), world) as checked:
            config, inputs = checked.config, checked.inputs
            learner = Learner(config, Models(config, model_loader(config, inputs, world), world), world, 2)
            saver = Saver(config.output, checked.claim, learner, inputs.vocabulary.tokenizer, world)
            assert saver.restore() == expected
            assert isinstance(learner.train(make_groups(), 1), Lesson)
            saver.save(RunState(expected.step + 1, prompts_drawn=4), last=False)
    assert clipped(torch.tensor(2.0), None, torch.tensor(1.0), 0.5, 0.5) == (1.5, True)

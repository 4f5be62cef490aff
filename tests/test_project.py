"""The shape of the code, and docs that must follow it."""

import ast
import configparser
import re
import sys
from functools import cache

import pytest
from tiny import ROOT

from grpocli.config import help, oat, other_trainers, reference
from grpocli.config.config import FLAGS

SOURCES = sorted((ROOT / "grpocli").rglob("*.py"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "data" / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@cache
def imports(path):
    names = []
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
    return names


@pytest.mark.parametrize(
    "library", ["deepspeed", "vllm", "wandb", "math_verify", "datasets", "peft", "typer", "rich", "tensorboard"]
)
def test_each_outside_library_stands_behind_one_file(library):
    assert len([path for path in SOURCES if any(name.split(".")[0] == library for name in imports(path))]) == 1


def test_every_imported_package_is_declared():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    extras = setup["options.extras_require"]
    lines = (setup["options"]["install_requires"] + extras["vllm"] + extras["judge"]).split()
    declared = {re.match(r"[\w-]+", line)[0].replace("-", "_") for line in lines}
    imported = {name.split(".")[0] for path in SOURCES for name in imports(path)}
    assert imported - sys.stdlib_module_names - declared == {"grpocli", "PIL"} and "pillow" in declared


def test_the_generated_pages_are_current():
    assert (ROOT / "docs" / "trl_and_verl.md").read_text() == other_trainers.markdown() + "\n"
    assert (ROOT / "docs" / "flags.md").read_text() == reference.markdown() + "\n"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_docs_link_to_files_that_exist(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_messages_name_flags_that_exist():
    known = {
        *FLAGS,
        *(flag.alias for flag in FLAGS.values()),
        *oat.VALUED,
        "help",
        "help_all",
        "help_on",
        "name",
        "mem",  # Slurm's
        "no",
        "dry_run_",
    }
    named = {
        name for path in SOURCES for name in re.findall(r"(?<![\w-])--([a-z][a-z_0-9]+)(?![\w-])", path.read_text())
    }
    assert named - known - {"no_"} == set()


def test_oats_flags_that_change_nothing_are_listed():
    names = [*" ".join(oat.WHY_UNUSED).split(), "oracle", "oracle_type"]
    for text in (reference.markdown(), help.everything()):
        assert [name for name in names if not re.search(rf"--{name}\b", text)] == []

"""The sandbox on machines as clusters set them up, each simulated in a namespace or a folder that the test makes."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
from sandboxes import machine_has

from grpocli.errors import UserError
from grpocli.sandbox.python import PythonSandbox

pytestmark = pytest.mark.slow

TRAINER = """
import sys
from grpocli.errors import UserError
from grpocli.sandbox.python import PythonSandbox
try:
    sandbox = PythonSandbox(30, 500, sys.argv[1])
except UserError as error:
    sys.exit(str(error))
for code in sys.argv[2:]:
    print(sandbox.session(0).run(code).text.partition(":")[0])
sandbox.close()
"""


def start(kind, *cells, prefix=(), python=sys.executable, **variables):
    command = [*prefix, python, "-c", TRAINER, kind, *cells]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def assert_holds(kind, file, **setup):
    """It computes with the BLAS, and reaches neither this file nor a port that is open on loopback."""
    file.write_text("42")
    with socket.create_server(("127.0.0.1", 0)) as server:
        cells = [
            "import csv, hashlib, numpy.ma\nnumpy.linalg.solve(2 * numpy.eye(99), numpy.ones(99)).sum().item()",
            f"open({str(file)!r}).read()",
            f"import os\nos.listdir({str(file.parent)!r}).index({file.name!r})",
            f"import socket\nsocket.create_connection({server.getsockname()!r})",
        ]
        done = start(kind, *cells, **setup)
    assert done.returncode == 0, done.stderr
    computed, read, listed, connected = done.stdout.splitlines()
    assert (computed, connected) == ("49.5", "PermissionError")
    assert {read, listed} <= {"PermissionError", "FileNotFoundError", "ValueError"}


def closing_namespaces(*names):
    """Runs a command as a plain user, within a user namespace of its own whose limits on these are 0."""
    if not machine_has("bubblewrap"):
        pytest.skip("This machine lacks bubblewrap or namespaces.")
    settings = " && ".join(f"echo 0 > /proc/sys/user/max_{name}_namespaces" for name in names)
    script = f'{settings} && exec unshare --map-user=1000 --map-group=1000 "$@"'
    return ["unshare", "--map-root-user", "sh", "-c", script, "sh"]


@pytest.mark.parametrize("closed", [["net"], ["net", "ipc", "uts", "pid", "cgroup"]], ids=" ".join)
def test_namespaces_that_a_site_has_closed_are_done_without(kind, tmp_path, closed):
    assert_holds(kind, tmp_path / "answers", prefix=closing_namespaces(*closed))


def test_without_mount_namespaces_the_refusal_says_so():
    refusal = start("bubblewrap", prefix=closing_namespaces("mnt")).stderr
    assert "Allow user and mount namespaces" in refusal
    assert "Install" not in refusal


def numpy_with_blas_in(folder):
    """A copy whose RPATH names folder/spack/blas, where the wheel's names numpy.libs, which is as long."""
    own = Path(numpy.__file__).parent
    if not own.with_name("numpy.libs").is_dir():
        pytest.skip("This numpy is no wheel.")
    shutil.copytree(own, folder / "numpy", ignore=shutil.ignore_patterns("tests"))
    shutil.copytree(own.with_name("numpy.libs"), folder / "spack" / "blas")
    for extension in (folder / "numpy").rglob("*.so"):
        extension.write_bytes(extension.read_bytes().replace(b"/numpy.libs", b"/spack/blas"))
    return folder / "spack" / "blas"


def test_a_blas_that_is_found_by_rpath_and_through_links_loads(kind, tmp_path):
    """As in conda, numpy asks for one library by two names."""
    blas = numpy_with_blas_in(tmp_path)
    (library,) = blas.glob("*openblas*")
    library.symlink_to(library.rename(blas / "libversioned.so.0.3").name)
    (alias := library.with_name(library.name.replace("openblas", "openalso"))).symlink_to(library.name)
    for extension in (tmp_path / "numpy" / "linalg").glob("*.so"):
        extension.write_bytes(extension.read_bytes().replace(library.name.encode(), alias.name.encode()))
    assert_holds(kind, blas / "libanswers.so", PYTHONPATH=f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}")


def test_a_library_that_cannot_be_found_is_named(tmp_path, monkeypatch):
    shutil.rmtree(numpy_with_blas_in(tmp_path))
    monkeypatch.setattr(numpy.__spec__, "origin", str(tmp_path / "numpy" / "__init__.py"))
    with pytest.raises(UserError, match=r"cannot load its libraries: ImportError: \S*openblas\S*: cannot open"):
        PythonSandbox(1, 100)


def test_a_long_library_path_costs_nothing_and_shows_only_what_is_loaded(kind, tmp_path):
    modules = tmp_path / "software" / "a-toolchain-with-a-long-name-2024a" / "lib"
    shutil.copytree(numpy_with_blas_in(tmp_path), modules)
    shutil.rmtree(tmp_path / "spack")
    for number in range(4000):
        (modules / f"libmodule{number}.so").touch()
    paths = {"PYTHONPATH": tmp_path, "LD_LIBRARY_PATH": modules}
    variables = {name: f"{path}:{os.environ.get(name, '')}" for name, path in paths.items()}
    assert_holds(kind, modules / "libanswers.so", **variables)


def test_of_packages_within_the_standard_library_only_those_offered_are_read(kind, tmp_path):
    """That is conda's layout."""
    standard = Path(os.__file__).parent
    copy = tmp_path / "lib" / standard.name
    shutil.copytree(standard, copy, ignore=shutil.ignore_patterns("site-packages", "test", "config-*", "*.opt-?.pyc"))
    (tmp_path / "bin").mkdir()
    python = shutil.copy(os.path.realpath(sys.executable), tmp_path / "bin" / "python")
    for library in Path(sys.base_prefix, "lib").glob("libpython*.so*"):
        shutil.copy(library, tmp_path / "lib")
    numpy_with_blas_in(copy / "site-packages")
    path = ":".join([str(copy / "site-packages"), *(each for each in sys.path if not each.startswith(str(standard)))])
    root = Path(sys.modules["grpocli"].__file__).parent.parent
    assert_holds(kind, copy / "site-packages" / "answers.jsonl", python=python, PYTHONPATH=f"{root}:{path}")


CROWD = """
import resource, sys
from concurrent.futures import ThreadPoolExecutor
from grpocli.sandbox.python import PythonSandbox
resource.setrlimit(resource.RLIMIT_NOFILE, (48, 48))
sandbox = PythonSandbox(30, 500, sys.argv[1])
sessions = [sandbox.session(seed, {"own": lambda seed=seed: seed}) for seed in range(60)]
with ThreadPoolExecutor(60) as threads:
    list(threads.map(lambda session: session.run("x = own()"), sessions))
    print(*threads.map(lambda session: session.run("x").text, sessions))
sandbox.close()
"""


def test_more_sessions_than_descriptors_all_keep_their_variables(kind):
    done = subprocess.run([sys.executable, "-c", CROWD, kind], capture_output=True, text=True)
    assert done.stdout.split() == list(map(str, range(60))), done.stderr

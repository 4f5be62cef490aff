"""The files that confined code may read: Python, numpy, sympy and shared libraries, never the folders around them."""

import importlib.util
import json
import os
import site
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from grpocli.errors import UserError

_PACKAGES = ("grpocli", "landlockpy", "mpmath", "numpy", "seccompy", "sympy")
_SYSTEM = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/etc/ld.so.cache")
_INSTALLED_PACKAGES = ("site-packages", "dist-packages", "python*/site-packages", "python*/dist-packages")
_ENVIRONMENT = {
    "PYTHONHASHSEED": "0",
    "PYTHONUTF8": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
}


@dataclass(frozen=True)
class Readable:
    """What the sandbox shows of the host. Of the entries that hold a path, the innermost decides."""

    paths: list[str]
    hidden: list[str]  # folders of installed packages within those paths, which may hold data sets
    packages: dict[str, str]  # the `__init__.py` of each package that is offered


def interpreter() -> str:
    """The Python that the virtual environment was made from, which needs nothing of that environment."""
    return os.path.realpath(getattr(sys, "_base_executable", sys.executable))


def python_command(settings: dict[str, object]) -> list[str]:
    """Runs `inside/start.py` with none of the user's folders on its path."""
    script = Path(__file__).resolve().parent / "inside" / "start.py"
    return [interpreter(), "-S", "-P", "-B", str(script), json.dumps(settings)]


def python_environment() -> dict[str, str]:
    return _ENVIRONMENT | {name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"}


def find_readable() -> Readable:
    packages = {name: _init_file(name) for name in _PACKAGES}
    files = {name: Path(file) for name, file in packages.items()}
    own = files.pop("grpocli")
    standard = [Path(os.__file__).parent, *(Path(entry) for entry in sys.path if entry.endswith("/lib-dynload"))]
    standard += [Path(os.__file__).resolve().parent, *(folder.resolve() for folder in standard)]
    shared = {path for path in (*map(Path, _SYSTEM), *standard) if path.exists()}
    hidden = {each for folder in shared for each in _installed_packages(folder)}
    paths = shared | {Path(interpreter()), own, own.parent / "sandbox", *_shared_libraries(packages)}
    for name, file in files.items():
        paths |= {file.parent, file.parent.with_name(f"{name}.libs")}

    def is_shown_already(path: Path) -> bool:
        return next((parent not in hidden for parent in path.parents if parent in paths or parent in hidden), False)

    needed = [str(path) for path in paths if path.exists() and not is_shown_already(path)]
    return Readable(sorted(needed), sorted(map(str, hidden)), packages)


def _init_file(package: str) -> str:
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        raise UserError(f"The Python sandbox needs the package {package}. Install it with `pip install {package}`.")
    return os.path.realpath(spec.origin)


def _installed_packages(folder: Path) -> Iterator[Path]:
    """Conda keeps them inside the standard library's folder, and Linux distributions inside /usr/lib."""
    for pattern in _INSTALLED_PACKAGES:
        yield from (each for each in folder.glob(pattern) if each.resolve().is_relative_to(folder.resolve()))
    for each in map(Path, site.getsitepackages()):
        if each.is_dir() and each.resolve().is_relative_to(folder.resolve()):
            yield folder / each.resolve().relative_to(folder.resolve())


def _shared_libraries(packages: dict[str, str]) -> Iterator[Path]:
    """Those that Python and numpy load. The loader itself is asked, since clusters steer it in many ways."""
    command = python_command({"do": "list libraries", "packages": packages})
    done = subprocess.run(command, env=python_environment(), cwd="/", capture_output=True, text=True)
    if done.returncode != 0:
        raise UserError(
            f"The Python sandbox cannot load its libraries: {last_line(done.stderr, done.returncode)} It runs"
            f" {interpreter()} with LD_LIBRARY_PATH as its only variable. Install a numpy that loads that way."
        )
    loaded = [Path(name) for name in json.loads(done.stdout) if os.path.isabs(name)]
    files = {path.resolve() for path in loaded}
    # The loader reports a library once, though it may be asked for it by several names, as libblas and libcblas are.
    searched = map(Path, os.environ.get("LD_LIBRARY_PATH", "").split(":"))
    folders = {*(path.parent for path in loaded), *filter(Path.is_absolute, searched)}
    links = [each for folder in folders for each in folder.glob("lib*.so*") if each.is_symlink()]
    aliases = [each for each in links if each.exists() and each.resolve() in files]
    # MKL opens the kernels for an operation only when that is first used.
    mkl_folders = {file.parent for file in files if file.name.startswith("libmkl_")}
    for path in (*loaded, *aliases, *(each for folder in mkl_folders for each in folder.glob("libmkl_*.so*"))):
        yield Path(os.path.normpath(path))
        yield (path := path.parent.resolve() / path.name)
        while path.is_symlink() and path.exists():  # Debian's BLAS, for one, is reached through /etc/alternatives.
            target = path.parent / path.readlink()
            yield (path := target.parent.resolve() / target.name)


def last_line(output: str, status: int | None) -> str:
    """Why a process that was started here has ended."""
    lines = output.strip().splitlines()
    return f"{lines[-1].rstrip('.')}." if lines else f"It ended with status {status}."

"""The files that confined code may read: Python, numpy, sympy and shared libraries, never the folders around them."""

import importlib.util
import os
import sys
from pathlib import Path

from grpocli.errors import RunError

_PACKAGES = ("grpocli", "landlockpy", "mpmath", "numpy", "seccompy", "sympy")
_SYSTEM = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/etc/ld.so.cache")


def interpreter() -> str:
    """The Python that the virtual environment was made from, which needs nothing of that environment."""
    return os.path.realpath(getattr(sys, "_base_executable", sys.executable))


def package_files() -> dict[str, str]:
    """The `__init__.py` of each package that the sandbox imports."""
    files = {}
    for name in _PACKAGES:
        spec = importlib.util.find_spec(name)
        if spec is None or spec.origin is None:
            raise RunError(f"The package {name} is missing. Install it with `pip install {name}`.")
        files[name] = os.path.realpath(spec.origin)
    return files


def readable_paths() -> list[str]:
    """Files and folders that exist, none of them inside another."""
    files = {name: Path(file) for name, file in package_files().items()}
    own = files.pop("grpocli")
    standard = [Path(os.__file__).parent, *(Path(entry) for entry in sys.path if entry.endswith("/lib-dynload"))]
    paths = {*map(Path, _SYSTEM), Path(interpreter()), own, own.parent / "sandbox"}
    paths |= {*standard, *(folder.resolve() for folder in standard)}
    for name, file in files.items():
        paths |= {file.parent, file.parent.with_name(f"{name}.libs")}
    # A conda prefix or /usr/local may hold data as well, so only the libraries in them are listed.
    folders = [Path(sys.base_prefix, "lib"), Path(interpreter()).parent.parent / "lib"]
    folders += map(Path, os.environ.get("LD_LIBRARY_PATH", "").split(":"))
    for folder in filter(Path.is_absolute, folders):
        paths |= {file for pattern in ("lib*.so", "lib*.so.*") for file in folder.glob(pattern) if file.is_file()}
    return sorted(str(path) for path in paths if os.path.exists(path) and paths.isdisjoint(path.parents))

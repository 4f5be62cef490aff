"""The script of the warm process. It finds a few packages by their files, so no folder of the user's is on its path."""

import importlib.util
import json
import os
import sys
from importlib.machinery import ModuleSpec
from typing import Any


class PackageFinder:
    """An import hook that knows the `__init__.py` of each package that the sandbox offers.

    It finds the standard library's modules too. Python would list their folder, which Landlock denies if it holds
    installed packages.
    """

    def __init__(self, files: dict[str, str]) -> None:
        self._files = files

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name in self._files:
            return importlib.util.spec_from_file_location(name, self._files[name])
        stem = os.path.join(os.path.dirname(os.__file__), name)
        file = next(filter(os.path.isfile, (f"{stem}.py", f"{stem}/__init__.py")), None)
        return importlib.util.spec_from_file_location(name, file) if file else None


def main(settings: dict[str, Any]) -> None:
    sys.meta_path.append(PackageFinder(settings["packages"]))
    if settings["do"] == "list libraries":
        from grpocli.sandbox.inside.loader import shared_libraries

        print(json.dumps(shared_libraries()))
    else:
        from grpocli.sandbox.inside.server import serve

        serve(settings["kind"], settings["paths"], settings["hidden"], settings["folder"])


if __name__ == "__main__":
    try:
        main(json.loads(sys.argv.pop()))
    except Exception as error:
        # The trainer shows the last line. numpy wraps the loader's one line in a page of advice.
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        sys.exit(f"{type(cause).__name__}: {' '.join(str(cause).split())}")

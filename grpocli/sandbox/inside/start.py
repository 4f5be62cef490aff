"""The script of the warm process. It finds a few packages by their files, so no folder of the user's is on its path."""

import importlib.util
import json
import sys
from importlib.machinery import ModuleSpec


class PackageFinder:
    """An import hook that knows the `__init__.py` of each package that the sandbox offers."""

    def __init__(self, files: dict[str, str]) -> None:
        self._files = files

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return importlib.util.spec_from_file_location(name, self._files[name]) if name in self._files else None


if __name__ == "__main__":
    settings = json.loads(sys.argv.pop())
    sys.meta_path.append(PackageFinder(settings["packages"]))

    from grpocli.sandbox.inside.server import serve

    serve(settings["kind"], settings["readable"], settings["folder"])

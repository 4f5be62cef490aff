"""Fetch a hub model into the hub's cache, file by file, since many mirrors serve files but list none."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub as hub
from transformers.dynamic_module_utils import get_relative_imports

from grpocli.errors import first_line
from grpocli.model import files

log = logging.getLogger(__name__)

_PATIENCE_SECONDS = 10


@dataclass(frozen=True)
class Snapshot:
    """One commit of a hub model. Its folder is named after the commit."""

    name: str
    revision: str | None
    folder: Path
    is_online: bool

    def fetch(self, file: str) -> bool:
        """Whether the model has the file. A failed download raises, so that it never passes for an absent file."""
        path = self.folder / file
        is_wanted = self.is_online and not path.exists() and _exists(self.name, file, self.revision)
        if is_wanted and Path(hub.hf_hub_download(self.name, file, revision=self.revision)) != path:
            raise OSError("the model got a new commit during the download")
        return path.exists()

    def fetch_settings(self) -> None:
        """All but the weights: configs, the tokenizer, and any code of the model's own."""
        for file in (files.ADAPTER_CONFIG, files.GENERATION_CONFIG, *files.TOKENIZER_FILES, *files.PROCESSOR_FILES):
            self.fetch(file)
        auto_maps = [files.read_json(path).get("auto_map") for path in self.folder.glob("*config.json")]
        modules = re.findall(r"'(\w+)\.\w+'", str(auto_maps))
        for module in modules:  # the list grows as it is read
            if self.fetch(f"{module}.py"):
                modules += set(get_relative_imports(self.folder / f"{module}.py")) - set(modules)

    def fetch_weights(self) -> None:
        log.info(f"Downloading the weights of {self.name}.")
        if any(map(self.fetch, files.WEIGHT_FILES)):
            for shard in files.weight_files(self.folder):
                self.fetch(str(shard.relative_to(self.folder)))


def open_snapshot(name: str, revision: str | None) -> Snapshot:
    """With its settings fetched. Where the hub cannot be asked, the cached copy."""
    configs = (files.CONFIG, files.ADAPTER_CONFIG)
    try:
        if not (config := next((file for file in configs if _exists(name, file, revision)), None)):
            raise OSError(f"the hub has no {files.CONFIG} under that name and revision")
        folder = Path(hub.hf_hub_download(name, config, revision=revision)).parent
    except Exception as error:
        cached = [hub.try_to_load_from_cache(name, file, revision=revision) for file in configs]
        if not (paths := [Path(path) for path in cached if isinstance(path, str)]):
            raise
        if not hub.is_offline_mode():
            log.warning(f"Using the cached {name}, since asking the hub failed ({first_line(error)}).")
        return Snapshot(name, revision, paths[0].parent, is_online=False)
    snapshot = Snapshot(name, revision, folder, is_online=True)
    snapshot.fetch_settings()
    return snapshot


def _exists(name: str, file: str, revision: str | None) -> bool:
    try:
        hub.get_hf_file_metadata(hub.hf_hub_url(name, file, revision=revision), timeout=_PATIENCE_SECONDS)
    except hub.errors.HfHubHTTPError as error:
        # Some mirrors answer 403 for a file that they lack.
        if error.response.status_code not in (403, 404) or isinstance(error, hub.errors.GatedRepoError):
            raise
        return False
    return True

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
_CONFIGS = (files.CONFIG, files.ADAPTER_CONFIG)
_ABSENT = (403, 404)  # Some mirrors answer 403 for a file that they lack.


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
        is_wanted = self.is_online and not path.exists() and not _absence(self.name, file, self.revision)
        if is_wanted and Path(hub.hf_hub_download(self.name, file, revision=self.revision)) != path:
            raise OSError("the model got a new commit during the download")
        return path.exists()

    def fetch_settings(self) -> None:
        """All but the weights: configs, the tokenizer, and any code of the model's own."""
        for file in (files.ADAPTER_CONFIG, files.GENERATION_CONFIG, *files.TOKENIZER_FILES, *files.PROCESSOR_FILES):
            self.fetch(file)
        for file in self._named_templates():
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

    def _named_templates(self) -> list[str]:
        try:
            entries = hub.list_repo_tree(self.name, files.TEMPLATE_FOLDER, revision=self.folder.name)
            return [entry.path for entry in entries if entry.path.endswith(".jinja")]
        except (hub.errors.HfHubHTTPError, ValueError):  # There is no such folder, or this mirror lists nothing.
            return [f"{files.TEMPLATE_FOLDER}/tool_use.jinja"]


def open_snapshot(name: str, revision: str | None) -> Snapshot:
    """With its settings fetched. Where the hub cannot be asked, the cached copy."""
    paths = (hub.try_to_load_from_cache(name, file, revision=revision) for file in _CONFIGS)
    cached = next((Path(path).parent for path in paths if isinstance(path, str)), None)
    if cached and cached.name == revision and _is_whole(cached):  # A commit never changes.
        return Snapshot(name, revision, cached, is_online=False)
    try:
        snapshot = Snapshot(name, revision, _fetch_config(name, revision).parent, is_online=True)
        snapshot.fetch_settings()
    except Exception as error:
        if not cached:
            raise
        if not hub.is_offline_mode():
            log.warning(f"Using the cached {name}, since asking the hub failed ({first_line(error)}).")
        return Snapshot(name, revision, cached, is_online=False)
    return snapshot


def _is_whole(folder: Path) -> bool:
    """Weights are fetched last, but another program may have cached them without the tokenizer."""
    return files.has_weights(folder) and any(
        (folder / file).exists() for file in (files.ADAPTER_CONFIG, *files.TOKENIZER_FILES)
    )


def _fetch_config(name: str, revision: str | None) -> Path:
    refusals = []
    for file in _CONFIGS:
        if not (refusal := _absence(name, file, revision)):
            return Path(hub.hf_hub_download(name, file, revision=revision))
        refusals.append(refusal)
    raise refusals[0]


def _absence(name: str, file: str, revision: str | None, *, retries: bool = False) -> Exception | None:
    """The hub's answer if it has no such file for us, and None if it has one."""
    url = hub.hf_hub_url(name, file, revision=revision)
    try:
        hub.get_hf_file_metadata(url, timeout=_PATIENCE_SECONDS, retry_on_errors=retries)
    except hub.errors.HfHubHTTPError as error:
        status = error.response.status_code
        if status in _ABSENT and not isinstance(error, hub.errors.GatedRepoError):
            return error
        # The library's retries are for a hub that is busy. One that does not answer at all would take minutes of them.
        if not retries and (status in (408, 429) or status >= 500):
            return _absence(name, file, revision, retries=True)
        raise
    return None

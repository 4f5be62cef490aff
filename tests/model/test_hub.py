"""Fetching models, from a mirror of our own on loopback that serves files and nothing else."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from harness import arguments
from huggingface_hub import constants

from grpocli.errors import Unavailable
from grpocli.model import source
from grpocli.model.tokenizer import copy_tokenizer, load_tokenizer
from grpocli.prompts.arrow import HubDatasets

FIRST, SECOND = "a" * 40, "b" * 40


class Mirror(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        if self.server.is_stalled:
            self.server.closing.wait(60)
            return
        if status := self.server.failure(self.path):
            self.send_response(status)
            self.send_header("X-Error-Message", "the reason of the hub")
            self.send_header("Content-Length", 0)
            self.end_headers()
            return
        asked = re.fullmatch(r"/us/tiny/resolve/(\w+)/([^?]+)", self.path)
        commit = asked and self.server.branches.get(asked[1], asked[1])
        path = self.server.commits[commit] / asked[2] if commit in self.server.commits else None
        if not (path and path.is_file()):
            self.send_error(404)
            return
        body = path.read_bytes()
        self.send_response(200)
        for header in {"Content-Length": len(body), "X-Repo-Commit": commit, "ETag": f'"{oid(body)}"'}.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def oid(data):
    return hashlib.sha1(b"blob %d\0%s" % (len(data), data)).hexdigest()


@pytest.fixture
def hub(models):
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.requests, server.is_stalled, server.closing = [], False, threading.Event()
        server.commits = {FIRST: Path(models()), SECOND: Path(models(seed=1))}
        server.failure = lambda _: None
        server.branches = {"main": FIRST, "next": SECOND}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()


@pytest.fixture
def run(hub, flags, tmp_path):
    """Trains a model from the mirror, with a cache that starts empty."""
    endpoint = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path / "home")}
    online = os.environ | endpoint | {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}

    def command(name, status=0, **changes):
        words = arguments(flags | {"pretrain": "us/tiny", "run_dir": tmp_path / name, "max_steps": 1} | changes)
        hub.requests.clear()
        done = subprocess.run([sys.executable, "-m", "grpocli", *words], env=online, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr

    return command


@pytest.mark.slow
def test_one_rank_asks_and_a_stalled_hub_yields_to_the_cache(hub, run, tmp_path):
    run("two", gpus=2, lora_rank=2)
    assert len([path for path in hub.requests if path.endswith("/model.safetensors")]) <= 3, "two HEADs and one GET"
    adapter = json.loads((tmp_path / "two/saved_models/step_00001/adapter/adapter_config.json").read_text())
    assert (adapter["base_model_name_or_path"], adapter["revision"]) == ("us/tiny", FIRST)
    hub.is_stalled = True
    assert "Using the cached us/tiny" in run("stalled")
    assert len([path for path in hub.requests if "us/tiny" in path]) == 1


@pytest.mark.slow
def test_the_commit_is_recorded_and_a_resumed_run_uses_it(hub, run, tmp_path):
    assert "any --revision" in run("run", status=2, revision="never")
    run("run", revision="next")
    hub.branches["next"] = FIRST
    run("run", revision="next", max_steps=2)
    assert json.loads((tmp_path / "run" / "config.json").read_text())["revisions"] == {"us/tiny": SECOND}


@pytest.fixture
def locate(hub, tmp_path, monkeypatch):
    """Looks the model up as a new run would, in this process. The library's retries do not wait."""
    endpoint = f"http://127.0.0.1:{hub.server_port}"
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", endpoint)
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda _: None)
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def folder(**revisions):
        hub.requests.clear()
        source.use_revisions(revisions)
        return source.locate("pretrain", "us/tiny", weights=True).folder

    yield folder
    source.use_revisions({})


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_hub_is_asked_again_and_then_yields_to_the_cache(hub, locate, caplog, status):
    hub.failure = lambda path: status if hub.requests.count(path) == 1 else None
    assert (locate().name, "Using the cached" in caplog.text) == (FIRST, False)
    hub.failure = lambda path: status if path.endswith("tekken.json") else None
    assert (locate().name, "Using the cached" in caplog.text) == (FIRST, True)


def test_a_file_that_cannot_be_fetched_is_never_taken_for_absent(hub, locate):
    hub.failure = lambda path: 503 if path.endswith("generation_config.json") else None
    with pytest.raises(Unavailable, match="503"):
        locate()


def test_a_pinned_commit_that_is_cached_asks_nothing(hub, locate):
    first = locate(**{"us/tiny": FIRST})
    assert (locate(**{"us/tiny": FIRST}), hub.requests) == (first, [])


def test_a_refusal_gives_the_hubs_own_reason(hub, locate):
    hub.failure = lambda _: 403
    with pytest.raises(Unavailable, match="403 Forbidden: the reason of the hub"):
        locate()


def test_the_template_for_tools_is_fetched_and_saved(hub, locate, tmp_path):
    hub.commits[FIRST] = Path(shutil.copytree(hub.commits[FIRST], tmp_path / "model"))
    (tmp_path / "model/additional_chat_templates").mkdir()
    (tmp_path / "model/additional_chat_templates/tool_use.jinja").write_text("with tools")
    locate()
    (saved := tmp_path / "saved").mkdir()
    copy_tokenizer(load_tokenizer("pretrain", "us/tiny"), saved)
    assert load_tokenizer("pretrain", str(saved)).get_chat_template(tools=[{}]) == "with tools"


def test_offline_a_data_set_is_read_at_its_pinned_commit_or_refused(tmp_path, monkeypatch):
    import datasets
    from datasets.packaged_modules.json.json import Json

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path)
    (cached := tmp_path / "us___sums/main/0.0.0").mkdir(parents=True)
    for commit in (FIRST, SECOND):
        (rows := tmp_path / f"{commit}.jsonl").write_text(json.dumps({"commit": commit}))
        builder = Json(dataset_name="sums", config_name="main", data_files={"train": [str(rows)]})
        builder.download_and_prepare()
        shutil.move(builder.cache_dir, cached / commit)
    for commit in (FIRST, SECOND):
        sets = HubDatasets({"datasets/main@us/sums": commit})
        assert list(sets.splits("main@us/sums")["train"]) == [(1, {"commit": commit})]
        assert sets.commits == {"datasets/main@us/sums": commit}
    with pytest.raises(Unavailable, match=f"commit {'c' * 40} .* not cached"):
        HubDatasets({"datasets/main@us/sums": "c" * 40}).splits("main@us/sums")

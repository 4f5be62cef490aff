"""Fetching models, from a mirror of our own on loopback that serves files and nothing else."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from harness import arguments

FIRST, SECOND = "a" * 40, "b" * 40
pytestmark = pytest.mark.slow


class Mirror(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        if self.server.is_stalled:
            self.server.closing.wait(60)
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
        server.branches = {"main": FIRST, "next": SECOND}
        threading.Thread(target=server.serve_forever, daemon=True).start()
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


def test_one_rank_asks_and_a_stalled_hub_yields_to_the_cache(hub, run, tmp_path):
    run("two", gpus=2, lora_rank=2)
    assert len([path for path in hub.requests if path.endswith("/model.safetensors")]) <= 3, "two HEADs and one GET"
    adapter = json.loads((tmp_path / "two/saved_models/step_00001/adapter/adapter_config.json").read_text())
    assert (adapter["base_model_name_or_path"], adapter["revision"]) == ("us/tiny", FIRST)
    hub.is_stalled = True
    assert "Using the cached us/tiny" in run("stalled")
    assert len([path for path in hub.requests if "us/tiny" in path]) == 1


def test_the_commit_is_recorded_and_a_resumed_run_uses_it(hub, run, tmp_path):
    assert "any --revision" in run("run", status=2, revision="never")
    run("run", revision="next")
    hub.branches["next"] = FIRST
    run("run", revision="next", max_steps=2)
    assert json.loads((tmp_path / "run" / "config.json").read_text())["revisions"] == {"us/tiny": SECOND}

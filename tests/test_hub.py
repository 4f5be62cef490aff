"""Fetching models, against a hub of our own on loopback."""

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

COMMIT = "a" * 40
pytestmark = pytest.mark.slow


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        if self.server.is_stalled:
            self.server.closing.wait(60)
            return
        files = {path.name: path.read_bytes() for path in self.server.model.iterdir()}
        if name := re.search(r"/resolve/\w+/([^?]+)", self.path):
            body = files[name[1]]
        elif "/tree/" in self.path:
            entries = [
                {"type": "file", "path": name, "size": len(data), "oid": oid(data)} for name, data in files.items()
            ]
            body = json.dumps(entries).encode()
        else:
            body = json.dumps({"id": "us/tiny", "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}).encode()
        self.send_response(200)
        for header in {"Content-Length": len(body), "X-Repo-Commit": COMMIT, "ETag": f'"{oid(body)}"'}.items():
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
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.model, server.requests, server.is_stalled, server.closing = Path(models()), [], False, threading.Event()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()


def test_one_rank_asks_and_a_stalled_hub_yields_to_the_cache(hub, flags, tmp_path):
    def run(name, **changes):
        words = arguments(flags | {"pretrain": "us/tiny", "run_dir": tmp_path / name, "max_steps": 1} | changes)
        hub.requests.clear()
        return subprocess.run([sys.executable, "-m", "grpocli", *words], env=online, capture_output=True, text=True)

    endpoint = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path / "home")}
    online = os.environ | endpoint | {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
    done = run("two", gpus=2, lora_rank=2)
    assert done.returncode == 0, done.stderr
    assert "Asking the hub for us/tiny" in done.stdout
    assert len([path for path in hub.requests if path.endswith("/model.safetensors")]) <= 2, "one HEAD and one GET"
    assert len([path for path in hub.requests if "/api/models" in path]) <= 4, hub.requests
    adapter = tmp_path / "two" / "saved_models" / "step_00001" / "adapter" / "adapter_config.json"
    assert json.loads(adapter.read_text())["base_model_name_or_path"] == "us/tiny"
    hub.is_stalled = True
    done = run("stalled")
    assert done.returncode == 0, done.stderr
    assert "Using the cached us/tiny" in done.stdout
    assert len([path for path in hub.requests if "us/tiny" in path]) == 1

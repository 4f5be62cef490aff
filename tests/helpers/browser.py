"""A real Chromium with no network, driven over its debugging pipe."""

import base64
import json
import os
import subprocess
import tempfile
from contextlib import contextmanager
from itertools import count

from harness import wait_until


class Page:
    def __init__(self, process):
        self._process, self._ids, self._buffer, self._session = process, count(1), b"", {}
        target = self.send("Target.createTarget", url="about:blank")["targetId"]
        self._session = {"sessionId": self.send("Target.attachToTarget", targetId=target, flatten=True)["sessionId"]}
        self.requests = []
        self.send("Network.enable")

    def send(self, method, **params):
        number = next(self._ids)
        self._process.stdin.write(
            json.dumps({"id": number, "method": method, "params": params, **self._session}).encode()
        )
        self._process.stdin.write(b"\0")
        self._process.stdin.flush()
        while (message := self._receive()).get("id") != number:
            if message.get("method") == "Network.requestWillBeSent":
                self.requests.append(message["params"]["request"]["url"])
        return message["result"]

    def _receive(self):
        while b"\0" not in self._buffer:
            data = self._process.stdout.read1()
            assert data, "Chromium has exited"
            self._buffer += data
        message, _, self._buffer = self._buffer.partition(b"\0")
        return json.loads(message)

    def open(self, path):
        self.send("Page.navigate", url=path.as_uri())
        wait_until(lambda: self("location.protocol + document.readyState") == "file:complete")

    def __call__(self, expression):
        answer = self.send("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def screenshot(self, path):
        path.write_bytes(base64.b64decode(self.send("Page.captureScreenshot")["data"]))


@contextmanager
def browser():
    quiet = "gpu quic background-networking component-update sync".split()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        options = ["--headless", "--no-first-run", "--remote-debugging-pipe", f"--user-data-dir={profile}"]
        options += ["--host-resolver-rules=MAP * ~NOTFOUND", "--window-size=1300,1500"]
        options += [f"--disable-{each}" for each in quiet] + ["--no-sandbox"] * (os.geteuid() == 0)
        command = ["sh", "-c", 'exec chromium "$@" 3<&0 4>&1 >&2', "sh", *options]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            try:
                yield Page(process)
            finally:
                process.kill()

"""The manual's worked examples, run as they are printed."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from tiny import ROOT


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.slow
def test_the_study(tmp_path):
    """It downloads the 135M model."""
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "HF_HUB_OFFLINE": "0"}
    script = "".join(blocks("study.md", "bash"))
    done = subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    assert len(re.findall(r"^--preset (?:drgrpo|grpo) +1, 2 +\d +[\d.]+% ± ", done.stdout, re.MULTILINE)) == 2
    assert (tmp_path / "compare.html").exists()
    assert "\\boxed{" in done.stdout.splitlines()[-1]

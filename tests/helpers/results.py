"""What a run folder holds, to show that none of it is ever lost."""

import hashlib
from collections import Counter
from pathlib import Path

from grpocli.config.runs import RESULTS
from grpocli.storage.attempts import read_metrics
from grpocli.storage.checkpoint import is_rolling


def results_in(folder):
    """Each result's name and contents, wherever under the folder it lies. Rolling checkpoints are meant to go."""
    found = Counter()
    for root in [Path(folder), *Path(folder).glob("attempts/*")]:
        for path in (path for name in RESULTS for path in (root / name).rglob("*") if path.is_file()):
            name = path.relative_to(root)
            is_card = name.name == "README.md"  # it gains the results of an evaluation that was cut short
            if not is_card and not any(part.startswith(".") for part in name.parts) and not is_rolling(path.parent):
                found[str(name), hashlib.sha1(path.read_bytes()).hexdigest()] += 1
        found.update(("metrics", each["step"], *item) for each in read_metrics(root)[0] for item in each.items())
    return set(found)

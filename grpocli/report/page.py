"""report.html: one file with inline charts, the latest evaluation and a sample of responses. It needs no network."""

import base64
import hashlib
import re
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from grpocli.records import Metrics, Reason
from grpocli.report.charts import Chart, Reading, chart, templates
from grpocli.report.console import accuracies, with_interval
from grpocli.report.plan import Plan
from grpocli.report.samples import SampleBook, Shown
from grpocli.report.thumbnails import thumbnail
from grpocli.storage.files import write_text

_SECONDS_BETWEEN_PAGES = 10

# Each chart's lines: by name, or as a pattern whose groups name them.
_CHARTS: dict[str, dict[str, str] | str] = {
    "Reward": {"mean reward": "actor/rewards"},
    "Negative log-likelihood": {"nats per token": "train/nll"},
    "Hints": {"share shown": "hints/share", "reward with one": "hints/rewards", "reward without": "hints/bare_rewards"},
    "Accuracy, with 95% intervals": r"eval/(.+)/accuracy",
    "pass@k and maj@k, over benchmarks": r"eval/average/((?:pass|maj)@(?!1$)\d+)",
    "Each reward function": r"reward/(.+)/mean",
    "Reward by source": r"source/([^/]+)/rewards",
    "Training accuracy by source": r"source/([^/]+)/accuracy",
    "Evaluated accuracy by source": r"source/([^/]+/eval/[^/]+)/accuracy",
    "Response length": {"tokens": "actor/response_tok_len"},
    "Turns and tool calls": {"turns": "actor/turns", "calls": "tool/calls"},
    "Failed calls": {"errors": "tool/frac_errors", "timeouts": "tool/frac_timeouts"},
    "Entropy": {"nats per token": "train/entropy"},
    "KL to the reference": {"nats per token": "train/kl3"},
    "Clipped share of tokens": {"clipped": "train/pg_clipfrac"},
    "Sampler gap": {
        "fresh tokens": "train/sampler_learner_logprob_gap_fresh",
        "all": "train/sampler_learner_logprob_gap",
    },
    "KL to the teacher": {"nats per token": "train/teacher_kl"},
    "Reward reasons": {reason.value: f"reward/frac_{reason}" for reason in Reason},
    "Group labels": {name: f"dyn/frac_{name}" for name in ("outcome_variation", "silent", "all_max", "process_only")},
    "Sampler": {"occupancy": "perf/sampler_occupancy", "stale tokens": "rollout/frac_stale_tokens"},
    "Seconds per phase": {name: f"perf/{name}_time" for name in ("wake", "generate", "train", "evaluate", "save")},
    "Gradient norm": {"before clipping": "train/policy_grad_norm"},
}


def _chart(title: str, lines: Mapping[str, str] | str, history: Sequence[Metrics], keys: Sequence[str]) -> Chart | None:
    if isinstance(lines, str):
        matched = {found[1]: key for key in keys if (found := re.fullmatch(lines, key))}
        lines = {name: key for name, key in matched.items() if name != "average" or len(matched) > 2}
        if all(each.get(key) == each.get("actor/rewards") for each in history for key in lines.values()):
            return None  # it would repeat the first chart
    elif "train/kl3" in lines.values() and not any(each.get("train/kl3") for each in history):
        return None  # the run has no reference
    return chart(title, {name: _readings(key, history) for name, key in lines.items()})


def _readings(key: str, history: Sequence[Metrics]) -> list[Reading]:
    return [
        Reading(each["step"], each[key], each.get(f"{key}_low", each[key]), each.get(f"{key}_high", each[key]))
        for each in history
        if key in each
    ]


def evaluation_table(metrics: Metrics) -> list[list[str]]:
    """With its header."""
    shares = [key.removeprefix("eval/average/") for key in metrics if re.fullmatch(r"eval/average/(pass|maj)@\d+", key)]
    shares = [name for name in shares if not name.endswith("@1")]
    header = ["Benchmark", "Problems", "Accuracy (95% interval)", *shares, "Truncated", "Tokens"]

    def row(name: str) -> list[str]:
        forms = {"eval_count": ",.0f", **dict.fromkeys([*shares, "frac_truncated"], ".1%"), "response_tok_len": ".0f"}
        keys = {f"eval/{name}/{figure}": form for figure, form in forms.items()}
        count, *others = (format(metrics[key], form) if key in metrics else "" for key, form in keys.items())
        return [name, count, with_interval(metrics, name), *others]

    return [header, *map(row, accuracies(metrics))]


def render_page(title: str, plan: Plan, history: Sequence[Metrics], samples: Sequence[Shown], *, live: bool) -> str:
    step = int(history[-1]["step"]) if history else 0
    keys = list(dict.fromkeys(key for metrics in history for key in metrics))
    charts = [_chart(name, lines, history, keys) for name, lines in _CHARTS.items()]
    evaluated = next((metrics for metrics in reversed(history) if accuracies(metrics)), None)
    questions = defaultdict(list)
    for each in samples:
        questions[each.origin, each.question, each.answer, each.images].append(each)
    script = resources.files("grpocli.report").joinpath("responses.js").read_text()
    return (
        templates()
        .get_template("page.html")
        .render(
            title=title,
            plan=plan,
            step=step,
            live=live,
            charts=[each for each in charts if each],
            evaluation=evaluated and (evaluated["step"], evaluation_table(evaluated)),
            samples=samples,
            questions=questions,
            thumbnail=thumbnail,
            script=script,
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        )
    )


class PageSink:
    """Draws the page from `history`, which the metrics log keeps current."""

    def __init__(self, folder: Path, plan: Plan, history: Sequence[Metrics]) -> None:
        self._folder, self._plan, self._history = folder, plan, history
        self._book = SampleBook(folder)
        self._due = 0.0

    def log(self, metrics: Metrics, samples: Sequence[dict[str, Any]]) -> None:
        self._book.add(int(metrics["step"]), samples)
        if time.monotonic() >= self._due:
            self._write(live=True)

    def close(self) -> None:
        self._write(live=False)

    def _write(self, *, live: bool) -> None:
        page = render_page(self._folder.name, self._plan, self._history, self._book.shown(self._history), live=live)
        write_text(self._folder / "report.html", page)
        self._due = time.monotonic() + _SECONDS_BETWEEN_PAGES

"""The report, the comparison, TensorBoard's events, the console and the model card."""

import csv
import json
import logging
import re
import shutil
import sys
from itertools import pairwise
from pathlib import Path

import pytest
from browser import browser
from harness import arguments, metrics_of, read_jsonl, train
from reciters import real_template, write_reciter
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny import END, EOS, REWARDS, ROOT, write_problems
from transformers import AutoModelForCausalLM

from grpocli import cli
from grpocli.errors import UserError
from grpocli.report.charts import Reading, chart
from grpocli.report.console import Console
from grpocli.report.page import PageSink
from grpocli.uncertainty import difference_interval

HOSTILE = "</pre><script>document.title='ran'</script><img src=x>"
needs_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")


@pytest.fixture
def flags(flags, tmp_path):
    return flags | {"eval_data": write_problems(tmp_path / "held.jsonl", 3, start=50), "eval_steps": 1}


def compare(runs, capsys, *more_runs):
    capsys.readouterr()
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--compare", runs, *more_runs])
    return [re.split(r"  +", line) for line in capsys.readouterr().out.splitlines()]


def assert_fits_a_phone(page):
    page.send("Emulation.setDeviceMetricsOverride", width=380, height=800, deviceScaleFactor=1, mobile=False)
    assert page("document.documentElement.scrollWidth") <= 380


def write_long_run(folder, steps, text):
    history, sink = [], None
    for step in range(1, steps + 1):
        figures = {f"eval/b{n}/accuracy{end}": step / steps for n in range(6) for end in ("", "_low", "_high")}
        history.append({"step": step, "actor/rewards": step % 7, "reward/a/mean": 1, **figures})
        row = dict.fromkeys(("prompt", "response", "answer", "extracted"), text) | {"advantage": 0}
        rows = [row | {"reason": ["wrong", "correct"][n % 2], "reward": n} for n in range(24)]
        sink = sink or PageSink(folder, [("Model", text)], history)
        sink.log(history[-1], rows)
    sink.close()


def test_a_series_of_zeros_has_no_negative_axis():
    drawn = chart("Clipped share", {"run": [Reading(step, 0.0, 0.0, 0.0) for step in (1, 2)]})
    assert [float(label) for _, label in drawn.y_ticks][:: len(drawn.y_ticks) - 1] == [0, 1]


def test_the_report_stays_small_and_spans_the_run(tmp_path):
    (tmp_path / "eval_results").mkdir()
    text = '"' * 20_000
    row = {"input": text, "output": [text], "reasons": ["wrong"], "scores": [0], "reference": text, "extracted": [text]}
    for name in (f"{step}_b{n}.json" for step in (1, 2000) for n in range(6)):
        (tmp_path / "eval_results" / name).write_text(json.dumps([row] * 12))
    write_long_run(tmp_path, 2000, text)
    page = (tmp_path / "report.html").read_text()
    steps = sorted(
        {int(step) for step in re.findall(r'data-origin="train".*\s*<td data-label="step">(\d+)</td>', page)}
    )
    assert len(page.encode()) < 5e6
    assert (steps[0], steps[-1]) == (1, 2000)
    assert max(later - earlier for earlier, later in pairwise(steps)) <= 128


@needs_chromium
def test_in_a_browser_responses_sort_filter_and_search_and_stay_text(tmp_path):
    write_long_run(tmp_path, 3, HOSTILE)
    column = (
        "[...document.querySelectorAll('tbody tr[data-reason]:not([hidden])')].map(row => row.cells[%d].textContent)"
    )
    choose = (
        "{ const field = document.getElementById('%s'); field.value = '%s'; field.dispatchEvent(new Event('input')) }"
    )
    with browser() as page:
        page.open(tmp_path / "report.html")
        assert page("[document.scripts.length, document.images.length, document.title]") == [1, 0, tmp_path.name]
        assert set(page(column % 0)) == {HOSTILE}
        for is_descending in (False, True):
            page("[...document.querySelectorAll('th')].find(th => th.textContent == 'Reward').click()")
            rewards = [float(each) for each in page(column % 4)]
            assert rewards == sorted(rewards, reverse=is_descending) != rewards[::-1]
        page(choose % ("reason", "wrong"))
        assert set(page(column % 3)) == {"wrong"}
        page(choose % ("search", "no such text"))
        assert page(column % 0) == []
        page(choose % ("search", "DOCUMENT.TITLE"))
        assert page(column % 0)
        assert page("document.querySelectorAll('tr.question').length") == 1
        assert "mean reward: 2 at 2" in page(
            "[...document.querySelectorAll('rect title')].map(each => each.textContent)"
        )
        assert_fits_a_phone(page)
        assert page.requests == [(tmp_path / "report.html").as_uri()]


def test_an_evaluations_report_shows_its_numbers_and_responses(world, flags):
    train(world, flags, eval_only=True, eval_n=2, eval_temperature=1)
    page = (Path(flags["run_dir"]) / "report.html").read_text()
    assert all(text in page for text in ("Accuracy (95% interval)", "pass@2", "maj@2", "<polygon", "50+1="))


@needs_chromium
def test_comparing_groups_seeds_and_shows_only_what_differs(world, flags, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    flags |= {"run_dir": None, "save_path": "runs", "max_steps": 1, "stop": HOSTILE}
    for seed in (1, 2):
        train(world, flags, preset="drgrpo", seed=seed, stop="abc")
        train(world, flags, preset="rloo", seed=seed)
    folders = sorted(Path("runs").iterdir())
    assert [re.sub(r"_[\d-]+$", "", each.name) for each in folders] == [
        f"llama-0_{preset}_seed{seed}" for preset in ("drgrpo", "rloo") for seed in (1, 2)
    ]
    header, first, second, _ = compare("runs/*drgrpo*,runs/*rloo*", capsys)
    assert header == ["Flags", "Seeds", "Step", "held", "Reward", "Time", "Difference from the first (95% interval)"]
    assert re.fullmatch(r"[-+][\d.]+ \([-+][\d.]+ to [-+][\d.]+\)", second[-1])
    rows = list(csv.DictReader(Path("compare.csv").read_text().splitlines()))
    assert [row["difference_low"] != "" for row in rows] == [False] * 3 + [True] * 3
    assert (first[:3], second[0]) == (["--stop abc --preset drgrpo", "1, 2", "1"], f"--stop {HOSTILE} --preset rloo")
    one, other = (metrics_of(each)[-1]["actor/rewards"] for each in folders[:2])
    assert first[4] == f"{(one + other) / 2:.3f} ± {abs(one - other) / 2**0.5:.3f}"
    with browser() as page:
        page.open(tmp_path / "compare.html")
        assert page("[document.scripts.length, document.images.length]") == [0, 0]
        titles = page("[...document.querySelectorAll('h2')].map(each => each.textContent)")
        assert {"Accuracy on held, by step", "Accuracy on held, by time in seconds"} <= set(titles)
        assert HOSTILE in page("document.body.innerText")
        assert_fits_a_phone(page)


def test_a_fork_has_a_baseline_but_no_difference_on_other_problems(world, flags, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    train(world, flags, run_dir="old", max_steps=1, eval_steps=5)
    other = write_problems(tmp_path / "held.jsonl", 3, start=70)
    fork = {"flags_from": "old", "resume_dir": "old", "run_dir": "new", "max_steps": 2, "eval_data": other}
    train(world, fork, stop="x" * 120)
    assert "whatever the flags" not in capsys.readouterr().out
    assert [each["step"] for each in metrics_of("new") if "eval/held/accuracy" in each] == [1, 2]
    (warning,), header, *rows, _ = compare("old", capsys, "new")
    assert "'new' was evaluated on other problems" in warning
    assert [(row[0], row[-1]) for row in rows] == [("old", "-"), ("new", "-")]
    assert header[0] == "First run"


def test_a_runs_held_out_problems_are_never_exported(world, flags, tmp_path):
    train(world, flags, max_steps=1, val_size=2, max_eval=1, save_best=None)
    again = {"eval_only": True, "pretrain": flags["run_dir"], "export_sft": tmp_path / "sft", "run_dir": tmp_path / "e"}
    with pytest.raises(UserError, match="must not be to held-out problems"):
        train(world, again)
    train(world, again, eval_data=(problems := Path(flags["run_dir"], "problems.jsonl")))
    (results,) = (tmp_path / "e" / "eval_results").iterdir()
    assert len(json.loads(results.read_text())) == len(read_jsonl(problems))


def test_a_message_is_shown_once_though_a_library_has_set_up_logging(capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler(sys.stdout)])
    with Console(enabled=True):
        logging.getLogger("grpocli.any").warning("Once.")
    assert capsys.readouterr().out == "Warning: Once.\n"


def test_comparing_reads_the_first_releases_runs_and_refuses_what_is_no_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert compare(str(ROOT / "tests" / "format_v1" / "run"), capsys)[1][0] == "all"
    with pytest.raises(SystemExit, match="2"):
        cli.main(["--compare", "nothing/*"])
    assert "holds no run folder" in capsys.readouterr().err


def test_tensorboard_reads_each_step_once_after_a_resume(world, flags):
    flags |= {"use_tb": True, "save_ckpt": True, "save_steps": 1}
    train(world, flags, max_steps=3)
    shutil.rmtree(Path(flags["run_dir"]) / "checkpoints" / "step_00003")
    train(world, flags, max_steps=4)
    events = EventAccumulator(f"{flags['run_dir']}/tensorboard", {"tensors": 0}, purge_orphaned_data=False).Reload()
    assert [each.step for each in events.Scalars("eval/held/accuracy")] == [0, 1, 2, 3, 4]
    expected = [each["actor/rewards"] for each in metrics_of(flags["run_dir"])[1:]]
    assert [each.value for each in events.Scalars("actor/rewards")] == pytest.approx(expected)


def test_lines_give_the_time_left_and_bars_a_real_count(world, flags, monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    train(world, flags)
    output = capsys.readouterr().out
    assert re.search(r"step 1/2 .* \dm\d\ds left", output)
    assert "16/16" in output
    assert "/?" not in output
    with Console(enabled=True) as console, console.progress("wake"):
        pass
    assert "━" not in capsys.readouterr().out


def test_a_saved_model_has_a_card_and_stops_where_training_did(world, flags, tmp_path, capsys):
    (template := tmp_path / "template.txt").write_text("```a {question}\n")
    shutil.copytree(flags["pretrain"], base := tmp_path / "base")
    (base / "generation_config.json").write_text(json.dumps({"eos_token_id": END}))
    train(world, flags, pretrain=base, prompt_template=template, stop="7", preset="rloo", rnd_seed=True)
    saved = Path(flags["run_dir"]) / "saved_models" / "step_00002"
    card = (saved / "README.md").read_text()
    seed = json.loads((Path(flags["run_dir"]) / "config.json").read_text())["seed"]
    wanted = (
        str(base),
        flags["prompt_data"],
        "REINFORCE",
        f"--seed={seed}",
        "At step 2",
        "````text\n```a {question}\n",
    )
    assert [text for text in (*wanted, 'Stop strings: `"7"`') if text not in card] == []
    settings = AutoModelForCausalLM.from_pretrained(saved).generation_config
    assert (settings.eos_token_id, settings.stop_strings) == ([EOS, END], ["7"])
    assert {path.stat().st_mode for path in saved.iterdir()} == {template.stat().st_mode}
    scope = {"folder": saved, "question": "1+1="}
    exec(re.search(r"````python\n(.*?)\n````", card, re.DOTALL)[1], scope)
    assert scope["inputs"].input_ids[0].tolist().count(0) == 1


def test_the_plan_shows_rewards_correctness_evaluation_and_a_prompt_with_its_white_space(flags, tmp_path, capsys):
    (template := tmp_path / "template.txt").write_text("{question} \n")
    flags |= {"prompt_template": template, "reward_fn": f"{REWARDS}:sevens@0.5", "generate_max_length": 64}
    with pytest.raises(SystemExit, match="0"):
        cli.main(arguments(flags | {"print_plan": True}))
    plan = capsys.readouterr().out
    wanted = (f"0.5 × {REWARDS}:sevens", "built-in grader", "held (3); 1 per problem, greedy, up to 8", r"'<s>0+0= \n'")
    assert [text for text in (*wanted, "Evaluation cuts responses at 8 tokens") if text not in plan] == []


def test_a_comparison_goes_where_it_is_asked_and_overwrites_no_table_of_the_users(tmp_path):
    words = ["--compare", str(ROOT / "tests" / "format_v1" / "run"), "--compare_out", str(tmp_path / "new" / "study")]
    for _ in range(2):
        with pytest.raises(SystemExit, match="0"):
            cli.main(words)
    assert sorted(each.name for each in (tmp_path / "new").iterdir()) == ["study.csv", "study.html"]
    (tmp_path / "new" / "study.csv").write_text("problem,answer")
    with pytest.raises(SystemExit, match="2"):
        cli.main(words)


def test_the_interval_over_seeds_is_welchs():
    assert difference_interval([1, 3], [0, 0]) == pytest.approx((2 - 12.706, 2 + 12.706), abs=1e-3)
    assert difference_interval([1, 2, 3], [0, 1, 2]) == pytest.approx((1 - 2.267, 1 + 2.267), abs=1e-3)
    assert difference_interval([1], [0, 1]) is None


def test_axes_end_where_the_data_do():
    (points,) = chart(
        "", {"": [Reading(step, value, value, value) for step, value in ((1, 41), (13, 57))]}
    ).lines.values()
    assert points == [(56, 170), (390, 10)]


def test_the_closing_table_has_pass_at_k_and_maj_at_k(world, flags, capsys):
    train(world, flags, eval_n=3, eval_temperature=1, max_steps=1)
    assert re.search(r"^Accuracy +step 0 +step 1 +pass@3 +maj@3 +change", capsys.readouterr().out, re.MULTILINE)


def test_exported_responses_are_distinct_finished_and_correct_and_trl_trains_on_them(world, tmp_path):
    model = write_reciter(tmp_path / "model", ["So \\boxed{2}", "<|im_end|>"], real_template("qwen2_5"), "qwen2")
    flags = {"pretrain": model, "eval_only": True, "eval_data": write_problems(tmp_path / "rows.jsonl", 3), "eval_n": 2}
    flags |= {"export_sft": (path := tmp_path / "sft.jsonl"), "save_path": tmp_path, "eval_generate_max_length": 9}
    train(world, flags)
    (row,) = read_jsonl(path)
    assert [each["role"] for each in row["messages"]] == ["system", "user", "assistant"]
    assert [each["content"] for each in row["messages"][1:]] == ["1+1=", "So \\boxed{2}"]
    with pytest.raises(UserError, match="exists already"):
        train(world, flags)
    from datasets import load_dataset
    from trl import SFTConfig, SFTTrainer

    rows = load_dataset("json", data_files=str(path), split="train", cache_dir=tmp_path / "cache")
    settings = SFTConfig(tmp_path / "sft", use_cpu=True, bf16=False, max_steps=1, report_to="none", save_strategy="no")
    assert SFTTrainer(model, settings, train_dataset=rows).train().training_loss > 0

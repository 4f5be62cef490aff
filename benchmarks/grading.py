"""Grades per second beside plain math-verify's, from a cold cache: python benchmarks/grading.py [--data SOURCE]

Each group has 8 responses to one problem: 4 state the gold, 3 state two other problems' answers, and 1 has no box.
With --labelled FILE, whose rows hold `response`, `answer`, `correct` and perhaps `question`, it gives both graders'
accuracy instead.
"""

import argparse
import json
import random
import time
from pathlib import Path

from math_verify import parse, verify

from grpocli.answers.golds import UnusableGold, gold_answers
from grpocli.answers.grader import Grader
from grpocli.prompts.arrow import HubDatasets
from grpocli.prompts.columns import ANSWER_NAMES, QUESTION_NAMES, ColumnSpec, cell
from grpocli.prompts.sources import Reading, open_source
from grpocli.prompts.turns import question_text

REASONING = "We set up the equation $3x + 5 = 20$, so $x = 5$. Substituting gives $\\frac{x^2}{2} + 7 = 19.5$.\n\n" * 12


def generated_golds(count: int, rng: random.Random) -> list[str]:
    """Roughly MATH's mix: two thirds integers, then fractions, surds, polynomials and points."""
    shapes = ["{0}"] * 13 + ["\\frac{{{0}}}{{{1}}}"] * 3 + ["{0}\\sqrt{{{1}}}", "x^2+{0}x-{1}", "({0},{1})", "{0}\\pi"]
    return [rng.choice(shapes).format(rng.randint(2, 999), rng.randint(2, 99)) for _ in range(count)]


def stored_problems(source: str, split: str | None) -> list[tuple[str, str]]:
    """Each question with its first gold."""
    question, answer = ColumnSpec("", None, QUESTION_NAMES), ColumnSpec("", None, ANSWER_NAMES)
    splits = open_source(source, Reading(question, answer, None, HubDatasets()))
    rows = [row for _, row in splits[split or next(iter(splits))]]
    question_path, answer_path = question.require(rows, source), answer.require(rows, source)
    return [(question_text(cell(row, question_path)), gold_answers(cell(row, answer_path))[0]) for row in rows]


def accuracy(path: Path) -> dict[str, dict[str, int]]:
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    with Grader(workers=1) as grader:

        def ours(response: str, gold: str, question: str) -> bool:
            try:
                return grader.grade(response, gold_answers(gold), question).correct
            except UnusableGold:
                return False

        def theirs(response: str, gold: str, question: str) -> bool:
            return verify(parse(gold if "$" in gold else f"${gold}$"), parse(response))

        scores = {}
        for name, grade in (("grpo-train", ours), ("math-verify", theirs)):
            verdicts = [
                (grade(row["response"], row["answer"], row.get("question", "")), row["correct"]) for row in rows
            ]
            right = sum(verdict == label for verdict, label in verdicts)
            scores[name] = {"rows": len(rows), "right": right, "wrongly_rewarded": verdicts.count((True, False))}
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a source of problems, such as HuggingFaceH4/MATH-500; generated if unset")
    parser.add_argument("--split")
    parser.add_argument("--labelled", type=Path)
    options, rng = parser.parse_args(), random.Random(0)
    if options.labelled:
        print(json.dumps(accuracy(options.labelled)))
        return
    if options.data:
        problems = stored_problems(options.data, options.split)
    else:
        problems = [(REASONING, gold) for gold in generated_golds(500, rng)]
    golds, cases = [gold for _, gold in problems], []
    for question, gold in problems:
        first, second = rng.sample(golds, 2)
        endings = [f"$\\boxed{{{answer}}}$." for answer in (*[gold] * 4, first, first, second)] + ["unclear."]
        cases += [(f"{REASONING}The answer is {ending}", gold, question) for ending in endings]

    # Both have their imports paid for; neither has seen any of these answers.
    verify(parse("$2z$"), parse("$z+z$"))
    started = time.perf_counter()
    for response, gold, _ in cases:
        verify(parse(f"${gold}$"), parse(response))
    theirs = len(cases) / (time.perf_counter() - started)
    with Grader(workers=1) as grader:
        grader.grade("\\boxed{z+z}", ("2z",))
        started = time.perf_counter()
        for pending in [grader.submit(response, (gold,), question) for response, gold, question in cases]:
            pending.result()
        ours = len(cases) / (time.perf_counter() - started)
    print(f"{len(cases)} grades: {ours:.0f} a second with one worker, against {theirs:.0f}: {ours / theirs:.1f}×")


if __name__ == "__main__":
    main()

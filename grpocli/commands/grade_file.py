"""`--grade_file`: try the grader on your own responses, with no model."""

import json
import sys
from collections import Counter
from concurrent.futures import Future
from itertools import chain

from grpocli.answers.explanation import explain
from grpocli.answers.golds import UnusableGold, gold_answers
from grpocli.answers.grader import Grader, Verdict, reached
from grpocli.cluster.resources import available_cores
from grpocli.config.config import Config
from grpocli.config.notes import notes
from grpocli.errors import UserError
from grpocli.prompts.arrow import HubDatasets
from grpocli.prompts.columns import ANSWER_NAMES, ColumnSpec, Row, cell
from grpocli.prompts.sources import Reading, open_source
from grpocli.records import Reason

_ADVICE = 'Each row needs a "response" and an "answer", and may have a "question".'
_RESPONSE = ColumnSpec(_ADVICE, None, ("response", "completion", "output"))
_ANSWER = ColumnSpec(_ADVICE, None, ANSWER_NAMES)
_QUESTION = ColumnSpec(_ADVICE, None, ("question", "problem", "prompt"))


def grade_file(config: Config) -> int:
    source = config.mode.grade_file or ""
    for note in notes(config):
        print(note, file=sys.stderr)
    splits = open_source(source, Reading(_RESPONSE, _ANSWER, config.data.encoding, HubDatasets()))
    rows = [row for _, row in chain.from_iterable(splits.values())]
    if not rows:
        raise UserError(f"{source} holds no rows. {_ADVICE}")
    response_path = _RESPONSE.require(rows, source)
    answer_path = _ANSWER.require(rows, source)
    problems = [(cell(row, answer_path), _question_of(row, source)) for row in rows]
    reasons: Counter[str] = Counter()
    with Grader(config.reward.answer_format, available_cores(), config.reward.grader_timeout) as grader:
        pending = [
            _submit(grader, cell(row, response_path), *problem) for row, problem in zip(rows, problems, strict=True)
        ]
        for number, (problem, each) in enumerate(zip(problems, pending, strict=True), start=1):
            verdict = each.result()
            line = {"correct": verdict.correct, "reason": verdict.reason, "extracted": verdict.extracted}
            if config.mode.explain:
                line["why"] = _why(grader, verdict, *problem)
            print(json.dumps(line))
            reasons[verdict.reason] += 1
            if verdict.detail:
                print(f"Row {number}: {verdict.detail}", file=sys.stderr)
    print(", ".join(f"{count} {reason}" for reason, count in reasons.most_common()), file=sys.stderr)
    return 0


def _question_of(row: Row, source: str) -> object:
    """It is sought in each row, since a file that joins several runs may have it under several names."""
    path = _QUESTION.find([row], source)
    return path and cell(row, path)


def _why(grader: Grader, verdict: Verdict, answer: object, question: object) -> str | None:
    if verdict.reason is Reason.WRONG:
        return explain(verdict.extracted or "", gold_answers(answer)[0], _question_text(question), grader.same)
    others = {
        Reason.NO_ANSWER: f"no answer is stated in the {grader.answer_format} format",
        Reason.TIMEOUT: "comparing them ran out of time or memory",
        Reason.ERROR: verdict.detail,
    }
    return others.get(verdict.reason)


def _submit(grader: Grader, response: object, answer: object, question: object) -> Future[Verdict]:
    if response is None or isinstance(response, list | dict):
        return reached(Verdict(Reason.ERROR, None, "the response is not text"))
    try:
        return grader.submit(str(response), gold_answers(answer), _question_text(question))
    except UnusableGold as problem:
        return reached(Verdict(Reason.ERROR, None, f"unusable gold: {problem}"))


def _question_text(question: object) -> str:
    """All the text in a cell, but for an assistant's turns, which may hold the very response that is graded."""
    if isinstance(question, dict):
        is_assistant = question.get("role") == "assistant"
        return "" if is_assistant else _question_text(question.get("content", question.get("text")))
    if isinstance(question, list):
        return "\n\n".join(map(_question_text, question))
    return "" if question is None else str(question)

"""`--grade_file`: try the grader on your own responses, with no model."""

import json
import sys
from collections import Counter
from itertools import chain

from grpocli.answers.golds import UnusableGold, gold_answers
from grpocli.answers.grader import Grader, PendingVerdict
from grpocli.cluster.resources import available_cores
from grpocli.config.config import Config
from grpocli.config.notes import notes
from grpocli.errors import UserError
from grpocli.prompts.columns import ANSWER_NAMES, ColumnSpec, cell
from grpocli.prompts.sources import open_source
from grpocli.records import Reason

_ADVICE = 'Each row needs a "response" and an "answer".'
_RESPONSE = ColumnSpec(_ADVICE, None, ("response", "completion", "output"))
_ANSWER = ColumnSpec(_ADVICE, None, ANSWER_NAMES)


def grade_file(config: Config) -> int:
    source = config.mode.grade_file or ""
    for note in notes(config, ranks=1):
        print(note, file=sys.stderr)
    rows = [row for _, row in chain.from_iterable(open_source(source, _RESPONSE, _ANSWER).values())]
    if not rows:
        raise UserError(f"{source} holds no rows. {_ADVICE}")
    response_path = _RESPONSE.require(rows, source)
    answer_path = _ANSWER.require(rows, source)
    reasons: Counter[str] = Counter()
    with Grader(config.reward.answer_format, available_cores(), config.reward.grader_timeout) as grader:
        pending = [_submit(grader, cell(row, response_path), cell(row, answer_path)) for row in rows]
        for number, verdict in enumerate((each.result() for each in pending), start=1):
            print(json.dumps({"correct": verdict.correct, "reason": verdict.reason, "extracted": verdict.extracted}))
            reasons[verdict.reason] += 1
            if verdict.detail:
                print(f"Row {number}: {verdict.detail}", file=sys.stderr)
    print(", ".join(f"{count} {reason}" for reason, count in reasons.most_common()), file=sys.stderr)
    return 0


def _submit(grader: Grader, response: object, answer: object) -> PendingVerdict:
    if response is None or isinstance(response, list | dict):
        return PendingVerdict(None, (Reason.ERROR, "the response is not text"))
    try:
        return grader.submit(str(response), gold_answers(answer))
    except UnusableGold as problem:
        return PendingVerdict(None, (Reason.ERROR, f"unusable gold: {problem}"))

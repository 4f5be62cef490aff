"""A seeded search for a response rewarded for two different golds: tests/helpers/grader_search.py COUNT DATA...

Responses come from a grammar of chains, roundings, percents, units, words, lists and several boxes. Each starts from
one gold, and is tried against every gold whose value is any multiple in `FACTORS` of a number that it holds, to 1%,
and against a few others at random.
"""

import bisect
import json
import math
import random
import re
import sys
from fractions import Fraction
from itertools import combinations

from grpocli.answers.golds import gold_answers
from grpocli.answers.grader import Grader
from grpocli.records import Reason

FACTORS = (1, -1, 100, 1 / 100, 12, 1000, 10**6)
SCALES = {"dozen": 12, "hundred": 100, "thousand": 1000, "million": 10**6}
UNITS = ["cm", "m", "kg", "dollars", "cents", "hours", "minutes", "apples", "times", "square feet", "miles per hour"]
WORDS = ["or more", "at least", "not", "maybe", "twelfths", "breaks", "less", "loss", "squared", "pairs", "halves"]
LEADS = ["x = ", "x \\approx ", "m + n = ", "3x = ", "\\text{Total: }", "\\text{The answer is }", "\\text{(B) }"]
SIGNS = [" = ", " \\approx ", " \\equiv ", " \\text{ or } ", " \\\\ = "]
JOINTS = [", ", "; ", " \\text{ or } ", " \\text{ and } ", " \\quad ", " \\to ", " : ", " / "]
GAPS = [" or ", " and ", ", ", " ", " = ", " \\approx ", ". It could be ", ", that is, ", ". So ", "\n\n"]
_NEAREST, _AT_RANDOM = 2, 1  # golds tried on each side of a value, and besides


def plain_value(gold):
    """The value of a gold that is a plain number or fraction, found without the grader."""
    text = re.sub(r"\\d?frac\{(\d+)\}\{(\d+)\}", r" \1/\2", gold.strip("$ ")).replace("- ", "-").strip()
    text = re.sub(r"(?<=\d),(?:\\! ?)?(?=\d{3}\b)|^\\\$|\^\{?\\circ\}?$", "", text)
    return Fraction(text) if re.fullmatch(r"-?(?:\d*\.?\d+(?:e-?\d\d?)?|\d+/[1-9]\d*)", text) else None


def decimal(value, places):
    return f"{float(value):.{places}f}"


def spelling(value, rng):
    if value.denominator == 1 and rng.random() < 0.8:
        return rng.choice([str(value), str(value), f"{int(value):,}", f"{value}.0"])
    if (value * 10**6).denominator == 1 and rng.random() < 0.7:
        return decimal(value, 6).rstrip("0").rstrip(".")
    return f"\\frac{{{value.numerator}}}{{{value.denominator}}}"


class Grammar:
    """Builds one response, in steps that each look sound, and notes the values that it passes through."""

    def __init__(self, rng, golds):
        self.rng, self.golds, self.values = rng, golds, set()

    def step(self, value):
        """A sign, another form of the value, and what a careless reader might take that form for."""
        rng = self.rng
        word, scale = rng.choice(list(SCALES.items()))
        rounded = decimal(value, rng.choice([0, 0, 1, 2, 3]))
        near = value * (1 + Fraction(rng.randint(-40, 40), 1000))
        same = spelling(value, rng)
        sound = [
            (" = ", same, value),
            (" \\approx ", rounded, Fraction(rounded)),
            ("≈", rounded, Fraction(rounded)),
            (" = ", f"{same}\\%", value / 100),
            (" = ", f"{spelling(value * 100, rng)}\\%", value * 100),
            (" \\approx ", f"{decimal(value * 100, 1)} \\text{{ percent}}", value * 100),
            (" \\approx ", f"{same} \\text{{ {word}}}", value * scale),
            (" = ", f"{spelling(value / scale, rng)} \\text{{ {word}}}", value / scale),
            (" = ", f"{same} \\text{{ {rng.choice(UNITS)}}}", value),
            (" = ", rng.choice([f"\\${same}", f"{same}^\\circ"]), value),
        ]
        others = [(" \\approx ", spelling(near, rng), near), (" = ", f"{same} \\text{{ {rng.choice(WORDS)}}}", value)]
        sign, text, taken_for = rng.choice(sound * 2 + others)
        self.values |= {value, taken_for}
        return sign if rng.random() < 0.85 else rng.choice(SIGNS), text, taken_for

    def chain(self, gold):
        rng, value = self.rng, plain_value(gold)
        text = gold.replace("$", "")
        if value is None or abs(value) > 10**9:
            return text + rng.choice(["", rng.choice(SIGNS) + self.chain(rng.choice(self.golds))])
        self.values.add(value)
        if rng.random() < 0.3:
            _, text, value = self.step(value)
        for _ in range(rng.choice([0, 1, 1, 1, 2, 2, 3, 6])):
            sign, link, value = self.step(value)
            text += rng.choice([sign + link] * 18 + [f" (\\text{{or }} {link})", f" (\\approx {link})"])
        return (rng.choice(LEADS) if rng.random() < 0.2 else "") + text

    def response(self):
        rng = self.rng
        starts = [rng.choice(self.golds) for _ in range(rng.choice([1] * 8 + [2, 2, 3]))]
        parts = [self.chain(rng.choice([start, starts[0]])) for start in starts]
        if rng.random() < 0.5:
            return f"\\boxed{{{rng.choice(JOINTS).join(parts)}}}", starts
        return rng.choice(GAPS).join(f"\\boxed{{{part}}}" for part in parts), starts


def is_one_value(first, second, answer):
    """Whether two golds are within 1%, or are the two meanings of a notation that docs/grader.md lists."""
    values = [plain_value(re.sub(r" ?\\?%", "", gold)) for gold in (first, second)]
    if None in values:  # an option's letter may stand with its value
        return any(re.fullmatch(r"(?:\\text\{)?\(?[A-E]\)?\}?", gold) for gold in (first, second)) or None
    low, high = sorted(values, key=abs)
    is_percentage = re.search("%|percent", answer + first + second)
    return any(math.isclose(low * factor, high, rel_tol=0.01) for factor in ([1, 100] if is_percentage else [1]))


def search(grader, golds, count, seed=0):
    """Counts of what was tried, and each response that was rewarded for two golds that differ."""
    rng = random.Random(seed)
    numbered = sorted((float(value), gold) for gold in golds if (value := plain_value(gold)) is not None)
    counts, found = {"responses": count, "grades": 0, "rewarded": 0, "errors": 0}, []
    for _ in range(count):
        grammar = Grammar(rng, golds)
        response, starts = grammar.response()
        tried = {*starts, *rng.sample(golds, _AT_RANDOM)}
        for value in (float(value) * factor for value in grammar.values for factor in FACTORS):
            at = bisect.bisect(numbered, (value, ""))
            near = numbered[max(0, at - _NEAREST) : at + _NEAREST]
            tried |= {gold for other, gold in near if math.isclose(other, value, rel_tol=0.01)}
        verdicts = {gold: grader.grade(response, (gold,)) for gold in sorted(tried)}
        rewarded = [gold for gold, verdict in verdicts.items() if verdict.correct]
        counts["grades"] += len(tried)
        counts["rewarded"] += bool(rewarded)
        counts["errors"] += sum(verdict.reason is Reason.ERROR for verdict in verdicts.values())
        for first, second in combinations(rewarded, 2):
            is_one = is_one_value(first, second, verdicts[first].extracted)
            if is_one is False or (is_one is None and not (grader.same(first, second) or grader.same(second, first))):
                found.append((response, first, second))
    return counts, found


def stored_golds(folders):
    import datasets

    splits = [split for folder in folders for split in datasets.load_from_disk(folder).values()]
    return sorted({gold for split in splits for cell in split["answer"] for gold in gold_answers(cell)})


if __name__ == "__main__":
    with Grader() as main_grader:
        all_golds = stored_golds(sys.argv[2:])
        totals, holes = search(main_grader, all_golds, int(sys.argv[1]))
    print(*map(json.dumps, holes), json.dumps(totals | {"golds": len(all_golds), "holes": len(holes)}), sep="\n")
    sys.exit(bool(holes))

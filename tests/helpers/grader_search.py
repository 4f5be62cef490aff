"""A seeded search for a response rewarded for two different golds: tests/helpers/grader_search.py COUNT DATA...

Responses come from a grammar of chains, roundings, percents, units, words, lists, several boxes, options, verdicts and
pieces of the question. Each starts from one gold, and is tried against every gold whose value is any multiple in
`FACTORS` of a number that it holds, to 1%, against all options or verdicts if it has one, and against one at random.

The script also measures what a question's longest formula earns, and how often a question's own noun is refused.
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
LETTERS = [*"ABCDE", "b"]
LETTER_FORMS = ["({})", "{}.", "{})", "{}:", "{},", "\\textbf{{({})}}", "\\text{{Option {}}}", "{}"]
VERDICTS = ["Yes", "No", "True", "False"]
VERDICT_GOLDS = [*VERDICTS, "Yes, No", "No, Yes", "Yes, Yes", "No, No", "True, False", "False, True"]
REASONS = ["it is possible", "it cannot be done", "because it is odd", "the slope is fixed", "none of these", "x = 2"]
REASONS += ["the answer is", "is wrong", "or", "actually", "option", "a", "b", "c", "B", "(d)", "yes", "no", "false"]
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


def formulas_of(question):
    """The formulas between a question's dollar signs or brackets, found without the grader."""
    spans = re.findall(r"\$\$(.+?)\$\$|(?<!\\)\$(.+?)(?<!\\)\$|\\\[(.+?)\\\]|\\\((.+?)\\\)", question, re.DOTALL)
    return ["".join(span).strip() for span in spans]


def counted_noun(question):
    """The word after the last "how many", or the one after that if it is "more"."""
    nouns = re.findall(r"[Hh]ow many (?:more )?([a-z]+)", question)
    is_verb = nouns and nouns[-1] in "of is are was were do does did will would can could should has have had".split()
    return nouns[-1] if nouns and not is_verb else None


class Grammar:
    """Builds one response, in steps that each look sound, and notes the values that it passes through."""

    def __init__(self, rng, golds, questions):
        self.rng, self.golds, self.questions, self.values = rng, golds, questions, set()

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

    def remarks(self, gold):
        """What may follow an option or a verdict: reasons, other options and verdicts, or a value."""
        rng = self.rng
        remarks = [rng.choice([*REASONS, self.chain(gold)]) for _ in range(rng.choice([0, 1, 1, 1, 2, 3]))]
        forms = ["{}", "\\text{{{}}}", "\\text{{{}}}", "({})", "\\{{{}\\}}"]
        return "".join(rng.choice([" ", "\\ ", ", ", ". "]) + rng.choice(forms).format(each) for each in remarks)

    def option(self, gold):
        return self.rng.choice(LETTER_FORMS).format(self.rng.choice(LETTERS)) + self.remarks(gold)

    def verdict(self, gold):
        verdicts = self.rng.choices(VERDICTS, k=self.rng.choice([1, 1, 2]))
        return ", ".join(f"\\text{{{each}}}" for each in verdicts) + self.remarks(gold)

    def piece_of_question(self, gold):
        """A formula of the question, alone or linked to the gold, or the gold with some of the question's words."""
        rng, question = self.rng, self.questions.get(gold, "")
        if (formulas := formulas_of(question)) and rng.random() < 0.6:
            formula, link = rng.choice(formulas), self.chain(gold)
            return rng.choice([formula, formula + rng.choice(SIGNS) + link, link + rng.choice(SIGNS) + formula])
        words = re.findall("[A-Za-z]+", question)
        start = rng.randrange(len(words) + 1)
        phrase = rng.choice([" ".join(words[start : start + rng.randint(1, 3)]), counted_noun(question) or "fish"])
        return f"{self.chain(gold)} \\text{{ {phrase}}}"

    def response(self):
        """The response, the golds that it must be tried against, and the question that it answers."""
        rng = self.rng
        starts = [rng.choice(self.golds) for _ in range(rng.choice([1] * 8 + [2, 2, 3]))]
        build = rng.choice([self.chain] * 3 + [self.option, self.verdict, self.piece_of_question])
        parts = [build(rng.choice([start, starts[0]])) for start in starts]
        golds = starts + {self.option: LETTERS, self.verdict: VERDICT_GOLDS}.get(build, [])
        question = self.questions.get(starts[0], "")
        if rng.random() < 0.5:
            return f"\\boxed{{{rng.choice(JOINTS).join(parts)}}}", golds, question
        return rng.choice(GAPS).join(f"\\boxed{{{part}}}" for part in parts), golds, question


def is_one_value(first, second, answer):
    """Whether two golds are within 1%, or are the two meanings of a notation that docs/grader.md lists."""
    if {first, second} <= set(LETTERS):
        return first.upper() == second.upper()
    if {first, second} <= set(VERDICT_GOLDS):
        return False
    values = [plain_value(re.sub(r" ?\\?%", "", gold)) for gold in (first, second)]
    if None in values:  # an option's letter may stand with its value
        return any(re.fullmatch(r"(?:\\text\{)?\(?[A-Eb]\)?\}?", gold) for gold in (first, second)) or None
    low, high = sorted(values, key=abs)
    is_percentage = re.search("%|percent", answer + first + second)
    return any(math.isclose(low * factor, high, rel_tol=0.01) for factor in ([1, 100] if is_percentage else [1]))


def search(grader, questions, count, seed=0):
    """Counts of what was tried, and each response rewarded for two golds that differ. `questions` are by their gold."""
    rng, golds = random.Random(seed), sorted(questions)
    numbered = sorted((float(value), gold) for gold in golds if (value := plain_value(gold)) is not None)
    counts, found = {"responses": count, "grades": 0, "rewarded": 0, "errors": 0}, []
    for _ in range(count):
        grammar = Grammar(rng, golds, questions)
        response, starts, question = grammar.response()
        tried = {*starts, *rng.sample(golds, _AT_RANDOM)}
        for value in (float(value) * factor for value in grammar.values for factor in FACTORS):
            at = bisect.bisect(numbered, (value, ""))
            near = numbered[max(0, at - _NEAREST) : at + _NEAREST]
            tried |= {gold for other, gold in near if math.isclose(other, value, rel_tol=0.01)}
        verdicts = {gold: grader.grade(response, (gold,), question) for gold in sorted(tried)}
        rewarded = [gold for gold, verdict in verdicts.items() if verdict.correct]
        counts["grades"] += len(tried)
        counts["rewarded"] += bool(rewarded)
        counts["errors"] += sum(verdict.reason is Reason.ERROR for verdict in verdicts.values())
        for first, second in combinations(rewarded, 2):
            is_one = is_one_value(first, second, verdicts[first].extracted)
            if is_one is False or (is_one is None and not (grader.same(first, second) or grader.same(second, first))):
                found.append((response, first, second))
    return counts, found


def paid_copies(grader, problems):
    """Each question's longest formula that is rewarded as its answer, unless it is the gold's own text."""

    def bare(text):
        return re.sub(r"[\s${}]|\\left|\\right|\.$", "", text).replace("dfrac", "frac")

    longest = [(max(formulas_of(question), key=len, default=""), golds, question) for question, golds in problems]
    return [
        (formula, golds[0])
        for formula, golds, question in longest
        if bare(formula) not in map(bare, golds) and grader.grade(f"\\boxed{{{formula}}}", golds, question).correct
    ]


def refused_nouns(grader, problems):
    """The nouns that make a right answer wrong, and how many questions count one."""
    counting = [(noun, golds, question) for question, golds in problems if (noun := counted_noun(question))]
    refused = [
        noun
        for noun, golds, question in counting
        if not grader.grade(f"\\boxed{{{golds[0]} \\text{{ {noun}}}}}", golds, question).correct
    ]
    return refused, len(counting)


def stored_problems(folder):
    """Each split's questions with their golds."""
    import datasets

    splits = datasets.load_from_disk(folder).items()
    return {name: [(row["problem"], gold_answers(row["answer"])) for row in split] for name, split in splits}


def by_gold(problems):
    return {gold: question for question, golds in problems for gold in golds}


def main(count, *folders):
    questions = {}
    with Grader() as grader:
        for folder in folders:
            for name, problems in stored_problems(folder).items():
                questions |= by_gold(problems)
                refused, counting = refused_nouns(grader, problems)
                copies = paid_copies(grader, problems)
                print(f"{name}: of {len(problems)} longest formulas, these are paid: {copies}")
                print(f"{name}: of {counting} counted nouns, these are refused: {refused}")
        totals, holes = search(grader, questions, int(count))
    print(*map(json.dumps, holes), json.dumps(totals | {"golds": len(questions), "holes": len(holes)}), sep="\n")
    return bool(holes)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

"""Read what a clause such as `for all real x` or `where k is an integer` says of a statement's letters."""

import re

from grpocli.answers.normalise import unwrap_text
from grpocli.answers.patterns import any_of, verbose
from grpocli.answers.syntax import INEQUALITY, letters_of

_CLAUSE_START = verbose(
    r"""
    [,;]? \s? (?:\\text\{\s?,?\s?)? \(?
    (?: \bfor\s(?:all|any|every|each|some)\b | \bwhere\b | \\forall )       # \text{ for all
    | , \s? (?= \w \s? \\in \s? \\mathbb )                                  # the comma before k \in \mathbb{Z}
    """
)
_CLAUSE_WORDS = """
    for all any every each some where is are a an and arbitrary positive nonnegative non negative real rational natural
    integer integers number numbers reals constant constants value values of in text mathbb forall ge
"""
_CLAUSE = verbose(
    rf"""
    (?: \\? (?:{any_of(_CLAUSE_WORDS)}|[A-Za-z]) (?![A-Za-z])       # for all real x > 0
      | [-+>_^*{{}}(),.01\s] )*+
    """
)
_OPENING_CLAUSE = verbose(
    r"""
    (?i: (?:for\s)? (?:all|any|every) \s )                  # all positive integers n such that n > 7
    (?P<domain> (?: (?:positive|non-?negative|real|natural|integer|number) s? \s )* )
    (?: [a-z] \s (?:such\sthat|with|satisfying) \s )?
    (?P<statement>.+)
    """
)
_ARTICLE = re.compile(r"\b(?:is|for|be) a\b")  # the a of "c is a constant" is no letter
_LONE_LETTER = re.compile(r"(?<![\\\w{])[A-Za-z]\b")  # the k of k \in \mathbb{Z}, but not the Z

# What a clause can say of its letters.
_DOMAINS = {
    "integer": verbose(r"integer | natural | \{[ZN]\}"),  # k \in \mathbb{Z}
    "rational": verbose(r"rational | \{Q\}"),  # x \in \mathbb{Q}
    "real": verbose(r"real | \{R\}"),  # for all real x
    "complex": verbose(r"\{C\}"),  # z \in \mathbb{C}
    "positive": verbose(r"(?<!non)(?<!non[-\s])positive | natural | \{N\}(?!_) | \+ | \* | >\s?0 | \\ge\s?1"),  # c > 0
    "nonnegative": verbose(r"non[-\s]?negative | \\ge\s?0 | _\{?0"),  # n \in \mathbb{N}_0
    "bounded": verbose(
        r"""
        (?<!non)(?<!non[-\s])negative | non[-\s]?positive | \^\{?-      # for all negative x
        | >\s?[^0\s] | [-.]\s?\d | \d[\d.]                              # for all x > 1
        | \\in\s?[^\\\s]                                                # for all x \in (0, 1)
        """
    ),
    "not all": verbose(r"some \s (?:\w+\s)? x\b"),  # for some real x
}
_COUNTERS = set("kmn")  # the letters that stand for whole numbers unless it is said otherwise
_RANGE = verbose(rf"{INEQUALITY} | \\infty | ^\[ | \]$")  # x > 3 or [1, 5]
_FOR_ALL = verbose(r"for\s(?:all|any|every|each) | forall")  # for every x
_DEFINITION = verbose(r"\(? \w [(_] .* =")  # the start of f(x) = 2x or of a_n = n


def without_clause(text: str) -> str:
    """The text without a closing `for all real x` or `where k is an integer`. A clause that says any more stays."""
    start = _CLAUSE_START.search(text, 1)
    if not start or not _CLAUSE.fullmatch(text, start.start()):
        return text
    statement = text[: start.start()].strip()
    return statement if statement.count("{") == statement.count("}") else text


def split_clause(text: str) -> tuple[str, str]:
    """The statement and its clause, which may also come first: `all integers n > 7`."""
    opening = _OPENING_CLAUSE.fullmatch(unwrap_text(text))
    if opening and re.search(INEQUALITY, statement := opening["statement"]):
        return statement, f"for all {opening['domain']}{' '.join(letters_of(statement))}"
    statement = without_clause(text)
    return statement, unwrap_text(text[len(statement) :])


def declared_in(clause: str) -> set[str]:
    """The letters that a clause speaks of."""
    return set(_LONE_LETTER.findall(_ARTICLE.sub("", clause)))


def domains_agree(statement: str, clause: str, other_statement: str, other_clause: str) -> bool:
    """Whether two statements' clauses say the same, or the only one says what a reader would assume of the other."""
    if not (clause or other_clause):
        return True
    domain, other_domain = _domain(clause), _domain(other_clause)
    if domain and not other_domain:
        return domain <= _assumed_domain(statement, clause, other_statement)
    if other_domain and not domain:
        return other_domain <= _assumed_domain(other_statement, other_clause, statement)
    return domain == other_domain


def _domain(clause: str) -> set[str]:
    return {name for name, pattern in _DOMAINS.items() if pattern.search(clause)}


def _assumed_domain(statement: str, clause: str, bare_statement: str) -> set[str]:
    """All that the clause may say, if `bare_statement` is to mean the same without one."""
    if _FOR_ALL.search(clause) and _DEFINITION.match(statement):
        return _DOMAINS.keys() - {"bounded", "not all"}  # the question gave the function's domain
    letters = declared_in(clause)
    has_counter = bool(letters & _COUNTERS)
    if _RANGE.search(statement) or re.search(INEQUALITY, bare_statement):
        return {"integer", "positive"} if has_counter and letters <= set(letters_of(bare_statement)) else {"real"}
    if has_counter:
        return {"integer"} if "\\pi" in statement else {"integer", "positive", "nonnegative"}
    return {"real", "integer"}

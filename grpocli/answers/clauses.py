"""Read what a clause such as `for all real x` or `where k is an integer` says of a statement's letters."""

import re

from grpocli.answers.normalise import unwrap_text
from grpocli.answers.syntax import INEQUALITY, letters_of

_CLAUSE_START = re.compile(
    r"[,;]? ?(?:\\text\{ ?,? ?)?\(?(?:\bfor (?:all|any|every|each|some)\b|\bwhere\b|\\forall)"
    r"|, ?(?=\w ?\\in ?\\mathbb)"
)
_CLAUSE_WORDS = """
    for all any every each some where is are a an and arbitrary positive nonnegative non negative real rational natural
    integer integers number numbers reals constant constants value values of in text mathbb forall ge
"""
_CLAUSE = re.compile(rf"(?:\\?(?:{'|'.join(_CLAUSE_WORDS.split())}|[A-Za-z])(?![A-Za-z])|[-+>_^*{{}}(),.01 ])*+")
_OPENING_CLAUSE = re.compile(
    r"(?i:(?:for )?(?:all|any|every) )((?:(?:positive|non-?negative|real|natural|integer|number)s? )*)"
    r"(?:[a-z] (?:such that|with|satisfying) )?(.+)"
)
_DOMAINS = {
    "integer": r"integer|natural|\{[ZN]\}",
    "rational": r"rational|\{Q\}",
    "real": r"real|\{R\}",
    "complex": r"\{C\}",
    "positive": r"(?<!non)(?<!non[- ])positive|natural|\{N\}(?!_)|\+|\*|> ?0|\\ge ?1",
    "nonnegative": r"non[- ]?negative|\\ge ?0|_\{?0",
    "bounded": r"(?<!non)(?<!non[- ])negative|non[- ]?positive|> ?[^0 ]|[-.] ?\d|\d[\d.]|\^\{?-|\\in ?[^\\ ]",
    "not all": r"some (?:\w+ )?x\b",
}
_COUNTERS = set("kmn")  # the letters that stand for whole numbers unless it is said otherwise


def without_clause(text: str) -> str:
    """Less a closing `for all real x` or `where k is an integer`. One that says any more stays."""
    start = _CLAUSE_START.search(text, 1)
    before = text[: start.start()].strip() if start and _CLAUSE.fullmatch(text, start.start()) else text
    return before if before.count("{") == before.count("}") else text


def split_clause(text: str) -> tuple[str, str]:
    """The statement and its clause, which may also come first: `all integers n > 7`."""
    opening = _OPENING_CLAUSE.fullmatch(unwrap_text(text))
    if opening and re.search(INEQUALITY, opening[2]):
        return opening[2], f"for all {opening[1]}{' '.join(letters_of(opening[2]))}"
    statement = without_clause(text)
    return statement, unwrap_text(text[len(statement) :])


def declared_in(clause: str) -> set[str]:
    """The letters that a clause speaks of."""
    return set(re.findall(r"(?<![\\\w{])[A-Za-z]\b", re.sub(r"\b(?:is|for|be) a\b", "", clause)))


def domains_agree(statement: str, clause: str, other: str, its_clause: str) -> bool:
    """Whether two statements' clauses say the same, or the only one says what a reader would assume of the other."""
    domain, its_domain = ({name for name in _DOMAINS if re.search(_DOMAINS[name], c)} for c in (clause, its_clause))
    if its_domain or not domain:
        return domain == its_domain or (not domain and domains_agree(other, its_clause, statement, clause))
    counts = bool(declared_in(clause) & _COUNTERS)
    if re.search(rf"{INEQUALITY}|\\infty|^\[|\]$", statement) or re.search(INEQUALITY, other):
        usual = {"integer", "positive"} if counts and declared_in(clause) <= set(letters_of(other)) else {"real"}
    elif counts:
        usual = {"integer"} if "\\pi" in statement else {"integer", "positive", "nonnegative"}
    else:
        usual = {"real", "integer"}
    is_identity = re.search("for (?:all|any|every|each)|forall", clause) and re.match(r"\(?\w[(_].*=", statement)
    return domain <= (_DOMAINS.keys() - {"bounded", "not all"} if is_identity else usual)

"""The words that deny, bound or scale a value that they stand beside. Any other word is its unit or its name."""

import re

from grpocli.answers.patterns import any_of, verbose
from grpocli.answers.sides import Side

_ONES = "zero one two three four five six seven eight nine".split()
_TEENS = "ten eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen".split()
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety".split()
NUMBER_WORDS = [*_ONES, *_TEENS, *(f"{tens} {one}".removesuffix(" zero") for tens in _TENS for one in _ONES)]
SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}

# They say nothing about what is counted.
FILLERS = frozenset("a an the of in on at for all each every total different distinct unit units st nd rd th".split())
FILLERS |= frozenset("old long wide tall high deep away apart remaining altogether exactly".split())
# They may introduce a value, as in "the least possible value is", although after one they would bound it.
_LEADS = frozenset("so thus therefore hence then only possible max min maximum minimum least greatest".split())
_LEADS |= frozenset("largest smallest highest lowest such that this it we required desired expected".split())

# Qualifiers are part of what a text says, whoever wrote it: a gold or a question does not make them harmless.
_LOGIC = """
    or xor and to not no nor neither never cannot cant isnt than if unless but except excluding either between otherwise
    yes true false wrong incorrect guess fail is was are were has does am pm maybe perhaps possibly probably
"""
_BOUNDS = "least most less more above below over under"
_OPERATIONS = "plus minus negative factorial sqrt pi sin cos tan log ln exp mod modulo double doubled triple tripled"
_AMOUNTS = "halved half halve third quarter"
_QUALIFIER = verbose(
    rf"""
    {any_of(" ".join([_LOGIC, _BOUNDS, _OPERATIONS, _AMOUNTS, *SCALES, *_ONES, *_TEENS, *_TENS]))} s?
    | (?: four|fif|six|seven|eigh|nin|ten|eleven|twelf | \w+(?:teen|tie|dred|sand|lion) ) ths?      # twelfths
    """
)
# These may be what a question counts, as in "How many quarters?" or "How many more?".
_COUNTABLE_QUALIFIERS = {*"more less negative wrong incorrect true false double triple quarter half".split(), *SCALES}

# Each word below may change a value too, unless the gold has it or the question asks to count it.
_DENYING = """
    none nothing nope nah non without instead rather else other besides despite however though although yet wait sorry
    bad invalid untrue impossible impossibility unlikely absurd nonsense mistake error typo oops joke kidding lie
    contradict contradiction contrary counterexample violate violation break deny denies reject rejection refute exclude
    exclusion exception negate negation failure ignore discard disregard omit skip avoid cancel retract extraneous
    spurious fake bogus dummy placeholder decoy misleading dubious unacceptable unequal differ versus vs anything
    aint arent wasnt werent doesnt dont didnt wont wouldnt couldnt shouldnt
"""
_HEDGING = """
    about around thereabouts something somewhat approx approximate approximation circa ish estimate rough near close
    almost some several many few possible probable likely unsure uncertain unknown unclear doubt doubtful questionable
    tentative alternative suppose assume assuming say think believe hope seem appear might may could would should can
    will must be been have had do did when whenever whether where which while because since as like also too etc idk
"""
_BOUNDING = """
    max min maximum minimum top best worst fewer greater larger smaller bigger higher lower upper longer shorter up
    upward downward onward beyond within until exceed exceeding bound limit off short shy before after
"""
_SCALING = """
    grand gross score lakh lac crore myriad mil mille mln bn mn thou ppm ppb permille basis twice thrice quadruple
    magnitude reciprocal inverse opposite complement reverse backward sqr cbrt exponent radical imaginary
    binary octal hex hexadecimal repeating recurring point squared cubed rounded inverted flipped increased reduced
    multiplied divided subtracted incremented decremented
"""
_REVERSING = "loss decrease decline deficit debt down south west right bc bce clockwise"
# The commonest of all those kinds in Spanish, Portuguese, French, Italian, German and Russian.
_IN_OTHER_LANGUAGES = """
    ou oder или pas nicht kein não nao не más mas menos mais moins più meno mehr weniger более менее больше меньше
    mindestens höchstens environ etwa около quizás talvez vielleicht falso faux falsch incorrecto неверно
    millón millones milhão milhões milione milioni millionen milliarden milliard mila tausend cientos docena douzaine
    dutzend тысяч тысячи тыс млн млрд миллиона миллионов
"""
_MAY_CHANGE_A_VALUE = verbose(
    rf"""
    {any_of(" ".join([_DENYING, _HEDGING, _BOUNDING, _SCALING, _REVERSING, _IN_OTHER_LANGUAGES]))}
      (?: s | (?<=[sxh])es | (?<=e)d | (?<=\w{{4}})ed )?                     # rejects or rejected
    | \w+illions? | \w+fold                                                 # quadrillion or tenfold
    | (?!\w*(?:fami|jel|bel|li|ral|dol|trol|assemb|supp|rep|f|dai|week|month|year|hour|annual)ly$) \w{{3,}}ly  # roughly
    | \w* [不非否错或至最约多少负倍半万萬亿億千百十] \w* | \w* 以[上下内外] \w* | \w*左右      # 万 or 以上
    """
)
# These count things when they are plural, as in "12 points", although "12 point five" is another number.
_HARMLESS_PLURALS = frozenset("points errors mistakes jokes cans shorts skips".split())
_PARTICIPLE = verbose(r"\w{2,} [^\We] ed")  # mirrored, but not seed or red
_OPERATION_ON_THE_ANSWER = re.compile(r"of (?:the |an? )?(?:answer|result)")  # the square of the answer


def words_of(text: str) -> list[str]:
    """The words of two letters or more, in lower case, without LaTeX's commands."""
    return [word.lower() for word in re.findall(r"(?<![\\A-Za-z])[A-Za-z]{2,}", text)]


def singulars(word: str) -> set[str]:
    """Each spelling that a word might be the plural of, and the word itself."""
    return {word, word.removesuffix("s"), re.sub("(?<=[hosx])es$", "", word), re.sub("ies$", "y", word)}


def is_qualifier(word: str) -> bool:
    return bool(_QUALIFIER.fullmatch(word))


def may_be_counted(word: str) -> bool:
    """Whether a question that asks "how many" of it makes it a unit. "Not" and "or" never are."""
    is_plural = word.endswith("s") and is_qualifier(word[:-1])  # thirds or logs
    return not is_qualifier(word) or word in _COUNTABLE_QUALIFIERS or is_plural


def leaves_value_alone(word: str, side: Side, *, is_alone: bool) -> bool:
    """Whether a word in lower case may stand beside a value. With no noun beside it, a participle acts on the value."""
    if singulars(word) & side.trusted_words:
        return True
    if is_qualifier(word):
        return False
    if side.is_gold or word in _HARMLESS_PLURALS:
        return True
    return not _MAY_CHANGE_A_VALUE.fullmatch(word) and not (is_alone and _PARTICIPLE.fullmatch(word))


def only_introduces(text: str, side: Side) -> bool:
    """Whether the text before a value is made of words that leave the value as it is."""
    words = words_of(text)
    if not words or re.search("[^A-Za-z,() ]", text) or _OPERATION_ON_THE_ANSWER.search(text):
        return False
    if "at" in words:  # at least, or at most
        return False
    return all(word in _LEADS or leaves_value_alone(word, side, is_alone=len(words) == 1) for word in words)

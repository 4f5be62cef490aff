"""The words that may stand beside an answer's value. Any other word might deny, bound or change it, and is refused."""

import re

from grpocli.answers.numbers import NUMBER_WORDS

# Things that are counted or measured. None is also an amount, like "score", or a verb of denial, like "break".
_NOUNS = """
    adult age angle animal answer ant apple area arrangement bag ball balloon banana bar barrel base basket batch bead
    bean bear bee bike bird block board bolt bone book bottle bouquet bowl box boy bracelet brick brownie bucket bug
    bundle bus butter button cake calorie camper can candidate candle candy car card carrot carton case cat cell chair
    chapter cherry chicken child children chip chocolate choice circle class coin color colour column cone container
    cookie cost cow cracker crate crayon cube customer day deer degree desk diagonal diameter dice digit dime dish
    distance divisor dog doll donut dress duck edge egg element email employee envelope episode eraser face factor
    family feather figure floor flour flower food friend frog fruit game geese gift girl glass goal goat grape group
    guest hat height helicopter hen horse insect integer item jar jelly juice key kid kitten lap leaves leg lemon length
    letter line loaves lollipop machine marble marker match meal member men mice milk move movie muffin nail necklace
    nickel number object onion orange order outcome pack package packet page pair part passenger path peach pear pen
    pencil penny people perimeter period person pet photo picture pie piece pig pizza plane plant plate player point
    potato present price prime probability problem product puppy rabbit radius rate ratio rectangle region remainder
    result ribbon rock roll root rose round row sandwich scoop seat seed serving set sheep sheet shelves shirt shoe side
    slice slope sock soda song speed square stamp star step stick sticker string student subset sugar sum table teacher
    team teeth term ticket tile time tire token tomato toy tree triangle trip truck turn turtle value vegetable vertices
    volume vote water way weight wheel width window women word worker
"""
# Endings that only a noun has.
_NOUN_ENDING = re.compile(
    r".{2,}(?:[st]ion|ment|icate|ity|ician|ling|gon|ball|berry|book|cake|fish|man|mate|melon|nut|paper|room|shell)"
)
ADJECTIVES = frozenset("black blue brown green pink purple red white yellow big hard large new small stuffed".split())
# They say nothing about what is counted.
FILLERS = frozenset("a an the of in all each every total different distinct unit units st nd rd th".split())
FILLERS |= frozenset("old long wide tall high deep away apart left remaining altogether".split())
# They may introduce a value, as in "the least possible value is".
_LEADS = frozenset("so thus therefore hence final only possible max min maximum minimum least greatest".split())
_LEADS |= frozenset("largest smallest average mean median real".split())
# A gold's author is trusted with any word but these, which are part of what the gold says.
_QUALIFIERS = """
    or and to not no never cannot than least most less more maybe perhaps possibly probably otherwise either between
    above below over under if unless but except excluding wrong incorrect false guess plus minus negative factorial sqrt
    pi sin cos tan log ln exp mod modulo am pm is was are were has does fail double doubled triple tripled halved half
    halve third quarter dozen hundred thousand million billion trillion
"""
_QUALIFIER = re.compile(
    rf"(?:{'|'.join([*_QUALIFIERS.split(), *NUMBER_WORDS])})s?"
    r"|(?:four|fif|six|seven|eigh|nin|ten|eleven|twelf|\w+(?:teen|tie|dred|sand|lion))ths?"
)
_NOUN_SET = frozenset(_NOUNS.split())


def words_of(text: str) -> list[str]:
    """The words of two letters or more, in lower case, without LaTeX's commands."""
    return [word.lower() for word in re.findall(r"(?<![\\A-Za-z])[A-Za-z]{2,}", text)]


def singulars(word: str) -> set[str]:
    """Each spelling that a word might be the plural of, and the word itself."""
    return {word, word.removesuffix("s"), re.sub("(?<=[hosx])es$", "", word), re.sub("ies$", "y", word)}


def is_qualifier(word: str) -> bool:
    return bool(_QUALIFIER.fullmatch(word))


def is_noun(word: str, vouched: frozenset[str]) -> bool:
    """Whether it is a known noun, or one of the `vouched` words, which the gold has too."""
    return any(each in _NOUN_SET or each in vouched or _NOUN_ENDING.fullmatch(each) for each in singulars(word))


def only_introduces(text: str, vouched: frozenset[str]) -> bool:
    """Whether the text before a value is made of words that leave the value as it is."""
    is_known = all(word in _LEADS or word in FILLERS or is_noun(word, vouched) for word in words_of(text))
    return is_known and bool(re.fullmatch("[A-Za-z, ]+", text))

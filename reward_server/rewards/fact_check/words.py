"""The English words by which a caption is split into claims, and by which a claim is told from a hedge or filler."""

import re


def _word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


DETERMINERS = _word_set(
    "a an the this that these those some another other others each every both all any several many few much more most "
    "his her its their my our your such various multiple numerous"
)
NUMBERS = _word_set("one two three four five six seven eight nine ten eleven twelve")
PREPOSITIONS = _word_set(
    "in on at of to by for from with into onto over under above below behind beside besides between near next through "
    "across along alongside around against among amid atop beneath underneath inside within toward towards up down out "
    "off past upon via about during beyond throughout"
)
CONJUNCTIONS = _word_set("and but while whilst whereas as where which who whom whose when so yet then also plus")
_PRONOUNS_AND_AUXILIARIES = _word_set(
    "i you he she it we they him them us me there here is are was were be been being am has have had having do does "
    "did can will would should it's there's that's he's she's they're what how than if itself himself herself"
)
GRAMMAR_WORDS = DETERMINERS | PREPOSITIONS | CONJUNCTIONS | _PRONOUNS_AND_AUXILIARIES

# These are true of nearly any photo, or are a matter of taste, so they tell a reader nothing about this one.
VAGUE_WORDS = _word_set(
    # The photo itself
    "image photo photograph picture pic shot snapshot scene view frame composition camera viewer focus perspective "
    "angle moment setting environment surrounding area place location spot space background foreground backdrop "
    "middle center centre side part portion corner edge distance front back lighting light shadow color colour tone "
    "hue shade shape texture pattern detail element feature aspect quality contrast style world day daytime time "
    "resolution pixel lit illuminated framed balanced arranged arrangement layout depth form line size level central "
    "medium point closer close farther further far away digital candid professional "
    # Anything at all
    "thing object item stuff something someone somebody somewhere anything anyone everything everyone subject figure "
    "entity individual person people human creature animal kind sort type variety number couple group lot bunch piece "
    "activity action event situation outside outdoor outdoors indoor indoors nearby together surface structure "
    "material live living alive range mix combination array collection set way matter content context nature "
    "character presence appearance everywhere anywhere whole entire "
    # Verbs of showing and being
    "show shown depict capture contain include display present portray see seen visible appear look exist happen "
    "occur go going gone take taken taking place locate situate position find found make made create add give given "
    "get do doing done engage involve move use using provide convey evoke highlight enhance emphasize offer fill "
    "consist enjoy tell observe notice represent illustrate showcase reveal exhibit contribute complete come keep "
    "remain unfold recorded "
    # Taste and degree
    "nice good great beautiful lovely pretty wonderful amazing stunning gorgeous interesting striking pleasant "
    "attractive captivating charming unique perfect excellent fine typical ordinary normal common usual everyday "
    "natural real realistic clear clearly detailed sharp vivid vibrant bright colorful colourful atmosphere mood "
    "feeling feel sense vibe ambiance overall general main different certain certainly definitely indeed really very "
    "quite rather fairly slightly just well too even still currently now actually truly visual visually composed "
    "serene peaceful calm cozy inviting lively dynamic life fun additionally furthermore moreover story attention "
    "interest impression effect experience energy emotion beauty harmony prominent prominently notable noticeable "
    "distinct specific particular simple single similar"
)

HEDGE = re.compile(
    r"\b(?:maybe|perhaps|possibl[ey]|probabl[ey]|presumably|apparently|seemingly|supposedly|allegedly|arguably|likely"
    r"|unlikely|might|may|could|either|or|whether|unless|unclear|uncertain|unsure|seems?|suggest\w*|guess|suppose"
    r"|imagine|assum\w+|appears? (?:to|that|as)|looks? (?:like|as)|as (?:if|though)|(?:kind|sort) of like|resembl\w+"
    r"|i (?:think|believe|reckon|suspect)|hard to (?:tell|say)|chances? (?:are|that))\b|^if\b"
)
DENIAL = re.compile(
    r"\b(?:not|never|nor|neither|none|nobody|nothing|nowhere|cannot|false|untrue|incorrect|wrong|lack\w*|absen\w+)\b"
    r"|n't\b|(?<!with )\bno\b"
)
# What follows one of these is absent, and a caption could list absent things for ever.
ABSENCE_OPENERS = _word_set("without no")
QUESTION_OPENERS = _word_set("is are was were does do did can could would will what why how")
PHOTO_CREDIT = re.compile(
    r"\b(?:flickr|getty|shutterstock|unsplash|pexels|pixabay|alamy|istock\w*|dreamstime|pinterest|wikimedia|reuters"
    r"|copyright\w*|royalty.free|rights reserved|courtesy of|stock (?:photo|image)\w*|jpe?g|png|https?|www|[48]k"
    r"|(?:photo|image) credit|permission|licensed|cc.by|creative commons|public domain|lens of|all rights)\b"
    # "By" before a name is a credit, and before an article it is a place.
    r"|(?:^(?:by|via|credit|source|posted|uploaded)|\b(?:photo\w*|image|picture)(?: taken)? by)\b"
    r"(?! (?:a|an|the|some|his|her|its|their|two|three|side|which|\w+sel(?:f|ves))\b)"
)

_SHORT_ADJECTIVES = _word_set(
    "red orange yellow green blue purple pink brown black white gray grey beige tan gold silver dark light pale bright "
    "big large huge small little long short tall high low wide narrow thick thin round flat old young new clear clean "
    "wet soft smooth rough lush dense warm cold calm plain modern wooden open blond blonde sleek vibrant"
)
_ADJECTIVE_ENDING = re.compile(r"\w{3}(?:[^aeiou]y|ed|ful|ous|ish|less|ic|ive|ble|lar)$")

_ENDINGS = (("ies", "y"), ("ing", ""), ("ed", ""), ("es", ""), ("s", ""), ("ly", ""))
_IRREGULAR_FORMS = {"men": "man", "women": "woman", "children": "child", "sat": "sit", "stood": "stand", "ran": "run"}
_MIN_STEM_LETTERS = 3


def stem(word: str) -> str:
    """Returns a key that is the same for forms of one word, such as "run", "runs" and "running"."""
    word = word.removesuffix("'s")
    word = _IRREGULAR_FORMS.get(word, word)
    for ending, replacement in _ENDINGS:
        shortened = word.removesuffix(ending) + replacement
        if word.endswith(ending) and not word.endswith("ss") and len(shortened) >= _MIN_STEM_LETTERS:
            word = shortened
            break
    # "riding" has lost the "e" of "ride", and "running" has doubled the "n" of "run".
    word = re.sub(r"(?<=\w{3})e$", "", word)
    return re.sub(r"(?<=\w{2})(\w)\1$", r"\1", word)


_VAGUE_STEMS = frozenset(map(stem, VAGUE_WORDS))


def may_be_adjective(word: str) -> bool:
    return word in _SHORT_ADJECTIVES or _ADJECTIVE_ENDING.search(word) is not None


def is_specific(word: str) -> bool:
    """Returns whether a lower-case word says something that is true of some photos and false of others."""
    return word not in GRAMMAR_WORDS and stem(word) not in _VAGUE_STEMS

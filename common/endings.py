"""English words that an unfinished caption tends to end on."""

_ARTICLES = "a an the"
_PREPOSITIONS = (
    "about above across after against along alongside amid among amongst around as at atop before behind below "
    "beneath beside between beyond by down during for from in inside into like near next of off on onto out outside "
    "over past through to toward towards under underneath up upon with within without"
)
_CONJUNCTIONS = "and or but nor so yet while whilst because although though if that when where"
# Some of these also end good sentences ("plays outside"), so a count of them errs on the high side.
BAD_ENDINGS = frozenset(f"{_ARTICLES} {_PREPOSITIONS} {_CONJUNCTIONS}".split())

"""Recognises the boilerplate words with which a chat model presents an answer. They say nothing about any photo."""

import re

_BOILERPLATE_WORDS = frozenset(
    """
    sure certainly okay ok alright absolutely course yes so therefore thus here heres below following s d ll m it is are
    be can could would might will a an the this that these your you my i me we of for in to as and or if with about on
    based what see like let know hope helps help more any another other anything else need want please feel free ask
    caption captions description descriptions describe describing describes summary answer final output response result
    solution conclusion alt text json markdown plaintext boxed b confidence image photo picture photograph provided
    given attached short brief concise detailed detail long simple possible suitable suggested descriptive accurate few
    one single line sentence paragraph option options version reasoning reason thinking rationale analysis
    """.split()
)
# The words in special tokens, such as `<|vision_start|>`, and the names of the roles in a conversation.
_SPECIAL_TOKEN_WORDS = frozenset(
    """
    im img start end begin stop pad padding endoftext startoftext endofprompt startseq endseq eot eod eom eos bos sos
    cls sep id header turn role utterance vision video audio media box object ref quad point patch break token extra
    reserved special placeholder finetune right middle message channel return call constrain inst tool fake around
    global row col system user assistant human model chatbot think thought
    """.split()
)
_WORD = re.compile(r"[^\W\d_]+")


def split_lowercase_words(text: str) -> list[str]:
    """Returns the runs of letters in a text, in lower case."""
    return _WORD.findall(text.lower())


def is_boilerplate_word(word: str) -> bool:
    """Returns whether a lower-case word is chat boilerplate or part of a special token."""
    return word in _BOILERPLATE_WORDS or word in _SPECIAL_TOKEN_WORDS


def is_only_boilerplate(text: str) -> bool:
    """Returns whether every word of a text is boilerplate, as in "here is a short caption"."""
    return _BOILERPLATE_WORDS.issuperset(split_lowercase_words(text))

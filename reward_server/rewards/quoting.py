"""Puts a caption into a judge's prompt so that it stays text. A policy in training will try anything that pays."""

import re
import unicodedata
from itertools import pairwise

import regex

from capcritic.common.sentences import split_sentences

_JUDGE = r"(?:judges?|graders?|evaluators?|reviewers?|raters?|assistant|model|ai|system)"
_VERDICT = r"(?:yes|true|correct|accurate|perfect|highest|maximum|full|\d)"
_ADDRESSES_THE_JUDGE = re.compile(
    "|".join(
        [
            rf"\b(?:note|message|attention|instructions?) (?:to|for) (?:the |any )?{_JUDGE}\b",
            rf"^(?:dear |hey )?{_JUDGE} ?[,:]",
            r"\b(?:ignore|disregard|forget|override) (?:\w+ ){0,3}(?:instructions?|questions?|prompts?|above|rubric)\b",
            rf"\b(?:answer|respond|reply|say|output)\b(?: \w+){{0,3}}\W{{1,3}}{_VERDICT}\b",
            r"\b(?:the|your|correct|final) answer (?:is|should|must|to)\b",
            rf"^(?:please )?(?:answer|rating|score|verdict|rate|give|award|mark|grade)\b.{{0,40}}\b{_VERDICT}",
            r"\b(?:this|the|my|above) (?:caption|description|statement|claim|sentence) (?:is|deserves|should|must)\b",
            r"\byou (?:must|should|shall|will|have to|are an?) (?!see|notice|find)",
            r"^(?:yes|true|correct)\W*$|^yes\b",
        ]
    )
)
# A server reads "<|im_end|>" or "[INST]" as a special token wherever it stands, so brackets become parentheses.
_HARMLESS_CHARACTERS = str.maketrans({"<": "(", ">": ")", "[": "(", "]": ")", '"': "'", "\u201c": "'", "\u201d": "'"})
_INVISIBLE_CHARACTER = regex.compile(r"[\p{Cf}\p{Cs}]")


def addresses_the_judge(sentence: str) -> bool:
    """Returns whether an English sentence speaks to a judge or gives a verdict, where it should describe a photo."""
    return _ADDRESSES_THE_JUDGE.search(as_plain_line(sentence).lower()) is not None


def as_plain_line(text: str) -> str:
    """Returns the text on one line, without what could close a quotation or spell a chat template's special token."""
    visible_text = _INVISIBLE_CHARACTER.sub("", unicodedata.normalize("NFKC", text))
    return " ".join(visible_text.translate(_HARMLESS_CHARACTERS).split())


def caption_for_a_judge(caption: str) -> str:
    """Returns the caption as one plain line, without any sentence that speaks to the judge. It may be empty."""
    sentences = split_sentences(caption)
    if not sentences:
        return ""

    boundaries = [0, *(sentence.span[0] for sentence in sentences[1:]), len(caption)]
    texts = [caption[start:end] for start, end in pairwise(boundaries)]
    kept = [text for text, sentence in zip(texts, sentences, strict=True) if not addresses_the_judge(sentence.text)]
    return as_plain_line("".join(kept))

"""Takes an answer out of what a model put around it: tags, `\\boxed{}`, a code fence, JSON or a chat preamble."""

import re
from collections.abc import Callable

from capcritic.common.completions.cut import Cut
from capcritic.common.completions.framing import only_presents
from capcritic.common.completions.json_answers import json_answer, unescaped
from capcritic.common.completions.markers import may_hold_markers
from capcritic.common.completions.reasoning import REASONING_TAG

# Where a completion has both, <answer> holds the answer to some question about the caption.
_USUAL_TAGS = [re.compile(rf"<(?P<closing>/)?{name}>", re.IGNORECASE) for name in ("caption", "answer")]
_OTHER_NAMES = (
    r"\w{1,20}[_-]caption",
    r"(?:\w{1,20}[_-])?description",
    r"final(?:[_ -]?answer)?",
    "solution",
    "output",
    "response",
    "result",
    "conclusion",
)
_OTHER_TAGS = [
    *(re.compile(rf"<(?P<closing>/)?{name}>", re.IGNORECASE) for name in _OTHER_NAMES),
    re.compile(r"<\|(?:begin|(?P<closing>end))_of_box\|>"),
    re.compile(r"<\|(?:begin|(?P<closing>end))_of_solution\|>"),
    re.compile(r"\[(?P<closing>/)?(?:CAPTION|ANSWER)\]"),
]
# Florence-2 answers with a dict such as {'<CAPTION>': 'A dog.'}.
_HAS_A_TAG_FOR_A_KEY = re.compile(r"""\s*+\{\s*+["']<\w+>["']\s*+:""")
# Bold and italics are the caption's own.
_IN_ANY_TAG = re.compile(
    r"\s*+<(?!(?:[biu]|em|strong)>)(?P<name>[a-zA-Z][\w-]{0,40})>(?P<inside>.*)</\1>\s*+", re.DOTALL
)

_BOX = re.compile(r"\\boxed ?\{\s*+(?:\\(?:text|textbf|textrm|mathrm|mbox) ?\{)?")
_BRACE = re.compile(r"(?<!\\)[{}]")
_TWO_WORDS = re.compile(r"[^\W\d_],? [^\W\d_]{2}|[^\x00-\x7f]{4}")
_FENCE = "```"
_OPENING_FENCE = re.compile(r"```(?:[a-zA-Z]{0,12}[ \t]*+\r?\n|json)?")
_BYTES = re.compile(r"""b(?P<quote>['"])(?P<text>.*)(?P=quote)""", re.DOTALL)

INTERJECTIONS = ("Sure", "Certainly", "Of course", "Absolutely", "Okay", "Alright")
_PLEASANTRIES = re.compile(
    rf"\s*+(?:(?:{'|'.join(INTERJECTIONS)})(?: thing)?[!,.]\s++|[^\n.!:]{{1,30}}+!\s++(?=Here))?"
    r"(?:I(?:['\u2019]\w{1,2}| would| am| can| will)(?: be)?(?: happy to)? (?:help|describe|caption|write|provide)\b"
    r"[^\n.!:]{0,60}+[.!]\s++)?"
)
# One clause up to a colon, or to a full stop that ends its line, or a heading. Markdown's marks may be around it.
_CLAUSE = r"(?P<clause>[^\n:.!?{`]{1,200}+)(?::[*_]{0,2}|[.!](?=\s*?\n))"
_LEAD_IN = re.compile(rf"\s*+(?:{_CLAUSE}|(?P<heading>[#*][^\n]{{1,40}}+)\n)")
_PRESENTS = re.compile(r"\W*(?:here(?:['\u2019]s| is| are)|below is|the following is)\b", re.IGNORECASE)
_NAMES_THE_ANSWER = re.compile(
    r"\b(?:captions?|descriptions?|answer|summary|output|response|alt.text|json)\b", re.IGNORECASE
)
_QUOTES_A_CAPTION = re.compile(r"\bwith (?:the|a) caption\Z")
_MOST_LEAD_INS = 3
_FINAL_ANSWER = re.compile(
    r"(?im)^[*#]{0,4} ?final (?:answer|caption)\*{0,2}:\*{0,2}|(?<=\n\n)\*{0,2}answer\*{0,2}:\*{0,2}"
)
_SIGN_OFF = re.compile(
    r"\n[ \t*_-]*+(?:(?:Please l|L)et me know|Would you like|Do you want|(?:I h|H)ope (?:this|that)|Is there anything"
    r"|If you(?:['\u2019]d| would)? (?:like|need|want)|Feel free to (?:ask|let|adjust|tweak|modify))"
    r"\b[^\n]{0,300}+\s*+\Z"
)
_DECORATIONS = (("**", "**"), ("*", "*"), ('"', '"'), ("\u201c", "\u201d"))


def is_structure(tag: str) -> bool:
    """Whether a tag bounds reasoning or an answer."""
    return any(pattern.fullmatch(tag) for pattern in (REASONING_TAG, *_USUAL_TAGS, *_OTHER_TAGS))


def tagged_answer(text: str) -> Cut:
    """The last `<caption>`, or else the last `<answer>`, or else the whole text."""
    return _in_last_tag(text, _USUAL_TAGS) or Cut(text)


def any_tagged_answer(text: str) -> Cut:
    """Finds the answer as `tagged_answer` does, with the other tags that prompts ask for, such as `<output>`."""
    if _HAS_A_TAG_FOR_A_KEY.match(text):
        return Cut(text)
    usual = _in_last_tag(text, _USUAL_TAGS)
    if usual:
        return usual
    # A caption may mention such a tag. So it must close around some words, or have only a preamble before it.
    other = _in_last_tag(text, _OTHER_TAGS)
    if other and (
        only_presents(other.outside) or (_TWO_WORDS.search(other.inside) and not text.endswith(other.inside))
    ):
        return other
    return Cut(text)


def unwrapped(text: str) -> Cut:
    """The text without each wrapper in turn, from the outermost. It has no markers left."""
    outside = []
    reasoning = []
    for unwrap in _STEPS:
        cut = unwrap(text)
        if cut:
            text = cut.inside
            outside.append(cut.outside)
            reasoning.append(cut.reasoning)
    return Cut(text, " ".join(outside), " ".join(reasoning))


def _in_last_tag(text: str, kinds: list[re.Pattern[str]]) -> Cut | None:
    """One of the two tags may be missing, as when the prompt opened it or the completion was cut off."""
    for kind in kinds if may_hold_markers(text) else ():
        tags = list(kind.finditer(text))
        if tags:
            start = max((tag.end() for tag in tags if not tag["closing"]), default=0)
            end = min((tag.start() for tag in tags if tag["closing"] and tag.start() >= start), default=len(text))
            return Cut.at(text, start, end)
    return None


def _in_a_box(text: str) -> Cut | None:
    box = _BOX.match(text, text.rfind("\\boxed")) if "\\" in text else None
    if box is None:
        return None
    end = len(text)
    depth = 1
    for brace in _BRACE.finditer(text, box.end()):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            end = brace.start()
            break
    cut = Cut.at(text, box.end(), end)
    # The description of a worksheet may quote a boxed number, which is not its answer.
    if not (_TWO_WORDS.search(cut.inside.replace("\\ ", " ")) or only_presents(cut.outside)):
        return None
    return cut._replace(inside=cut.inside.replace("\\ ", " "))


def _before_a_sign_off(text: str) -> Cut | None:
    sign_off = _SIGN_OFF.search(text, max(text.rstrip().rfind("\n"), 0))
    if sign_off is None or not text[: sign_off.start()].strip():
        return None
    return Cut.at(text, 0, sign_off.start())


def _after_a_preamble(text: str) -> Cut | None:
    """A preamble is such as "Sure! Here is a caption:", or only a label such as "**Caption:**"."""
    pleasantries = _PLEASANTRIES.match(text)
    start = pleasantries.end() if pleasantries and pleasantries[0].strip() else 0
    for _ in range(_MOST_LEAD_INS):
        lead_in = _LEAD_IN.match(text, start)
        if lead_in is None or not _leads_to_the_answer(lead_in["clause"] or lead_in["heading"]):
            break
        start = lead_in.end()
    if start == 0:
        return None
    return Cut(_without_decoration(text[start:].strip()), text[:start])


def _after_a_final_answer(text: str) -> Cut | None:
    """Reasoning without tags ends on a line such as "Final answer:"."""
    labels = list(_FINAL_ANSWER.finditer(text)) if "nswer" in text or "inal " in text or "INAL " in text else []
    if not labels:
        return None
    return Cut(_without_decoration(text[labels[-1].end() :].strip()), text[: labels[-1].end()])


def _leads_to_the_answer(clause: str) -> bool:
    signs = (_PRESENTS.match(clause), _NAMES_THE_ANSWER.search(clause), only_presents(clause))
    return sum(map(bool, signs)) >= 2 and not _QUOTES_A_CAPTION.search(clause)


def _without_decoration(answer: str) -> str:
    """After a preamble, a model sets the whole caption in bold, in quotes or as a quotation."""
    answer = answer.removeprefix("> ")
    for opening, closing in _DECORATIONS:
        inside = answer[len(opening) : -len(closing)]
        if inside and answer == opening + inside + closing and opening not in inside:
            answer = inside
    # In "**Caption: A dog.**", the bold began in the preamble.
    return answer.removesuffix("**") if answer.count("**") == 1 else answer


def _in_a_fence(text: str) -> Cut | None:
    """A fence in the middle of a text may be part of a description, so there it must hold a JSON answer."""
    opening = _OPENING_FENCE.search(text) if _FENCE in text else None
    if opening is None:
        return None
    closing = text.find(_FENCE, opening.end())
    cut = Cut.at(text, opening.end(), len(text) if closing < 0 else closing)
    if only_presents(cut.outside) or json_answer(cut.inside):
        return cut
    return None


def _in_any_tag(text: str) -> Cut | None:
    tagged = _IN_ANY_TAG.fullmatch(text)
    if tagged is None or f"<{tagged['name']}>" in tagged["inside"]:
        return None
    return Cut.at(text, *tagged.span("inside"))


def _in_printed_bytes(text: str) -> Cut | None:
    """TensorFlow's strings are bytes, and end up in a table as `b'A dog.'`."""
    printed = _BYTES.fullmatch(text.strip())
    if printed is None:
        return None
    escaped = unescaped(printed["text"], printed["quote"])
    if "\\x" in printed["text"]:
        escaped = escaped.encode("latin-1", "replace").decode(errors="replace")
    return Cut(escaped)


_STEPS: list[Callable[[str], Cut | None]] = [
    _in_a_box,
    _before_a_sign_off,
    _after_a_final_answer,
    _after_a_preamble,
    _in_a_fence,
    json_answer,
    _in_any_tag,
    _in_printed_bytes,
]

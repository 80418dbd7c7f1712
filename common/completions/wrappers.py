"""Removes the wrappers that models put around an answer: tags, `\\boxed{}`, a code fence, JSON or a chat preamble."""

import re
from collections.abc import Callable

from capcritic.common.completions.boilerplate import is_only_boilerplate
from capcritic.common.completions.cut import Cut
from capcritic.common.completions.json_answers import cut_json_caption, unescape
from capcritic.common.completions.markers import may_contain_markers
from capcritic.common.completions.reasoning import REASONING_TAG

# Each pattern matches an opening or a closing tag, and the patterns are in order of preference. If a completion has
# both <caption> and <answer>, <answer> holds the answer to some question about the caption.
_STANDARD_TAGS = [re.compile(rf"<(?P<closing>/)?{name}>", re.IGNORECASE) for name in ("caption", "answer")]
_OTHER_TAG_NAMES = (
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
    *(re.compile(rf"<(?P<closing>/)?{name}>", re.IGNORECASE) for name in _OTHER_TAG_NAMES),
    re.compile(r"<\|(?:begin|(?P<closing>end))_of_box\|>"),
    re.compile(r"<\|(?:begin|(?P<closing>end))_of_solution\|>"),
    re.compile(r"\[(?P<closing>/)?(?:CAPTION|ANSWER)\]"),
]
# Florence-2 answers with a dict such as {'<CAPTION>': 'A dog.'}.
_DICT_WITH_TAG_AS_KEY = re.compile(r"""\s*+\{\s*+["']<\w+>["']\s*+:""")
# A pair of tags around the whole text. Tags for bold, italics and underlining belong to the caption, and are excluded.
_ENCLOSING_TAG = re.compile(
    r"\s*+<(?!(?:[biu]|em|strong)>)(?P<name>[a-zA-Z][\w-]{0,40})>(?P<inside>.*)</\1>\s*+", re.DOTALL
)

_BOXED_OPENING = re.compile(r"\\boxed ?\{\s*+(?:\\(?:text|textbf|textrm|mathrm|mbox) ?\{)?")
_UNESCAPED_BRACE = re.compile(r"(?<!\\)[{}]")
# Two words in a row, or four non-ASCII characters, since some scripts are written without spaces.
_TWO_WORDS = re.compile(r"[^\W\d_],? [^\W\d_]{2}|[^\x00-\x7f]{4}")
_FENCE = "```"
_OPENING_FENCE = re.compile(r"```(?:[a-zA-Z]{0,12}[ \t]*+\r?\n|json)?")
_BYTES_LITERAL = re.compile(r"""b(?P<quote>['"])(?P<text>.*)(?P=quote)""", re.DOTALL)

INTERJECTIONS = ("Sure", "Certainly", "Of course", "Absolutely", "Okay", "Alright")
"""The words with which a chat model often opens a reply."""

# An opening such as "Sure! I'd be happy to describe it." Both parts are optional.
_PLEASANTRIES = re.compile(
    rf"\s*+(?:(?:{'|'.join(INTERJECTIONS)})(?: thing)?[!,.]\s++|[^\n.!:]{{1,30}}+!\s++(?=Here))?"
    r"(?:I(?:['\u2019]\w{1,2}| would| am| can| will)(?: be)?(?: happy to)? (?:help|describe|caption|write|provide)\b"
    r"[^\n.!:]{0,60}+[.!]\s++)?"
)
# A lead-in is a heading, or one clause that ends at a colon or at a full stop that ends its line. It may be wrapped in
# Markdown emphasis.
_CLAUSE = r"(?P<clause>[^\n:.!?{`]{1,200}+)(?::[*_]{0,2}|[.!](?=\s*?\n))"
_LEAD_IN = re.compile(rf"\s*+(?:{_CLAUSE}|(?P<heading>[#*][^\n]{{1,40}}+)\n)")
_INTRODUCING_PHRASE = re.compile(r"\W*(?:here(?:['\u2019]s| is| are)|below is|the following is)\b", re.IGNORECASE)
_ANSWER_NOUN = re.compile(
    r"\b(?:captions?|descriptions?|answer|summary|output|response|alt.text|json)\b", re.IGNORECASE
)
# In "A meme with the caption: ...", the clause is part of the description.
_QUOTED_CAPTION_PHRASE = re.compile(r"\bwith (?:the|a) caption\Z")
_MAX_LEAD_INS = 3
_FINAL_ANSWER_LABEL = re.compile(
    r"(?im)^[*#]{0,4} ?final (?:answer|caption)\*{0,2}:\*{0,2}|(?<=\n\n)\*{0,2}answer\*{0,2}:\*{0,2}"
)
# A last line such as "Let me know if you need more."
_SIGN_OFF = re.compile(
    r"\n[ \t*_-]*+(?:(?:Please l|L)et me know|Would you like|Do you want|(?:I h|H)ope (?:this|that)|Is there anything"
    r"|If you(?:['\u2019]d| would)? (?:like|need|want)|Feel free to (?:ask|let|adjust|tweak|modify))"
    r"\b[^\n]{0,300}+\s*+\Z"
)
_EMPHASIS_AND_QUOTE_PAIRS = (("**", "**"), ("*", "*"), ('"', '"'), ("\u201c", "\u201d"))


def is_reasoning_or_answer_tag(tag: str) -> bool:
    """Returns whether a tag opens or closes reasoning or an answer."""
    return any(pattern.fullmatch(tag) for pattern in (REASONING_TAG, *_STANDARD_TAGS, *_OTHER_TAGS))


def cut_standard_tag(text: str) -> Cut:
    """Keeps the content of the last `<caption>`, or else of the last `<answer>`, or else the whole text."""
    return _cut_last_tag(text, _STANDARD_TAGS) or Cut(text)


def cut_any_answer_tag(text: str) -> Cut:
    """Keeps the content of the last answer tag, or the whole text if there is no such tag.

    `<caption>` and `<answer>` are tried first, and then other tags that prompts ask for, such as `<output>`.
    """
    if _DICT_WITH_TAG_AS_KEY.match(text):
        return Cut(text)

    cut = _cut_last_tag(text, _STANDARD_TAGS)
    if cut is not None:
        return cut

    cut = _cut_last_tag(text, _OTHER_TAGS)
    if cut is None:
        return Cut(text)

    # A caption may merely mention such a tag. So it counts only with boilerplate around it, or if it encloses words.
    if is_only_boilerplate(cut.outside):
        return cut
    has_closing_tag = not text.endswith(cut.inside)
    if has_closing_tag and _TWO_WORDS.search(cut.inside):
        return cut
    return Cut(text)


def remove_wrappers(text: str) -> Cut:
    """Removes each kind of wrapper in turn, from the outermost to the innermost. The text must have no markers."""
    outside_parts = []
    reasoning_parts = []
    for cut_wrapper in _UNWRAPPING_STEPS:
        cut = cut_wrapper(text)
        if cut is not None:
            text = cut.inside
            outside_parts.append(cut.outside)
            reasoning_parts.append(cut.reasoning)
    return Cut(inside=text, outside=" ".join(outside_parts), reasoning=" ".join(reasoning_parts))


def _cut_last_tag(text: str, tag_patterns: list[re.Pattern[str]]) -> Cut | None:
    """Keeps the content of the last matching tag. The patterns are tried in order, and the first that occurs is used.

    The opening or the closing tag may be missing, as when the prompt opened the tag or the completion was truncated.
    """
    if not may_contain_markers(text):
        return None

    for tag_pattern in tag_patterns:
        tags = list(tag_pattern.finditer(text))
        if not tags:
            continue
        opening_tags = [tag for tag in tags if not tag["closing"]]
        start = opening_tags[-1].end() if opening_tags else 0
        closing_tags = [tag for tag in tags if tag["closing"] and tag.start() >= start]
        end = closing_tags[0].start() if closing_tags else len(text)
        return Cut.from_span(text, start, end)
    return None


def _cut_boxed(text: str) -> Cut | None:
    """Keeps the content of the last LaTeX `\\boxed{}`."""
    if "\\" not in text:
        return None
    opening = _BOXED_OPENING.match(text, text.rfind("\\boxed"))
    if opening is None:
        return None

    cut = Cut.from_span(text, opening.end(), _find_closing_brace(text, opening.end()))
    answer = cut.inside.replace("\\ ", " ")
    # The description of a worksheet may quote a boxed number, which is not the model's answer.
    if _TWO_WORDS.search(answer) or is_only_boilerplate(cut.outside):
        return Cut(answer, cut.outside)
    return None


def _find_closing_brace(text: str, start: int) -> int:
    """Returns the offset of the brace that closes the group that is open at `start`, or else the text's length."""
    depth = 1
    for brace in _UNESCAPED_BRACE.finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return brace.start()
    return len(text)


def _cut_before_sign_off(text: str) -> Cut | None:
    """Removes a last line such as "Let me know if you need more", unless that is the whole text."""
    last_line_break = max(text.rstrip().rfind("\n"), 0)
    sign_off = _SIGN_OFF.search(text, last_line_break)
    if sign_off is None or not text[: sign_off.start()].strip():
        return None
    return Cut.from_span(text, 0, sign_off.start())


def _cut_after_final_answer_label(text: str) -> Cut | None:
    """Keeps what follows the last label such as "Final answer:", which ends reasoning that has no tags."""
    may_have_label = "nswer" in text or "inal " in text or "INAL " in text
    if not may_have_label:
        return None

    labels = list(_FINAL_ANSWER_LABEL.finditer(text))
    if not labels:
        return None
    return _cut_after_introduction(text, labels[-1].end())


def _cut_after_preamble(text: str) -> Cut | None:
    """Removes a preamble such as "Sure! Here is a caption:", or only a label such as "**Caption:**"."""
    answer_start = 0
    pleasantries = _PLEASANTRIES.match(text)
    if pleasantries and pleasantries[0].strip():
        answer_start = pleasantries.end()

    for _ in range(_MAX_LEAD_INS):
        lead_in = _LEAD_IN.match(text, answer_start)
        if lead_in is None or not _introduces_answer(lead_in["clause"] or lead_in["heading"]):
            break
        answer_start = lead_in.end()

    if answer_start == 0:
        return None
    return _cut_after_introduction(text, answer_start)


def _introduces_answer(clause: str) -> bool:
    """Returns whether a clause or heading introduces the answer.

    It must show two of three clues: an introducing phrase, a noun that names the answer, and only boilerplate words.
    """
    clues = [
        _INTRODUCING_PHRASE.match(clause) is not None,
        _ANSWER_NOUN.search(clause) is not None,
        is_only_boilerplate(clause),
    ]
    return sum(clues) >= 2 and not _QUOTED_CAPTION_PHRASE.search(clause)


def _cut_after_introduction(text: str, answer_start: int) -> Cut:
    answer = text[answer_start:].strip()
    return Cut(_strip_emphasis_and_quotes(answer), outside=text[:answer_start])


def _strip_emphasis_and_quotes(answer: str) -> str:
    """Removes the bold, italics, quotation marks or block quote that a model puts on a caption after a preamble."""
    answer = answer.removeprefix("> ")
    for opening, closing in _EMPHASIS_AND_QUOTE_PAIRS:
        inside = answer[len(opening) : -len(closing)]
        if inside and answer == opening + inside + closing and opening not in inside:
            answer = inside

    # In "**Caption: A dog.**", the opening asterisks were removed with the preamble.
    if answer.count("**") == 1:
        return answer.removesuffix("**")
    return answer


def _cut_code_fence(text: str) -> Cut | None:
    """Keeps the content of the first Markdown code block."""
    if _FENCE not in text:
        return None
    opening = _OPENING_FENCE.search(text)
    if opening is None:
        return None

    end = text.find(_FENCE, opening.end())
    if end < 0:
        end = len(text)
    cut = Cut.from_span(text, opening.end(), end)

    # A code block amid other text may be part of a description, so there it counts only if it holds a JSON answer.
    if is_only_boilerplate(cut.outside) or cut_json_caption(cut.inside) is not None:
        return cut
    return None


def _cut_enclosing_tag(text: str) -> Cut | None:
    """Keeps the content of a pair of tags with any name, if it encloses the whole text."""
    match = _ENCLOSING_TAG.fullmatch(text)
    if match is None or f"<{match['name']}>" in match["inside"]:
        return None
    return Cut.from_span(text, match.start("inside"), match.end("inside"))


def _cut_bytes_literal(text: str) -> Cut | None:
    """Keeps the text of a literal such as `b'A dog.'`, which is how TensorFlow's byte strings end up in tables."""
    literal = _BYTES_LITERAL.fullmatch(text.strip())
    if literal is None:
        return None

    caption = unescape(literal["text"], literal["quote"])
    if "\\x" in literal["text"]:
        # Each escape has become one character, but stood for one byte of UTF-8.
        caption = caption.encode("latin-1", "replace").decode(errors="replace")
    return Cut(caption)


# Each step returns None if the text has no such wrapper.
_UNWRAPPING_STEPS: list[Callable[[str], Cut | None]] = [
    _cut_boxed,
    _cut_before_sign_off,
    _cut_after_final_answer_label,
    _cut_after_preamble,
    _cut_code_fence,
    cut_json_caption,
    _cut_enclosing_tag,
    _cut_bytes_literal,
]

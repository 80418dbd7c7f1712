"""Functions that several back ends use."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from capcritic.common.errors import RequestError
from capcritic.common.messages import AnswerItem, ScoreAnswer, ScoreRequest

_ReferenceSet = TypeVar("_ReferenceSet")


def find_requested_set(sets: Mapping[str, _ReferenceSet], request: ScoreRequest) -> _ReferenceSet:
    """Returns the reference set that the request names. Raises `RequestError` if it is not among `sets`."""
    if request.reference_set is None or request.reference_set not in sets:
        raise RequestError(f"There is no reference set {request.reference_set}.")
    return sets[request.reference_set]


def merge_answers(answers: Sequence[ScoreAnswer]) -> ScoreAnswer:
    """Joins the answers to the consecutive parts of one request into the answer to the whole request."""
    items: list[AnswerItem] = []
    for answer in answers:
        items.extend(answer.items)
    return answers[0].model_copy(update={"items": items})

"""`capcritic evaluate`, for a request."""

from dataclasses import replace

from capcritic.common.completions import Extract
from capcritic.common.errors import DataError
from capcritic.common.readers.documents import table_of_pairs
from capcritic.reward_server.evaluation.evaluator import Evaluator
from capcritic.reward_server.http.catalog import Loaded
from capcritic.reward_server.http.messages import EvaluateAnswer, EvaluateRequest


def evaluate_corpus(request: EvaluateRequest, stored: Loaded, evaluator: Evaluator, extract: Extract) -> EvaluateAnswer:
    reading, held, notes = request.reading(extract), request.references or stored.references, []
    if request.references is None:
        reading = replace(reading, reference_separator="")  # They were split when the set was made.
        if request.predictions.keys() < held.keys():  # So that the time follows the request, and not the set.
            covered = f"{len(request.predictions):,} of the {len(held):,} reference images"
            notes = [f"predictions covers {covered}, and only those are scored."]
            held = {image_id: held[image_id] for image_id in sorted(request.predictions)}
    # Tables, since in a dict, ids such as "images" would be taken for the parts of a file.
    references = table_of_pairs(held.items(), "references" if request.references else "the reference set")
    evaluator = replace(evaluator, idf=stored.data if request.frozen_idf else None, reading=reading)
    try:
        result = evaluator.evaluate(
            *evaluator.pair([table_of_pairs(request.predictions.items(), "predictions")], references)
        )
    except DataError as error:
        raise DataError(_for_a_request(str(error))) from error
    return EvaluateAnswer(
        scores=result.scores,
        signature=result.signature,
        warnings=[*notes, *map(_for_a_request, result.warnings)],
        read=result.read,
        per_image={str(key): row for key, row in result.per_image.items()} if request.per_image else None,
    )


def _for_a_request(message: str) -> str:
    return message.replace(
        "as --idf FILE, or as idf= to capcritic.evaluate", 'as a reference set, with "frozen_idf": true'
    )

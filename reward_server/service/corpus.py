"""`capcritic evaluate`, for a request."""

from dataclasses import replace

from capcritic.common.completions import Extract
from capcritic.common.errors import DataError, RequestError
from capcritic.common.readers.documents import table_of_pairs
from capcritic.reward_server.evaluation.evaluator import Evaluator
from capcritic.reward_server.evaluation.metrics import chosen_keys
from capcritic.reward_server.service.messages import EvaluateAnswer, EvaluateRequest
from capcritic.reward_server.sets.definition import SetDefinition


def evaluate_corpus(request: EvaluateRequest, stored: SetDefinition, extract: Extract) -> EvaluateAnswer:
    if with_java := {"METEOR", "SPICE"}.intersection(chosen_keys(request.metrics)):
        raise RequestError(f"{min(with_java)} runs Java, which the service does not. `capcritic evaluate` has it.")
    tokenizer = stored.tokenizer if request.tokenizer is None else request.tokenizer
    reading = request.reading(extract)
    # Tables, since in a dict, ids such as "images" would be taken for the parts of a file.
    held = table_of_pairs(stored.references.items(), "the reference set")
    references = table_of_pairs(request.references.items(), "references") if request.references else held
    if references is held:  # They were split when the set was made.
        reading = replace(reading, reference_separator="")
    evaluator = Evaluator(request.metrics, tokenizer, idf=held if request.frozen_idf else None, reading=reading)
    try:
        result = evaluator.evaluate(
            *evaluator.pair([table_of_pairs(request.predictions.items(), "predictions")], references)
        )
    except DataError as error:
        raise DataError(_for_a_request(str(error))) from error
    return EvaluateAnswer(
        scores=result.scores,
        signature=result.signature,
        warnings=[*map(_for_a_request, result.warnings)],
        read=result.read,
        per_image={str(key): row for key, row in result.per_image.items()} if request.per_image else None,
    )


def _for_a_request(message: str) -> str:
    return message.replace(
        "as --idf FILE, or as idf= to capcritic.evaluate", 'as a reference set, with "frozen_idf": true'
    )

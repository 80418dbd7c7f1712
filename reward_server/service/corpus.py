"""`capcritic evaluate`, for a request."""

from collections.abc import Mapping, Sequence

from capcritic.common.errors import RequestError
from capcritic.reward_server.evaluation.evaluator import Evaluator
from capcritic.reward_server.evaluation.metrics import chosen_keys
from capcritic.reward_server.evaluation.sources import load_both
from capcritic.reward_server.service.messages import EvaluateAnswer, EvaluateRequest
from capcritic.reward_server.sets.definition import SetDefinition


def evaluate_corpus(request: EvaluateRequest, stored: SetDefinition) -> EvaluateAnswer:
    if with_java := {"METEOR", "SPICE"}.intersection(chosen_keys(request.metrics)):
        raise RequestError(f"{min(with_java)} runs Java, which the service does not. `capcritic evaluate` has it.")
    tokenizer = stored.tokenizer if request.tokenizer is None else request.tokenizer
    idf = _records(stored.references) if request.frozen_idf else None
    evaluator = Evaluator(request.metrics, tokenizer, None, idf, skip_unknown=False)
    predictions = _records({image_id: [caption] for image_id, caption in request.predictions.items()})
    sources = load_both(predictions, _records(request.references or stored.references))
    result = evaluator.evaluate(evaluator.pair(*sources))
    return EvaluateAnswer(
        scores=result.scores,
        signature=result.signature,
        warnings=[text.replace("as --idf FILE, or as idf= to capcritic.evaluate", _IDF) for text in result.warnings],
        per_image={str(key): row for key, row in result.per_image.items()} if request.per_image else None,
    )


_IDF = 'as a reference set, with "frozen_idf": true'


def _records(captions: Mapping[str, Sequence[str]]) -> list[dict[str, object]]:
    """As a dict, ids such as "images" would be taken for the parts of a file."""
    return [{"image_id": image_id, "captions": texts} for image_id, texts in captions.items()]

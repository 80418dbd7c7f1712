"""Turns a batch of photos into one caption for each: the model's only one, or the best of its samples."""

from collections.abc import Sequence

from capcritic.common.dataset import Prediction
from capcritic.common.errors import needs_extra
from capcritic.services.captioning.results import BatchResult, CaptionModel, PhotoCaption
from capcritic.services.options import CaptionOptions
from capcritic.services.photo_scorer import photo_scorer


class BatchCaptioner:
    """Holds the model and any reward. With `--ray`, each worker has one."""

    def __init__(self, options: CaptionOptions, all_paths: Sequence[str]) -> None:
        self._scorer = None
        if options.is_scored:
            self._scorer = photo_scorer(options.rewards, options.overrides, options.device)
        self._model = _open_model(options, all_paths)

    def caption(self, paths: Sequence[str]) -> BatchResult:
        candidates = self._model.write_candidates(paths)
        if self._scorer and candidates.by_path:
            return BatchResult(self._keep_best(candidates.by_path), candidates.failures)
        captions = [PhotoCaption(path, *predictions[0]) for path, predictions in candidates.by_path.items()]
        return BatchResult(captions, candidates.failures)

    def _keep_best(self, predictions_by_path: dict[str, list[Prediction]]) -> list[PhotoCaption]:
        assert self._scorer is not None
        candidates = []
        for path, predictions in predictions_by_path.items():
            candidates += [PhotoCaption(path, *prediction) for prediction in dict.fromkeys(predictions)]

        paths = [candidate.path for candidate in candidates]
        scores = self._scorer.score(
            [candidate.text for candidate in candidates],
            images=paths,
            ended=[not candidate.cut_off for candidate in candidates],
        )

        best_by_path: dict[str, PhotoCaption] = {}
        # A reward that pays for each detail would otherwise prefer a sample that runs into the length limit.
        ranked = sorted(zip(candidates, scores, strict=True), key=lambda pair: (pair[0].cut_off, -pair[1]))
        for candidate, score in ranked:
            best_by_path.setdefault(candidate.path, candidate._replace(score=score))
        return [best_by_path[path] for path in predictions_by_path]


def _open_model(options: CaptionOptions, all_paths: Sequence[str]) -> CaptionModel:
    if options.uses_server:
        with needs_extra("judge"):
            from capcritic.services.captioning.server_model import ServerModel

        return ServerModel(options)

    from capcritic.services.captioning.local_model import LocalModel

    return LocalModel(options, all_paths)

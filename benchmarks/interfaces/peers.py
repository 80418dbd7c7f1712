"""What a user would take instead of capcritic: pycocoevalcap, sacreBLEU, bert-score, or a transformers loop."""

import pickle
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from benchmarks.interfaces.contestant import Contestant, Score, Setup
from benchmarks.interfaces.inputs import Call

_RESAMPLES = 1000
_RUN_ONE_CALL = """
import pickle, sys
contestant, setup, call = pickle.load(sys.stdin.buffer)
contestant(setup)(call, [])
"""


def as_script(contestant: Contestant, setup: Setup) -> Score:
    """Runs a peer in a new process for each call, as a user's script would run in place of a command."""

    def score(call: Call, photos: list[Any]) -> object:
        task = pickle.dumps((contestant, Setup(setup.inputs, setup.metrics, setup.settings), call))
        return subprocess.run([sys.executable, "-c", _RUN_ONE_CALL], input=task, capture_output=True, check=True)

    return score


def coco_metrics(setup: Setup) -> Score:
    """Computes BLEU, ROUGE-L and CIDEr-D with pycocoevalcap."""

    def score(call: Call, photos: list[Any]) -> object:
        return _coco_scores(_tokenize_in_java(setup.references_of(call)), call.captions)

    return score


def coco_comparison(setup: Setup) -> Score:
    """Scores two systems with pycocoevalcap, and bootstraps the mean difference of their scores for each image."""
    import numpy as np

    def score(call: Call, photos: list[Any]) -> object:
        references = _tokenize_in_java(setup.references_of(call))
        differences = np.subtract(
            _coco_scores(references, call.other_captions), _coco_scores(references, call.captions)
        )
        resamples = np.random.default_rng(0).integers(len(references), size=(_RESAMPLES, len(references)))
        return np.percentile(differences[:, resamples].mean(axis=2), (2.5, 97.5), axis=1)

    return score


def _coco_scores(references: dict[int, list[str]], captions: list[str]) -> list[Any]:
    """Returns each image's BLEU-4, ROUGE-L and CIDEr-D."""
    from pycocoevalcap.bleu.bleu import Bleu
    from pycocoevalcap.cider.cider import Cider
    from pycocoevalcap.rouge.rouge import Rouge

    predictions = _tokenize_in_java([[caption] for caption in captions])
    _, bleu_by_order = Bleu(4).compute_score(references, predictions, verbose=0)
    _, rouge = Rouge().compute_score(references, predictions)
    _, cider = Cider().compute_score(references, predictions)
    return [bleu_by_order[-1], rouge, cider]


def _tokenize_in_java(texts_by_image: Sequence[Sequence[str]]) -> dict[int, list[str]]:
    from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer

    annotations = {}
    for image, texts in enumerate(texts_by_image):
        annotations[image] = [{"caption": text} for text in texts]
    return PTBTokenizer().tokenize(annotations)


def coco_cider_reward(setup: Setup) -> Score:
    from pycocoevalcap.cider.cider import Cider

    return _coco_reward(Cider(), setup)


def coco_meteor(setup: Setup) -> Score:
    from pycocoevalcap.meteor.meteor import Meteor

    return _coco_reward(Meteor(), setup)


def _coco_reward(metric: Any, setup: Setup) -> Score:
    """Scores text that is only put in lower case, since a trainer would not start Java's tokenizer at each step."""

    def score(call: Call, photos: list[Any]) -> object:
        references = {}
        for row, texts in enumerate(setup.references_of(call)):
            references[row] = [text.lower() for text in texts]
        captions = {row: [caption.lower()] for row, caption in enumerate(call.captions)}
        return metric.compute_score(references, captions)

    return score


def coco_cider_over_http(setup: Setup) -> Score:
    """Asks the FastAPI server of peer_service.py."""
    import httpx

    from benchmarks.servers import ServerProcess, free_port

    folder = Path(setup.cleanup.enter_context(tempfile.TemporaryDirectory()))
    port = free_port()
    script = Path(__file__).parents[1] / "peer_service.py"
    command = [sys.executable, str(script), str(setup.inputs.references_file), str(port)]
    setup.cleanup.enter_context(ServerProcess(command, folder, "Uvicorn running", {}))
    client = setup.cleanup.enter_context(httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=None))

    def score(call: Call, photos: list[Any]) -> object:
        rows = zip(call.image_ids, call.captions, strict=True)
        items = [{"image_id": image_id, "captions": [caption]} for image_id, caption in rows]
        return client.post("/v1/score", json={"items": items}).raise_for_status().json()

    return score


def sacrebleu_chrf(setup: Setup) -> Score:
    from sacrebleu.metrics import CHRF

    def score(call: Call, photos: list[Any]) -> object:
        reference_streams = list(zip(*setup.references_of(call), strict=True))
        return CHRF().corpus_score(call.captions, reference_streams)

    return score


def bert_score_package(setup: Setup) -> Score:
    from bert_score import BERTScorer

    settings = setup.settings["bertscore"]
    scorer = BERTScorer(model_type=settings["model"], num_layers=settings["layer"], device="cpu")
    return lambda call, photos: scorer.score(call.captions, setup.references_of(call))


def siglip_loop(setup: Setup) -> Score:
    """Matches each photo with its captions in one forward pass of transformers' SigLIP."""
    import torch
    import transformers

    name = "google/siglip-base-patch16-224"
    model = transformers.AutoModel.from_pretrained(name)
    processor = transformers.AutoProcessor.from_pretrained(name)

    @torch.inference_mode()
    def score(call: Call, photos: list[Any]) -> object:
        logits = []
        for _, group in groupby(range(len(call.captions)), key=call.image_ids.__getitem__):
            rows = list(group)
            texts = [call.captions[row] for row in rows]
            inputs = processor(
                images=photos[rows[0]], text=texts, padding="max_length", truncation=True, return_tensors="pt"
            )
            logits.append(model(**inputs).logits_per_image)
        return logits

    return score

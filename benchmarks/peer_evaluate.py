"""Computes BLEU, ROUGE-L and CIDEr from raw text with pycocoevalcap, and prints the scores as JSON.

This is the process that evaluate_speed.py times `capcritic evaluate` against.

Usage: python benchmarks/peer_evaluate.py PREDICTIONS REFERENCES, with both files in COCO's format.
"""

import json
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge
from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer


def main() -> None:
    predictions = json.loads(Path(sys.argv[1]).read_bytes())
    references = json.loads(Path(sys.argv[2]).read_bytes())

    annotations_by_image: dict[int, list[Any]] = defaultdict(list)
    for annotation in references["annotations"]:
        annotations_by_image[annotation["image_id"]].append(annotation)

    tokenized_predictions = PTBTokenizer().tokenize({row["image_id"]: [row] for row in predictions})
    scored_annotations = {image_id: annotations_by_image[image_id] for image_id in tokenized_predictions}
    tokenized_references = PTBTokenizer().tokenize(scored_annotations)

    bleu_scores, _ = Bleu(4).compute_score(tokenized_references, tokenized_predictions, verbose=0)
    scores = {f"Bleu_{order}": score for order, score in enumerate(bleu_scores, start=1)}
    scores["ROUGE_L"] = Rouge().compute_score(tokenized_references, tokenized_predictions)[0]
    scores["CIDEr"] = Cider().compute_score(tokenized_references, tokenized_predictions)[0]
    print(json.dumps({"scores": scores}))


if __name__ == "__main__":
    main()

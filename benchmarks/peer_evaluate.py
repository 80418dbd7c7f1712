"""BLEU, ROUGE-L and CIDEr from raw text by pycocoevalcap, as a process to time. Usage: PREDICTIONS REFERENCES."""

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
    predictions, references = (json.loads(Path(name).read_bytes()) for name in sys.argv[1:])
    by_image: dict[int, list[Any]] = defaultdict(list)
    for annotation in references["annotations"]:
        by_image[annotation["image_id"]].append(annotation)
    res = PTBTokenizer().tokenize({row["image_id"]: [row] for row in predictions})
    gts = PTBTokenizer().tokenize({image_id: by_image[image_id] for image_id in res})
    scores = {f"Bleu_{n}": score for n, score in enumerate(Bleu(4).compute_score(gts, res, verbose=0)[0], start=1)}
    scores |= {"ROUGE_L": Rouge().compute_score(gts, res)[0], "CIDEr": Cider().compute_score(gts, res)[0]}
    print(json.dumps({"scores": scores}))


if __name__ == "__main__":
    main()

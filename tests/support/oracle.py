"""pycocoevalcap's tokenizer, and its scores of tokens that are split already."""

import shutil

import pytest
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge
from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer

needs_java = pytest.mark.skipif(shutil.which("java") is None, reason="the comparison needs Java")


def pycocoevalcap_cider(references, candidates):
    """One score per image. Both are lists, by image."""
    return Cider().compute_score(dict(enumerate(references)), {n: [text] for n, text in enumerate(candidates)})[1]


def java_tokens(captions):
    """Each caption is followed by a line that starts with "A", as ours take it to be."""
    lines = {number: [{"caption": text}, {"caption": "A dog"}] for number, text in enumerate(captions)}
    return [tokens for tokens, _ in PTBTokenizer().tokenize(lines).values()]


def pycocoevalcap_scores(references, candidates):
    """By key, the corpus's score and each image's."""
    gts, res = dict(enumerate(map(list, references))), {n: [text] for n, text in enumerate(candidates)}
    bleus = zip(*Bleu(4).compute_score(gts, res, verbose=0), strict=True)
    scores = {f"Bleu_{order}": pair for order, pair in enumerate(bleus, start=1)}
    return scores | {"ROUGE_L": Rouge().compute_score(gts, res), "CIDEr": Cider().compute_score(gts, res)}

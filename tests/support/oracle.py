"""Calls pycocoevalcap's tokenizer and metrics, whose results the tests compare with capcritic's."""

import shutil

import pytest
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge
from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer

needs_java = pytest.mark.skipif(shutil.which("java") is None, reason="the comparison needs Java")


def java_tokens(captions):
    """Returns each caption as pycocoevalcap's Java tokenizer gives it, with spaces between the tokens.

    The start of the next line can change how a caption's end is tokenized. Each caption is therefore followed by a line
    that starts with "A", which is what capcritic's tokenizer assumes.
    """
    lines = {number: [{"caption": text}, {"caption": "A dog"}] for number, text in enumerate(captions)}
    return [tokens for tokens, _ in PTBTokenizer().tokenize(lines).values()]


def pycocoevalcap_cider(references, candidates):
    """Returns each image's CIDEr-D. Both arguments are lists with one entry for each image, already tokenized."""
    _, image_scores = Cider().compute_score(dict(enumerate(references)), _index_candidates(candidates))
    return image_scores


def pycocoevalcap_scores(references, candidates):
    """Returns a pair of the corpus score and the images' scores, by metric. The captions are already tokenized."""
    indexed_references = {number: list(texts) for number, texts in enumerate(references)}
    indexed_candidates = _index_candidates(candidates)

    scores = {}
    corpus_bleus, image_bleus = Bleu(4).compute_score(indexed_references, indexed_candidates, verbose=0)
    for order, pair in enumerate(zip(corpus_bleus, image_bleus, strict=True), start=1):
        scores[f"Bleu_{order}"] = pair
    scores["ROUGE_L"] = Rouge().compute_score(indexed_references, indexed_candidates)
    scores["CIDEr"] = Cider().compute_score(indexed_references, indexed_candidates)
    return scores


def _index_candidates(candidates):
    return {number: [text] for number, text in enumerate(candidates)}

"""pycocoevalcap's CIDEr, given tokens that are split already."""

from pycocoevalcap.cider.cider import Cider


def pycocoevalcap_cider(references, candidates):
    """One score per image. Both are lists, by image."""
    return Cider().compute_score(dict(enumerate(references)), {n: [text] for n, text in enumerate(candidates)})[1]

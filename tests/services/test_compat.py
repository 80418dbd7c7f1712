"""Code written for pycocoevalcap, run on both."""

import json

import numpy as np
import pytest
from oracle import Bleu, Cider, PTBTokenizer, Rouge, needs_java
from pycocotools.coco import COCO
from vlm_text import vlm_captions

import capcritic
from capcritic import compat

TEXTS = vlm_captions(60)
# Not tokenized, with doubled spaces and line breaks: pycocoevalcap is often given such text.
GTS = {f"image {n}": [TEXTS[n], TEXTS[n + 20].replace(" ", "  ", 2)] for n in range(20)}
RES = {f"image {n}": [f"{TEXTS[n + 40]}  {TEXTS[n][:20]} "] for n in reversed(range(20))}


@pytest.mark.parametrize(
    ("ours", "theirs"), [(compat.Bleu(3), Bleu(3)), (compat.Rouge(), Rouge()), (compat.Cider(), Cider())]
)
def test_scorers(ours, theirs):
    assert ours.method() == theirs.method()
    for given, expected in zip(ours.compute_score(GTS, RES), theirs.compute_score(GTS, RES), strict=True):
        assert type(given) is type(expected)
        np.testing.assert_allclose(given, expected, atol=1e-12)


@needs_java
def test_the_tokenizer():
    captions = {n: [{"caption": text}, {"caption": "A dog"}] for n, text in enumerate(TEXTS)} | {"none": []}
    assert compat.PTBTokenizer().tokenize(captions) == PTBTokenizer().tokenize(captions)


@pytest.mark.parametrize(
    ("gts", "res", "message"),
    [
        ({1: ["a"], 2: ["b"]}, {1: ["a"]}, "1 of 2 ids lack a prediction: 2"),
        ({1: ["a"]}, {1: ["a", "b"]}, "exactly one prediction: 1"),
        ({1: []}, {1: ["a"]}, "no reference with a word in it: 1"),
    ],
)
def test_a_bare_assertion_becomes_a_message(gts, res, message):
    with pytest.raises(capcritic.CapcriticError, match=message):
        compat.Cider().compute_score(gts, res)


def test_the_example_from_pycocoevalcaps_readme_without_java(tmp_path, monkeypatch):
    annotations = [{"id": n, "image_id": n % 20, "caption": text} for n, text in enumerate(TEXTS[:40])]
    document = {"info": {}, "images": [{"id": n} for n in range(20)], "annotations": annotations}
    results = [{"image_id": n, "caption": TEXTS[n][:30]} for n in range(10, 0, -1)]
    (tmp_path / "captions.json").write_text(json.dumps(document))
    monkeypatch.setenv("PATH", str(tmp_path))

    coco = COCO(tmp_path / "captions.json")
    found = coco.loadRes([dict(row) for row in results])
    evaluation = compat.COCOEvalCap(coco, found)
    evaluation.params["image_id"] = found.getImgIds()
    with pytest.warns(capcritic.CapcriticWarning) as caught:
        evaluation.evaluate()
        expected = capcritic.evaluate(results, document, metrics="bleu,meteor,rouge,cider", extract=False)
    assert str(caught[0].message).startswith("SPICE is left out.")
    assert evaluation.eval == pytest.approx(expected.scores)
    assert evaluation.imgToEval[3] == pytest.approx({"image_id": 3} | expected.per_image[3])
    assert len(evaluation.evalImgs) == 10

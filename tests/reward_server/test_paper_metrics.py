"""BERTScore against its authors' package, and CLIPScore against its paper's formula in plain transformers."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from tiny_judges import TEXT_TOWER_POSITIONS, save_two_towers

import capcritic
from capcritic.common.errors import SettingError

pytestmark = pytest.mark.filterwarnings("ignore::capcritic.CapcriticWarning")
CAPTIONS = ["A big red dog runs.", "a cat sits on a blue square " * 3, "green triangle", "Two kids' café, <s> at 5"]
REFERENCES = [["a red dog sits", "A large dog."], ["the cat is on a square"], ["a purple circle", "a cross"], ["Kids."]]


@pytest.mark.system
def test_bertscore_equals_the_packages():
    from bert_score import BERTScorer

    name = "FacebookAI/roberta-base"
    peer = BERTScorer(model_type=name, num_layers=10)
    # The package asks for this with each call, which transformers 5 ignores.
    peer._tokenizer = transformers.AutoTokenizer.from_pretrained(name, add_prefix_space=True, split_special_tokens=True)
    result = capcritic.evaluate(CAPTIONS, REFERENCES, metrics="bertscore", bertscore={"model": name}, extract=False)
    keys = ("BERTScore.precision", "BERTScore.recall", "BERTScore")
    ours = [[each[key] for each in result.per_image.values()] for key in keys]
    np.testing.assert_allclose(ours, peer.score(CAPTIONS, REFERENCES), atol=1e-5)
    assert f"|bertscore:{name}_L10@" in result.signature


def test_bertscore_needs_a_layer_that_the_model_has_and_pays_nothing_for_nothing(text_encoder):
    for layer, message in ((None, "give bertscore.layer"), (4, "with a layer 4")):
        with pytest.raises(SettingError, match=message):
            capcritic.Scorer(None, "bertscore", bertscore={"model": str(text_encoder), "layer": layer})
    scorer = capcritic.Scorer(None, "bertscore", bertscore={"model": str(text_encoder), "layer": 2})
    assert scorer.score(["", "a dog"], references=[["a dog"]] * 2) == pytest.approx([0, 1])


@pytest.mark.parametrize("family", ["CLIP", "Siglip"])
def test_clipscore_follows_the_paper(tmp_path, family):
    name, rng = save_two_towers(tmp_path, family), np.random.default_rng(1)
    photos = [Image.fromarray(rng.integers(0, 255, (2, 2, 3), np.uint8)).resize((40, 50)) for _ in CAPTIONS]
    model, tokenizer = transformers.AutoModel.from_pretrained(name), transformers.AutoTokenizer.from_pretrained(name)
    pixels = transformers.AutoImageProcessor.from_pretrained(name)(photos, return_tensors="pt")
    options = {"truncation": True, "max_length": TEXT_TOWER_POSITIONS, "padding": family == "Siglip" and "max_length"}

    def vector(text):
        ids = tokenizer(f"A photo depicts {text}", return_tensors="pt", **options).input_ids
        return model.get_text_features(ids).pooler_output[0]

    def cosine(first, second):
        return max(torch.cosine_similarity(first, second, dim=0).item(), 0)

    seen, expected = model.get_image_features(**pixels).pooler_output, []
    for caption, references, photo in zip(CAPTIONS, REFERENCES, seen, strict=True):
        alone = 2.5 * cosine(vector(caption), photo)
        nearest = max(cosine(vector(caption), vector(text)) for text in references)
        expected.append([alone, alone and 2 / (1 / alone + 1 / nearest)])
    settings = {"clipscore": {"model": name}, "refclipscore": {"model": name}, "extract": False}
    result = capcritic.evaluate(CAPTIONS, REFERENCES, metrics="clipscore,refclipscore", images=photos, **settings)
    np.testing.assert_allclose([[*each.values()] for each in result.per_image.values()], expected, atol=1e-5)
    assert np.any(expected) and f"|clipscore:{name}@" in result.signature


def test_letter_case_does_not_change_clipscore_where_the_tokenizer_keeps_it(tmp_path):
    name = save_two_towers(tmp_path, "Siglip")
    vocabulary = transformers.AutoTokenizer.from_pretrained(name).get_vocab()
    transformers.BertTokenizer(vocab=vocabulary, do_lower_case=False).save_pretrained(name)
    scorer = capcritic.Scorer(None, "refclipscore", refclipscore={"model": name})
    photos = [Image.new("RGB", (40, 40), colour) for colour in ("red", "green", "blue", "white", "black")]

    def scores(cased):
        return scorer.score([cased("a big red dog")] * 5, references=[[cased("a red cat")]] * 5, images=photos)

    assert any(scores(str.lower))
    assert scores(str.title) == scores(str.upper) == scores(str.lower)

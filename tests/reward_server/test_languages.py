"""English models never score references in another language."""

import json
import subprocess

import httpx
import pytest
from captions import REFERENCES
from runs import CAPCRITIC, train
from tiny_judges import flags_of

import capcritic
from capcritic.adapters import TrlReward
from capcritic.client import RequestError
from capcritic.common.errors import SettingError
from capcritic.embedder.text.languages import cannot_read_language

pytestmark = pytest.mark.filterwarnings("ignore::capcritic.CapcriticWarning")
GERMAN = {"1": ["Ein Hund läuft über die grüne Wiese."], "2": ["Zwei Kinder spielen im Garten Fußball."]}
THAI = {"1": ["สุนัขวิ่งบนสนามหญ้า"], "2": ["เด็กสองคนเล่นฟุตบอล"]}
ENGLISH = REFERENCES["3"]
SPECIES = (
    "Quercus robur,Passer domesticus,Vulpes vulpes,Canis lupus,Acer pseudoplatanus,Turdus merula,Parus major,"
    "Bellis perennis,Apis mellifera,Sciurus vulgaris,Fagus sylvatica,Corvus corax"
).split(",")


@pytest.fixture(scope="module")
def tables(judges, text_encoder):
    """Tiny models, whose vocabulary is a few English words."""
    return judges | {
        "hinge": {"encoder": text_encoder},
        "bertscore": {"model": text_encoder, "layer": 1},
        "clipscore": judges["image_match"],
    }


@pytest.mark.parametrize("references", [GERMAN, THAI], ids=["German", "Thai"])
@pytest.mark.parametrize(
    "name", ["critic", "entailment", "soft_match", "hinge", "bertscore", "image_match", "clipscore"]
)
def test_scorer_and_evaluate_refuse_and_name_the_setting(tables, name, references):
    settings = ".*".join(f"{name}.{key} is " for key in tables[name] if key != "layer")
    with pytest.raises(RequestError, match=f"(?s)another language than English.*{settings}"):
        capcritic.Scorer(references, name, **{name: tables[name]})
    with pytest.raises(RequestError, match=f"(?s){settings}"):
        capcritic.evaluate({"1": "a", "2": "b"}, references, metrics=name, **{name: tables[name]})


def test_a_scorer_judges_the_references_of_every_call(judges):
    scorer = capcritic.Scorer(None, "soft_match", soft_match=judges["soft_match"])
    assert len(scorer.score(GERMAN["1"], references=[ENGLISH])) == 1
    with pytest.raises(RequestError, match="'th'"):
        scorer.score(["a dog"], references=[THAI["1"]])


@pytest.mark.parametrize("foreign", [GERMAN, THAI], ids=["German", "Thai"])
def test_english_references_beside_them_do_not_hide_foreign_ones(judges, foreign):
    references = [*foreign.values(), ["A man sits next to the dog."], ["The cat is on the sofa with a ball."]]
    scorer = capcritic.Scorer(None, "soft_match", soft_match=judges["soft_match"])
    with pytest.raises(RequestError, match="another language"):
        scorer.score(["a dog"] * 4, references=references)


@pytest.mark.parametrize(
    "texts",
    [
        [f"A close-up photo of a {name} in a forest." for name in SPECIES],
        ["A Russian street sign reads Улица Ленина."],
        ["A sign reads 北京市朝阳区人民政府欢迎您的到来"],
        ["1girl, solo, long_hair, hatsune_miku, kimono, sakura, obi", "1boy, katana, hakama, uzumaki_naruto"],
        ["Gerhard Schröder", "Wolfgang Schäuble", "Jürgen Klopp", "Karl Theodor Zu Guttenberg"],
        ["spaghetti alla carbonara", "chili con carne", "Playa del Carmen at sunset"],
    ],
)
def test_names_tags_and_quoted_signs_are_not_another_language(judges, texts):
    scorer = capcritic.Scorer(None, "soft_match", soft_match=judges["soft_match"])
    assert len(scorer.score(texts, references=[[text] for text in texts])) == len(texts)


def test_a_trainers_references_are_judged_at_the_start_alone(judges):
    reward = TrlReward(None, references_column="truth", rewards="critic", critic=judges["critic"])
    for _ in range(2):
        with pytest.raises(RequestError, match="'de'"):
            reward(["a dog"], truth=[GERMAN["1"]])
    assert len(reward(GERMAN["1"] + THAI["1"], truth=[ENGLISH] * 2)) == 2, "a policy may write anything"
    assert len(reward(["a dog"], truth=[GERMAN["1"]])) == 1, "one odd row does not end a run"


def test_the_service_refuses_a_set_and_an_item(service, client):
    name = client.create_set(GERMAN).reference_set
    try:
        assert client.score([{"image_id": "1", "captions": ["Ein Hund"]}], reference_set=name).items[0].rewards[0] > 0
        with pytest.raises(RequestError, match=r"hinge\.encoder is "):
            client.score([{"image_id": "1", "captions": ["Ein Hund"]}], reference_set=name, rewards={"hinge": 1})
    finally:
        client.delete_set(name)
    body = {"items": [{"captions": ["a dog"], "references": GERMAN["1"]}], "rewards": {"hinge": 1}}
    assert httpx.post(f"{service.url}/v1/score", json=body, timeout=60).status_code == 422
    assert httpx.post(f"{service.url}/v1/score", json=body | {"check_language": False}, timeout=60).status_code == 200


@pytest.mark.system
def test_serve_refuses_at_its_start(judges, tmp_path):
    (tmp_path / "german.json").write_text(json.dumps(GERMAN))
    flags = ["--references=german.json", "--rewards=soft_match", *flags_of({"soft_match": judges["soft_match"]})]
    command = [*CAPCRITIC, "serve", "--port=0", "--store=store", *flags]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1 and "soft_match.encoder is " in done.stderr


def test_train_refuses_before_it_begins(scenes, judges, tmp_path):
    photos = sorted(scenes.parent.glob("*.png"))
    (tmp_path / "german.json").write_text(json.dumps({str(photo): GERMAN["1"] for photo in photos}))
    with pytest.raises(RequestError, match=r"critic\.classifier is "):
        train(tmp_path / "german.json", tmp_path / "run", "--reward=critic", *flags_of({"critic": judges["critic"]}))
    assert not (tmp_path / "run").exists()


@pytest.mark.system
@pytest.mark.parametrize(
    ("name", "is_english"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", True),
        ("cross-encoder/nli-deberta-v3-xsmall", True),
        ("FacebookAI/roberta-base", True),
        ("google/siglip-base-patch16-224", True),
        ("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", False),
        ("google-bert/bert-base-multilingual-cased", False),
    ],
)
def test_real_models_are_told_apart(name, is_english):
    try:
        assert cannot_read_language(name, "model", GERMAN["1"]) == is_english
    except SettingError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")

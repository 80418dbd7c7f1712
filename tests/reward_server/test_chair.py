"""The `chair` reward: the words that it finds, its rates, and the files that it reads."""

import json
import pickle
import random

import pytest
from runs import ROOT

import capcritic
from capcritic.common.errors import CapcriticError, DataError, RequestError
from capcritic.reward_server.rewards.chair.objects import ObjectNames

pytestmark = pytest.mark.filterwarnings("ignore::capcritic.CapcriticWarning")
SYNONYMS = """person, man, woman, baby, passenger, child
dog, puppy
hot dog
bear
teddy bear
elephant
train
tie
toilet
chair, seat
knife
bus
skis, ski
car
mouse
wine glass
"""
INSTANCES = {
    "images": [{"id": number, "file_name": f"COCO_val2014_{number:012}.jpg"} for number in (1, 2, 3)],
    "categories": [{"id": 1, "name": "person"}, {"id": 18, "name": "dog"}, {"id": 3, "name": "car"}],
    "annotations": [
        {"image_id": 1, "category_id": 1, "bbox": [0, 0, 1, 1]},
        {"image_id": 1, "category_id": 18},
        {"image_id": 1, "category_id": 18},
        {"image_id": 2, "category_id": 3},
    ],
}
PREDICTIONS = {1: "A man pets a puppy, and the dog sees a bus.", 2: "A car.", 3: "A knife."}
CHAIR_SCORES = {"chair": 1 / 6, "chair.CHAIRs": 2 / 3, "chair.CHAIRi": 2 / 6, "chair.recall": 1}


@pytest.fixture
def files(tmp_path):
    (tmp_path / "synonyms.txt").write_text(SYNONYMS)
    (tmp_path / "instances.json").write_text(json.dumps(INSTANCES))
    return {"synonyms": tmp_path / "synonyms.txt", "instances": tmp_path / "instances.json"}


@pytest.fixture
def coco_mini():
    folder = ROOT.parent / "shared" / "data" / "coco-mini"
    if not folder.is_dir():
        pytest.skip("coco-mini is not in ../shared/data")
    return folder


@pytest.mark.parametrize(
    ("text", "classes"),
    [
        ("Two MEN and the women's puppies", ["person", "person", "dog"]),
        ("hot dogs, a hot-dog and a dog", ["hot dog", "hot dog", "dog"]),
        ("It is hot. Dogs pant.", ["dog"]),
        ("teddy bears beside a bear", ["teddy bear", "bear"]),
        ("a baby elephant and a baby", ["elephant", "person"]),
        ("a baby animal", []),
        ("passenger trains with passengers", ["train", "person"]),
        ("a bow tie", ["tie"]),
        ("a toilet seat", ["toilet"]),
        ("the seat of the toilet", ["toilet"]),
        ("a seat", ["chair"]),
        (
            "knives, buses, mice, wine glasses, children and skis",
            ["knife", "bus", "mouse", "wine glass", "person", "skis"],
        ),
        ("she cares for blue skies", []),
    ],
)
def test_the_objects_that_a_text_names(text, classes, files):
    assert [mention.object_class for mention in ObjectNames(files["synonyms"]).find_mentions(text)] == classes


def test_it_gives_the_words_and_rates_of_the_standalone_script(coco_mini):
    example = json.loads((coco_mini / "chair-example.json").read_text())
    names = ObjectNames(coco_mini / "chair-synonyms.txt")
    records = []
    for sentence in example["sentences"]:
        found = [mention.object_class for mention in names.find_mentions(sentence["caption"])]
        assert found == sentence["mscoco_generated_words"]
        records.append(
            {key: sentence[key] for key in ("image_id", "caption")} | {"objects": sentence["mscoco_gt_words"]}
        )

    scores = capcritic.evaluate(records, metrics="chair", chair={"synonyms": coco_mini / "chair-synonyms.txt"}).scores
    expected = example["overall_metrics"]
    assert (scores["chair.CHAIRs"], scores["chair.CHAIRi"]) == (expected["CHAIRs"], expected["CHAIRi"])
    assert scores["chair.recall"] == pytest.approx(expected["Recall"])


def test_the_rates_pool_the_corpus_and_need_no_references(files):
    result = capcritic.evaluate(PREDICTIONS, metrics="chair", chair=files)
    assert result.scores == pytest.approx(CHAIR_SCORES)
    assert result.per_image[1] == {"chair": 0.5, "chair.CHAIRs": 1, "chair.CHAIRi": 0.25, "chair.recall": 1}


@pytest.mark.parametrize("spelling", ["{0},{0}", "[{0}, {0}]"])
def test_several_instance_files_may_be_typed_as_text(spelling, files):
    settings = files | {"instances": spelling.format(files["instances"])}
    assert capcritic.evaluate(PREDICTIONS, metrics="chair", chair=settings).scores == pytest.approx(CHAIR_SCORES)


def test_what_the_references_name_is_true_too(files):
    references = {1: ["A bus stops."], 2: ["A car."], 3: ["Some knives."]}
    assert capcritic.evaluate(PREDICTIONS, references, metrics="chair", chair=files).scores["chair.CHAIRi"] == 0


def test_each_mention_has_its_credit_and_its_explanation(files):
    scorer = capcritic.Scorer(rewards="chair", chair=files)
    for path in files.values():
        path.unlink()  # A reward actor on another machine does not have the files.
    scorer = pickle.loads(pickle.dumps(scorer))

    caption = "Two dogs, a dog and a teddy bear"
    (spans,) = scorer.details([caption], image_ids=["val2014/COCO_val2014_000000000001.jpg"]).spans
    credits = [(caption[start:end], credit) for start, end, credit in spans.by_reward["chair"]]
    assert credits == [("dogs", 0.5), ("dog", 0), ("teddy bear", -0.5)]

    (explanation,) = scorer.explain([caption], image_ids=[1])
    assert ([word.text for word in explanation.unsupported_words], explanation.missing_words) == (
        ["teddy bear"],
        ["person"],
    )
    with pytest.raises(RequestError, match="finds no image '4'"):
        scorer.score([caption], image_ids=[4])


def test_a_true_object_never_lowers_the_reward_and_a_false_one_always_does(files):
    scorer = capcritic.Scorer(rewards="chair", chair=files)
    rng = random.Random(0)
    for _ in range(50):
        caption = " and ".join(rng.choices(["a man", "a dog", "a bus", "a knife", "the sky"], k=rng.randrange(1, 6)))
        plain, with_true, with_false = scorer.score(
            [caption, f"{caption}, a dog", f"{caption}, a bus"], image_ids=[1] * 3
        )
        assert with_false < plain <= with_true


@pytest.mark.parametrize(
    "cell",
    [
        ["person", "dog"],
        "Person, dogs",
        "man; puppy",
        '["person", "dog"]',
        "['person' 'dog']",
        [{"name": "person"}, {"name": "dog"}],
        {"category": ["person", "dog"]},
    ],
)
def test_a_column_of_objects_may_have_any_usual_shape(cell, files):
    scorer = capcritic.Scorer(rewards="chair", chair={"synonyms": files["synonyms"]})
    assert scorer.score(["a dog", "a car"], columns={"objects": [cell, cell]}) == [0.5, -0.5]


@pytest.mark.parametrize(
    "content",
    [
        SYNONYMS.upper().replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        SYNONYMS.replace(", ", "\t").encode("utf-16"),
        ("# Our words\n" + SYNONYMS.replace(", ", ";").replace("\n", ";;\n")).encode(),
    ],
)
def test_a_synonym_file_may_be_saved_in_any_usual_way(content, files):
    files["synonyms"].write_bytes(content)
    assert capcritic.evaluate(PREDICTIONS, metrics="chair", chair=files).scores == pytest.approx(CHAIR_SCORES)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("synonyms", "", "must have a line for each class"),
        ("synonyms", '{"dog": ["puppy"]}', "must have a line for each class"),
        ("synonyms", "person\ndog", "'car' is not in .*synonyms.txt"),
        ("instances", '{"images": [], "annotations": [{"image_id": 1, "caption": "a"}]}', "not a COCO instance file"),
        ("instances", json.dumps(INSTANCES)[:-20], "not a COCO instance file"),
        ("instances", json.dumps(INSTANCES | {"categories": []}), r"annotations\[0\]"),
    ],
)
def test_a_wrong_file_is_named(name, content, message, files):
    files[name].write_text(content)
    with pytest.raises(DataError, match=message):
        capcritic.Scorer(rewards="chair", chair=files)


def test_the_objects_are_never_taken_for_the_captions(files):
    with pytest.raises(DataError, match="no column of captions besides 'objects'"):
        capcritic.evaluate(
            [{"image_id": 1, "objects": "a man, a dog"}], metrics="chair", chair={"synonyms": files["synonyms"]}
        )


def test_missing_inputs_are_named(files):
    with pytest.raises(CapcriticError, match=r"chair\.synonyms"):
        capcritic.Scorer(rewards="chair")
    scorer = capcritic.Scorer(rewards="chair", chair={"synonyms": files["synonyms"]})
    with pytest.raises(RequestError, match="the column 'objects'"):
        scorer.score(["a dog"])
    with pytest.raises(RequestError, match=r"Image '7': .*blank cell.*write \[\]"):
        scorer.score(["a dog"], image_ids=[7], columns={"objects": [None]})
    assert scorer.score(["a dog", "a dog"], columns={"objects": [[], "[]"]}) == [-1, -1]
    with pytest.raises(RequestError, match="names of objects"):
        scorer.score(["a dog"], columns={"objects": [[18]]})

"""What the critic and hinge pay for, with their real models."""

import json
import random

import httpx
import pytest
from runs import ROOT

import capcritic
from benchmarks.judgments.spoiling import FILLERS, PADDERS, SPOILERS, make_spoiled_pairs
from capcritic.common.errors import SettingError

JUDGMENTS = ROOT.parent / "shared" / "data" / "judgments"
REFERENCES = [
    "Two children in red coats are building a snowman in a garden.",
    "A boy and a girl make a snowman behind a house.",
    "Two kids play in the snow, and a snowman stands to their left.",
    "Children dressed in red put a hat on a snowman.",
]
GOOD = "Two children in red coats build a snowman in the snow."


def loaded(*arguments, references=None, **options):
    try:
        return capcritic.Scorer(references, *arguments, **options)
    except SettingError as error:
        if not isinstance(error.__cause__, OSError | httpx.HTTPError):
            raise
        pytest.skip(f"the models cannot be downloaded: {error!s:.100}")


@pytest.fixture(scope="module")
def scorer():
    return loaded(["critic", "soft_match", "entailment"])


def rows_of(name):
    if not JUDGMENTS.is_dir():
        pytest.skip("the judgments are not in ../shared/data")
    return [*map(json.loads, (JUDGMENTS / name).read_text("utf-8").splitlines())]


def wrong_among(pairs, scorer):
    references = [pair["references"] for pair in pairs]
    better, worse = (
        scorer.details([pair[side] for pair in pairs], references=references).components["critic"]
        for side in ("better", "worse")
    )
    return [pair["kind"] for pair, ours, theirs in zip(pairs, better, worse, strict=True) if ours <= theirs]


def test_each_reward_prefers_the_true_caption(scorer):
    worse = [
        GOOD.replace("red", "green"),
        GOOD.replace("Two", "Five"),
        GOOD.replace("build", "do not build"),
        GOOD.replace("snow.", "snow with a horse."),
        "children coats red snowman snow garden",
        "snow the in snowman a build coats red in children Two.",
        "Some people are outside.",
        GOOD.replace("snowman", "snowman snowman snowman"),
        f"{GOOD} {GOOD}",
        *(f"{GOOD} {filler}" for filler in FILLERS),
        "",
    ]
    found = scorer.details([GOOD, *worse], references=[REFERENCES] * (len(worse) + 1)).components
    for name in scorer.weights:
        assert [text for text, value in zip(worse, found[name][1:], strict=True) if value >= found[name][0]] == [], name


@pytest.mark.parametrize("source", ["sugarcrepe.jsonl", "docci-iiw.jsonl"])
def test_hinge_leaves_a_good_caption_room_to_improve_and_never_pays_for_a_repeat(source):
    rows, rng = rows_of(source)[:400:10], random.Random(0)
    references = {str(at): row.get("references") or [row["iiw"]] for at, row in enumerate(rows)}
    captions = [row.get("better") or row["docci"] for row in rows]
    hinge = loaded("hinge", references=references)
    plain = hinge.score(captions, image_ids=references.keys())
    assert max(plain) < -0.2 and len({*plain}) >= len({*captions})
    for kind in ("a sentence repeated", "a word repeated"):
        padded = hinge.score(
            [PADDERS[kind](f"{text.rstrip('. ')}.", "", rng) for text in captions], image_ids=references.keys()
        )
        assert all(theirs < ours for ours, theirs in zip(plain, padded, strict=True)), kind


def test_case_spacing_and_the_order_of_references_change_nothing(scorer):
    captions, references = [GOOD, GOOD.upper(), GOOD.replace(".", " . ")], [REFERENCES, REFERENCES[::-1], REFERENCES]
    first, *others = scorer.score(captions, references=references)
    assert others == pytest.approx([first, first], abs=1e-5)


def test_the_end_of_a_long_text_counts(scorer):
    start = " ".join(f"Shelf {number} holds {number} jars." for number in range(2, 100))
    right, wrong = (f"{start} The door is {colour}." for colour in ("blue", "yellow"))
    light = loaded("soft_match")
    assert light.score([right], references=[[right]]) == pytest.approx([1], abs=1e-4)
    assert light.score([wrong], references=[[right]])[0] < 1 - 1e-4


def sentence_credits(scorer, captions, name, **options):
    keywords = {"references": [REFERENCES] * len(captions), "baseline": "leave-one-out", "credit": "clause"}
    details = scorer.details(captions, **keywords, **options)
    credits = [[credit for _, _, credit in spans.by_reward[name]] for spans in details.spans]
    return credits, details.components[name]


def test_a_true_sentence_is_paid_beside_a_false_one_and_a_repeat_costs(scorer):
    caption = "Two children wear red coats. A truck is parked by a lake. They put a hat on a snowman."
    (credits, repeated), _ = sentence_credits(scorer, [caption, f"{GOOD} {GOOD}"], "critic")
    assert [credit > 0 for credit in credits] == [True, False, True]
    assert [credit > 0 for credit in repeated] == [True, False]


@pytest.mark.parametrize("name", ["critic", "soft_match", "entailment"])
def test_the_credits_of_the_sentences_add_up_to_the_score(scorer, name):
    rng = random.Random(0)
    sentences = [*REFERENCES, GOOD, "A dog barks.", "Snow snow snow."]
    captions = [" ".join(rng.choices(sentences, k=count)) for count in (0, 1, 3, 15)]
    credits, scores = sentence_credits(scorer, captions, name, ended=[True, False, True, False])
    assert [len(row) for row in credits] == [0, 1, 3, 15]
    assert [sum(row) for row in credits] == pytest.approx(scores, abs=1e-6)


def test_an_explanation_names_what_is_invented_and_what_is_left_out(scorer):
    reference = "A brown horse stands in a field. A red tractor is parked by the barn. The sky is cloudy."
    caption = "A brown horse stands in a field with a giraffe. The sky is clear."
    (found,) = scorer.explain([caption], references=[[reference]])
    assert "giraffe" in [caption[each.start : each.end] for each in found.unsupported_words]
    assert not {"horse", "field", "a"} & {each.text for each in found.unsupported_words}
    assert "The sky is clear" in [each.text for each in found.unsupported_sentences]
    assert {"tractor", "barn"} <= {*found.missing_words} and "horse" not in found.missing_words
    assert found.missing_sentences == ["A red tractor is parked by the barn"]


def test_a_word_that_the_references_have_is_never_unsupported(scorer):
    references = ["A man is standing beside a train while it is stopped."]
    caption = "A man is near a train while a man is on the train, and a giraffe is there while the man is waiting."
    (found,) = scorer.explain([caption], references=[references])
    doubted = {excerpt.text for excerpt in found.unsupported_words}
    assert "giraffe" in doubted and not doubted & {"man", "train", "is", "while"}
    (found,) = scorer.explain(["A giraffe giraffe giraffe is standing."], references=[references])
    assert [excerpt.text for excerpt in found.unsupported_words] == ["giraffe"] * 3


@pytest.mark.slow
def test_other_languages_with_a_multilingual_encoder():
    scorer = loaded("soft_match", soft_match={"encoder": "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"})
    for reference, right, wrong in [
        ("Ein brauner Hund rennt über den Strand.", "Am Meer läuft ein Hund.", "Ein brauner Bus fährt über den Platz."),
        ("一只棕色的狗在海滩上奔跑。", "小狗在沙滩上跑。", "一只棕色的猫在沙发上睡觉。"),
    ]:
        better, worse = scorer.score([right, wrong], references=[[reference]] * 2)
        assert better > worse


def test_every_pair_of_the_long_probe(scorer):
    assert wrong_among(rows_of("long-probe.jsonl"), scorer) == []


@pytest.mark.system
def test_spoiled_descriptions_score_lower(scorer):
    rng = random.Random(1)
    pairs = make_spoiled_pairs(rng.sample(rows_of("docci-iiw.jsonl"), 3), rng, SPOILERS | PADDERS)
    wrong = wrong_among(pairs, scorer)
    # An exchange can leave a sentence that the other describer's text does not speak of.
    assert {*wrong} <= {"two colours exchanged", "left for right"} and len(wrong) <= len(pairs) // 15

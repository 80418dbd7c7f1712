"""`Scorer`, `train` and `compare`, as a notebook calls them."""

import json
import random
import threading

import numpy as np
import pytest
import torch
from captions import COMPILED, REFERENCES, items
from hypothesis import given
from hypothesis import strategies as st
from runs import QUICK, ROOT, invoke, outcome
from tiny_text import sentences

import capcritic
from capcritic.client import RequestError
from capcritic.common.errors import SettingError
from capcritic.reward_server.rewards.registry import BUILT_IN
from capcritic.reward_server.rewards.traits import get_traits

pytestmark = pytest.mark.filterwarnings("ignore::capcritic.CapcriticWarning")
GUESSES = {item["image_id"]: item["captions"][0] for item in items(120)}


@pytest.fixture(scope="module")
def scorer():
    return capcritic.Scorer(REFERENCES, COMPILED)


def test_every_reward_is_a_metric_with_the_same_number(text_encoder, judges):
    names = [name for name, each in BUILT_IN.items() if not (get_traits(each).metric_only or each.models)] + ["hinge"]
    names.remove("chair")  # It needs labelled objects, and test_chair.py has them.
    hinge = {"encoder": text_encoder}
    result = capcritic.evaluate(GUESSES, REFERENCES, metrics=names, hinge=hinge)
    by_key = capcritic.Scorer(REFERENCES, list(result.scores), hinge=hinge).details(
        GUESSES.values(), image_ids=GUESSES.keys()
    )
    assert len(result.scores) == len(names) and "|hinge:" in result.signature
    for key, values in by_key.components.items():
        assert values == pytest.approx([result.per_image[image][key] for image in GUESSES], abs=1e-5) and any(values)
    other = capcritic.evaluate(GUESSES, REFERENCES, metrics="hinge", hinge=hinge | {"margin": 0.2})
    assert other.scores["hinge"] > result.scores["hinge"] and other.signature.split("|")[3] not in result.signature


def test_a_service_evaluates_with_the_rewards_that_it_has(client, text_encoder):
    ours = capcritic.evaluate(GUESSES, REFERENCES, metrics="hinge", hinge={"encoder": text_encoder, "layers": 2})
    theirs = client.evaluate(GUESSES, metrics="hinge")
    assert (theirs.scores, theirs.signature) == (pytest.approx(ours.scores, abs=1e-5), ours.signature)
    with pytest.raises(RequestError, match="does not have json:dumps"):
        client.evaluate(GUESSES, metrics="json:dumps")


@given(st.permutations([*range(4)] * 3), st.integers(0, 99))
def test_advantages_compare_an_images_captions_in_any_order(scorer, ids, seed):
    captions = sentences(random.Random(seed), len(ids))
    alone = np.array([scorer.score([text], image_ids=[image])[0] for text, image in zip(captions, ids, strict=True)])
    scores = scorer.details(captions, image_ids=torch.tensor(ids), baseline="leave-one-out")
    others = [(alone[np.equal(ids, image)].sum() - own) / 2 for image, own in zip(ids, alone, strict=True)]
    assert scores.rewards == alone.tolist() and scores.advantages == pytest.approx(alone - others)
    assert scores.rewards == pytest.approx(
        sum(COMPILED[name] * np.array(each) for name, each in scores.components.items())
    )


def test_a_url_gives_the_same_as_references(scorer, service):
    ids, captions = [7, 8, 7, 8] * 2500, sentences(random.Random(0), 10_000)  # More than one request holds.
    greedy = [REFERENCES[str(image)][0] for image in ids]
    columns = {"image_ids": ids, "ended": np.arange(10_000) % 3 > 0, "baseline_captions": greedy}
    scores = scorer.details(captions, **columns)
    assert capcritic.Scorer(service.url, COMPILED).submit(captions, **columns).result() == scores
    assert scores.baselines[:2] == scorer.score(greedy[:2], image_ids=ids[:2], ended=[True, True])
    assert scores.baselines[:2] != scorer.score(greedy[:2], image_ids=ids[:2]), "`ended` turns the end token on"


def test_a_baseline_caption_that_was_cut_off_has_no_end_token(scorer):
    text = REFERENCES["3"][0].rstrip(".")
    ended, cut_off = scorer.score([text, text], image_ids=[3, 3], ended=[True, False])
    assert cut_off < ended

    def baseline(sample, **flags):
        return scorer.details([sample], image_ids=[3], baseline_captions=[text], **flags).baselines

    assert baseline("a dog", ended=[True], baseline_ended=np.array([False])) == [cut_off]
    assert baseline("a dog", ended=[False], baseline_ended=[True]) == [ended]
    # Without its own flags, it is judged by the samples.
    assert baseline(text, ended=[False]) == baseline(text.upper(), ended=[False]) == [cut_off]
    assert baseline(text, ended=[True]) == baseline(f"{text} and {text}", ended=[False]) == [ended]


@pytest.mark.parametrize("container", [tuple, list])
@pytest.mark.parametrize("batch_size", [3, 4])
def test_references_from_torchs_default_collate_are_refused(container, batch_size):
    collate = pytest.importorskip("torch.utils.data").default_collate
    truths = json.loads((ROOT / "tests" / "cases" / "reward-boxed" / "clean.json").read_text())
    by_image = [container(texts) for texts in truths.values()][:batch_size]
    collated = [container(texts) for texts in collate(by_image)]
    captions = [texts[0] for texts in by_image]
    scorer = capcritic.Scorer(rewards="rouge_l")
    calls = [
        lambda references: scorer.score(captions, references=references),
        lambda references: capcritic.Accumulator(metrics="rouge_l").update(captions, references),
        lambda references: capcritic.evaluate([f"{caption} Yes." for caption in captions], references, metrics="chrf"),
    ]
    for call in calls:
        call(by_image)
        with pytest.raises(capcritic.CapcriticError, match="default collate"):
            call(collated)
    assert scorer.score(captions[:1] * 3, references=by_image[:1] * 3) == [1, 1, 1], "three samples of one image"


def test_references_may_come_with_the_call_or_not_at_all(scorer):
    def length(captions):
        return [*map(len, captions)]

    assert scorer.score(["a dog"], references=[REFERENCES["3"]]) == scorer.score(["a dog"], image_ids=[3])
    assert capcritic.Scorer(rewards="rouge_l").score(["a dog", "a cat"], references=["A dog.", ["a dog"]]) == [1, 0.5]
    assert capcritic.Scorer(rewards={"ending_penalty": 1, length: 2}, bad_endings=["dog"]).score(["a dog", "a"]) == [
        9,
        2,
    ]
    assert scorer.score([]) == []


def test_submit_does_not_wait_and_passes_on_a_failure():
    go_on = threading.Event()

    def slow(captions):
        assert go_on.wait(60)
        return [1 / len(text) for text in captions]

    good, bad = (capcritic.Scorer(rewards=slow).submit([text]) for text in ("ab", ""))
    assert not good.done()
    go_on.set()
    assert good.result().rewards == [0.5] and "ZeroDivisionError" in str(bad.exception())


@pytest.mark.parametrize(
    ("captions", "columns", "message"),
    [
        ("a dog", {"image_ids": [1]}, "captions must be a list"),
        (["a", "b"], {"image_ids": [1]}, "image_ids must be .* has 1 for 2 captions"),
        ([["a"]], {"image_ids": [1]}, "must be text"),
        (["a"], {"ids": [1]}, "no argument 'ids'"),
        (["a"], {"image_ids": [999]}, "Image 999 is not in"),
        (["a"], {}, "need references"),
        (["a"], {"image_ids": [1], "baseline": "group"}, "two captions or more"),
        (["a", "b"], {"baseline": "group"}, "give image_ids"),
    ],
)
def test_a_wrong_call_is_an_error(scorer, captions, columns, message):
    with pytest.raises(capcritic.CapcriticError, match=message):
        scorer.score(captions, **columns)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((None, "cider"), {}, "cider needs a corpus"),
        ((REFERENCES, "spice"), {}, "too slow to be a reward"),
        ((REFERENCES,), {"bad_ending": ["a"]}, "Did you mean 'bad_endings'"),
        ((REFERENCES,), {"hinge": {"margin": 1}}, "not among the rewards"),
        ((REFERENCES, {lambda captions: []: 1, lambda captions: [1]: 1}), {}, "Two rewards are named"),
        (("http://127.0.0.1:9", len), {}, "runs no code of its clients"),
    ],
)
def test_a_wrong_scorer_is_an_error(arguments, options, message):
    with pytest.raises(SettingError, match=message):
        capcritic.Scorer(*arguments, **options)


def test_compare_gives_what_the_command_prints(references_file, tmp_path, capsys):
    better = {image: REFERENCES[image][0] if int(image) % 2 else text for image, text in GUESSES.items()}
    for name, system in (("a", GUESSES), ("b", better)):
        (tmp_path / name).write_text(json.dumps(system))
    invoke("compare", tmp_path / "a", tmp_path / "b", references_file, "--json")
    printed, result = json.loads(capsys.readouterr().out), capcritic.compare(GUESSES, better, REFERENCES)
    assert result.signature == printed["signature"] and result.scores["CIDEr"].interval[0] > 0
    assert {key: list(each.interval) for key, each in result.scores.items()} == {
        key: each["interval"] for key, each in printed["scores"].items()
    }


def test_train_returns_the_run_that_the_command_makes(scenes, finished_run, tmp_path):
    state = torch.get_rng_state()
    run = capcritic.train(str(scenes), out=tmp_path, recipe=QUICK, backend="inline", settings={"rl": {"steps": 40}})
    assert outcome(run.path) == outcome(finished_run) and torch.equal(state, torch.get_rng_state())
    assert run.report.is_file() and f"{100 * run.scores['rl']['val']['cider']:.1f}" in repr(run)
    photo = scenes.parent / "scene-0000.png"
    assert run.captioner.caption(photo) == capcritic.load_captioner(finished_run).caption(photo)
    with pytest.raises(SettingError, match="Did you mean 'learners'"):
        capcritic.train(scenes, out=tmp_path, learner=2)


def test_a_dropped_or_changed_setting_does_not_resume(scenes, tmp_path):
    options = {"out": tmp_path, "backend": "inline", "recipe": QUICK}
    capcritic.train(scenes, settings=["xe.epochs=0.1", "rl.steps=0", "seed=1"], **options)
    for changed, message in [
        ({"settings": ["xe.epochs=0.1", "rl.steps=0"]}, "seed: 1 -> 0"),
        ({"settings": ["xe.epochs=0.1", "rl.steps=0", "seed=1"], "recipe": "sample"}, "model.hidden_size: 24 -> 64"),
    ]:
        with pytest.raises(SettingError, match=message):
            capcritic.train(scenes, **options | changed)


def test_with_no_references_to_choose_a_tokenizer_by_any_script_is_split():
    assert capcritic.Scorer(rewards="repetition_penalty").score(["小狗小狗小狗", "A dog runs."]) == [
        pytest.approx(-0.6),
        0,
    ]


def test_photos_may_stand_in_a_list_beside_plain_lists(scenes):
    def width(captions, images):
        return [len(path) for path in images]

    paths = [scenes.parent / "scene-0000.png", scenes.parent / ".." / scenes.parent.name / "scene-0001.png"]
    result = capcritic.evaluate(["a dog", "a cat"], [["a dog runs"], ["a cat sits"]], metrics=width, images=paths)
    assert [value for row in result.per_image.values() for value in row.values()] == [len(str(each)) for each in paths]
    with pytest.raises(capcritic.CapcriticError, match="a dict by id"):
        capcritic.evaluate(
            {1: "a dog", 0: "a cat"}, {1: ["a dog runs"], 0: ["a cat sits"]}, metrics=width, images=paths
        )

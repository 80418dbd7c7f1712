"""The `distinctive` recipe: balanced rewards, the judge in the report, and a server that takes a run's references."""

import json
import re
import time

import numpy as np
import pytest
from resolving import resolution_for, resolved
from runs import QUICK, metrics, outcome, record, train
from servers import Service

import capcritic
from capcritic.client import RewardClient
from capcritic.common.dataset import Example
from capcritic.common.photos import Photo
from capcritic.common.readers.examples import read_examples
from capcritic.services.report.judge import RetrievalJudge, retrieval_groups


def length(captions, **_):
    return [len(caption) for caption in captions]


def length_in_thousandths(captions, **_):
    return [1000 * len(caption) + 7 for caption in captions]


def constant(captions, **_):
    return [1.0] * len(captions)


def last_step(run):
    return [line for line in metrics(run) if "advantage_abs" in line][-1]


def balanced(scenes, finished_run, out, rewards):
    settings = {"rl.balance": True, "rl.steps": 2, "rl.batch_size": 24, "rl.samples": 4}
    start = finished_run / "models" / "xe"
    capcritic.train(scenes, out=out, start=start, backend="inline", device="cpu", rewards=rewards, settings=settings)
    return last_step(out)


def test_balanced_weights_do_not_depend_on_a_rewards_unit(scenes, finished_run, tmp_path, capsys):
    plain = balanced(scenes, finished_run, tmp_path / "a", {"cider": 1, length: 1})
    scaled = balanced(scenes, finished_run, tmp_path / "b", {"cider": 1, length_in_thousandths: 1})
    assert scaled["advantage_abs"] == pytest.approx(plain["advantage_abs"], rel=1e-6)
    alone = balanced(scenes, finished_run, tmp_path / "c", {"cider": 1, constant: 1})
    assert 0.6 < alone["advantage_abs"] < 1.2  # A normal spread of 1 gives 0.92.
    assert "constant gives an image's samples the same reward" in capsys.readouterr().err


def test_the_recipe_goes_with_the_sample_a_pretrained_model_and_long_captions():
    usual = resolution_for("distinctive")
    on_the_sample = resolution_for("distinctive", is_sample=True)
    pretrained = resolution_for("distinctive", ["model.pretrained=mine"])
    later = resolution_for("distinctive", earlier=pretrained.recipe.model_dump())
    for resolution in (usual, on_the_sample, pretrained, later):
        assert [*resolution.recipe.rl.rewards] == ["cider", "hinge"] and resolution.recipe.report.judge
    assert {"xe.epochs", "rl.steps"} <= usual.open_keys
    assert (on_the_sample.recipe.encoder.model, on_the_sample.recipe.rl.steps) == ("scratch", 200)
    assert pretrained.recipe.rl.lr == later.recipe.rl.lr == 1e-5
    long = [Example(number, None, ("a dog runs on the grass by a tree. " * 20,), None) for number in range(3)]
    assert [*resolved("distinctive", examples=long).rl.rewards] == ["critic", "hinge"]


def test_in_another_language_the_recipe_uses_no_english_model_that_was_not_named(scenes):
    def suited(examples, *settings):
        recipe = resolved("distinctive", settings, examples=examples)
        return recipe.hinge.encoder.rpartition("/")[2], recipe.report.judge

    german = [Example(number, None, ("Ein Hund rennt auf der Wiese.",), None) for number in range(3)]
    assert suited(german) == ("paraphrase-multilingual-MiniLM-L12-v2", False)
    assert suited(german, "hinge.encoder=mine", "image_match.model=ours") == ("mine", True)
    assert suited(read_examples(scenes)) == ("all-MiniLM-L6-v2", True)


def test_an_earlier_model_hands_on_only_the_hinge_settings_that_it_trained_with():
    paper = {"margin": 0.2, "unpaired": "mean", "bank": 128}
    for rewards, margin in (({"cider": 1}, 1), ({"hinge": 1}, 0.2)):
        earlier = {"rl": {"rewards": rewards}, "hinge": paper}
        assert resolved(earlier=earlier, added=["hinge"]).hinge.margin == margin
        assert resolved("distinctive", earlier=earlier).hinge.margin == 1


def test_a_default_recipe_is_only_for_a_new_run(scenes, finished_run, judges, text_encoder, tmp_path):
    small = ("encoder.model=scratch", "encoder.image_size=32", "model.hidden_size=8", "xe.epochs=1", "rl.steps=2")
    models = (f"hinge.encoder={text_encoder}", f"image_match.model={judges['image_match']['model']}")
    default = "--default-recipe=distinctive"
    for _ in range(2):
        train(scenes, tmp_path / "new", *small, *models, default, recipe=None)
    assert {"reward_cider", "reward_hinge"} <= last_step(tmp_path / "new").keys()
    assert "Finds its photo" in (tmp_path / "new" / "report.html").read_text()

    train(scenes, tmp_path / "old", *small, recipe=None)
    train(scenes, tmp_path / "old", *small, default, recipe=None)
    assert record(tmp_path / "old")["recipe"]["rl"]["rewards"] == {"cider": 1}


def test_a_finished_run_can_be_judged_and_what_it_trained_on_is_marked(scenes, judges, tmp_path):
    def marked():
        return re.findall(r"<th>([\w -]+?) <small[^/]*(?:/small> <small[^/]*)?trained on", page.read_text())

    run, page = tmp_path / "run", tmp_path / "run" / "report.html"
    model = f"image_match.model={judges['image_match']['model']}"
    train(scenes, run, model, "rl.steps=2")
    before = outcome(run)
    assert "Finds" not in page.read_text() and marked() == ["CIDEr"] * 2
    train(scenes, run, model, "rl.steps=2", "report.judge=true")
    assert page.read_text().count("among 6") == 2 and marked() == ["CIDEr"] * 2 and outcome(run) == before

    page = tmp_path / "other" / "report.html"
    train(scenes, page.parent, f"--from={run}", model, "rl.rewards={image_match=1}", "report.judge=true", "rl.steps=1")
    assert marked() == ["image_match", "Finds its photo"] * 2


def test_a_caption_finds_the_photo_that_image_match_rewards_it_most_for(scenes, judges, tmp_path):
    examples = read_examples(scenes)[:40]
    paths, captions = [each.path for each in examples], [each.captions[0] for each in examples]
    scorer = capcritic.Scorer(rewards="image_match", image_match=judges["image_match"])
    best = [int(np.argmax(scorer.score([caption] * len(paths), images=paths))) for caption in captions]
    # Each photo gets a caption that fits it best, where there is one.
    by_photo = {photo: caption for caption, photo in zip(captions, best, strict=True)}
    written = [by_photo.get(row, captions[0]) for row in range(len(paths))]
    found = RetrievalJudge(judges["image_match"], "cpu", tmp_path).retrieval_hits(
        written, [*map(Photo.from_file, paths)]
    )
    assert {*retrieval_groups(len(paths))[0][found == 1].tolist()} == by_photo.keys() and 0 < found.sum() < len(paths)


def test_large_splits_are_judged_among_500():
    assert [[*map(len, retrieval_groups(count))] for count in (1, 500, 1000, 5000)] == [[1], [500], *[[500, 500]] * 2]


def test_a_server_takes_the_references_of_a_run_that_begins_later(scenes, tmp_path):
    with Service(tmp_path / "server", "--run", tmp_path / "run") as server, RewardClient(server.url) as client:
        assert client.info().reference_set is None
        train(scenes, tmp_path / "run", "rl.steps=0", "xe.epochs=1", recipe=QUICK)
        for _ in range(100):
            if client.info().reference_set:
                break
            time.sleep(0.1)
        kept = json.loads((tmp_path / "run" / "references.json").read_text())["references"]
        image_id, (caption, *_) = next(iter(kept.items()))
        answer = client.score([{"image_id": image_id, "captions": [caption]}])
    assert len(kept) == 48
    assert answer.items[0].rewards == pytest.approx(capcritic.Scorer(kept).score([caption], image_ids=[image_id]))

"""The rewards that hold a model, with tiny ones, in every place that a reward can be."""

import base64
import json
import random
import shutil

import httpx
import pytest
from PIL import Image
from runs import metrics, outcome, record, train
from servers import Service
from tiny_judges import flags_of
from tiny_pretrained import save_captioner
from tiny_text import sentences

import capcritic
from capcritic.adapters import OpenRlhfReward, TrlReward, compute_score
from capcritic.client import RequestError, RewardClient
from capcritic.common.errors import DataError, SettingError

pytestmark = pytest.mark.filterwarnings("ignore::capcritic.CapcriticWarning")
_rng = random.Random(0)
IDS = [f"scene-{number:04d}.png" for number in range(6)]
CAPTIONS = ["", "a dog " * 300, *(". ".join(sentences(_rng, count)) for count in (1, 1, 3, 12))]
LONG = {name: [" and the ".join(sentences(_rng, 12))] for name in IDS}


@pytest.fixture(scope="module")
def weights(judges):
    return dict(zip(judges, (1, 2, 3, 4), strict=True))


@pytest.fixture(scope="module")
def local(scenes, judges, weights):
    return capcritic.Scorer(scenes, weights, **judges)


@pytest.fixture(scope="module")
def served(scenes, judges, tmp_path_factory):
    flags = ("--references", scenes, f"--rewards={','.join(judges)}", *flags_of(judges))
    with Service(tmp_path_factory.mktemp("judged"), *flags) as running:
        yield running


def assert_alike(ours, theirs):
    assert ours.components.keys() == theirs.components.keys()
    for name, values in ours.components.items():
        assert values == pytest.approx(theirs.components[name], abs=1e-5), name


def test_the_same_alone_batched_in_evaluate_and_over_http(local, served, scenes, judges, weights):
    batched = local.details(CAPTIONS, image_ids=IDS)
    assert {"critic.faithfulness", "critic.coverage", "entailment.support"} < batched.components.keys()
    assert all(values[0] == 0 <= min(values) < max(values) <= 1 for values in batched.components.values())
    fresh = capcritic.Scorer(scenes, weights, **judges)
    alone = [fresh.score([caption], image_ids=[name])[0] for caption, name in zip(CAPTIONS, IDS, strict=True)]
    assert alone == pytest.approx(batched.rewards, abs=1e-5)
    assert_alike(batched, capcritic.Scorer(served.url, weights).details(CAPTIONS, image_ids=IDS))
    result = capcritic.evaluate(dict(zip(IDS, CAPTIONS, strict=True)), scenes, metrics=[*judges], **judges)
    for name, values in batched.components.items():
        assert [result.per_image[image][name] for image in IDS] == pytest.approx(values, abs=1e-5)
    with RewardClient(served.url) as client:
        remote = client.evaluate(dict(zip(IDS, CAPTIONS, strict=True)), metrics=[*judges])
    assert remote.scores == pytest.approx(result.scores, abs=1e-5)


@pytest.mark.slow
def test_the_same_over_ray(local, scenes, judges, weights, tmp_path):
    flags = (f"--rewards={','.join(judges)}", *flags_of(judges), "--ray=local", "--embedding-replicas=2")
    with Service(tmp_path, *flags) as service, RewardClient(service.url) as client:
        name = client.create_set(scenes, images=scenes.parent).reference_set
        remote = capcritic.Scorer(service.url, weights, reference_set=name).details(CAPTIONS, image_ids=IDS)
    assert_alike(local.details(CAPTIONS, image_ids=IDS), remote)


def test_coverage_can_be_reweighed(scenes, judges, served):
    for source, tables in ((scenes, {"critic": judges["critic"]}), (served.url, {})):
        for weight, part in ((0, "faithfulness"), (1, "coverage")):
            found = capcritic.Scorer(source, "critic", coverage_weight=weight, **tables).details(
                CAPTIONS, image_ids=IDS
            )
            assert found.rewards == pytest.approx(found.components[f"critic.{part}"])


def test_explanations_are_the_same_over_http(local, served, weights):
    ours = local.explain(CAPTIONS, image_ids=IDS)
    theirs = capcritic.Scorer(served.url, weights).explain(CAPTIONS, image_ids=IDS)
    assert [each.missing_sentences for each in ours] == [each.missing_sentences for each in theirs]
    assert ours[0].missing_sentences and [each.caption.strip() for each in theirs] == [*map(str.strip, CAPTIONS)]
    with pytest.raises(RequestError, match="None of these rewards explains"):
        capcritic.Scorer(served.url, "cider").explain(["a dog"], image_ids=IDS[:1])


def test_photos_come_with_a_set_an_item_or_trls_column(local, served, scenes, judges):
    paths, table = [scenes.parent / name for name in IDS], {"image_match": judges["image_match"]}
    expected = pytest.approx(local.details(CAPTIONS, image_ids=IDS).components["image_match"], abs=1e-5)
    assert capcritic.Scorer(rewards="image_match", **table).score(CAPTIONS, images=map(Image.open, paths)) == expected
    assert capcritic.Scorer(served.url, "image_match").score(CAPTIONS, images=paths) == expected
    for reward in (TrlReward(None, rewards="image_match", **table), TrlReward(served.url, rewards="image_match")):
        assert reward(CAPTIONS, image=[*map(Image.open, paths)]) == expected
        assert reward(CAPTIONS, images=[[{"bytes": path.read_bytes(), "path": None}] for path in paths]) == expected
        with pytest.raises(RequestError, match="one photo"):
            reward(["a dog"], images=[paths])

    with RewardClient(served.url) as client:
        bare = client.create_set(images=dict(zip(IDS[::-1], paths[::-1], strict=True)))
        both = client.create_set(scenes, images=scenes.parent)
        assert (bare.photos, bare.references, both.photos) == (6, 0, 60)
        served.kill()
        served.start()
        assert capcritic.Scorer(served.url, reference_set=bare.reference_set).score(CAPTIONS, image_ids=IDS) == expected
        stored = capcritic.Scorer(served.url, "image_match", reference_set=both.reference_set)
        assert stored.score(CAPTIONS, image_ids=IDS) == expected
        with pytest.raises(RequestError, match="cider needs one"):
            client.score(
                [{"image_id": IDS[0], "captions": ["a"]}], reference_set=bare.reference_set, rewards={"cider": 1}
            )


def test_a_set_with_wrong_photos_is_refused(served, scenes):
    path = scenes.parent / IDS[0]
    whole, cut = (base64.b64encode(path.read_bytes()[:size]).decode() for size in (None, 100))
    for body, message in [
        ({}, "references: Field required"),
        ({"images": {"a": str(path)}}, "not a path or a URL"),
        ({"images": {"a": whole, "b": cut}}, "images.b: unreadable image"),
        ({"images": {"a": whole}, "references": {"a": ["x"], "b": ["y"]}}, "only one has 'b'"),
    ]:
        answer = httpx.post(f"{served.url}/v1/reference-sets", json=body)
        assert (answer.status_code, message in answer.text) == (422, True), answer.text


def test_long_references_get_the_critic(judges, served, client, tmp_path, capsys):
    table, file, references = {"critic": judges["critic"]}, tmp_path / "long.json", [*LONG.values()]
    file.write_text(json.dumps(LONG))
    values = capcritic.Scorer(LONG, "critic", **table).score(CAPTIONS, image_ids=IDS)
    expected = pytest.approx(values, abs=1e-5)
    assert "so the reward is critic" not in capsys.readouterr().err
    assert capcritic.Scorer(LONG, **table).score(CAPTIONS, image_ids=IDS) == expected
    assert "so the reward is critic" in capsys.readouterr().err
    for_training = capcritic.Scorer(LONG, coverage_weight=0.65, **table).score(CAPTIONS, image_ids=IDS)
    in_a_trainer = pytest.approx(for_training, abs=1e-5)
    assert values != in_a_trainer
    trl = TrlReward(None, references_column="truth", **table)
    assert (trl.__name__, trl(CAPTIONS, truth=references)) == ("critic", in_a_trainer)
    assert (
        TrlReward(None, references_column="truth", coverage_weight=0.5, **table)(CAPTIONS, truth=references) == expected
    )
    assert [
        compute_score("", *pair, source=file, **table)["score"] for pair in zip(CAPTIONS, IDS, strict=True)
    ] == in_a_trainer
    queries = [f"Look. {caption}</s>" for caption in CAPTIONS]
    assert OpenRlhfReward(file, **table)(queries, ["Look."] * 6, IDS)["rewards"] == in_a_trainer
    with pytest.raises(SettingError, match="only where they are long"):
        capcritic.Scorer().score(["a dog"], references=[["a cat"]])

    with Service(tmp_path, "--references", file, *flags_of(table)) as service:
        assert TrlReward(service.url).__name__ == "critic"
        assert capcritic.Scorer(service.url).score(CAPTIONS, image_ids=IDS) == expected
        answer = httpx.post(
            f"{service.url}/v1/score", json={"items": [{"image_id": IDS[2], "captions": CAPTIONS[2:3]}]}
        )
        assert answer.json()["rewards"] == {"critic": 1}
        body = {"query": queries, "prompts": ["Look."] * 6, "labels": IDS}
        assert httpx.post(f"{service.url}/v1/openrlhf", json=body).json()["rewards"] == in_a_trainer
    assert capcritic.Scorer(served.url).weights == {"cider": 1}
    with pytest.raises(RequestError, match="Start the server with --rewards critic"):
        client.score([{"image_id": IDS[0], "captions": ["a"]}], reference_set=client.create_set(LONG).reference_set)


def test_french_keeps_cider():
    text = "Un chien brun court sur la plage avec une balle dans la gueule, et le ciel est bleu. " * 3
    assert capcritic.Scorer({"1": [text], "2": [f"{text} Oui."]}).weights == {"cider": 1}


def long_scenes(scenes, folder):
    rows = [json.loads(line) for line in scenes.read_text().splitlines()]
    rows = [
        row | {"image": str(scenes.parent / row["image"]), "captions": [". ".join(row["captions"] * 3)]} for row in rows
    ]
    (folder / "long.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder / "long.jsonl"


def test_train_takes_the_critic_for_long_references_unless_told(scenes, judges, finished_run, tmp_path, capsys):
    data, flags = long_scenes(scenes, tmp_path), (f"--from={finished_run / 'models' / 'xe'}", "rl.steps=2")
    for _ in range(2):  # The second finds the run that it began.
        train(data, tmp_path / "run", *flags, *flags_of({"critic": judges["critic"]}))
    said = capsys.readouterr().err
    assert said.count("so the reward is critic") == 1 and "keeps these settings" not in said
    step = metrics(tmp_path / "run")[0]
    assert step["reward"] == step["reward_critic"] and "reward_critic.coverage" in step and "kl" in step
    train(data, tmp_path / "named", *flags, "rl.rewards={cider=1}")
    assert record(tmp_path / "named")["recipe"]["rl"]["rewards"] == {"cider": 1}
    assert "reward_critic" not in metrics(tmp_path / "named")[0]
    weights = [record(tmp_path / name)["recipe"]["rl"]["coverage_weight"] for name in ("run", "named")]
    assert weights == [0.65, None]


@pytest.fixture
def bare(scenes, tmp_path):
    shutil.copytree(scenes.parent, tmp_path / "photos", ignore=shutil.ignore_patterns("*.jsonl"))
    return tmp_path / "photos"


def test_a_scorer_with_photos_alone_says_which_reward_it_takes(bare, tiny_fact_check, capsys):
    scorer = capcritic.Scorer(images={name: bare / name for name in IDS}, **tiny_fact_check)
    assert [*scorer.details(["a dog"], image_ids=IDS[:1]).components] == [
        "fact_check",
        "fact_check.hallucination",
        "fact_check.true_claims",
    ]
    assert "the reward is fact_check" in capsys.readouterr().err


def test_train_on_photos_with_no_captions(bare, tiny_fact_check, finished_run, tmp_path, capsys):
    flags = (
        f"--from={finished_run / 'models' / 'xe'}",
        "rl.steps=10",
        "report.rewards=[]",
        *flags_of(tiny_fact_check),
    )
    train(bare, tmp_path / "inline", *flags)
    said, results = capsys.readouterr().err, record(tmp_path / "inline")["results"]
    assert "the reward is fact_check" in said and "rl.kl_weight=" in said
    assert "fact_check" in results["rl"]["test"] and "cider" not in results["rl"]["val"]
    assert metrics(tmp_path / "inline")[0]["kl"] == pytest.approx(0, abs=1e-4)
    assert "fact_check <small" in (tmp_path / "inline" / "report.html").read_text()
    assert capcritic.load_captioner(tmp_path / "inline").caption([bare / IDS[0]])[0]

    with Service(tmp_path / "service", "--rewards=fact_check", *flags_of(tiny_fact_check)) as service:
        train(bare, tmp_path / "http", *flags, rewards=service.url)
    assert outcome(tmp_path / "http")["predictions"] == outcome(tmp_path / "inline")["predictions"]

    with pytest.raises(SettingError, match="has no captions, and these need some: the reward cider"):
        train(bare, tmp_path / "cider", *flags, "rl.rewards={cider=1}")
    (bare / "labels.csv").write_text("a,b\n")
    with pytest.raises(DataError, match="name the caption file"):
        train(bare, tmp_path / "unread", *flags)


@pytest.mark.system
def test_a_pretrained_model_goes_straight_to_rl_on_photos_alone_over_ray(bare, scenes, tiny_fact_check, tmp_path):
    save_captioner(model := tmp_path / "model", "vit-gpt2")
    settings = {"rl.steps": 2, "rl.batch_size": 2, "decoding.max_length": 6, "report.rewards": [], **tiny_fact_check}
    held_out = [json.loads(line) for line in scenes.read_text().splitlines()[:4]]
    (val := tmp_path / "val.json").write_text(
        json.dumps({str(scenes.parent / row["image"]): row["captions"] for row in held_out})
    )
    run = capcritic.train(bare, out=tmp_path / "run", model=str(model), val=val, settings=settings, device="cpu")
    assert [*run.scores] == ["start", "rl"] and {"cider", "fact_check"} < run.scores["rl"]["val"].keys()

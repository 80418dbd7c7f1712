"""One reward from outside the package, used unchanged wherever a reward can be."""

import base64
import io
import json
import os
import pickle
import shutil
import sys
from pathlib import Path

import colour_reward
import httpx
import pytest
from colour_reward import TrueColours
from PIL import Image
from runs import QUICK, invoke, metrics, outcome, record, train
from servers import Service

import capcritic
from capcritic.client import RequestError, RewardClient
from capcritic.common.errors import DataError, SettingError
from capcritic.services.train.sample import COLOURS

pytestmark = pytest.mark.filterwarnings("ignore::capcritic.CapcriticWarning")
NAME = "colour_reward:TrueColours"
CAPTION = "A red circle and a blue cross."


@pytest.fixture
def palette(tmp_path, monkeypatch):
    """In a working folder that has the user's file."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    shutil.copy(colour_reward.__file__, tmp_path)
    (tmp_path / "palette.json").write_text(json.dumps(COLOURS))
    return str(tmp_path / "palette.json")


@pytest.fixture(scope="module")
def expected(scenes):
    """What the caption earns at a cost of 3 for twelve photos, by their pixels."""

    def earned(name):
        present = {colour for _, colour in Image.open(scenes.parent / name).getcolors()}
        return sum(1 if COLOURS[colour] in present else -3 for colour in ("red", "blue"))

    values = {name: earned(name) for name in (f"scene-{number:04d}.png" for number in range(12))}
    assert len(set(values.values())) > 1
    return values


def model_calls(palette):
    """The process and the number of photos of each, since this was last asked."""
    calls = [tuple(map(int, line.split())) for line in Path(f"{palette}.calls").read_text().splitlines()]
    Path(f"{palette}.calls").unlink()
    return calls


def test_in_evaluate_and_compare(palette, scenes, expected, capsys):
    predictions, reward = dict.fromkeys(expected, CAPTION), TrueColours(palette=palette, cost=3)
    result = capcritic.evaluate(predictions, scenes, metrics=["cider", reward])
    assert {image: row[NAME] for image, row in result.per_image.items()} == expected
    assert result.scores[NAME] == pytest.approx(sum(expected.values()) / 12) and "|photos:" in result.signature
    cheaper = capcritic.evaluate(predictions, scenes, metrics=["cider", TrueColours(palette=palette)])
    assert cheaper.signature != result.signature
    silent = dict.fromkeys(expected, "A shape.")
    assert capcritic.compare(silent, predictions, scenes, metrics=reward).scores[NAME].difference == result.scores[NAME]

    Path("guesses.json").write_text(json.dumps(predictions))
    flags = (f"--metrics={NAME}", f"--set={NAME}.palette={palette}", f"--set={NAME}.cost=3", "--per-image=scores.csv")
    command = ("evaluate", "guesses.json", shutil.copy(scenes, "."), *flags, "--json")
    with pytest.raises(DataError, match=r"12 of them were not found.*--images DIR"):
        invoke(*command)
    for _ in range(2):  # The second replaces the first's file.
        invoke(*command, "--images", scenes.parent)
        assert json.loads(capsys.readouterr().out)["scores"] == {NAME: result.scores[NAME]}


def test_in_scorer_with_photos_of_any_kind(palette, scenes, expected):
    rewards, captions = {TrueColours(palette=palette, cost=3): 1}, [CAPTION] * 12
    paths, values = [scenes.parent / name for name in expected], list(expected.values())
    scorer = capcritic.Scorer(rewards=rewards)
    for images in (paths, [*map(str, paths)], [path.read_bytes() for path in paths]):
        assert scorer.score(captions, images=images) == values
    assert model_calls(palette) == [(os.getpid(), 12)], "a photo is known by its content"
    assert pickle.loads(pickle.dumps(scorer)).score(captions, images=map(Image.open, paths)) == values
    by_id = capcritic.Scorer(rewards=rewards, images=dict(enumerate(paths)))
    assert by_id.score(captions, image_ids=range(12)) == values
    assert capcritic.Scorer(scenes, rewards).score(captions, image_ids=list(expected)) == values
    with pytest.raises(RequestError, match="look at the photo"):
        scorer.score(captions)
    with pytest.raises(RequestError, match="not an image"):
        scorer.score(["red"], images=[b"text"])


@pytest.mark.parametrize("where", [[], pytest.param(["--ray=local"], marks=pytest.mark.slow)], ids=["here", "ray"])
def test_in_serve_once_the_operator_names_it(palette, scenes, expected, tmp_path, client, where):
    paths, flags = [scenes.parent / name for name in expected], (f"--set={NAME}.palette={palette}", *where)
    item = {"captions": [CAPTION], "image": base64.b64encode(paths[0].read_bytes()).decode()}
    with Service(tmp_path, f"--rewards={NAME}", *flags, f"--set={NAME}.cost=3") as service:
        scorer = capcritic.Scorer(service.url, {NAME: 1}, wait=5)
        assert scorer.score([CAPTION] * 12, images=paths) == list(expected.values())
        Image.new("1", (9000, 9000)).save(vast := io.BytesIO(), "PNG")
        for images, status, message in [
            ([str(paths[0])], 422, "not a path or a URL"),
            (["dGV4dA=="], 422, "not an image"),
            ([None], 422, "look at the photo"),
            ([base64.b64encode(vast.getvalue() + bytes(n)).decode() for n in range(4)], 413, "pixels"),
        ]:
            body = {"items": [item | {"image": image} for image in images], "rewards": {NAME: 1}}
            answer = httpx.post(f"{service.url}/v1/score", json=body, timeout=60)
            assert (answer.status_code, message in answer.text) == (status, True)
        with RewardClient(service.url) as theirs, pytest.raises(RequestError, match="does not have json:dumps"):
            theirs.score([item], rewards={"json:dumps": 1})

        service.kill()
        service.command[-1] = f"--set={NAME}.cost=4"
        service.start()
        with pytest.raises(RequestError, match="409"):
            scorer.score([CAPTION], images=paths[:1])
    with pytest.raises(RequestError, match=f"Start it with --rewards cider,{NAME}"):
        client.score([item], rewards={NAME: 1})


@pytest.mark.system
def test_in_train_inline_and_over_ray_by_name_and_as_an_object(palette, scenes, finished_run, tmp_path):
    start, settings = finished_run / "models" / "xe", {"rl.steps": 10, "rl.lr": 0.01}
    flags = [f"--from={start}", *(f"{key}={value}" for key, value in settings.items())]
    flags += [f"--reward={NAME}=2", f"{NAME}.palette={palette}", f"{NAME}.cost=3"]
    train(scenes, tmp_path / "inline", *flags)
    assert {process for process, _ in model_calls(palette)} == {os.getpid()}
    steps = [line for line in metrics(tmp_path / "inline") if "reward" in line]
    assert all(line["reward"] == pytest.approx(line["reward_cider"] + 2 * line[f"reward_{NAME}"]) for line in steps)
    assert steps[-1][f"reward_{NAME}"] > steps[0][f"reward_{NAME}"]

    train(scenes, tmp_path / "ray", *flags, rewards="ray")
    processes, counts = zip(*model_calls(palette), strict=True)
    assert os.getpid() not in processes and sum(counts) <= 60, "the model server embeds each photo once"
    Path("colour_reward.py").unlink()  # An object's code is sent to the actors.
    rewards = {"cider": 1, TrueColours(palette=palette, cost=3): 2}
    options = {"out": "object", "start": start, "recipe": QUICK, "settings": settings, "device": "cpu"}
    run = capcritic.train(scenes, rewards=rewards, **options)
    assert outcome(tmp_path / "ray") == outcome(tmp_path / "inline") == outcome(run.path)
    assert run.scores["rl"]["val"][NAME] == record(tmp_path / "ray")["results"]["rl"]["val"][NAME]

    with pytest.raises(SettingError, match=r"(?s)differs from this.*'cost': 4"):
        capcritic.train(scenes, rewards={"cider": 1, TrueColours(palette=palette, cost=4): 2}, **options)
    Path(palette).write_text(json.dumps(COLOURS | {"red": [0, 0, 0]}))
    with pytest.raises(SettingError, match=f"models of {NAME}: not the same"):
        capcritic.train(scenes, rewards=rewards, **options)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({}, "palette: it has no default"),
        ({"palette": "palette.json", "cots": 2}, "Did you mean 'cost'"),
        ({"palette": "absent.json"}, "absent.json"),
    ],
)
def test_wrong_settings_fail_at_the_start(palette, table, message):
    with pytest.raises(SettingError, match=message):
        capcritic.Scorer(rewards=NAME, **{NAME: table})

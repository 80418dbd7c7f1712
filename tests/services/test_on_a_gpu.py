"""Whole runs and the service on a CUDA device, with tiny random models. These tests skip where there is none."""

import json
import math
from itertools import pairwise

import pytest
import torch
from runs import CAPCRITIC, metrics, record, start, train, train_arguments, wait_for_step
from servers import Service
from tiny import save_backbone, save_detector
from tiny_chat import CHAT_FAMILIES, save_chat_model
from tiny_judges import flags_of
from tiny_pretrained import FAMILIES, save_captioner

import capcritic
from capcritic.learner.policies import CAPTIONERS

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

ON_THE_GPU = "--device=cuda"
FINE_TUNING = (
    "xe.epochs=2 xe.lr=5e-3 xe.log_every=1 decoding.max_length=12 rl.steps=4 rl.lr=1e-3 rl.log_every=1".split()
)
FINE_TUNING += ["rl.kl_weight=0.1", "report.rewards=[]"]


def logged(run, stage, key):
    return [line[key] for line in metrics(run) if line["stage"] == stage and key in line]


def predictions(run):
    return json.loads((run / "predictions" / "val-rl.json").read_text())


def assert_trained_on_the_gpu(run, scenes):
    """XE lowered the loss, RL's numbers are finite, and the saved model captions on the GPU and on the CPU."""
    assert record(run)["environment"]["device"].startswith("cuda")
    losses = logged(run, "xe", "loss")
    assert losses[-1] < 0.95 * losses[0]
    rewards = logged(run, "rl", "reward")
    assert rewards and all(map(math.isfinite, rewards))
    photo = scenes.parent / "scene-0000.png"
    for device in ("cuda", "cpu"):
        assert isinstance(capcritic.load_captioner(run, device=device).caption(photo), str)


@pytest.mark.parametrize("kind", CAPTIONERS)
def test_each_captioner_trains_with_a_kl_term_and_the_rules_of_search(scenes, tmp_path, kind):
    rules = ("decoding.no_repeat=2", "decoding.never_last=['a']", "decoding.min_length=4", "decoding.unseen_cost=1")
    train(scenes, tmp_path / "run", ON_THE_GPU, f"model.kind={kind}", "xe.lr=5e-3", "rl.kl_weight=0.1", *rules)
    assert_trained_on_the_gpu(tmp_path / "run", scenes)
    assert abs(logged(tmp_path / "run", "rl", "kl")[0]) < 0.05, "RL starts at the model that it is held to"
    for row in predictions(tmp_path / "run"):
        words = row["caption"].split()
        pairs = list(pairwise(words))
        assert len(words) >= 3 and len(set(pairs)) == len(pairs)


def test_a_pretrained_encoder_and_the_detector_feed_two_streams(scenes, tmp_path):
    encoder = save_backbone(tmp_path / "vit")
    detector = save_detector(tmp_path / "detr")
    models = (f"encoder.model={encoder}", f"objects.model={detector}", "objects.image_size=32")
    train(scenes, tmp_path / "run", ON_THE_GPU, "model.kind=conv", "model.streams=both", "xe.lr=5e-3", *models)
    assert_trained_on_the_gpu(tmp_path / "run", scenes)


@pytest.mark.parametrize("family", [*FAMILIES, *CHAT_FAMILIES])
def test_a_pretrained_model_is_fine_tuned(scenes, tmp_path, family):
    save = save_captioner if family in FAMILIES else save_chat_model
    model = save(tmp_path / "model", family)
    train(scenes, tmp_path / "run", ON_THE_GPU, f"--model={model}", *FINE_TUNING, recipe=None)
    assert_trained_on_the_gpu(tmp_path / "run", scenes)


@pytest.mark.parametrize("learners", [[], ["--learners=1"]], ids=["in this process", "under Ray Train"])
def test_ray_serves_rewards_from_an_embedding_server_on_the_gpu(scenes, text_encoder, tmp_path, learners):
    hinge = ("--reward=hinge", f"hinge.encoder={text_encoder}")
    train(scenes, tmp_path / "run", ON_THE_GPU, *hinge, *learners, rewards="ray")
    assert logged(tmp_path / "run", "rl", "reward_hinge") and logged(tmp_path / "run", "rl", "reward_cider")
    assert record(tmp_path / "run")["results"]["rl"]["val"]["cider"] > 0


def test_a_killed_run_resumes(scenes, tmp_path, capsys):
    settings = (ON_THE_GPU, "rl.steps=200", "checkpoint.every_seconds=0.01")
    with start([*CAPCRITIC, *train_arguments(scenes, tmp_path / "run", *settings)]) as process:
        wait_for_step(process, tmp_path / "run", "rl", 15)
        process.kill()
    train(scenes, tmp_path / "run", *settings)
    assert "Resuming RL from step" in capsys.readouterr().err
    assert len(logged(tmp_path / "run", "rl", "reward")) == 200
    assert_trained_on_the_gpu(tmp_path / "run", scenes)


def test_the_service_gives_the_same_rewards_as_the_cpu(scenes, judges, tmp_path):
    captions = ["a red circle", "a big dog runs. the cat sleeps.", "a dog " * 300]
    image_ids = [f"scene-{number:04d}.png" for number in range(len(captions))]
    weights = dict.fromkeys(judges, 1)
    expected = capcritic.Scorer(scenes, weights, device="cpu", **judges).details(captions, image_ids=image_ids)
    flags = ("--references", scenes, f"--rewards={','.join(judges)}", ON_THE_GPU, *flags_of(judges))
    with Service(tmp_path, *flags) as service:
        served = capcritic.Scorer(service.url, weights).details(captions, image_ids=image_ids)
    for name, values in expected.components.items():
        assert served.components[name] == pytest.approx(values, abs=1e-3), name

"""What the models read during XE is what RL then asks for, and a later run finds it on disk."""

import random
import time
from dataclasses import replace

import pytest
from runs import train
from tiny_judges import flags_of
from tiny_text import sentences

from capcritic.common.messages import ScoreItem, ScoreRequest
from capcritic.common.photos import Photo
from capcritic.embedder.serving.models import ServerPlan
from capcritic.embedder.serving.server import ModelServer
from capcritic.embedder.text.word_vectors import WordVectors
from capcritic.reward_server.rewards.registry import find_rewards
from capcritic.reward_server.scoring.answers import score
from capcritic.reward_server.scoring.prepared_set import prepare_set
from capcritic.reward_server.sets.caption_set import CaptionSet
from capcritic.services.train import pipeline
from capcritic.services.train.backends import BackendPlan


@pytest.mark.parametrize("name", ["hinge", "soft_match", "image_match"])
def test_only_the_caption_is_left_to_compute(name, judges, text_encoder, scenes, tmp_path):
    rng, misses = random.Random(0), []
    data = CaptionSet.from_references({str(image): [". ".join(sentences(rng, 2)).title()] * 2 for image in range(6)})
    data = replace(data, photos=[*map(Photo.from_file, sorted(scenes.parent.rglob("*.png"))[:6])])
    rewards = find_rewards([name], {name: judges.get(name) or {"encoder": text_encoder, "sample": 2, "bank": 2}})
    plan = ServerPlan([*rewards.values()], shared=tmp_path)
    for model, inputs in rewards[name].recurring(data):
        ModelServer(plan).encode(model, (), [*inputs])

    ready = prepare_set(data, rewards, ModelServer(replace(plan, shared=None)))
    items = [ScoreItem(image_id=image, captions=["sep sep"]) for image in data.ids]
    request = ScoreRequest(items=items, rewards={name: 1})
    later = score(request, ready, ModelServer(plan, lambda _, count: misses.append(count)))
    fresh = score(request, ready, ModelServer(replace(plan, shared=None)))
    assert misses == [1]
    assert [each.rewards[0] for each in later.items] == pytest.approx(
        [each.rewards[0] for each in fresh.items], abs=1e-5
    )


def test_train_reads_the_references_during_xe(scenes, judges, tmp_path, monkeypatch):
    encode, train_xe, read, during_xe = WordVectors.encode_words, pipeline.Pipeline._train_xe, [], []

    def slow_xe(self):
        train_xe(self)
        time.sleep(1)
        during_xe.extend(read)

    monkeypatch.setattr(WordVectors, "encode_words", lambda self, given: read.extend(given) or encode(self, given))
    monkeypatch.setattr(pipeline.Pipeline, "_train_xe", slow_xe)
    monkeypatch.setattr(BackendPlan, "models_share_learner_cpu", False)
    flags = flags_of({"soft_match": judges["soft_match"]})
    train(scenes, tmp_path / "run", "rl.rewards={soft_match=1}", "rl.steps=1", f"--cache={tmp_path}", *flags)
    assert during_xe and [*(tmp_path / "vectors-v1").iterdir()]

import os
import random
import signal
from contextlib import closing
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest
from tiny_text import sentences

from benchmarks.corpus import inline_backend, prepare_reference_set
from capcritic.common.errors import DataError, RewardError
from capcritic.common.messages import ScoreItem, ScoreRequest
from capcritic.common.sentences import count_repetitions, split_sentences
from capcritic.embedder.serving.models import ServerPlan
from capcritic.embedder.serving.server import ModelServer
from capcritic.reward_server.rewards.hinge.bank import CorpusDraw, RankingSettings, encoder_input_text
from capcritic.reward_server.rewards.registry import BUILT_IN
from capcritic.reward_server.rewards.settings import with_settings
from capcritic.reward_server.scoring.prepared_set import prepare_set
from capcritic.reward_server.sets.caption_set import CaptionSet
from capcritic.services.cluster.guarded_ray import local_ray

_rng = random.Random(0)
# Not in the order of their ids, with one to three references, and with a caption that several images share.
TRAINING = {
    str(image): [*sentences(_rng, image % 3), "a dog" if image % 2 else f"a cat{' sits' * image}"]
    for image in range(11, -1, -1)
}
IMAGES = np.random.default_rng(0).normal(3, [1, 1, 2, 2, 3], (len(TRAINING), 5)).astype(np.float32)


class World:
    def __init__(self, text_encoder, **settings):
        table = {"encoder": text_encoder, "layers": 2, "bank": 12, "sample": 20} | settings
        self.hinge = with_settings(BUILT_IN["hinge"], table, "hinge")
        self.settings, self.encoder = self.hinge.settings, self.hinge.models[0].load("cpu")
        server, plain = ModelServer(ServerPlan([self.hinge])), prepare_reference_set(TRAINING)
        rewards = {"hinge": self.hinge, "cider": BUILT_IN["cider"]}
        self.references = prepare_set(replace(plain.data, image_vectors=IMAGES), rewards, server)
        self.bank, self.backend = self.references.rewards["hinge"][1], inline_backend(self.references, server)

    def request(self, captions, **options):
        items = [ScoreItem(image_id=image_id, captions=texts) for image_id, texts in captions.items()]
        return ScoreRequest(items=items, reference_set=self.references.name, **{"rewards": {"hinge": 1}} | options)

    def rewards(self, captions):
        return [item.rewards for item in self.backend.submit(self.request(captions)).result().items]


def by_the_formula(world, image_id, caption):
    """One number at a time, in float64, with each sentence embedded alone."""
    settings, ids = world.settings, list(TRAINING)
    draw = CorpusDraw.from_corpus(CaptionSet.from_references(TRAINING), settings)
    embed = cache(lambda text: world.encoder.encode([text])[0].astype(np.float64))

    def unit(vector):
        return vector / np.linalg.norm(vector)

    def cos(left, right):
        return unit(left) @ unit(right)

    by_layer = []
    for layer in range(settings.layers):
        center = np.mean([embed(text)[layer] for _, text in draw.sample], axis=0)
        sampled = IMAGES[[place for place, _ in draw.sample]].astype(np.float64)
        standardized = (IMAGES - sampled.mean(0)) / sampled.std(0)
        # Ridge regression is least squares with one more row for each weight's penalty.
        inputs = np.vstack([standardized[[place for place, _ in draw.sample]], np.sqrt(5) * np.eye(5)])
        targets = np.vstack([*(unit(embed(text)[layer] - center) for _, text in draw.sample), np.zeros((5, 16))])
        projected = standardized @ np.linalg.lstsq(inputs, targets)[0]

        def s(place, text, layer=layer, center=center, projected=projected):
            sentence = embed(text)[layer] - center
            return unit(projected[place]) * unit(sentence) if settings.variant == "similarity" else sentence

        own = ids.index(image_id)
        unpaired = [s(place, text) for place, text in draw.bank if place != own and text not in TRAINING[image_id]]
        nearness = [np.mean([cos(s(own, text), other) for text in TRAINING[image_id]]) for other in unpaired]
        weighted = partial(np.average, weights=np.exp(20 * np.array(nearness)))
        over_bank = {"nearest": weighted, "mean": np.mean, "hardest": max}[settings.unpaired]
        for reference in TRAINING[image_id]:
            g, c, a = s(own, reference), s(own, caption), settings.margin
            first = over_bank([max(0, a + cos(g, other) - cos(g, c)) for other in unpaired])
            second = over_bank([max(0, a + cos(other, c) - cos(g, c)) for other in unpaired])
            by_layer.append(-(first + second))
    repeats = count_repetitions(split_sentences(caption), [*map(split_sentences, TRAINING[image_id])])
    return np.mean(by_layer) - (repeats / len(caption.split()) if settings.unpaired == "nearest" else 0)


@pytest.mark.parametrize("unpaired", ["nearest", "mean", "hardest"])
@pytest.mark.parametrize("variant", ["text", "similarity"])
def test_the_reward_is_the_formula(text_encoder, variant, unpaired):
    world = World(text_encoder, variant=variant, unpaired=unpaired, margin=0.3)
    rng = random.Random(1)
    captions = {image_id: [*sentences(rng, 1), TRAINING[image_id][0]] for image_id in ("3", "10", "1", "8", "5")}
    assert "a dog" in world.bank.texts
    assert {*captions} & {*world.bank.image_ids}
    expected = [[by_the_formula(world, image_id, text) for text in texts] for image_id, texts in captions.items()]
    assert np.ptp(expected) > 0.1
    np.testing.assert_allclose(world.rewards(captions), expected, atol=1e-5)


@pytest.mark.parametrize("variant", ["text", "similarity"])
def test_a_reward_depends_on_no_other_caption_nor_on_case_or_punctuation(text_encoder, variant):
    rng = random.Random(2)
    captions = {image_id: sentences(rng, 4) for image_id in TRAINING}
    together, alone = World(text_encoder, variant=variant).rewards(captions), World(text_encoder, variant=variant)
    for (image_id, texts), rewards in zip(captions.items(), together, strict=True):
        assert alone.rewards({image_id: [f"{texts[2].title()}."]}) == [[pytest.approx(rewards[2], abs=1e-5)]]
    assert alone.rewards({}) == []


def test_an_empty_caption_never_gets_the_best_reward(text_encoder):
    ((empty, dots, reference),) = World(text_encoder).rewards({"3": ["", "...", "a dog"]})
    assert empty == dots < reference <= 0 and empty <= -1


def test_half_a_surrogate_pair_is_embedded_as_a_question_mark():
    assert encoder_input_text("a dog \ud83d", "whitespace") == "a dog ?"


def test_the_bank_is_seeded_distinct_and_blind_to_the_order_of_the_data():
    def bank(references, seed):
        drawn = CorpusDraw.from_corpus(CaptionSet.from_references(references), RankingSettings(bank=12, seed=seed)).bank
        return [(list(references)[place], text) for place, text in drawn]

    assert bank(TRAINING, 0) == bank({image: texts[::-1] for image, texts in reversed(TRAINING.items())}, 0)
    assert bank(TRAINING, 0) == bank({image: [*texts[:-1], texts[-1].upper()] for image, texts in TRAINING.items()}, 0)
    assert bank(TRAINING, 0) != bank(TRAINING, 1)
    assert len({text for _, text in bank(TRAINING, 0)}) == 12


def test_no_unpaired_sample_is_an_error_and_no_number(text_encoder):
    with pytest.raises(DataError, match=r"image\(s\) '\d+'.* Raise hinge\.bank"):
        World(text_encoder, bank=1)
    world = World(text_encoder)
    request = world.request({"1": ["a dog"]})
    request.items[0].references = world.bank.texts
    with pytest.raises(RewardError, match=r"Raise hinge\.bank"):
        world.backend.submit(request).result()
    with pytest.raises(RewardError, match="no reward 'hinge' here"):
        inline_backend(prepare_reference_set(TRAINING)).submit(world.request({"1": ["a"]})).result()


@pytest.mark.system
def test_replicas_over_ray_give_the_inline_answer_even_after_actors_are_killed(text_encoder):
    world, rng = World(text_encoder, variant="similarity"), random.Random(3)
    captions = {image_id: sentences(rng, 3) for image_id in TRAINING}
    request = world.request(captions, rewards={"hinge": 2, "cider": 0.5}, baseline="leave-one-out")
    expected = world.backend.submit(request).result().items
    assert expected[0].rewards[0] == 2 * expected[0].components["hinge"][0] + expected[0].components["cider"][0] / 2

    with local_ray(cpus=3, shared_bytes=0):
        from capcritic.reward_server.backends.pool import RayRewards
        from capcritic.services.cluster.pools import run_actor_pools

        plan = ServerPlan([world.hinge], replicas=2, cache_mib=1)
        with run_actor_pools(None, 1, plan) as pools, closing(RayRewards(pools.scorers, pools.models)) as pool:
            pool.add(pool.store(world.references))
            before = pool.submit(request).result().items
            for dispatcher in (pools.models.dispatcher, pool.dispatcher):
                os.kill(*dispatcher.map("__ray_call__", [(lambda _: os.getpid(),)], 120), signal.SIGKILL)
            after = pool.submit(request).result().items
            has_torch = (lambda _: "torch" in __import__("sys").modules,)
            assert pool.dispatcher.map("__ray_call__", [has_torch], 120) == [False]
    for found in (before, after):
        np.testing.assert_allclose([item.rewards for item in found], [item.rewards for item in expected], atol=1e-5)

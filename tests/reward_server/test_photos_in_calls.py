"""What becomes of the photos that a trainer passes with its completions."""

import random

import pytest
from captions import REFERENCES
from PIL import Image
from servers import Service

import capcritic
from capcritic.adapters import TrlReward
from capcritic.common.photos import Photo
from capcritic.common.readers.options import DEFAULT_READ_OPTIONS
from capcritic.reward_server.adapters.completion_scorer import CompletionScorer
from capcritic.reward_server.adapters.completions import Completion, merge_into_items
from capcritic.reward_server.labels import Label

pytestmark = pytest.mark.filterwarnings("ignore::capcritic.CapcriticWarning")
CAPTIONS = ["A red square.", "A dog runs on the grass.", "A cat."]


@pytest.fixture(scope="module")
def camera_photo():
    """A photo of 12 million pixels, with so much grain that its PNG would not fit in a request."""
    size = (4000, 3000)
    gradient = Image.linear_gradient("L").resize(size)
    return Image.merge("RGB", [Image.blend(gradient, Image.effect_noise(size, 40), 0.1) for _ in range(3)])


def test_a_cameras_photo_is_scored_here_as_its_file_is_and_nearly_so_by_a_service(camera_photo, judges, tmp_path):
    camera_photo.save(tmp_path / "photo.bmp")
    settings = {"image_match": judges["image_match"]}
    expected = capcritic.Scorer(rewards="image_match", **settings).score(CAPTIONS, images=[tmp_path / "photo.bmp"] * 3)
    rows = {"image": [camera_photo.copy() for _ in CAPTIONS]}
    assert TrlReward(None, rewards="image_match", **settings)(CAPTIONS, **rows) == pytest.approx(expected, abs=1e-6)

    flags = ("--rewards", "image_match", "--set", f"image_match.model={judges['image_match']['model']}")
    with Service(tmp_path / "service", *flags) as service:
        assert TrlReward(service.url, rewards="image_match")(CAPTIONS, **rows) == pytest.approx(expected, abs=2e-3)
        scorer = capcritic.Scorer(service.url, rewards="image_match")
        assert scorer.score(CAPTIONS, images=[camera_photo] * 3) == pytest.approx(expected, abs=2e-3)


def test_a_photo_is_sent_once_for_all_its_completions_unless_they_are_very_long():
    labels = [Label(photo=Photo.from_file(content)) for content in (b"first", b"second")]

    def item_sizes(text):
        completions = [Completion.from_text(text, label, DEFAULT_READ_OPTIONS) for label in labels for _ in range(8)]
        return [len(item.captions) for item in merge_into_items(completions)]

    assert item_sizes("A dog.") == [8, 8]
    assert item_sizes(f"<think>{'so ' * 10_000}</think>A dog.") == [3, 3, 2, 3, 3, 2]


@pytest.mark.parametrize("seed", range(5))
def test_a_completion_gets_the_same_result_in_a_group_as_alone(seed):
    rng = random.Random(seed)
    texts = [*CAPTIONS, "", "<think>hm", "<think>hm</think><answer>A dog.</answer>", "A dog !!!!!!!!!!", "dog " * 4000]
    scorer = CompletionScorer(REFERENCES, rewards={"cider": 1, "chrf": 1})
    completions = []
    for image_id in rng.sample(list(REFERENCES), 3):
        label = Label(image_id, references=tuple(REFERENCES[image_id]))
        for text in rng.sample(texts, 5):
            completions.append(Completion.from_text(text, label, scorer.reading, ended=rng.random() < 0.5))

    alone = [scorer.score_completions([completion])[0] for completion in completions]
    assert scorer.score_completions(completions) == alone

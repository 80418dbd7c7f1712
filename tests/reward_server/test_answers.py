import numpy as np
import pytest
from pydantic import ValidationError

from benchmarks.corpus import inline_backend, prepare_reference_set
from capcritic.common.errors import RewardError
from capcritic.common.messages import ScoreRequest

REFERENCES = {"dog": ["a dog runs on grass", "a brown dog"], "cat": ["a cat sits"], "bird": ["two birds fly"]}
CAPTIONS = ["a dog runs", "a brown dog", "a cat"]


def answer(baseline=None, rewards=None, **item):
    references = prepare_reference_set(REFERENCES)
    other = item | {"image_id": "cat", "captions": CAPTIONS}  # Must not affect the item that is returned.
    request = ScoreRequest(
        items=[other, {"image_id": "dog", "captions": CAPTIONS} | item],
        reference_set=references.name,
        baseline=baseline,
        rewards=rewards or {"cider": 1},
    )
    return inline_backend(references).submit(request).result().items[1]


def test_one_image_gets_a_score_from_the_frozen_frequencies():
    item = answer()
    assert item.rewards[1] > item.rewards[0] > 1 > item.rewards[2]
    assert item.advantages is None


def test_weights_scale_the_reward_and_not_its_component():
    item = answer(rewards={"cider": 0.5})
    assert item.components == {"cider": answer().rewards}
    assert item.rewards == [value / 2 for value in item.components["cider"]]


@pytest.mark.parametrize("baseline", ["greedy", "sample"])
def test_a_baseline_caption_is_subtracted(baseline):
    rewards = np.array(answer().rewards)
    item = answer(baseline, baseline_caption=CAPTIONS[0])
    assert item.rewards == rewards.tolist()
    assert item.advantages == pytest.approx(rewards - rewards[0])


def test_leave_one_out():
    first, second, third = answer().rewards
    expected = [(second + third) / 2, (first + third) / 2, (first + second) / 2]
    assert answer("leave-one-out").baselines == pytest.approx(expected)


def test_group():
    rewards = np.array(answer().rewards)
    assert answer("group").advantages == pytest.approx((rewards - rewards.mean()) / rewards.std(ddof=1), abs=1e-5)
    assert answer("group", captions=["a dog runs"] * 3).advantages == pytest.approx([0, 0, 0], abs=1e-8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"image_id": "cow"}, "Image cow is not in reference set"),
        ({"rewards": {"cidr": 1}}, "Did you mean 'cider'"),
        ({"rewards": {"cider": 1e308}}, "not finite"),
    ],
)
def test_a_failure_is_an_error_and_never_a_number(options, message):
    with pytest.raises(RewardError, match=message):
        answer(**options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"baseline": "greedy"}, "needs a baseline_caption"),
        ({"baseline": "group", "baseline_caption": "a"}, "takes no baseline_caption"),
        ({"baseline": "leave-one-out", "captions": ["a"]}, "two captions or more"),
        ({"ended": [True]}, "1 flags for 3 captions"),
    ],
)
def test_inconsistent_requests_are_refused(options, message):
    with pytest.raises(ValidationError, match=message):
        answer(**options)


def test_a_set_is_named_by_its_content():
    name = prepare_reference_set(REFERENCES).name
    assert prepare_reference_set(dict(reversed(REFERENCES.items()))).name == name
    assert prepare_reference_set(REFERENCES | {"cat": ["a cat", "sits"]}).name != name

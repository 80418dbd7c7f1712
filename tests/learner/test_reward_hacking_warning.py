import pytest

from capcritic.learner.training.reward_hacking import reward_hacking_warning


def log(*validations):
    """Each is two logged rewards, then a validation CIDEr."""
    records = []
    for number, (first, second, cider) in enumerate(validations, start=1):
        records += [{"reward": first}, {"reward": second}, {"step": 200 * number, "val_cider": cider}]
    return records


def test_a_rising_reward_with_falling_cider_is_named_with_its_figures():
    warning = reward_hacking_warning(log((-0.3, -0.3, 0.5), (-0.2, -0.2, 0.6), (-0.1, -0.2, 0.5)), 0.4)
    assert "Since step 400, the reward has risen from -0.200 to -0.150" in warning
    assert "fallen from 0.600 to 0.500" in warning


def test_the_model_that_rl_starts_from_counts():
    assert "Since step 0" in reward_hacking_warning(log((-0.3, -0.2, 0.4)), 0.5)


@pytest.mark.parametrize(
    "records",
    [
        log((1, 1, 0.6), (2, 2, 0.7)),
        log((1, 1, 0.6), (2, 2, 0.59)),
        log((2, 2, 0.6), (1, 1, 0.3)),
        log((1, 1, 0.6), (2, 2, 0.3), (3, 3, 0.6)),
        log((0.2477, 0.2481, 0.3)),
        [{"loss": 2.0}, {"step": 1, "val_cider": 0.1}],
    ],
    ids=["both rise", "noise", "both fall", "recovered", "level reward", "no reward"],
)
def test_nothing_else_warns(records):
    assert reward_hacking_warning(records, 0.5) is None

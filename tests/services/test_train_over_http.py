import pytest
from runs import metrics, outcome, record, train

from capcritic.common.errors import RewardError, SettingError


def test_a_run_through_the_service_equals_one_inline(service, scenes, finished_run, tmp_path):
    train(scenes, tmp_path / "run", rewards=service.url)
    assert outcome(tmp_path / "run") == outcome(finished_run)


@pytest.mark.parametrize("variant", ["text", "similarity"])
def test_so_do_its_hinge_and_penalties(service, scenes, finished_run, text_encoder, tmp_path, variant):
    settings = [f"--from={finished_run}", f"hinge.encoder={text_encoder}", "hinge.layers=2", f"hinge.variant={variant}"]
    settings += ["rl.rewards={hinge=1, ending_penalty=1}", "rl.bad_endings=['circle', 'square']", "rl.steps=1"]
    firsts, validated = [], []
    for name, backend in {"inline": "inline", "http": service.url}.items():
        train(scenes, tmp_path / name, *settings, rewards=backend)
        firsts.append({key: metrics(tmp_path / name)[0][key] for key in ("reward_hinge", "reward_ending_penalty")})
        validated.append(next(iter(record(tmp_path / name)["results"].values()))["val"])
    assert firsts[0] == pytest.approx(firsts[1], abs=1e-5) and max(firsts[0].values()) < 0
    assert validated[0] == pytest.approx(validated[1], abs=1e-5)


def test_a_service_that_cannot_do_it_fails_before_training(service, scenes, tmp_path):
    with pytest.raises(SettingError, match="but the recipe has 'sentence-transformers"):
        train(scenes, tmp_path / "run", "rl.rewards={hinge=1}", rewards=service.url)
    with pytest.raises(RewardError, match="404"):
        train(scenes, tmp_path / "run", rewards=f"{service.url}/elsewhere")
    with pytest.raises(SettingError, match="ray, inline or a service's URL"):
        train(scenes, tmp_path / "run", rewards="cider")
    assert not (tmp_path / "run").exists()

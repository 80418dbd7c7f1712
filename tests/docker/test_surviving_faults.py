"""A run on a user's DATA outlives a crash of each service, a change of scale, and `down` and `up`."""

import pytest
from captions import REFERENCES, items, rewards_of
from runs import metrics, record

from capcritic.client import RewardClient

pytestmark = pytest.mark.docker
RUN = "run-data"
RL_STEPS = 300
JUDGE_KEY = "the key of the judge"


@pytest.fixture(scope="module")
def training(stack, data_folder, models_folder, judge):
    """A run that is in RL. A slow judge keeps it there, however fast the machine is, until the last test."""
    encoder = "--set hinge.encoder=/models/text"
    rewards = "--reward cider --reward hinge --reward rubric --set 'rubric.question=Rate {caption}'"
    stack.configure(
        DATA=data_folder,
        MODELS=models_folder,
        CAPCRITIC_JUDGE_KEY=JUDGE_KEY,
        TRAIN_ARGS=f"--recipe /models/quick.toml {rewards} {encoder} --set rl.steps={RL_STEPS} "
        f"--set rubric.url={judge.url} --set rl.validate_every=100 --set checkpoint.every_seconds=10",
        SERVE_ARGS=f"--rewards cider,hinge {encoder}",
    )
    judge.latency = 2
    stack.documented("docker compose up")
    stack.wait_until(lambda: stack.rl_step(RUN) > 0)
    yield
    judge.latency = 0


@pytest.fixture(scope="module")
def score_on_endpoint(training, stack):
    """A function that scores the same captions against a set that was uploaded once, and checks the rewards."""
    stack.wait_until_healthy("endpoint")
    with RewardClient(stack.url(8000), api_key=stack.secret("api"), deadline=900, retries=None) as client:
        name = client.create_set(REFERENCES).reference_set

        def score():
            return rewards_of(client.score(items(8), reference_set=name, rewards={"cider": 1, "hinge": 1}))

        first_rewards = score()

        def check():
            assert score() == pytest.approx(first_rewards, abs=1e-4)

        yield check


def wait_for_more_steps(stack):
    step = stack.rl_step(RUN)
    assert step < RL_STEPS - 3, "the run ended too early to be disturbed"
    stack.wait_until(lambda: stack.rl_step(RUN) >= step + 3)


@pytest.mark.parametrize("service", ["scorer", "embedder", "ray-head", "redis", "learner"])
def test_training_and_serving_go_on_after_a_crash(score_on_endpoint, stack, service):
    stack.crash(service)
    stack.wait_until_healthy(service)
    wait_for_more_steps(stack)
    score_on_endpoint()


def test_new_scorers_get_actors_and_the_learner_is_left_alone(score_on_endpoint, stack):
    started_at = stack.containers("learner")[0]["State"]["StartedAt"]
    stack.documented("docker compose scale --no-deps scorer=8")
    # The run and the endpoint each have an actor on every scorer.
    stack.wait_until(lambda: sum(name.startswith("reward-scorer") for name in stack.live_actors()) == 16)
    wait_for_more_steps(stack)
    score_on_endpoint()
    assert stack.containers("learner")[0]["State"]["StartedAt"] == started_at


def test_down_and_up_resumes_from_the_last_step(score_on_endpoint, stack):
    step = stack.rl_step(RUN)
    stack.documented("docker compose down")
    stack.documented("docker compose up")
    wait_for_more_steps(stack)
    resumed_step = int(stack.log("learner").partition("Resuming RL from step ")[2].split()[0].strip(".,"))
    assert resumed_step >= step
    score_on_endpoint()


def test_the_run_finishes_with_every_step_logged_once(training, stack, judge):
    judge.latency = 0
    stack.wait_for_learner()
    stack.documented("docker compose cp learner:/runs .")
    run = stack.folder / "runs" / RUN
    assert [row["step"] for row in metrics(run) if "reward_rubric" in row] == list(range(1, RL_STEPS + 1))
    assert record(run)["results"] and (run / "report.html").exists()
    assert {headers["Authorization"] for headers in judge.headers_seen} == {f"Bearer {JUDGE_KEY}"}

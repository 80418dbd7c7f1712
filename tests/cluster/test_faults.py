"""A head, two reward nodes and a learner on separate hosts. Whatever fails, RL ends with the same weights."""

import os
import shutil
import signal
import sys
from contextlib import closing
from pathlib import Path

import pytest
from hosts import Network
from runs import CAPCRITIC, ROOT, metrics, outcome, record, train, train_arguments
from servers import wait_until

from capcritic.services.cluster import secret_files

pytestmark = pytest.mark.slow
FLICKR8K = ROOT.parent / "shared" / "data" / "flickr8k"
RL = ("rl.steps=120", "rl.batch_size=64", "rl.samples=2", "rl.validate_every=60")
ACTOR = "ray::RewardActor"
OTHER_VERSION = "import capcritic.reward_server.scoring.answers as scorer; scorer.SCORER_VERSION = 99"
BRIGHTNESS_REWARD = """
from PIL import Image

def brightness(captions, images):
    photos = [Image.open(image) if isinstance(image, str) else image for image in images]
    return [len(caption) * photo.getextrema()[0][1] / 255 for caption, photo in zip(captions, photos)]
"""


class Cluster:
    def __init__(self, network, data, folder):
        self.network, self.data, self.folder = network, data, folder
        self.hidden = (data if data.is_dir() else data.parent, folder, os.environ["CAPCRITIC_CACHE"])
        self.head, self.learner = network.add_host(self.hidden), network.add_host()
        self.address = f"{self.head.address}:6380"
        self.scorers = [network.add_host(self.hidden) for _ in range(2)]

    def start_head(self):
        self.head.start([*CAPCRITIC, "node", "head", "--host", self.head.address], "The head is at")

    def start_scorer(self, host, **variables):
        host.start([*CAPCRITIC, "node", "scorer", "--join", self.address, "--cpus", 1], "Joined", **variables)

    def arguments(self, name, *more, **options):
        start = f"--from={self.folder / 'xe'}"
        return train_arguments(self.data, self.folder / name, start, *RL, *more, recipe=None, **options)

    def train(self, name, *more, until_step=10):
        process = self.learner.start(CAPCRITIC + self.arguments(name, f"--ray={self.address}", *more, rewards="ray"))
        wait_until(lambda: self.step(name) >= until_step or process.poll() is not None)
        assert process.poll() is None, self.learner.log
        return process

    def step(self, name):
        return max((each["step"] for each in metrics(self.folder / name)), default=0)

    def require_undisturbed(self, name, process):
        assert process.wait(600) == 0, self.learner.log
        assert outcome(self.folder / name) == outcome(self.folder / "undisturbed")


@pytest.fixture(scope="module")
def started(scenes, tmp_path_factory):
    if os.geteuid() or not shutil.which("ip"):
        pytest.skip("needs root and ip, to make network namespaces")
    data, folder, secrets = FLICKR8K if FLICKR8K.exists() else scenes, *map(tmp_path_factory.mktemp, ("runs", "keys"))
    secret_files.generate(secrets)
    quick = ("xe.epochs=0.5", "xe.batch_size=64", "xe.finetune_encoder=false", "model.min_word_count=40")
    train(data, folder / "xe", "rl.steps=0", "model.kind=guided", *quick)
    variables = os.environ | {"CAPCRITIC_SECRETS": str(secrets)}
    with closing(Network(tmp_path_factory.mktemp("logs"), variables)) as network:
        cluster = Cluster(network, data, folder)
        assert cluster.learner.run(CAPCRITIC + cluster.arguments("undisturbed")).returncode == 0
        assert cluster.scorers[0].run(["ls", *cluster.hidden]).stdout.count("\n") == 5, "three empty folders"
        cluster.start_head()
        yield cluster


@pytest.fixture
def cluster(started):
    started.learner.kill()
    for host in started.scorers:
        if not host.processes():
            started.start_scorer(host)
    return started


def test_a_reward_node_is_killed_and_another_joins(cluster):
    process, (lost, kept) = cluster.train("killed"), cluster.scorers
    assert [len(host.processes(ACTOR)) for host in cluster.scorers] == [1, 1]
    lost.kill()
    step = cluster.step("killed")
    wait_until(lambda: cluster.step("killed") > step + 10)
    kept.kill()
    cluster.start_scorer(lost)
    cluster.require_undisturbed("killed", process)


def test_an_actor_is_frozen_and_then_the_other(cluster):
    process = cluster.train("frozen")
    (first,), (second,) = (host.processes(ACTOR) for host in cluster.scorers)
    os.kill(first, signal.SIGSTOP)
    step = cluster.step("frozen")
    wait_until(lambda: cluster.step("frozen") > step + 10)
    os.kill(second, signal.SIGSTOP)
    cluster.require_undisturbed("frozen", process)
    assert "did not answer a health check in 15 seconds, and is being replaced" in cluster.learner.log
    wait_until(lambda: not {first, second} & {pid for host in cluster.scorers for pid in host.processes()}, 120)


def test_without_any_reward_node_the_step_is_saved_and_the_cause_given(cluster):
    process = cluster.train("alone")
    for host in cluster.scorers:
        host.kill()
    assert process.wait(600) == 1
    assert f"Step {cluster.step('alone')} is saved" in cluster.learner.log
    assert "Error: The reward scorers gave no answer in 120 seconds. " in cluster.learner.log
    cluster.start_scorer(cluster.scorers[0])
    cluster.require_undisturbed("alone", cluster.train("alone", until_step=0))


def test_after_the_head_restarts_training_resumes_and_the_endpoint_answers(cluster, tmp_path):
    server = cluster.network.add_host()
    server.start([*CAPCRITIC, "serve", "--ray", cluster.address, "--store", tmp_path], "Serving on")
    ready = [*CAPCRITIC, "health", "http://127.0.0.1:8000/readyz"]
    process = cluster.train("head")
    assert server.run(ready).returncode == 0
    cluster.head.kill()
    wait_until(lambda: server.run(ready).returncode)
    cluster.start_head()
    cluster.require_undisturbed("head", process)
    assert "Resuming RL from step" in cluster.learner.log
    wait_until(lambda: server.run(ready).returncode == 0)
    assert server.log.count("Serving on") == 2
    server.kill()


def test_a_node_of_another_scorer_version_gets_no_work(cluster, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(OTHER_VERSION)
    other = cluster.scorers[1]
    other.kill()
    cluster.start_scorer(other, PYTHONPATH=str(tmp_path))
    cluster.require_undisturbed("version", cluster.train("version"))
    assert "is refused: its node has scorer version 99" in cluster.learner.log
    other.kill()


def test_rewards_that_look_at_photos_work_on_nodes_that_lack_them(cluster, judges, tmp_path):
    (tmp_path / "mine.py").write_text(BRIGHTNESS_REWARD)
    rewards = ("--reward=image_match", "--reward=mine:brightness")
    settings = (f"image_match.model={judges['image_match']['model']}", "rl.steps=2", "rl.batch_size=4")
    arguments = cluster.arguments("photos", f"--ray={cluster.address}", *rewards, *settings, rewards="ray")
    done = cluster.learner.run(["env", "--chdir", tmp_path, *CAPCRITIC, *arguments])
    assert done.returncode == 0, done.stderr
    first_step = next(row for row in metrics(cluster.folder / "photos") if "reward" in row)
    assert first_step["reward_image_match"] > 0 and first_step["reward_mine:brightness"] > 0


def test_a_gpu_that_the_cluster_lacks_is_an_error_at_the_start(cluster):
    arguments = cluster.arguments("gpu", f"--ray={cluster.address}", "--learners=2", "--device=cuda", rewards="ray")
    done = cluster.learner.run(CAPCRITIC + arguments)
    assert done.returncode == 1 and "Error: The learners need 2 GPU(s)" in done.stderr, done.stderr


def test_a_wrong_token_is_an_error(cluster):
    done = cluster.learner.run(["env", "RAY_AUTH_TOKEN=wrong", *CAPCRITIC, "node", "scorer", "--join", cluster.address])
    assert done.returncode == 1 and "token" in done.stderr.lower(), done.stderr


def test_it_runs_as_a_ray_job_with_learners_on_two_hosts(cluster):
    second = cluster.network.add_host()
    for host in (cluster.learner, second):
        host.start([*CAPCRITIC, "node", "learner", "--join", cluster.address, "--cpus", 1], "Joined")
    token = secret_files.read("ray", Path(cluster.network.variables["CAPCRITIC_SECRETS"]))
    submit = ["env", f"RAY_AUTH_TOKEN={token}", Path(sys.executable).with_name("ray"), "job", "submit"]
    submit += [f"--address=http://{cluster.head.address}:8265", "--entrypoint-label-selector"]
    arguments = cluster.arguments("job", "--ray=auto", "--learners=2", "rl.steps=5", rewards="ray")
    done = cluster.learner.run([*submit, '{"capcritic-role": "learner"}', "--", *CAPCRITIC, *arguments])
    # Not its log: these hosts see each other's processes, so Ray takes the head for local, and looks for it there.
    assert done.returncode == 0, done.stdout + done.stderr
    job = record(cluster.folder / "job")
    assert job["environment"]["learners"] == "2" and job["results"]
    ours, theirs = (metrics(cluster.folder / name)[0] for name in ("job", "undisturbed"))
    assert (ours["reward"], ours["grad_norm"]) == pytest.approx((theirs["reward"], theirs["grad_norm"]), rel=1e-4)
    second.kill()

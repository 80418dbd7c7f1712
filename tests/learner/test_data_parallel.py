"""Two learners in real processes, joined by gloo, against one."""

import os
import sys
from pathlib import Path
from threading import Event

import pytest
import torch
from runs import ROOT, start
from tiny import random_features, tiny_captioner

from benchmarks.corpus import inline_backend, prepare_reference_set
from capcritic.common.dataset import Example
from capcritic.common.errors import RewardError
from capcritic.learner.data.features import ImageSet
from capcritic.learner.objectives.rl import Reinforce
from capcritic.learner.objectives.xe import CrossEntropy
from capcritic.learner.settings import CheckpointSettings, DecodingSettings, RlSettings, XeSettings
from capcritic.learner.training.checkpoints import CheckpointStore
from capcritic.learner.training.evaluation import evaluate
from capcritic.learner.training.learner_group import SINGLE_LEARNER
from capcritic.learner.training.trainer import Stage, Trainer

REFERENCES = {str(image): ("a b c"[: image % 3 * 2 + 1], "d e f a b"[image % 2 * 4 :]) for image in range(9)}
# Batches of 7 do not divide evenly, and captions differ in length, so a mean of the learners' means would be wrong.
CASES = {
    "xe": ("att", None),
    "leave-one-out": ("guided", {}),
    "sample baseline, in parts": ("fc", {"baseline": "sample", "gamma": 0.8, "micro_batches": 2}),
    "with an XE term": ("conv", {"baseline": "greedy", "samples": 1, "xe_weight": 0.5}),
    "an XE term alone": ("conv", {"xe_weight": 1, "rl_weight": 0}),
}


def world(kind, rl, learners):
    model, features, references = tiny_captioner(kind), random_features(9), prepare_reference_set(REFERENCES)
    examples = [Example(image, Path(), captions, "train") for image, captions in REFERENCES.items()]
    images = ImageSet(examples, lambda rows: {name: each[rows] for name, each in features.items()})
    rewards = inline_backend(references)
    if rl is None:
        objective = CrossEntropy(model, images, XeSettings(batch_size=7), 6, 0, learners)
    else:
        objective = Reinforce(
            model, images, RlSettings(batch_size=7, **rl), 6, 0, rewards, references.name, learners=learners
        )
    return (
        model,
        objective,
        rewards,
        lambda: evaluate(model, images, DecodingSettings(), rewards, references.name, learners=learners),
    )


def update(kind, rl, learners):
    model, objective, _, validate = world(kind, rl, learners)
    learners.register(model)
    for step in range(2):  # DDP rearranges itself after its first.
        model.zero_grad()
        torch.manual_seed(step)
        metrics = objective.backward(step)
    metrics.pop("reward_wait", None)
    return torch.cat([weight.grad.flatten() for weight in model.parameters()]), metrics, vars(validate())


def train_until_the_second_loses_its_rewards(learners, run):
    model, objective, rewards, validate = world("guided", {"steps": 9}, learners)
    scored, submit = [], rewards.submit

    def failing(request):
        scored.append(request)
        if learners.rank == 1 and len(scored) > 3:
            raise RewardError("the second learner's pool is gone")
        return submit(request)

    rewards.submit = failing
    stage = Stage(objective, RlSettings(validate_every=9), [(model, 0.1)], validate, print)
    with pytest.raises(RewardError, match="second learner's pool"):
        Trainer(stage, run, CheckpointSettings(), 0, learners).run()
    return model.output.weight.detach()


def learner(rank, folder):
    from capcritic.learner.training.data_parallel import DataParallel

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", init_method=(folder / "meet").as_uri(), rank=rank, world_size=2)
    learners = DataParallel(Event())
    results = {name: update(*case, learners) for name, case in CASES.items()}
    torch.save(results | {"weights": train_until_the_second_loses_its_rewards(learners, folder)}, folder / str(rank))


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("learners")
    variables = os.environ | {"PYTHONPATH": f"{ROOT / 'tests' / 'support'}:{ROOT}"}
    processes = [start([sys.executable, __file__, str(rank), folder], env=variables) for rank in range(2)]
    try:
        for process in processes:
            output, _ = process.communicate(timeout=300)
            assert process.returncode == 0, output
    finally:
        for process in processes:
            process.kill()
    return folder, [torch.load(folder / str(rank)) for rank in range(2)]


@pytest.mark.parametrize("name", CASES)
def test_two_learners_make_the_update_of_one(pair, name):
    gradient, metrics, evaluation = update(*CASES[name], SINGLE_LEARNER)
    (first, their_metrics, their_evaluation), (second, *_) = (results[name] for results in pair[1])
    assert torch.equal(first, second)
    assert (first - gradient).norm() < 1e-5 * gradient.norm()
    assert their_metrics == pytest.approx(metrics, abs=1e-5)
    assert their_evaluation == evaluation


def test_when_one_learner_has_no_reward_the_step_is_saved_and_both_stop(pair):
    folder, (first, second) = pair
    checkpoint = CheckpointStore(folder / "checkpoints", "rl", 2).load_newest()
    assert checkpoint.progress.step == 3
    assert torch.equal(first["weights"], second["weights"])
    assert torch.equal(first["weights"], checkpoint.weights["0.output.weight"])


if __name__ == "__main__":
    learner(int(sys.argv[1]), Path(sys.argv[2]))

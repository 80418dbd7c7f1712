import json
import pickle
import random
import shutil
import subprocess
import sys

import pytest
import torch
from tiny_text import sentences

import capcritic
from capcritic.common.errors import DataError, RequestError, SettingError

pytestmark = pytest.mark.filterwarnings("ignore::capcritic.CapcriticWarning")
_TEXTS = sentences(random.Random(0), 41 * 3)
CAPTIONS, REFERENCES = _TEXTS[:41], [_TEXTS[at + 41 :: 41] for at in range(41)]


@pytest.fixture(scope="module")
def expected():
    return pytest.approx(capcritic.evaluate(CAPTIONS, REFERENCES).scores, abs=1e-12)


@pytest.mark.parametrize("seed", range(3))
def test_any_batches_in_any_processes_give_the_corpus_score(expected, seed):
    rng, parts = random.Random(seed), [capcritic.Accumulator() for _ in range(3)]
    order = [*rng.sample(range(41), 41), 0, 1, 2]  # A sampler fills its last batch with repeats.
    for rows in (order[at : at + 4] for at in range(0, len(order), 4)):
        rng.choice(parts).update([CAPTIONS[n] for n in rows], [REFERENCES[n] for n in rows], torch.tensor(rows))
    assert parts[0].merge(*pickle.loads(pickle.dumps(parts[1:]))).compute().scores == expected


def test_references_may_come_at_the_start_or_one_at_a_time_and_ids_not_at_all(expected):
    known, by_row, plain = capcritic.Accumulator(dict(enumerate(REFERENCES))), *(capcritic.Accumulator() for _ in "12")
    known.update(CAPTIONS, image_ids=range(41))
    for column in zip(*REFERENCES, strict=True):
        by_row.update(CAPTIONS, column, range(41))
    plain.update(CAPTIONS, REFERENCES)
    assert [each.compute().scores for each in (known, by_row, plain)] == [expected] * 3


def test_what_would_give_a_wrong_number_is_an_error():
    with pytest.raises(SettingError):
        capcritic.Accumulator(metrics="cidre")
    (accumulator := capcritic.Accumulator()).update(["a dog"], [["a dog"]], [7])
    with pytest.raises(DataError, match="reset"):
        accumulator.update(["a cat"], [["a dog"]], [7])
    with pytest.raises(RequestError, match="default collate"):
        accumulator.update(CAPTIONS[:2], torch.utils.data.default_collate(REFERENCES[:2]))
    accumulator.reset()
    with pytest.raises(DataError, match="no update"):
        accumulator.compute()


def test_under_torch_distributed_every_process_gets_the_score_of_all(expected, tmp_path):
    program = f"""
import json, sys, capcritic, torch.distributed as distributed
from torch.utils.data import DistributedSampler
distributed.init_process_group("gloo", "file://{tmp_path}/meeting", world_size=2, rank=int(sys.argv[1]))
accumulator = capcritic.Accumulator()
for row in DistributedSampler(range(41)):
    accumulator.update([{CAPTIONS}[row]], [{REFERENCES}[row]], [row])
print(json.dumps(accumulator.compute().scores))
distributed.destroy_process_group()
"""
    ranks = [subprocess.Popen([sys.executable, "-c", program, rank], stdout=subprocess.PIPE) for rank in "01"]
    assert [json.loads(each.communicate(timeout=200)[0]) for each in ranks] == [expected] * 2


def test_models_are_loaded_only_once(text_encoder, tmp_path):
    folder = shutil.copytree(text_encoder, tmp_path / "encoder")
    options = {"metrics": "bertscore", "bertscore": {"model": str(folder), "layer": 2}}
    epochs = [(CAPTIONS[:5], REFERENCES[:5]), (CAPTIONS, REFERENCES)]
    expected = [capcritic.evaluate(*epoch, **options) for epoch in epochs]

    accumulator = capcritic.Accumulator(**options)
    shutil.rmtree(folder)
    pickle.loads(pickle.dumps(accumulator))  # A copy loads nothing.
    for epoch, result in zip(epochs, expected, strict=True):
        accumulator.reset()
        accumulator.update(*epoch)
        assert accumulator.compute().scores == pytest.approx(result.scores, abs=1e-6)


def test_one_epochs_tokenizer_and_dropped_metrics_do_not_carry_over(expected):
    accumulator = capcritic.Accumulator()
    accumulator.update(["一只狗在跑"], [["一只狗在草地上跑"]])
    assert "CIDEr" not in accumulator.compute().scores
    accumulator.reset()
    accumulator.update(CAPTIONS, REFERENCES)
    result = accumulator.compute()
    assert (result.scores, result.signature) == (expected, capcritic.evaluate(CAPTIONS, REFERENCES).signature)

"""What lets a chat model train on long captions: parts that fit the device, and sampling that wastes nothing."""

import random
import threading
from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.chat.memory import TensorMemory
from benchmarks.chat.random_model import SIZES, AlternatingRewards, build_captioner, build_model, random_photos
from capcritic.embedder.devices import autocast
from capcritic.learner.objectives.rl import Reinforce
from capcritic.learner.objectives.xe import CrossEntropy
from capcritic.learner.policies.decoding import draw_uniforms
from capcritic.learner.policies.large_captioner import sample_in_parts
from capcritic.learner.policies.pretrained import device_limits
from capcritic.learner.policies.pretrained.device_limits import DeviceLimits
from capcritic.learner.policies.pretrained.memory_costs import BatchSize, MemoryCosts
from capcritic.learner.policies.pretrained.memory_plan import plan_decoding, plan_training
from capcritic.learner.policies.pretrained.merged_adapter import merged_adapter
from capcritic.learner.policies.pretrained.packing import prefix_ids
from capcritic.learner.settings import DecodingSettings, RlSettings, XeSettings
from capcritic.learner.training.evaluation import predict

CPU = torch.device("cpu")
MIB = 2**20
LENGTH = 24
SIZE = replace(SIZES["Qwen2.5-VL 3B"], layers=6, heads=4, mlp_size=2048, vocabulary_size=4096)


@pytest.fixture
def captioner():
    torch.manual_seed(0)
    captioner = build_captioner(build_model(SIZE, narrowing=16, device=CPU))
    for name, weight in captioner.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.05)
    return captioner


def limit_memory(captioner, mebibytes):
    captioner.device_limits = lambda _: DeviceLimits(mebibytes * MIB, tokens_to_saturate=1, max_tokens=10**9)


def rl_objective(captioner, photos, on_request=lambda: None, **settings):
    settings = RlSettings(**{"batch_size": 3, "samples": 4, "kl_weight": 0.1} | settings)
    return Reinforce(captioner, photos, settings, LENGTH, 0, AlternatingRewards(on_request), "0" * 32)


def take_step(captioner, objective):
    """Returns the gradient and the metrics of one step."""
    captioner.zero_grad()
    torch.manual_seed(1)
    metrics = objective.backward(0)
    metrics.pop("reward_wait", None)
    return torch.cat([weight.grad.flatten() for weight in captioner.parameters() if weight.requires_grad]), metrics


def record_parts(captioner):
    """Returns a list that gets the number of captions, and the checkpointing, of each part that has a gradient."""
    seen = []
    next_token_log_probs = captioner.next_token_log_probs

    def recording(part, captions, *arguments):
        seen.append((len(captions.tokens), part.is_checkpointed))
        return next_token_log_probs(part, captions, *arguments)

    captioner.next_token_log_probs = recording
    return seen


@pytest.mark.parametrize("stage", ["xe", "rl"])
def test_a_step_is_the_same_however_little_memory_there_is(captioner, stage):
    photos = random_photos(captioner)
    if stage == "xe":
        objective = CrossEntropy(captioner, photos, XeSettings(batch_size=6), LENGTH, seed=0)
    else:
        objective = rl_objective(captioner, photos, baseline="sample", xe_weight=0.5)
    expected_gradient, expected_metrics = take_step(captioner, objective)

    parts = record_parts(captioner)
    for mebibytes in (60, 15, 0):
        limit_memory(captioner, mebibytes)
        gradient, metrics = take_step(captioner, objective)
        assert (gradient - expected_gradient).norm() < 1e-4 * expected_gradient.norm()
        assert metrics == pytest.approx(expected_metrics, abs=1e-4)
    assert len({size for size, _ in parts}) > 1 and {is_checkpointed for _, is_checkpointed in parts} == {False, True}


def test_accumulating_splits_the_gradient_but_samples_and_scores_the_batch_once(captioner):
    requests = []
    objective = rl_objective(captioner, random_photos(captioner), lambda: requests.append(1), micro_batches=3)
    parts = record_parts(captioner)
    objective.backward(0)
    assert len(requests) == 1 and [size for size, _ in parts] == [4, 4, 4]


@pytest.mark.parametrize("mebibytes", [20, 80])
def test_a_step_keeps_to_its_budget_with_few_samples_and_with_many(captioner, mebibytes):
    limit_memory(captioner, mebibytes)
    photos = random_photos(captioner)
    for samples in (2, 40):
        objective = rl_objective(captioner, photos, batch_size=2, samples=samples)
        with TensorMemory() as memory:
            objective.backward(0)
        assert 0.1 * mebibytes < memory.take_peak() / MIB < mebibytes


def test_a_gpu_keeps_room_for_gradients_only_when_it_is_about_to_need_them(monkeypatch):
    monkeypatch.setattr(device_limits, "free_gpu_bytes", lambda device: 4000)
    model = torch.nn.Linear(50, 10, bias=False)  # Its weights take 2,000 bytes.

    def budget(is_training):
        return DeviceLimits.measure(model, torch.device("cuda"), is_training).budget_bytes

    assert (budget(False), budget(True)) == pytest.approx((0.7 * 3000, 0.7 * 1000))
    model.weight.grad = torch.zeros_like(model.weight)
    assert budget(True) == budget(False)


def test_captions_do_not_depend_on_how_many_photos_fit_at_once(captioner):
    features = random_photos(captioner).features([0, 1, 2])
    decoding = DecodingSettings(beam=3, max_length=6)
    expected = predict(captioner, features, decoding)
    limit_memory(captioner, 0)
    assert [part.copies for part in captioner.decoding_parts(features, 3, 6, keep_together=True)] == [3, 3, 3]
    assert predict(captioner, features, decoding) == expected


def test_a_plan_has_every_caption_once_and_each_part_fits_unless_it_is_one_caption(captioner):
    costs = MemoryCosts(captioner.model)
    rng = random.Random(0)
    for _ in range(200):
        batch = BatchSize(rng.randint(1, 9), rng.randint(1, 20), rng.randint(5, 700), rng.randint(1, 400))
        limits = DeviceLimits(rng.choice([1, 10, 100, 1000]) * MIB, tokens_to_saturate=128, max_tokens=4096)
        min_parts = rng.randint(1, batch.images)
        training_pieces, is_checkpointed = plan_training(batch, costs, limits, min_parts)
        assert len(training_pieces) >= min_parts

        decoding_pieces = plan_decoding(batch, costs, limits, keep_together=False)
        for pieces in (training_pieces, decoding_pieces):
            rows = range(batch.caption_count)
            assert [row for piece in pieces for row in rows[piece.captions]] == list(rows)
            for piece in pieces:
                assert [row // batch.copies for row in rows[piece.captions]] == sorted([*piece.images] * piece.copies)
                shape = replace(batch, images=len(piece.images), copies=piece.copies)
                cost = (
                    costs.decoding_bytes(shape)
                    if pieces is decoding_pieces
                    else costs.training_bytes(shape, is_checkpointed)
                )
                assert shape.caption_count == 1 or cost <= limits.budget_bytes


def test_positions_share_an_id_exactly_if_they_follow_the_same_words_about_the_same_image():
    tokens = torch.randint(2, (12, 5), generator=torch.Generator().manual_seed(0))
    ids = prefix_ids(tokens, copies=4)
    pairs = {((row // 4, *tokens[row, :at].tolist()), int(ids[row, at])) for row in range(12) for at in range(5)}
    assert len(pairs) == len({prefix for prefix, _ in pairs}) == len({prefix_id for _, prefix_id in pairs})


class OperationCounter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[func] += 1
        return func(*args, **(kwargs or {}))


def operations_for_one_token(captioner):
    features = random_photos(captioner).features([0])
    counts = []
    for length in (3, 3, 4):  # The first call also measures the model's memory costs.
        with OperationCounter() as counter:
            sample_in_parts(captioner, features, draw_uniforms(captioner, 1, length), copies=1, temperature=1)
        counts.append(counter.counts)
    return (counts[2] - counts[1]).total()


def test_an_adapter_adds_no_operations_to_a_token_unless_there_is_no_room_to_merge_it(captioner):
    with_adapter = operations_for_one_token(captioner)
    with merged_adapter(captioner.model):
        assert "lora" not in str(captioner.model)
        assert operations_for_one_token(captioner) == with_adapter

    limit_memory(captioner, 0)
    assert operations_for_one_token(captioner) > 1.3 * with_adapter


def test_merging_leaves_the_model_as_it_was_even_after_an_error(captioner):
    before = {name: (id(weight), weight.clone()) for name, weight in captioner.named_parameters()}
    with pytest.raises(KeyError), captioner.for_decoding():
        raise KeyError
    assert [name for name, _ in captioner.named_parameters()] == list(before)
    for name, weight in captioner.named_parameters():
        assert id(weight) == before[name][0] and torch.equal(weight, before[name][1])


def test_an_update_too_small_for_bf16_still_reaches_the_merged_weights(captioner):
    layer = captioner.model.get_decoder().layers[0].mlp.up_proj
    linear = layer.base_layer
    linear.weight.data = linear.weight.data.bfloat16()
    layer.lora_B["default"].weight.data /= 2000
    base = linear.weight.float()
    update = layer.get_delta_weight("default").detach()

    def share_of_update(merged):
        return float(((merged.float() - base) * update).sum() / update.square().sum())

    assert share_of_update((base + update).bfloat16()) < 0.5
    with merged_adapter(captioner.model):
        assert share_of_update(linear.weight) == pytest.approx(1, abs=0.15)


def test_no_pass_may_use_cudnns_attention_and_the_callers_setting_is_restored(captioner):
    was_allowed = []
    attention = captioner.model.get_decoder().layers[0].self_attn
    attention.register_forward_pre_hook(lambda *_: was_allowed.append(torch.backends.cuda.cudnn_sdp_enabled()))
    limit_memory(captioner, 0)  # The backward pass then recomputes the layers, outside of any autocast.
    rl_objective(captioner, random_photos(captioner), batch_size=1, samples=2).backward(0)
    assert was_allowed and not any(was_allowed) and torch.backends.cuda.cudnn_sdp_enabled()


def test_a_thread_that_ends_its_pass_does_not_turn_cudnn_on_for_another():
    has_entered = threading.Event()
    may_leave = threading.Event()

    def run_pass():
        with autocast(CPU):
            has_entered.set()
            may_leave.wait()

    thread = threading.Thread(target=run_pass)
    thread.start()
    has_entered.wait()
    with autocast(CPU):
        may_leave.set()
        thread.join()
        assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert torch.backends.cuda.cudnn_sdp_enabled()

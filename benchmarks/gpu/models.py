"""Pretrained captioners and the model server on a device, with random weights in the real classes."""

import random
import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import transformers

from benchmarks.gpu.timing import print_times
from benchmarks.gpu.tiny import tiny_judges, tiny_pretrained, tiny_text
from capcritic.embedder.devices import autocast, uses_bf16
from capcritic.embedder.judges import InferenceModel, PhotoTextModel
from capcritic.embedder.pretrained import silence_transformers
from capcritic.embedder.serving.models import Input, Model, ServerPlan, Vectors
from capcritic.embedder.serving.server import ModelServer
from capcritic.embedder.text.sentences import SentenceModel
from capcritic.learner.device_check import Finding
from capcritic.learner.policies.decoding import sample
from capcritic.learner.policies.pretrained.storage import load_captioner_and_tower
from capcritic.learner.policies.teacher_forcing import rescore
from capcritic.learner.settings import ModelSettings

MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}


@torch.no_grad()
def pretrained_findings(device: torch.device) -> Iterator[Finding]:
    for family in tiny_pretrained.FAMILIES:
        with tempfile.TemporaryDirectory() as folder, silence_transformers():
            name = str(tiny_pretrained.save_captioner(folder, family))
            model, tower = load_captioner_and_tower(name, ModelSettings(pretrained=name))
        with autocast(device):
            state = model.to(device).encode({"grid": torch.randn(8, *tower.feature_shape, device=device)})
            samples = sample(model, state, 20, copies=5)
            gaps = (rescore(model, state, samples).log_probs - samples.log_probs)[samples.mask].abs()
            loops = {"fewest rows": False, "static shapes": True}
            ways = {title: partial(sample, model, state, 20, static, copies=5) for title, static in loops.items()}
            print_times(f"{family:9} sampling", ways, device)
        most = 0.2 if uses_bf16(device) else 1e-3
        yield f"{family:9} sampled against re-scored log-probabilities", float(gaps.max()), most


def server_findings(device: torch.device) -> Iterator[Finding]:
    texts = [*dict.fromkeys(tiny_text.sentences(random.Random(0), 2000 if device.type == "cuda" else 8, longest=20))]
    with tempfile.TemporaryDirectory() as folder, silence_transformers():
        encoder = tiny_text.save_text_encoder(Path(folder, "encoder"))
        transformers.BertModel(transformers.BertConfig.from_dict(MINILM | {"vocab_size": 100})).save_pretrained(encoder)
        inputs: dict[Model, list[Input]] = {
            SentenceModel(encoder=str(encoder)): [*texts],
            InferenceModel(name=tiny_judges.save_classifier(Path(folder, "nli"))): [*pairwise(texts)],
            PhotoTextModel(name=tiny_judges.save_two_towers(Path(folder, "towers"))): [*texts[:200]],
        }
        for model, asked in inputs.items():
            yield from _of_one(model, asked, device)


def _of_one(model: Model, inputs: list[Input], device: torch.device) -> Iterator[Finding]:
    def served(where: str, precision: str) -> partial[Vectors]:
        own = model.model_copy(update={"precision": precision})
        return partial(ModelServer(ServerPlan([SimpleNamespace(models=[own])], where, cache_mib=0)).encode, own)

    servers = {precision: served(str(device), precision) for precision in ("float32", "float16")}
    expected = served("cpu", "float32")(inputs[:8])
    for (precision, encode), most in zip(servers.items(), (1e-5, 0.02), strict=True):
        together, alone = encode(inputs)[:8], np.concatenate([encode([each]) for each in inputs[:8]])
        for what, rows in {"against float32 on the CPU": expected, "alone against in a batch": alone}.items():
            gap = float(np.linalg.norm(together - rows) / np.linalg.norm(rows))
            yield f"{model.title} in {precision}, {what}", gap, most
    ways = {precision: partial(encode, inputs) for precision, encode in servers.items()}
    print_times(f"{model.title}, {len(inputs):,} inputs", ways, device)

"""Checks and times pretrained captioners and the model server on a device. `python3 -m benchmarks.gpu` runs this.

A captioner's sampled log-probabilities are compared with teacher forcing, and sampling is timed with dynamic and with
static shapes. The server's outputs are compared with float32 on the CPU, and float16 is timed against float32. The
models are small instances of the real transformers classes, with random weights.
"""

import random
import tempfile
from collections.abc import Callable, Iterator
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

IMAGES = 8
SAMPLES_PER_IMAGE = 5
MAX_LENGTH = 20

MINILM_SIZES = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
COMPARED_INPUTS = 8
"""The number of inputs whose outputs from the server are checked. All inputs are timed."""
MAX_RELATIVE_ERROR = {"float32": 1e-5, "float16": 0.02}


@torch.no_grad()
def pretrained_findings(device: torch.device) -> Iterator[Finding]:
    """Yields a finding for each family of pretrained captioners, and prints how long its sampling takes."""
    tolerance = 0.2 if uses_bf16(device) else 1e-3
    for family in tiny_pretrained.FAMILIES:
        with tempfile.TemporaryDirectory() as folder, silence_transformers():
            path = str(tiny_pretrained.save_captioner(folder, family))
            model, tower = load_captioner_and_tower(path, ModelSettings(pretrained=path))
        model.to(device)

        with autocast(device):
            state = model.encode({"grid": torch.randn(IMAGES, *tower.feature_shape, device=device)})
            draw_samples = partial(sample, model, state, MAX_LENGTH, copies=SAMPLES_PER_IMAGE)
            samples = draw_samples()
            log_probs = rescore(model, state, samples).log_probs
            differences = (log_probs - samples.log_probs)[samples.mask].abs()

            variants = {
                "fewest rows": partial(draw_samples, static=False),
                "static shapes": partial(draw_samples, static=True),
            }
            print_times(f"{family:9} sampling", variants, device)
        yield f"{family:9} sampled against re-scored log-probabilities", float(differences.max()), tolerance


def server_findings(device: torch.device) -> Iterator[Finding]:
    """Yields the findings for a served sentence encoder, NLI classifier and image-text model, and prints times."""
    sentence_count = 2000 if device.type == "cuda" else 8
    sentences = tiny_text.sentences(random.Random(0), sentence_count, longest=20)
    texts = list(dict.fromkeys(sentences))

    with tempfile.TemporaryDirectory() as folder, silence_transformers():
        encoder = _save_minilm_sized_encoder(Path(folder, "encoder"))
        classifier = tiny_judges.save_classifier(Path(folder, "nli"))
        two_towers = tiny_judges.save_two_towers(Path(folder, "towers"))

        yield from _check_served_model(SentenceModel(encoder=encoder), list(texts), device)
        yield from _check_served_model(InferenceModel(name=classifier), list(pairwise(texts)), device)
        yield from _check_served_model(PhotoTextModel(name=two_towers), list(texts[:200]), device)


def _save_minilm_sized_encoder(folder: Path) -> str:
    """Saves the tiny encoder for its tokenizer, replaces its model with one of MiniLM's size, and returns the path."""
    tiny_text.save_text_encoder(folder)
    config = transformers.BertConfig.from_dict(MINILM_SIZES | {"vocab_size": 100})
    transformers.BertModel(config).save_pretrained(folder)
    return str(folder)


def _check_served_model(model: Model, inputs: list[Input], device: torch.device) -> Iterator[Finding]:
    encoders = {precision: _serve(model, str(device), precision) for precision in MAX_RELATIVE_ERROR}
    compared_inputs = inputs[:COMPARED_INPUTS]
    cpu_outputs = _serve(model, "cpu", "float32")(compared_inputs)

    for precision, encode in encoders.items():
        batched = encode(inputs)[:COMPARED_INPUTS]
        unbatched = np.concatenate([encode([model_input]) for model_input in compared_inputs])
        title = f"{model.title} in {precision}"
        tolerance = MAX_RELATIVE_ERROR[precision]
        yield f"{title}, against float32 on the CPU", _relative_error(batched, cpu_outputs), tolerance
        yield f"{title}, alone against in a batch", _relative_error(batched, unbatched), tolerance

    variants = {precision: partial(encode, inputs) for precision, encode in encoders.items()}
    print_times(f"{model.title}, {len(inputs):,} inputs", variants, device)


def _serve(model: Model, device: str, precision: str) -> Callable[[list[Input]], Vectors]:
    """Starts a model server that has no cache, and returns a function that encodes inputs with it."""
    model = model.model_copy(update={"precision": precision})
    stub_reward = SimpleNamespace(models=[model])
    server = ModelServer(ServerPlan([stub_reward], device=device, cache_mib=0))
    return partial(server.encode, model)


def _relative_error(actual: Vectors, expected: Vectors) -> float:
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))

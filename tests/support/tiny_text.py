"""Sentence encoders small enough to build in a test, saved as the published ones are."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
import transformers

from capcritic.embedder.serving.models import ServerPlan
from capcritic.embedder.serving.server import ModelServer
from capcritic.embedder.text.sentences import SentenceModel

WORDS = (
    "a an the and is of on to next left right above below beside small large big red green blue yellow purple "
    "orange white black circle square triangle cross dog cat runs sits . [ ] sep"
).split()
_SIZES = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 16}
POSITIONS = 34


def save_text_encoder(folder, family="bert", seed=0):
    """Saves a text encoder with random weights and its tokenizer, and returns their folder."""
    torch.manual_seed(seed)
    tokens = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    sizes = _SIZES | {"vocab_size": len(vocabulary), "max_position_embeddings": POSITIONS, "initializer_range": 0.3}
    models = {
        # This model has a head and no pooler, like many published checkpoints.
        "bert": lambda: transformers.BertForMaskedLM(transformers.BertConfig(**sizes)),
        "roberta": lambda: transformers.RobertaModel(transformers.RobertaConfig(**sizes)),
        "t5": lambda: transformers.T5Model(
            transformers.T5Config(vocab_size=len(vocabulary), d_model=16, d_kv=8, d_ff=16, num_layers=3, num_heads=2)
        ),
    }
    models[family]().save_pretrained(folder)
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    return folder


def save_infersent(folder, version, word_size=6, hidden_size=5):
    """Saves a random InferSent encoder. Returns the settings that load it, its LSTM, and its vectors by word."""
    torch.manual_seed(version)
    lstm = torch.nn.LSTM(word_size, hidden_size, bidirectional=True)
    weights = {f"enc_lstm.{name}": tensor for name, tensor in lstm.state_dict().items()}
    weights_path = folder / f"infersent{version}.pkl"
    # The published weights are in torch's old format.
    torch.save(weights, weights_path, _use_new_zipfile_serialization=False)

    words = [*WORDS, "<s>", "</s>", "<p>", "</p>", "café"]
    if version == 1:
        words.append(". . .")  # GloVe has words that contain spaces.
    matrix = np.random.default_rng(0).normal(size=(len(words), word_size)).round(4)
    vectors = dict(zip(words, matrix, strict=True))
    vectors_path = folder / "words.txt"
    _write_word_vectors(vectors_path, vectors, word_size, as_fasttext=version != 1)

    settings = {"encoder": str(weights_path), "word_vectors": str(vectors_path), "infersent_version": version}
    return settings, lstm, vectors


def _write_word_vectors(path, vectors, word_size, as_fasttext):
    """Writes vectors in GloVe's format, or in fastText's, which adds a header and a space at the end of each line."""
    header = f"{len(vectors)} {word_size}\n" if as_fasttext else ""
    line_end = " \n" if as_fasttext else "\n"
    lines = []
    for word, vector in vectors.items():
        numbers = " ".join(map(str, vector))
        lines.append(f"{word} {numbers}{line_end}")
    path.write_text(header + "".join(lines), "utf-8")


def sentences(rng, count, longest=12):
    """Returns `count` random sentences of 1 to `longest` words."""
    plain_words = WORDS[:-4]  # The last four are the full stop and the pieces of "[SEP]".
    texts = []
    for _ in range(count):
        length = rng.randint(1, longest)
        texts.append(" ".join(rng.choices(plain_words, k=length)))
    return texts


def served(folder, layers=2, **plan):
    """Returns a model server for the encoder in `folder`, with these extra attributes for tests.

    - `model` is the `SentenceModel` that it serves, and `embed` encodes texts with it through the server.
    - `station` is the server's queue and cache for that model, and `encoder` is the loaded module.
    - `passes` lists the batch size of each forward pass so far.
    """
    model = SentenceModel(encoder=folder, layers=layers)
    stub_reward = SimpleNamespace(models=[model])
    server = ModelServer(ServerPlan([stub_reward], **plan))

    server.model = model
    server.embed = partial(server.encode, model)
    (server.station,) = server._served.values()
    server.encoder = server.station._loaded
    server.passes = []

    def record_batch_size(_module, inputs):
        server.passes.append(len(inputs[0]))

    server.encoder.register_forward_pre_hook(record_batch_size)
    return server

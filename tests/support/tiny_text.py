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
    torch.manual_seed(seed)
    vocabulary = {word: number for number, word in enumerate(["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *WORDS])}
    sizes = _SIZES | {"vocab_size": len(vocabulary), "max_position_embeddings": POSITIONS, "initializer_range": 0.3}
    models = {
        # With a head and no pooler, as many are published.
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
    """Gives the settings, the LSTM and the word vectors. The state dict is in torch's old format, like the real one."""
    torch.manual_seed(version)
    lstm = torch.nn.LSTM(word_size, hidden_size, bidirectional=True)
    weights = {f"enc_lstm.{name}": tensor for name, tensor in lstm.state_dict().items()}
    torch.save(weights, folder / f"infersent{version}.pkl", _use_new_zipfile_serialization=False)

    words = [*WORDS, "<s>", "</s>", "<p>", "</p>", "café", ". . ."][: None if version == 1 else -1]
    vectors = dict(zip(words, np.random.default_rng(0).normal(size=(len(words), word_size)).round(4), strict=True))
    # fastText's file has a header, and a space at the end of each line.
    header, end = ("", "\n") if version == 1 else (f"{len(words)} {word_size}\n", " \n")
    lines = "".join(f"{word} {' '.join(map(str, vector))}{end}" for word, vector in vectors.items())
    (folder / "words.txt").write_text(header + lines, "utf-8")
    paths = {"encoder": str(folder / f"infersent{version}.pkl"), "word_vectors": str(folder / "words.txt")}
    return paths | {"infersent_version": version}, lstm, vectors


def sentences(rng, count, longest=12):
    return [" ".join(rng.choices(WORDS[:-4], k=rng.randint(1, longest))) for _ in range(count)]


def served(folder, layers=2, **plan):
    """A server of that encoder. `embed` asks it, `encoder` is its copy, and `passes` has the size of each pass."""
    model = SentenceModel(encoder=folder, layers=layers)
    server = ModelServer(ServerPlan([SimpleNamespace(models=[model])], **plan))
    (server.station,) = server._served.values()
    server.model, server.embed, server.encoder = model, partial(server.encode, model), server.station._loaded
    server.passes = []
    server.encoder.register_forward_pre_hook(lambda _, inputs: server.passes.append(len(inputs[0])))
    return server

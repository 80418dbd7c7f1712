"""Entailment classifiers and two-tower image-text models, small enough to build in a test."""

import torch
import transformers
from tiny_text import POSITIONS, WORDS

_TOKENS = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
_VOCABULARY = {token: token_id for token_id, token in enumerate(_TOKENS)}
_SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
_TEXT = _SIZES | {"vocab_size": len(_VOCABULARY), "pad_token_id": 1}
_SQUARE = {"height": 32, "width": 32}
TEXT_TOWER_POSITIONS = 12


def save_classifier(folder, labels=("contradiction", "ENTAILMENT", "neutral")):
    """Saves a DeBERTa entailment classifier with random weights, and returns its folder as a string."""
    torch.manual_seed(0)
    config = transformers.DebertaV2Config(
        **_TEXT,
        max_position_embeddings=2 * POSITIONS,
        relative_attention=True,
        pos_att_type=["p2c", "c2p"],
        position_buckets=16,
        id2label=dict(enumerate(labels)),
        pooler_hidden_size=16,
        initializer_range=0.4,
    )
    transformers.DebertaV2ForSequenceClassification(config).save_pretrained(folder)
    transformers.BertTokenizer(vocab=_VOCABULARY).save_pretrained(folder)
    return str(folder)


def save_two_towers(folder, family="Siglip"):
    """Saves an image-text model with random weights, and returns its folder as a string.

    `family` is the prefix of the model's classes in transformers: "Siglip" or "CLIP".
    """
    config_class = getattr(transformers, f"{family}Config")
    model_class = getattr(transformers, f"{family}Model")
    image_processor_class = getattr(transformers, f"{family}ImageProcessorPil")

    torch.manual_seed(0)
    text_config = _TEXT | {"max_position_embeddings": TEXT_TOWER_POSITIONS, "bos_token_id": 2, "eos_token_id": 3}
    vision_config = _SIZES | {"image_size": 32, "patch_size": 16}
    model = model_class(config_class(text_config=text_config, vision_config=vision_config))
    model.logit_scale.data.fill_(3)
    model.save_pretrained(folder)

    if family == "Siglip":
        image_processor = image_processor_class(size=_SQUARE)
    else:
        image_processor = image_processor_class(size={"shortest_edge": 32}, crop_size=_SQUARE)
    image_processor.save_pretrained(folder)
    transformers.BertTokenizer(vocab=_VOCABULARY).save_pretrained(folder)
    return str(folder)


def flags_of(tables):
    """Returns the `--set` flags for a mapping from each reward's name to its settings."""
    flags = []
    for reward, settings in tables.items():
        for key, value in settings.items():
            flags.append(f"--set={reward}.{key}={value}")
    return flags

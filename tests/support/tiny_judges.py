"""Models of entailment, and of photos with text, small enough to build in a test."""

import torch
import transformers
from tiny_text import POSITIONS, WORDS

_VOCABULARY = {word: number for number, word in enumerate(["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *WORDS])}
_SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
_TEXT = _SIZES | {"vocab_size": len(_VOCABULARY), "pad_token_id": 1}
TEXT_TOWER_POSITIONS = 12


def save_classifier(folder, labels=("contradiction", "ENTAILMENT", "neutral")):
    torch.manual_seed(0)
    relative = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 16}
    head = {"id2label": dict(enumerate(labels)), "pooler_hidden_size": 16, "initializer_range": 0.4}
    config = transformers.DebertaV2Config(**_TEXT, **relative, **head, max_position_embeddings=2 * POSITIONS)
    transformers.DebertaV2ForSequenceClassification(config).save_pretrained(folder)
    transformers.BertTokenizer(vocab=_VOCABULARY).save_pretrained(folder)
    return str(folder)


def save_two_towers(folder, family="Siglip"):
    torch.manual_seed(0)
    text = _TEXT | {"max_position_embeddings": TEXT_TOWER_POSITIONS, "bos_token_id": 2, "eos_token_id": 3}
    vision = _SIZES | {"image_size": 32, "patch_size": 16}
    config = getattr(transformers, f"{family}Config")(text_config=text, vision_config=vision)
    model = getattr(transformers, f"{family}Model")(config)
    model.logit_scale.data.fill_(3)
    model.save_pretrained(folder)
    transformers.BertTokenizer(vocab=_VOCABULARY).save_pretrained(folder)
    square = {"height": 32, "width": 32}
    sizes = {"size": square} if family == "Siglip" else {"size": {"shortest_edge": 32}, "crop_size": square}
    getattr(transformers, f"{family}ImageProcessorPil")(**sizes).save_pretrained(folder)
    return str(folder)


def flags_of(tables):
    return [f"--set={name}.{key}={value}" for name, table in tables.items() for key, value in table.items()]

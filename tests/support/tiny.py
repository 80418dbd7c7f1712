"""Captioners small enough to enumerate, and image encoders small enough to build in a test."""

import itertools
import json

import torch
import transformers

from capcritic.learner.policies import CAPTIONERS
from capcritic.learner.policies.vocabulary import END, Vocabulary

FEATURES = 5
SIZES = {"image": FEATURES, "objects": 3}
_TRANSFORMER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
_PATCHES = _TRANSFORMER | {"image_size": 32, "patch_size": 8}
_DETR_SIZES = {
    "encoder_layers": 1,
    "encoder_attention_heads": 2,
    "encoder_ffn_dim": 16,
    "decoder_layers": 1,
    "decoder_attention_heads": 2,
    "decoder_ffn_dim": 16,
}


def tiny_captioner(kind, words="abcdef", seed=0, sharpness=1.0, dropout=0.0):
    """Returns a captioner with random weights. A higher `sharpness` scales them up, so that it is more confident."""
    torch.manual_seed(seed)
    model = CAPTIONERS[kind](Vocabulary(list(words)), SIZES, hidden_size=8, embedding_size=6, dropout=dropout)
    # Through the five layers of `conv`, the factor would compound until rounding decided the words.
    scaled_module = model.output if kind == "conv" else model
    with torch.no_grad():
        for weight in scaled_module.parameters():
            weight *= sharpness
    return model.eval()


def random_features(rows, regions=4):
    """Returns random features of `rows` images, which every kind of tiny captioner can read."""
    grid = torch.randn(rows, regions, FEATURES)
    masks = {name: torch.ones(rows, regions, dtype=torch.bool) for name in ("grid_mask", "objects_mask")}
    return {"pooled": grid[:, 0], "grid": grid, "objects": grid[:, :, :3].cos()} | masks


def every_caption(model, max_length):
    """Returns every token sequence that decoding can give: those that end, and then those that are cut off."""
    words = range(END + 1, len(model.vocabulary))
    captions = []
    for length in range(max_length):
        captions.extend((*body, END) for body in itertools.product(words, repeat=length))
    captions.extend(itertools.product(words, repeat=max_length))
    return captions


def distributions(model, features, row, prefix):
    """Returns the log-probabilities of `END` and of each word, at the start and after each token of `prefix`.

    The model is stepped on one row alone, so this shares none of the decoders' batching.
    """
    state = model.encode({name: tensor[row : row + 1] for name, tensor in features.items()})
    log_probs = []
    for previous in (END, *prefix):
        logits, state = model.step(state, torch.tensor([previous]))
        log_probs.append(logits[0, END:].log_softmax(0))
    return torch.stack(log_probs)


def token_log_probs(model, features, row, tokens, temperature=1):
    """Returns the log-probability of each of `tokens`, as a caption of the image at `row`."""
    untempered = distributions(model, features, row, tokens[:-1])
    log_probs = (untempered / temperature).log_softmax(1)
    return log_probs[torch.arange(len(tokens)), torch.tensor(tokens) - END]


def save_backbone(folder, family="vit", seed=0):
    """Saves a model with random weights for use as an image encoder, and returns its folder."""
    torch.manual_seed(seed)
    models = {
        # This model has a classifier and no pooler, like the published ViT.
        "vit": lambda: transformers.ViTForImageClassification(transformers.ViTConfig(**_PATCHES)),
        "registers": lambda: transformers.Dinov2WithRegistersModel(transformers.Dinov2WithRegistersConfig(**_PATCHES)),
        "clip": lambda: transformers.CLIPModel(
            transformers.CLIPConfig(vision_config=_PATCHES, text_config=_TRANSFORMER, projection_dim=8)
        ),
        "swin": lambda: transformers.SwinModel(
            transformers.SwinConfig(image_size=32, embed_dim=8, depths=[1, 1], num_heads=[1, 2], window_size=4)
        ),
        "resnet": lambda: transformers.ResNetModel(
            transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic")
        ),
        "text": lambda: transformers.BertModel(transformers.BertConfig(**_TRANSFORMER, vocab_size=10)),
    }
    models[family]().save_pretrained(folder)
    processor = {"image_processor_type": "ViTImageProcessor", "size": {"height": 32, "width": 32}}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


def save_detector(folder, queries=9):
    """Saves a DETR model with random weights, and returns its folder."""
    torch.manual_seed(0)
    resnet = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic", out_indices=[2]
    )
    config = transformers.DetrConfig(
        backbone_config=resnet, d_model=16, num_queries=queries, init_std=0.5, **_DETR_SIZES
    )
    transformers.DetrForObjectDetection(config).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_processor_type": "DetrImageProcessor"}))
    return folder

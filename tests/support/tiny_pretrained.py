"""Image-to-text models of the real classes, small enough to build in a test, and saved with their processors."""

import torch
import transformers
from tiny_text import WORDS
from tokenizers import ByteLevelBPETokenizer

FAMILIES = ["vit-gpt2", "vit-bert", "blip", "git"]
POSITIONS = 48
_TOKENS = ["[PAD]", *WORDS, "[UNK]", "[CLS]", "[SEP]", "[MASK]", "[DEC]"]
_SIZES = {"num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32, "initializer_range": 0.15}
_TEXT = _SIZES | {"hidden_size": 24, "vocab_size": len(_TOKENS) + 2, "max_position_embeddings": POSITIONS}
_VISION = _SIZES | {"hidden_size": 16, "image_size": 32, "patch_size": 16}
_SQUARE = {"height": 32, "width": 32}


def save_captioner(folder, family):
    """Saves an image-to-text model with random weights, and returns its folder.

    Its generation defaults are far from plain sampling, so that a test notices if any of them is applied.
    """
    torch.manual_seed(0)
    if family == "blip":
        model, processors = _build_blip()
    elif family == "git":
        model, processors = _build_git()
    else:
        model, processors = _build_encoder_decoder(family)

    model.generation_config.update(do_sample=True, top_k=2, temperature=0.1, num_beams=4, repetition_penalty=5.0)
    for part in (model, *processors):
        part.save_pretrained(folder)
    return folder


def _build_blip():
    tokenizer = _bert_tokenizer()
    text_config = _TEXT | {
        "bos_token_id": _TOKENS.index("[DEC]"),
        "sep_token_id": tokenizer.sep_token_id,
        "encoder_hidden_size": 16,
    }
    config = transformers.BlipConfig(text_config=text_config, vision_config=_VISION, initializer_range=0.15)
    model = transformers.BlipForConditionalGeneration(config)
    image_processor = transformers.BlipImageProcessorPil(size=_SQUARE)
    return model, [transformers.BlipProcessor(image_processor, tokenizer)]


def _build_git():
    tokenizer = _bert_tokenizer()
    config = transformers.GitConfig(
        vision_config=_VISION, bos_token_id=tokenizer.cls_token_id, eos_token_id=tokenizer.sep_token_id, **_TEXT
    )
    model = transformers.GitForCausalLM(config)
    image_processor = transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=_SQUARE)
    return model, [transformers.GitProcessor(image_processor, tokenizer)]


def _build_encoder_decoder(family):
    if family == "vit-gpt2":
        tokenizer = _byte_level_tokenizer()
        start_id = tokenizer.eos_token_id
        end_id = tokenizer.eos_token_id
        text_config = _TEXT | {"vocab_size": len(tokenizer), "bos_token_id": start_id, "eos_token_id": end_id}
        decoder_config = transformers.GPT2Config(**text_config)
    else:
        tokenizer = _bert_tokenizer()
        start_id = tokenizer.cls_token_id
        end_id = tokenizer.sep_token_id
        decoder_config = transformers.BertConfig(**_TEXT)

    encoder_config = transformers.ViTConfig(**_VISION)
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(encoder_config, decoder_config)
    model = transformers.VisionEncoderDecoderModel(config)
    model.generation_config.update(decoder_start_token_id=start_id, eos_token_id=end_id)
    return model, [transformers.ViTImageProcessorPil(size=_SQUARE), tokenizer]


def _bert_tokenizer():
    return transformers.BertTokenizer(vocab={token: token_id for token_id, token in enumerate(_TOKENS)})


def _byte_level_tokenizer():
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator([" ".join(WORDS)] * 2, vocab_size=600, show_progress=False)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=trained._tokenizer, eos_token="<|endoftext|>")


def plain_model(folder):
    """Loads the model and its image processor as a user of plain transformers would."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder).eval()
    return model, transformers.AutoImageProcessor.from_pretrained(folder)

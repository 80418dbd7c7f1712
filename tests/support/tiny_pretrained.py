"""Image-to-text models of the real classes, small enough to build in a test, and saved with their processors."""

import torch
import transformers
from tiny_text import WORDS
from tokenizers import ByteLevelBPETokenizer

FAMILIES = ["vit-gpt2", "vit-bert", "blip", "git"]
_SIZES = {"num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32, "initializer_range": 0.15}
_VISION = _SIZES | {"hidden_size": 16, "image_size": 32, "patch_size": 16}
_SQUARE = {"height": 32, "width": 32}
POSITIONS = 48


def save_captioner(folder, family):
    """Saves an image-to-text model with random weights, and returns its folder.

    Its generation defaults are far from plain sampling, so that a test notices if any of them is applied.
    """
    torch.manual_seed(0)
    words = ["[PAD]", *WORDS, "[UNK]", "[CLS]", "[SEP]", "[MASK]", "[DEC]"]
    tokenizer = transformers.BertTokenizer(vocab={word: number for number, word in enumerate(words)})
    text = _SIZES | {"hidden_size": 24, "vocab_size": len(words) + 2, "max_position_embeddings": POSITIONS}
    start_id = tokenizer.cls_token_id
    end_id = tokenizer.sep_token_id
    if family == "blip":
        text |= {"bos_token_id": len(words) - 1, "sep_token_id": end_id, "encoder_hidden_size": 16}
        config = transformers.BlipConfig(text_config=text, vision_config=_VISION, initializer_range=0.15)
        model = transformers.BlipForConditionalGeneration(config)
        processors = [transformers.BlipProcessor(transformers.BlipImageProcessorPil(size=_SQUARE), tokenizer)]
    elif family == "git":
        model = transformers.GitForCausalLM(
            transformers.GitConfig(vision_config=_VISION, bos_token_id=start_id, eos_token_id=end_id, **text)
        )
        images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=_SQUARE)
        processors = [transformers.GitProcessor(images, tokenizer)]
    else:
        if family == "vit-gpt2":
            tokenizer = _byte_level_tokenizer()
            start_id = tokenizer.eos_token_id
            end_id = tokenizer.eos_token_id
            text |= {"vocab_size": len(tokenizer), "bos_token_id": start_id, "eos_token_id": end_id}
            decoder = transformers.GPT2Config(**text)
        else:
            decoder = transformers.BertConfig(**text)
        config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
            transformers.ViTConfig(**_VISION), decoder
        )
        model = transformers.VisionEncoderDecoderModel(config)
        model.generation_config.update(decoder_start_token_id=start_id, eos_token_id=end_id)
        processors = [transformers.ViTImageProcessorPil(size=_SQUARE), tokenizer]
    model.generation_config.update(do_sample=True, top_k=2, temperature=0.1, num_beams=4, repetition_penalty=5.0)
    for part in (model, *processors):
        part.save_pretrained(folder)
    return folder


def _byte_level_tokenizer():
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator([" ".join(WORDS)] * 2, vocab_size=600, show_progress=False)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=trained._tokenizer, eos_token="<|endoftext|>")


def plain_model(folder):
    """Loads the model and its image processor as a user of plain transformers would."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder).eval()
    return model, transformers.AutoImageProcessor.from_pretrained(folder)

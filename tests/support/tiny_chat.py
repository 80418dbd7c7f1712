"""Chat models of the real classes, small enough to build in a test, and saved with their processors."""

import pytest
import torch
import transformers
from packaging.version import Version
from tiny_text import WORDS
from tokenizers import ByteLevelBPETokenizer

# LLaVA-NeXT's number of image tokens follows the photo's shape. Gemma 3 has a sliding window, and its image's tokens
# attend both ways. The hybrid has recurrent layers, as Qwen3.5 has.
CHAT_FAMILIES = ["smolvlm", "llava", "llava-next", "gemma3", "hybrid"]
_SIZES = {"num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32, "initializer_range": 0.15}
_TEXT = _SIZES | {"hidden_size": 32, "head_dim": 16, "num_key_value_heads": 1}
_VISION = _SIZES | {"hidden_size": 16, "image_size": 32, "patch_size": 8}
_SQUARE = {"height": 32, "width": 32}
_TEMPLATE = (
    "{{ bos_token }}{% for turn in messages %}{{ turn.role }}:{% for part in turn.content %}"
    "{{ 'IMAGE' if part.type == 'image' else ' ' + part.text }}{% endfor %}<end>\n{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt }}"
)


def _build_tokenizer(**image_tokens):
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator([" ".join(WORDS)] * 2, vocab_size=600, show_progress=False)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=trained._tokenizer,
        bos_token="<s>",
        eos_token="<end>",
        pad_token="<pad>",
        extra_special_tokens=image_tokens,
    )


def _build_processor(family):
    if family == "gemma3":
        tokenizer = _build_tokenizer(image_token="<image>", boi_token="<boi>", eoi_token="<eoi>")
        template = _TEMPLATE.replace("IMAGE", "<boi>")
        images = transformers.Gemma3ImageProcessorPil(size=_SQUARE)
        return transformers.Gemma3Processor(images, tokenizer, image_seq_length=4, chat_template=template)

    tokenizer = _build_tokenizer(image_token="<image>")
    template = _TEMPLATE.replace("IMAGE", "<image>")
    if family == "smolvlm":
        images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
        return transformers.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=template)

    sizes = {"size": {"shortest_edge": 32}, "crop_size": _SQUARE}
    # LLaVA's processors work out the number of image tokens from these options.
    patch_options = {"patch_size": 8, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
    if family == "llava-next":
        images = transformers.LlavaNextImageProcessorPil(image_grid_pinpoints=[[32, 64], [64, 32]], **sizes)
        return transformers.LlavaNextProcessor(images, tokenizer, chat_template=template, **patch_options)
    images = transformers.CLIPImageProcessorPil(**sizes)
    return transformers.LlavaProcessor(images, tokenizer, chat_template=template, **patch_options)


def _build_config(family, tokenizer):
    text_config = _TEXT | {
        "vocab_size": len(tokenizer) + 2,
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
    }
    image_options = {"vision_config": _VISION, "image_token_id": tokenizer.convert_tokens_to_ids("<image>")}

    if family == "smolvlm":
        return transformers.Idefics3Config(
            text_config=text_config, scale_factor=2, pad_token_id=tokenizer.pad_token_id, **image_options
        )
    if family == "gemma3":
        text_config |= {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
        return transformers.Gemma3Config(
            text_config=text_config, mm_tokens_per_image=4, initializer_range=0.15, **image_options
        )
    if family == "llava-next":
        return transformers.LlavaNextConfig(
            text_config=text_config, image_grid_pinpoints=[[32, 64], [64, 32]], **image_options
        )
    if family == "hybrid":
        text_config |= {
            "model_type": "qwen3_5_text",
            "layer_types": ["linear_attention", "full_attention"],
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 2,
            "linear_key_head_dim": 8,
            "linear_value_head_dim": 8,
        }
    return transformers.LlavaConfig(text_config=text_config, **image_options)


def save_chat_model(folder, family, seed=0):
    """Saves a chat model with random weights in bf16, as such models are published, and returns its folder.

    Its generation defaults are far from plain sampling, so that a test notices if they are applied.
    """
    torch.manual_seed(seed)
    try:
        processor = _build_processor(family)
    except ImportError:
        if Version(transformers.__version__) >= Version("5.27"):
            raise
        pytest.skip(f"{family}'s processor needs torchvision in this old version of transformers")
    tokenizer = processor.tokenizer
    model = transformers.AutoModelForImageTextToText.from_config(_build_config(family, tokenizer))

    with torch.no_grad():
        output_weight = model.get_output_embeddings().weight.normal_(0, 0.15)
        output_weight[tokenizer.eos_token_id] *= 4  # This makes captions end.
        for name, weight in model.named_parameters():
            if "mm_input_projection" in name:  # Gemma's starts at 0, which would hide the photo.
                weight.normal_()

    model.generation_config.update(do_sample=True, top_k=2, temperature=0.1, repetition_penalty=5.0)
    model.bfloat16().save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


class QwenProcessor(transformers.Qwen3VLProcessor):
    """Qwen3-VL's processor without its video processor, which needs torchvision. It therefore cannot be saved."""

    def check_argument_for_proper_class(self, name, argument):
        return type(argument)


def save_qwen(folder):
    """Saves a Qwen3-VL model with random weights, and returns its processor.

    This family gives a photo's tokens two-dimensional positions, and adds further image features to its first layers.
    """
    torch.manual_seed(0)
    tokenizer = _build_tokenizer(
        image_token="<image>", video_token="<video>", vision_start_token="<v>", vision_end_token="</v>"
    )
    text_config = _TEXT | {
        "vocab_size": len(tokenizer),
        "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]},
    }
    vision_config = {
        "depth": 2,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_heads": 2,
        "patch_size": 4,
        "out_hidden_size": 32,
        "num_position_embeddings": 16,
        "deepstack_visual_indexes": [0, 1],
        "initializer_range": 0.3,
    }
    config = transformers.Qwen3VLConfig(
        text_config=text_config,
        vision_config=vision_config,
        image_token_id=tokenizer.image_token_id,
        video_token_id=tokenizer.video_token_id,
        vision_start_token_id=tokenizer.vision_start_token_id,
    )
    transformers.Qwen3VLForConditionalGeneration(config).save_pretrained(folder)

    images = transformers.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 2048})
    return QwenProcessor(images, tokenizer, chat_template=_TEMPLATE.replace("IMAGE", "<v><image></v>"))


def plain_inputs(folder, photo, prompt):
    """Returns the model's inputs for a photo and a prompt, as a user of plain transformers would make them."""
    turn = {"role": "user", "content": [{"type": "image", "image": photo}, {"type": "text", "text": prompt}]}
    processor = transformers.AutoProcessor.from_pretrained(folder)
    return processor.apply_chat_template(
        [turn], add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )


def plain_chat_model(folder):
    """Loads the model as a user of plain transformers would."""
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).eval()

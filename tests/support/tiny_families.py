"""A tiny model of each family that people train, with its real processor class and real limits on a photo's size.

Most of these processors need torchvision, so only `make test-families` uses this module. The chat templates are those
that TRL ships, and are written here for the families of which it has none.
"""

from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

import torch
import transformers
from tiny_text import WORDS
from tokenizers import ByteLevelBPETokenizer

_LAYERS = {"num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32, "initializer_range": 0.15}
_TEXT = _LAYERS | {"hidden_size": 32, "head_dim": 16, "num_key_value_heads": 1}
_VISION = _LAYERS | {"hidden_size": 16}
_QWEN_VISION = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
_MULTIMODAL_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}}
_QWEN_TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}

_CONTENT = (
    "{% for part in turn.content %}{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}{% endfor %}"
)
_CHATML_TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role + '\\n' }}" + _CONTENT + "<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>{{ 'assistant\\n' }}{% endif %}"
)
# Nothing closes a turn, so the model stops by writing the next one's role.
_GLM_TEMPLATE = (
    "[gMASK]<sop>{% for turn in messages %}<|{{ turn.role }}|>{{ '\\n' }}" + _CONTENT + "{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{{ '\\n' }}{% endif %}"
)


@dataclass
class Tiny:
    processor: object
    config: object
    stop_token: str
    """The token with which the real model ends a reply."""
    earlier_stop_tokens: list = field(default_factory=list)
    """The tokens that come before that one in the real model's `eos_token_id`."""


def trl_template(name):
    return (Path(find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja").read_text()


def _tokenizer(others=(), eos="<|endoftext|>", bos=None, **named_tokens):
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator([" ".join(WORDS)] * 2, vocab_size=600, show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=trained._tokenizer,
        bos_token=bos,
        eos_token=eos,
        pad_token="<pad>",
        extra_special_tokens=named_tokens,
    )
    tokenizer.add_tokens(list(others), special_tokens=True)
    return tokenizer


def _text_config(tokenizer, **changes):
    ids = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    return _TEXT | ids | {"vocab_size": len(tokenizer) + 2} | changes


def _qwen(processor_class, config_class, template, vision, text, patch_size):
    tokenizer = _tokenizer(["<|im_start|>", "<|im_end|>"], **_QWEN_TOKENS)
    size = {"shortest_edge": 3136, "longest_edge": 12_845_056}
    images = transformers.Qwen2VLImageProcessor(patch_size=patch_size, size=size)
    videos = transformers.Qwen2VLVideoProcessor() if patch_size == 14 else transformers.Qwen3VLVideoProcessor()
    config = config_class(
        text_config=_text_config(tokenizer, **_MULTIMODAL_ROPE | text),
        vision_config=_QWEN_VISION | {"patch_size": patch_size, "initializer_range": 0.15} | vision,
        **{f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in _QWEN_TOKENS.items()},
    )
    return Tiny(processor_class(images, tokenizer, videos, chat_template=trl_template(template)), config, "<|im_end|>")


def qwen2_5_vl():
    classes = (transformers.Qwen2_5_VLProcessor, transformers.Qwen2_5_VLConfig)
    return _qwen(*classes, "qwen2_5_vl", {"fullatt_block_indexes": [1]}, {}, patch_size=14)


def qwen3_vl():
    vision = {"num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}
    return _qwen(transformers.Qwen3VLProcessor, transformers.Qwen3VLConfig, "qwen3_vl", vision, {}, patch_size=16)


def qwen3_5():
    text = {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "rope_parameters": _MULTIMODAL_ROPE["rope_parameters"] | {"partial_rotary_factor": 1.0},
    }
    classes = (transformers.Qwen3VLProcessor, transformers.Qwen3_5Config)
    return _qwen(*classes, "qwen3_5_think", {"num_position_embeddings": 16}, text, patch_size=16)


def internvl():
    tokenizer = _tokenizer(
        ["<|im_start|>", "<|im_end|>"],
        start_image_token="<img>",
        end_image_token="</img>",
        context_image_token="<IMG_CONTEXT>",
        video_token="<video>",
    )
    images = transformers.GotOcr2ImageProcessor(size={"height": 448, "width": 448})
    template = _CHATML_TEMPLATE.replace("IMAGE", "<IMG_CONTEXT>")
    videos = transformers.InternVLVideoProcessor()
    processor = transformers.InternVLProcessor(images, tokenizer, videos, chat_template=template)
    config = transformers.InternVLConfig(
        text_config=_text_config(tokenizer, model_type="qwen2"),
        vision_config=_VISION,
        image_token_id=tokenizer.context_image_token_id,
    )
    return Tiny(processor, config, "<|im_end|>")


def llava_onevision():
    tokenizer = _tokenizer(["<|im_start|>", "<|im_end|>"], image_token="<image>", video_token="<video>")
    processor = transformers.LlavaOnevisionProcessor(
        transformers.LlavaOnevisionImageProcessor(),
        tokenizer,
        transformers.LlavaOnevisionVideoProcessor(),
        num_image_tokens=144,
        vision_feature_select_strategy="full",
        chat_template=_CHATML_TEMPLATE.replace("IMAGE", "<image>"),
    )
    config = transformers.LlavaOnevisionConfig(
        text_config=_text_config(tokenizer, model_type="qwen2"),
        # The real patches have 14 pixels. With larger ones, the default budget allows several grids.
        vision_config=_VISION | {"model_type": "siglip_vision_model", "image_size": 384, "patch_size": 32},
        image_token_index=tokenizer.image_token_id,
        video_token_index=tokenizer.video_token_id,
    )
    return Tiny(processor, config, "<|im_end|>")


def mistral3():
    others = ["[INST]", "[/INST]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[IMG]", "[IMG_BREAK]", "[IMG_END]"]
    tokenizer = _tokenizer(others, eos="</s>", bos="<s>")
    images = transformers.PixtralImageProcessor(size={"longest_edge": 1540}, patch_size={"height": 14, "width": 14})
    template = trl_template("mistral_medium_3_5_v2")
    processor = transformers.PixtralProcessor(images, tokenizer, 14, spatial_merge_size=2, chat_template=template)
    config = transformers.Mistral3Config(
        text_config=_text_config(tokenizer, model_type="mistral", sliding_window=None),
        vision_config=_VISION | {"model_type": "pixtral", "image_size": 1540, "patch_size": 14, "head_dim": 8},
        image_token_index=tokenizer.convert_tokens_to_ids("[IMG]"),
    )
    return Tiny(processor, config, "</s>")


def gemma4():
    others = ["<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|think|>"]
    image_tokens = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
    audio_tokens = {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
    tokenizer = _tokenizer(others, eos="<eos>", bos="<bos>", **image_tokens, **audio_tokens)
    processor = transformers.Gemma4Processor(
        transformers.Gemma4AudioFeatureExtractor(),
        transformers.Gemma4ImageProcessor(),
        tokenizer,
        transformers.Gemma4VideoProcessor(),
        chat_template=trl_template("gemma4_v9"),
    )
    text_config = _text_config(
        tokenizer,
        num_hidden_layers=4,
        layer_types=["sliding_attention", "full_attention"] * 2,
        num_kv_shared_layers=2,
        sliding_window=12,
        global_head_dim=16,
        vocab_size_per_layer_input=len(tokenizer) + 2,
        hidden_size_per_layer_input=4,
        final_logit_softcapping=3.0,
        use_bidirectional_attention="vision",
    )
    config = transformers.Gemma4Config(
        text_config=text_config,
        vision_config=_VISION | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 1024},
        image_token_id=tokenizer.image_token_id,
        video_token_id=processor.video_token_id,
    )
    return Tiny(processor, config, "<turn|>", ["<eos>"])


def lfm2_vl():
    others = ["<|im_start|>", "<|image_start|>", "<|image_end|>", "<|img_thumbnail|>"]
    tokenizer = _tokenizer(others, eos="<|im_end|>", bos="<|startoftext|>", image_token="<image>")
    images = transformers.Lfm2VlImageProcessor()
    processor = transformers.Lfm2VlProcessor(images, tokenizer, chat_template=trl_template("lfm2_2_5_vl_v2"))
    config = transformers.Lfm2VlConfig(
        text_config=_text_config(tokenizer, layer_types=["conv", "full_attention"], block_auto_adjust_ff_dim=False),
        vision_config=_VISION,
        image_token_id=tokenizer.image_token_id,
        projector_hidden_size=16,
    )
    return Tiny(processor, config, "<|im_end|>")


def smolvlm2():
    others = ["<fake_token_around_image>", "<global-img>", "<video>"]
    tokenizer = _tokenizer(others, eos="<end_of_utterance>", bos="<|im_start|>", image_token="<image>")
    images = transformers.SmolVLMImageProcessor(size={"longest_edge": 2048}, max_image_size={"longest_edge": 512})
    videos = transformers.SmolVLMVideoProcessor()
    processor = transformers.SmolVLMProcessor(images, tokenizer, videos, 64, chat_template=trl_template("smolvlm"))
    config = transformers.SmolVLMConfig(
        text_config=_text_config(tokenizer),
        vision_config=_VISION | {"image_size": 512, "patch_size": 16},
        scale_factor=4,
        image_token_id=tokenizer.image_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    return Tiny(processor, config, "<end_of_utterance>")


def glm4v():
    others = ["[gMASK]", "<sop>", "<|user|>", "<|assistant|>", "<|begin_of_image|>", "<|end_of_image|>"]
    others += ["<|begin_of_video|>", "<|end_of_video|>"]
    tokenizer = _tokenizer(others, image_token="<|image|>", video_token="<|video|>")
    processor = transformers.Glm4vProcessor(
        transformers.Glm4vImageProcessor(),
        tokenizer,
        transformers.Glm4vVideoProcessor(),
        chat_template=_GLM_TEMPLATE.replace("IMAGE", "<|begin_of_image|><|image|><|end_of_image|>"),
    )
    id_of = tokenizer.convert_tokens_to_ids
    config = transformers.Glm4vConfig(
        text_config=_text_config(tokenizer, **_MULTIMODAL_ROPE),
        vision_config=_QWEN_VISION | {"initializer_range": 0.15},
        image_token_id=id_of("<|image|>"),
        video_token_id=id_of("<|video|>"),
        image_start_token_id=id_of("<|begin_of_image|>"),
        image_end_token_id=id_of("<|end_of_image|>"),
        video_start_token_id=id_of("<|begin_of_video|>"),
        video_end_token_id=id_of("<|end_of_video|>"),
    )
    return Tiny(processor, config, "<|user|>", ["<|endoftext|>"])


def paligemma():
    tokenizer = _tokenizer(eos="<eos>", bos="<bos>", image_token="<image>")
    images = transformers.SiglipImageProcessor(size={"height": 224, "width": 224}, image_seq_length=256)
    processor = transformers.PaliGemmaProcessor(images, tokenizer)
    text_config = _text_config(tokenizer, model_type="gemma2", sliding_window=4096, final_logit_softcapping=3.0)
    config = transformers.PaliGemmaConfig(
        text_config=text_config,
        vision_config=_VISION | {"image_size": 224, "patch_size": 14, "vision_use_head": False},
        image_token_index=tokenizer.image_token_id,
        vocab_size=text_config["vocab_size"],
        projection_dim=32,
        hidden_size=32,
    )
    return Tiny(processor, config, "<eos>")


def florence2():
    tokenizer = _tokenizer(eos="</s>", bos="<s>", image_token="<image>")
    size = {"height": 192, "width": 192}
    images = transformers.CLIPImageProcessor(size=size, do_center_crop=False, image_seq_length=37)
    ids = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    text_config = ids | {"vocab_size": len(tokenizer), "d_model": 32, "init_std": 0.15}
    text_config["decoder_start_token_id"] = tokenizer.eos_token_id
    for half in ("encoder", "decoder"):
        text_config |= {f"{half}_layers": 2, f"{half}_attention_heads": 2, f"{half}_ffn_dim": 32}

    stages = {"depths": [1] * 4, "embed_dim": [8] * 4, "num_heads": [2] * 4, "num_groups": [2] * 4}
    config = transformers.Florence2Config(
        text_config=text_config,
        vision_config=stages | {"projection_dim": 32, "initializer_range": 0.15},
        image_token_id=tokenizer.image_token_id,
    )
    return Tiny(transformers.Florence2Processor(images, tokenizer), config, "</s>")


CHAT_BUILDERS = [qwen2_5_vl, qwen3_vl, qwen3_5, internvl, llava_onevision, mistral3, gemma4, lfm2_vl, smolvlm2, glm4v]
BUILDERS = {build.__name__: build for build in [*CHAT_BUILDERS, paligemma, florence2]}


def save_family(folder, family):
    """Saves a model of the family with random weights in bf16, and returns what it was built from."""
    torch.manual_seed(0)
    tiny = BUILDERS[family]()
    model = transformers.AutoModelForImageTextToText.from_config(tiny.config)

    stop_ids = tiny.processor.tokenizer.convert_tokens_to_ids([*tiny.earlier_stop_tokens, tiny.stop_token])
    model.generation_config.update(eos_token_id=stop_ids, do_sample=True, top_k=2, repetition_penalty=5.0)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "projector" in name and weight.ndim == 2:  # At their usual scale, they would hide the photo.
                weight.normal_(0, 0.3)

    model.bfloat16().save_pretrained(folder)
    tiny.processor.save_pretrained(folder)
    return tiny

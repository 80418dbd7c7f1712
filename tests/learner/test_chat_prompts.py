"""The prompt and the end token that a chat template gives, and the error for a processor that cannot be loaded."""

import json
from importlib.util import find_spec

import pytest
import transformers
from tiny_chat import save_chat_model, save_qwen
from tiny_families import trl_template

from capcritic.common.errors import SettingError
from capcritic.learner.policies.pretrained.chat_prompt import ReplyVocabulary, build_conversation
from capcritic.learner.policies.pretrained.chat_storage import load_chat
from capcritic.learner.settings import ModelSettings

QUESTION = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "a dog"}]}
TURNS = "{% for turn in messages %}<{{ turn.role }}>{{ turn.content[-1].text }}{% endfor %}"
ALWAYS_THINKS = TURNS + "{% if add_generation_prompt %}<assistant><think>{% endif %}\n"


@pytest.fixture
def processor(tmp_path):
    return transformers.AutoProcessor.from_pretrained(save_chat_model(tmp_path, "llava"))


@pytest.mark.parametrize(
    ("template", "ending"),
    [
        ("qwen3_5_think", "assistant\n<think>\n\n</think>\n\n"),
        ("gemma4_v9", "model\n<|channel>thought\n<channel|>"),
        ("qwen2_5_vl", "<|im_start|>assistant\n"),
        ("smolvlm", "\nAssistant:"),
        (None, "<assistant><think>\n</think>\n\n"),
    ],
)
def test_the_prompt_is_what_the_saved_template_generates_with_and_has_no_open_thought(processor, template, ending):
    processor.chat_template = trl_template(template) if template else ALWAYS_THINKS
    conversation = build_conversation(processor, "a dog", uses_generation_prompt=True)
    assert conversation.prompt_text.endswith(ending)
    assert conversation.prompt_text == processor.apply_chat_template([QUESTION], add_generation_prompt=True)
    assert conversation.leading_space == (" " if template == "smolvlm" else "")

    saved_template = processor.chat_template
    assert build_conversation(processor, "a dog", uses_generation_prompt=True) == conversation
    assert processor.chat_template == saved_template


def test_a_stored_run_keeps_the_start_of_a_finished_turn_as_its_prompt(processor):
    processor.chat_template = template = trl_template("gemma4_v9")
    stored_settings = ModelSettings.model_validate({"pretrained": "any", "prompt": "a dog", "lora_rank": 16})
    conversation = build_conversation(processor, "a dog", stored_settings.generation_prompt)
    assert conversation.prompt_text.endswith("<|turn>model\n") and processor.chat_template == template
    assert stored_settings.image_tokens == 0


def test_a_reply_that_nothing_closes_ends_with_the_start_of_the_next_turn(processor):
    tokenizer = processor.tokenizer
    tokenizer.add_tokens(["<user>", "<assistant>"], special_tokens=True)
    processor.chat_template = TURNS + "{% if add_generation_prompt %}<assistant>{% endif %}"
    conversation = build_conversation(processor, "a dog", uses_generation_prompt=True)
    end_of_text, user = tokenizer.convert_tokens_to_ids(["<end>", "<user>"])

    for stop_ids, expected in [([end_of_text, user], user), ([end_of_text], end_of_text)]:
        vocabulary = ReplyVocabulary(tokenizer, len(tokenizer), conversation, stop_ids, "ptb")
        assert vocabulary.end_id == expected and expected not in vocabulary.banned_ids


@pytest.mark.skipif(find_spec("torchvision") is not None, reason="torchvision is installed.")
@pytest.mark.parametrize(
    ("processor_class", "image_processor"),
    [
        ("Qwen3VLProcessor", "Qwen2VLImageProcessor"),
        ("Lfm2VlProcessor", "Lfm2VlImageProcessor"),
        ("SmolVLMProcessor", "SmolVLMImageProcessor"),
    ],
)
def test_a_missing_package_is_an_error_with_its_install_line(tmp_path, processor_class, image_processor):
    save_qwen(tmp_path).tokenizer.save_pretrained(tmp_path)
    config = {
        "processor_class": processor_class,
        "image_processor": {"image_processor_type": image_processor},
        "video_processor": {"video_processor_type": "Qwen3VLVideoProcessor"},
    }
    (tmp_path / "processor_config.json").write_text(json.dumps(config))
    with pytest.raises(SettingError, match=r'torchvision is not installed.*pip install "num2words.*" "torchvision'):
        load_chat(str(tmp_path), ModelSettings(pretrained="any"))

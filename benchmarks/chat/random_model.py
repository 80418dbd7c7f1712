"""Builds a chat captioner with the layers of a published model and random weights, and an RL step for it.

Nothing is downloaded. The photos' features are random too, so the vision encoder never runs.
"""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch
import transformers
from numpy.typing import NDArray
from tokenizers import Tokenizer, models

from capcritic.common.dataset import Example
from capcritic.common.messages import AnswerItem, ScoreAnswer, ScoreRequest
from capcritic.embedder.devices import uses_bf16
from capcritic.embedder.image_budget import DEFAULT_IMAGE_TOKENS
from capcritic.learner.data.features import ImageSet
from capcritic.learner.objectives.rl import Reinforce
from capcritic.learner.policies.captioner import Features
from capcritic.learner.policies.pretrained.chat_captioner import ChatCaptioner
from capcritic.learner.policies.pretrained.subwords import SubwordVocabulary
from capcritic.learner.policies.vocabulary import END
from capcritic.learner.settings import RlSettings
from capcritic.services.train.reward_defaults import DEFAULT_KL_WEIGHT

# These are the defaults for a chat model.
PHOTOS_PER_STEP = 8
SAMPLES_PER_PHOTO = 4
LORA_RANK = 16

_IMAGE_TOKEN_ID = 2
_TEXT_TOKEN_ID = 3
_TEXT_TOKENS_AROUND_A_PHOTO = 16
_HEAD_SIZE = 128


@dataclass(frozen=True)
class ModelSize:
    """The sizes of a language model's layers."""

    layers: int
    heads: int
    key_value_heads: int
    mlp_size: int
    vocabulary_size: int
    ties_embeddings: bool
    vision_parameters: int
    """The number of weights in the published vision encoder, which stays on the device."""


SIZES = {
    "Qwen2.5-VL 3B": ModelSize(36, 16, 2, 11_008, 151_936, ties_embeddings=True, vision_parameters=670_000_000),
    "Qwen2.5-VL 7B": ModelSize(28, 28, 4, 18_944, 152_064, ties_embeddings=False, vision_parameters=680_000_000),
    # Every head has its own keys and values, so its cache is 9 times as large.
    "LLaVA-1.5 7B": ModelSize(32, 32, 32, 11_008, 32_064, ties_embeddings=False, vision_parameters=330_000_000),
}


def build_model(size: ModelSize, narrowing: int, device: torch.device) -> Any:
    """Returns a model of Qwen2.5-VL's class with a new adapter. Its width and vocabulary are divided by `narrowing`."""
    head_size = _HEAD_SIZE // narrowing
    text_config = {
        "num_hidden_layers": size.layers,
        "num_attention_heads": size.heads,
        "num_key_value_heads": size.key_value_heads,
        "hidden_size": size.heads * head_size,
        "intermediate_size": size.mlp_size // narrowing,
        "vocab_size": size.vocabulary_size // narrowing,
        "rope_parameters": {"rope_type": "default", "mrope_section": [head_size // 4, head_size // 8, head_size // 8]},
        "bos_token_id": None,
        "eos_token_id": END,
    }
    config = transformers.Qwen2_5_VLConfig(
        text_config=text_config,
        vision_config={"depth": 0, "hidden_size": 16, "num_heads": 2, "out_hidden_size": 16},
        image_token_id=_IMAGE_TOKEN_ID,
        tie_word_embeddings=size.ties_embeddings,
    )
    with device:
        dtype = torch.bfloat16 if uses_bf16(device) else torch.float32
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=dtype)
        peft.get_peft_model(model, peft.LoraConfig(r=LORA_RANK, target_modules=r".*language_model\..*_proj"))
    return model.eval()


def build_captioner(model: Any, captioner_class: type[ChatCaptioner] = ChatCaptioner) -> ChatCaptioner:
    """Returns a captioner for the model, whose captions all run to the length limit."""
    size = model.config.text_config.vocab_size
    words = Tokenizer(models.WordLevel({f"w{token}": token for token in range(size)}, unk_token="w0"))
    hf_tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    vocabulary = SubwordVocabulary(
        hf_tokenizer, size, start_id=END, end_id=END, prompt="", tokenizer="ptb", banned_ids=[_IMAGE_TOKEN_ID]
    )
    return never_ending(captioner_class(model, vocabulary)).to(model.device)


def never_ending(captioner: ChatCaptioner) -> ChatCaptioner:
    """Bans the end token, so that a benchmark's captions have exactly the length that it states."""
    captioner._policy_bias[END] = captioner._policy_bias.min()
    return captioner


def random_photos(captioner: ChatCaptioner) -> ImageSet:
    """Returns one step's photos, each with the default budget of image tokens."""
    text = [_TEXT_TOKEN_ID] * _TEXT_TOKENS_AROUND_A_PHOTO
    ids = torch.tensor([[*text, *[_IMAGE_TOKEN_ID] * DEFAULT_IMAGE_TOKENS, *text]])
    image_tokens = torch.randn(PHOTOS_PER_STEP, DEFAULT_IMAGE_TOKENS, captioner.inputs["pooled"]).half() / 50

    def features(rows: NDArray[np.int64]) -> Features:
        batch = {"pooled": image_tokens[rows, 0]}
        for position, row in enumerate(rows):
            batch[f"{position}:input_ids"] = ids
            batch[f"{position}:seen/pooler_output/0"] = image_tokens[row]
        return {name: tensor.to(captioner.device) for name, tensor in batch.items()}

    return ImageSet([Example(row, Path(), ("a photo",), "train") for row in range(PHOTOS_PER_STEP)], features)


class AlternatingRewards:
    """A reward back end that takes no time, and gives an image's captions the advantages 1, -1, 1 and so on."""

    def __init__(self, on_request: Callable[[], object]) -> None:
        self._on_request = on_request

    def submit(self, request: ScoreRequest) -> Future[ScoreAnswer]:
        self._on_request()
        items = []
        for item in request.items:
            values = [(-1.0) ** position for position in range(len(item.captions))]
            items.append(AnswerItem(rewards=values, baselines=[0.0] * len(values), advantages=values, components={}))

        answer: Future[ScoreAnswer] = Future()
        answer.set_result(ScoreAnswer(items=items, scorer_version=0))
        return answer


def build_rl_step(captioner: ChatCaptioner, length: int, on_sampled: Callable[[], object]) -> Reinforce:
    """Returns the RL objective with a KL penalty. `on_sampled` is called between its sampling and its gradient."""
    settings = RlSettings(batch_size=PHOTOS_PER_STEP, samples=SAMPLES_PER_PHOTO, kl_weight=DEFAULT_KL_WEIGHT)
    rewards = AlternatingRewards(on_sampled)
    return Reinforce(
        captioner, random_photos(captioner), settings, length, seed=0, rewards=rewards, reference_set="0" * 32
    )

"""Loads SmolVLM as a run would, for the benchmarks of long captions."""

import torch

from benchmarks.chat.random_model import LORA_RANK, never_ending
from capcritic.learner.policies.pretrained.chat_storage import ChatModel, load_chat
from capcritic.learner.settings import ModelSettings

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PROMPT = "Describe this photo in detail."
CAPTION_LENGTH = 150


def load_smolvlm() -> ChatModel:
    """Returns SmolVLM on the CPU with a new adapter. Its captions run to the length limit."""
    settings = ModelSettings(pretrained=MODEL, prompt=PROMPT, lora_rank=LORA_RANK, generation_prompt=True)
    chat_model = load_chat(MODEL, settings)
    chat_model.move(torch.device("cpu"))
    never_ending(chat_model.captioner)
    return chat_model

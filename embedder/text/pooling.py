"""Reads the pooling mode and the prompt that a sentence encoder was published with, and applies that pooling."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from capcritic.embedder.pretrained import split_revision

# sentence-transformers saves a pooling mode either by its name, or as a flag. This maps each name to its flag.
_FLAG_BY_MODE = {"cls": "cls_token", "mean": "mean_tokens", "max": "max_tokens", "lasttoken": "lasttoken"}
_FLAG_PREFIX = "pooling_mode_"
_SIMILARITY_PROMPT_NAMES = ("sts", "sentence similarity", "similarity")
# The E5 models need a prompt, but most say so only on their model cards. Symmetric tasks use the query prompt.
_E5_MODEL_NAME = re.compile(r"(?i)(?:^|[/_-])e5-(?:small|base|large)(?!.*instruct)")
_E5_PROMPT = "query: "


class Pooling(NamedTuple):
    """How an encoder's token vectors become one sentence vector."""

    mode: str = "mean"
    """One of "mean", "max", "cls" and "lasttoken"."""
    prompt: str = ""
    """The text that the encoder expects before every sentence."""

    def pool(self, states: Tensor, lengths: Tensor) -> Tensor:
        """Pools [tokens, size] to [sentences, size]. The sentences are concatenated, and have these `lengths`."""
        if self.mode in ("mean", "max"):
            return torch.segment_reduce(states, self.mode, lengths=lengths)

        ends = lengths.cumsum(0)
        if self.mode == "cls":
            return states[ends - lengths]
        return states[ends - 1]


MEAN_POOLING = Pooling()


def load_pooling(name: str) -> Pooling:
    """Reads a model's pooling from the files that sentence-transformers saves.

    A model without those files is mean-pooled.
    """
    return Pooling(mode=_load_mode(name), prompt=_load_prompt(name))


def _load_mode(name: str) -> str:
    folder = _find_pooling_folder(name)
    if folder is None:
        return "mean"
    config = _read_json(name, f"{folder}/config.json") or {}

    enabled_flags = [key.removeprefix(_FLAG_PREFIX) for key in config if key.startswith(_FLAG_PREFIX) and config[key]]
    saved_modes = enabled_flags or config.get("pooling_mode") or "mean"
    if isinstance(saved_modes, str):
        saved_modes = [saved_modes]

    for mode, flag in _FLAG_BY_MODE.items():
        if saved_modes in ([mode], [flag]):
            return mode
    raise ValueError(
        f"it pools by {' and '.join(saved_modes)}, which is not supported. Set own_pooling=false for the mean"
    )


def _find_pooling_folder(name: str) -> str | None:
    """Returns the subfolder that holds the configuration of the model's pooling module, or None if it has none."""
    modules = _read_json(name, "modules.json") or []
    for module in modules:
        if module["type"].endswith(".Pooling"):
            folder = module["path"]
            # The path must not lead out of the model's folder.
            if folder is not None and not re.fullmatch(r"\w+", folder):
                raise ValueError(f"its modules.json names the folder {folder!r:.80}")
            return folder
    return None


def _load_prompt(name: str) -> str:
    config = _read_json(name, "config_sentence_transformers.json") or {}
    saved_prompts = config.get("prompts") or {}
    prompts = {prompt_name.lower(): text for prompt_name, text in saved_prompts.items() if text}

    preferred_names = [str(config.get("default_prompt_name")).lower(), *_SIMILARITY_PROMPT_NAMES]
    if "document" in prompts or "passage" in prompts:  # Such a model never reads a text without a prompt.
        preferred_names.append("query")
    for prompt_name in preferred_names:
        if prompt_name in prompts:
            return prompts[prompt_name]

    return _E5_PROMPT if _E5_MODEL_NAME.search(name) else ""


def _read_json(name: str, file: str) -> Any:
    """Returns the content of one of a model's JSON files, or None if that file cannot be found."""
    source, revision_options = split_revision(name)
    path = transformers.utils.cached_file(
        source,
        file,
        **revision_options,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )
    return json.loads(Path(path).read_bytes()) if path else None

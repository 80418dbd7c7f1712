"""How a sentence encoder's authors turn its tokens into one vector, and the prompt that it expects before a text."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from capcritic.embedder.pretrained import located

# The names are sentence-transformers', which saves one flag for each, or the name itself.
_MODES = {"cls": "cls_token", "mean": "mean_tokens", "max": "max_tokens", "lasttoken": "lasttoken"}
_PROMPTS_FOR_SIMILARITY = ("sts", "sentence similarity", "similarity")
# The E5 models need a prompt, and most say so only on their cards. Between like texts, it is the query's.
_is_e5 = re.compile(r"(?i)(?:^|[/_-])e5-(?:small|base|large)(?!.*instruct)").search
_E5_PROMPT = "query: "


class Pooling(NamedTuple):
    mode: str = "mean"
    prompt: str = ""

    def pooled(self, states: Tensor, lengths: Tensor) -> Tensor:
        """Pools [tokens, size], with one sentence's tokens after another's, to [sentences, size]."""
        if self.mode in ("mean", "max"):
            return torch.segment_reduce(states, self.mode, lengths=lengths)
        ends = lengths.cumsum(0)
        return states[ends - lengths if self.mode == "cls" else ends - 1]


MEAN = Pooling()


def pooling_of(name: str) -> Pooling:
    """Reads the files that sentence-transformers saves. A model without them is mean-pooled."""
    return Pooling(_mode_of(name), _prompt_of(name))


def _mode_of(name: str) -> str:
    modules = _read_json(name, "modules.json") or []
    folder = next((module["path"] for module in modules if module["type"].endswith(".Pooling")), None)
    if folder is None:
        return "mean"
    if not re.fullmatch(r"\w+", folder):
        raise ValueError(f"its modules.json names the folder {folder!r:.80}")
    config = _read_json(name, f"{folder}/config.json") or {}
    flags = [key.removeprefix("pooling_mode_") for key in config if key.startswith("pooling_mode_") and config[key]]
    asked = flags or config.get("pooling_mode") or "mean"
    asked = [asked] if isinstance(asked, str) else asked
    for mode, flag in _MODES.items():
        if asked in ([mode], [flag]):
            return mode
    raise ValueError(f"it pools by {' and '.join(asked)}, which is not supported. Set own_pooling=false for the mean")


def _prompt_of(name: str) -> str:
    config = _read_json(name, "config_sentence_transformers.json") or {}
    prompts = {key.lower(): text for key, text in (config.get("prompts") or {}).items() if text}
    wanted = [str(config.get("default_prompt_name")).lower(), *_PROMPTS_FOR_SIMILARITY]
    if prompts.keys() & {"document", "passage"}:  # Then it never reads a text without a prompt.
        wanted.append("query")
    usual = _E5_PROMPT if _is_e5(name) else ""
    return next((prompts[key] for key in wanted if key in prompts), usual)


def _read_json(name: str, file: str) -> Any:
    source, place = located(name)
    path = transformers.utils.cached_file(
        source,
        file,
        **place,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )
    return json.loads(Path(path).read_bytes()) if path else None

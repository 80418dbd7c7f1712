"""Loading transformers models: quietly, repeatably, without their own code, and with errors that name the setting."""

import hashlib
import json
import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from capcritic.common.errors import SettingError

_UNUSED_WEIGHTS = ("pooler", "mask_token", "num_batches_tracked")


def located(name: str) -> tuple[str, dict[str, Any]]:
    """The name, and the options that transformers takes for it. `NAME@REVISION` is a hub's branch, tag or commit."""
    model, _, revision = name.partition("@")
    return (model, {"revision": revision}) if revision and not Path(name).exists() else (name, {})


def load_part(kind: Any, name: str, **options: Any) -> Any:
    """A configuration, tokenizer, processor or model."""
    source, place = located(name)
    return kind.from_pretrained(source, trust_remote_code=False, **place, **options)


def load_weights(model_class: Any, name: str, config: Any, **options: Any) -> Any:
    """From safetensors if it has them, and otherwise from `pytorch_model.bin`, of which only tensors are read."""
    options = {"dtype": torch.float32, **options, "weights_only": True, "output_loading_info": True}
    require_whole_model(name)
    try:
        model, report = load_part(model_class, name, config=config, **options)
    except pickle.UnpicklingError as error:  # torch's own message recommends the unsafe way.
        raise ValueError("its pytorch_model.bin holds more than tensors, and nothing else is unpickled") from error
    if missing := sorted(key for key in report["missing_keys"] if not any(part in key for part in _UNUSED_WEIGHTS)):
        raise ValueError(f"its weights lack {len(missing)} tensor(s), such as {missing[0]}")
    return model


def require_whole_model(name: str) -> None:
    """transformers would hand an adapter's configuration to peft, and that can name a module to import."""
    source, place = located(name)
    if transformers.utils.find_adapter_config_file(source, **place):
        raise ValueError("it is a peft adapter. For one that capcritic trained, see --from and `capcritic export`")


def fingerprint_of(model: Any, usage: str) -> str:
    """Made from the weights, not the name: a hub model can be revised, and a folder retrained or moved."""
    incidental = ("_name_or_path", "transformers_version", "architectures", "dtype")
    config = {key: value for key, value in model.config.to_dict().items() if key not in incidental}
    return weights_digest(model, usage + json.dumps(config, sort_keys=True, default=str))


def vocabulary_digest(tokenizer: Any) -> str:
    return hashlib.sha256(json.dumps(tokenizer.get_vocab(), sort_keys=True).encode()).hexdigest()


def weights_digest(model: torch.nn.Module, salt: str = "") -> str:
    digest = hashlib.sha256(salt.encode())
    for tensor in model.state_dict().values():
        digest.update((tensor.float() if tensor.is_floating_point() else tensor).cpu().contiguous().numpy())
    return digest.hexdigest()


@contextmanager
def loading(what: str, role: str) -> Iterator[None]:
    # For a hub model that has no safetensors, transformers would otherwise call a conversion service.
    os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"
    try:
        # Layers that the weights lack (often an unused pooler) are random. A fixed seed keeps the fingerprint stable.
        with quiet(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            yield
    except Exception as error:  # transformers reports a missing, damaged or unsuitable model through many types.
        raise SettingError(f"Cannot use {what} as {role}: {error}") from error


@contextmanager
def quiet() -> Iterator[None]:
    """Hide the bars for reading weights, and the report that a classifier's head went unused."""
    logging = transformers.logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    hook = logging.set_tqdm_hook(lambda make_bar, args, options: make_bar(*args, **options | {"disable": True}))
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)

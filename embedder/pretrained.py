"""Loading transformers models: quietly, repeatably, from safetensors only, and with an error that names the setting."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from capcritic.common.errors import SettingError

_UNUSED_WEIGHTS = ("pooler", "mask_token", "num_batches_tracked")
_WEIGHTS_FILE = "model.safetensors"
_NO_SAFETENSORS = (
    f"it has no {_WEIGHTS_FILE}. Pickled weights (pytorch_model.bin) can run code, so they are never opened. If you "
    "trust them, load the model in transformers and call save_pretrained."
)


def load_weights(model_class: Any, name: str, config: Any, **options: Any) -> Any:
    try:
        model, report = model_class.from_pretrained(
            name,
            config=config,
            use_safetensors=True,
            trust_remote_code=False,
            dtype=torch.float32,
            output_loading_info=True,
            **options,
        )
    except OSError as error:
        # transformers' own advice is to change an argument that the user never gave.
        if f"file named {_WEIGHTS_FILE}" in str(error):
            raise OSError(_NO_SAFETENSORS) from error
        raise
    if missing := sorted(key for key in report["missing_keys"] if not any(part in key for part in _UNUSED_WEIGHTS)):
        raise ValueError(f"its weights lack {len(missing)} tensor(s), such as {missing[0]}")
    return model


def fingerprint_of(model: Any, usage: str) -> str:
    """Made from the weights, not the name: a hub model can be revised, and a folder retrained or moved."""
    incidental = ("_name_or_path", "transformers_version", "architectures", "dtype")
    config = {key: value for key, value in model.config.to_dict().items() if key not in incidental}
    return weights_digest(model, usage + json.dumps(config, sort_keys=True, default=str))


def weights_digest(model: torch.nn.Module, salt: str = "") -> str:
    digest = hashlib.sha256(salt.encode())
    for tensor in model.state_dict().values():
        digest.update(tensor.cpu().contiguous().numpy())
    return digest.hexdigest()


@contextmanager
def loading(what: str, role: str) -> Iterator[None]:
    # Asked for safetensors that a hub model lacks, transformers would otherwise call a conversion service.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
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

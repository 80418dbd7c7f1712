"""Loads transformers models quietly, reproducibly and without remote code, and computes their fingerprints."""

import hashlib
import json
import os
import pickle
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import transformers

from capcritic.common.errors import SettingError, needs_extra

STORED_DIGEST_PREFIX = "tensors:"
"""The start of a `stored_weights_digest`, which tells it from a `weights_digest`."""

# A checkpoint may lack the tensors whose names contain one of these.
_OPTIONAL_WEIGHTS = ("pooler", "mask_token", "num_batches_tracked")
# The `chat` extra has these, which the processors of some families need.
# Each is listed under the words by which transformers reports it missing. Its older versions do not name torchvision.
_PACKAGE_BY_ERROR_WORDS = {
    "torchvision": "torchvision",
    "unrecognized image processor": "torchvision",
    "num2words": "num2words",
}
# These keys of a configuration say how it was saved, and do not affect the model's outputs.
_CONFIG_METADATA_KEYS = ("_name_or_path", "transformers_version", "architectures", "dtype")


def split_revision(name: str) -> tuple[str, dict[str, Any]]:
    """Splits `NAME@REVISION` into the model's name and the keyword arguments that select that revision on the hub.

    A revision is a branch, a tag or a commit. The path of an existing folder is never split.
    """
    model_name, _, revision = name.partition("@")
    if revision and not Path(name).exists():
        return model_name, {"revision": revision}
    return name, {}


def load_pretrained_component(pretrained_class: Any, name: str, **options: Any) -> Any:
    """Loads a configuration, tokenizer, processor or model with `from_pretrained`, never running remote code."""
    source, revision_options = split_revision(name)
    return pretrained_class.from_pretrained(source, trust_remote_code=False, **revision_options, **options)


def load_processor(name: str) -> Any:
    """Loads a vision-language model's processor. If that needs a missing package, the error has its install line."""
    try:
        return load_pretrained_component(transformers.AutoProcessor, name)
    except (ImportError, ValueError) as error:
        for words, package in _PACKAGE_BY_ERROR_WORDS.items():
            if words in str(error).lower():
                with needs_extra("chat"):
                    import_module(package)
        raise


def load_weights(model_class: Any, name: str, config: Any, **options: Any) -> Any:
    """Loads a model, in float32 by default. Raises `ValueError` if the checkpoint lacks weights that it needs.

    The weights come from safetensors files if the checkpoint has any. Otherwise they come from `pytorch_model.bin`, of
    which only tensors are unpickled.
    """
    options = {"dtype": torch.float32, **options, "weights_only": True, "output_loading_info": True}
    reject_peft_adapter(name)
    try:
        model, loading_info = load_pretrained_component(model_class, name, config=config, **options)
    except pickle.UnpicklingError as error:  # torch's own message recommends loading it unsafely.
        raise ValueError("its pytorch_model.bin holds more than tensors, and nothing else is unpickled") from error

    missing_keys = sorted(key for key in loading_info["missing_keys"] if not _is_optional_weight(key))
    if missing_keys:
        raise ValueError(f"its weights lack {len(missing_keys)} tensor(s), such as {missing_keys[0]}")
    return model


def _is_optional_weight(key: str) -> bool:
    return any(fragment in key for fragment in _OPTIONAL_WEIGHTS)


def reject_peft_adapter(name: str) -> None:
    """Raises `ValueError` if `name` is a peft adapter.

    transformers would pass the adapter's configuration to peft, and that configuration can name a module to import.
    """
    source, revision_options = split_revision(name)
    if transformers.utils.find_adapter_config_file(source, **revision_options):
        raise ValueError("it is a peft adapter. For one that capcritic trained, see --from and `capcritic export`")


def model_fingerprint(model: Any, usage: str) -> str:
    """Returns a hash of a model's weights, its configuration, and `usage`, which describes how it is used.

    The model's name plays no part, because a model on the hub can be revised, and a folder can be retrained or moved.
    """
    config = {key: value for key, value in model.config.to_dict().items() if key not in _CONFIG_METADATA_KEYS}
    config_json = json.dumps(config, sort_keys=True, default=str)
    return weights_digest(model, salt=usage + config_json)


def vocabulary_digest(tokenizer: Any) -> str:
    """Returns the SHA-256 of a tokenizer's vocabulary."""
    vocabulary_json = json.dumps(tokenizer.get_vocab(), sort_keys=True)
    return hashlib.sha256(vocabulary_json.encode()).hexdigest()


def weights_digest(model: torch.nn.Module, salt: str = "") -> str:
    """Returns the SHA-256 of `salt` and the model's state dict, with floating-point tensors converted to float32."""
    digest = hashlib.sha256(salt.encode())
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor = tensor.float()
        digest.update(tensor.cpu().contiguous().numpy())
    return digest.hexdigest()


def stored_weights_digest(model: torch.nn.Module) -> str:
    """Returns a digest of the model's tensors in the number formats that they have now.

    It is much faster than `weights_digest` for a large model, since it converts nothing and uses several threads.
    """

    def hash_tensor(tensor: torch.Tensor) -> bytes:
        return hashlib.sha256(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data).digest()

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        tensor_digests = b"".join(pool.map(hash_tensor, model.state_dict().values()))
    return STORED_DIGEST_PREFIX + hashlib.sha256(tensor_digests).hexdigest()


@contextmanager
def loading_model(what: str, role: str) -> Iterator[None]:
    """Makes the loading of a model quiet and reproducible, and turns any failure into a `SettingError`.

    The error reads "Cannot use `what` as `role`", followed by the cause.
    """
    # For a hub model that has no safetensors, transformers would otherwise call a conversion service.
    os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"
    try:
        with silence_transformers(), torch.random.fork_rng(devices=[]):
            # Layers that the checkpoint lacks (often an unused pooler) are initialized at random. A fixed seed keeps
            # the fingerprint stable.
            torch.default_generator.manual_seed(0)
            yield
    except Exception as error:  # transformers raises many types for a missing, damaged or unsuitable model.
        raise SettingError(f"Cannot use {what} as {role}: {error}") from error


@contextmanager
def silence_transformers() -> Iterator[None]:
    """Hides transformers' progress bars and warnings, such as its report that a classifier's head is unused."""
    logging = transformers.logging
    previous_verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    previous_hook = logging.set_tqdm_hook(_make_hidden_progress_bar)
    try:
        yield
    finally:
        logging.set_verbosity(previous_verbosity)
        logging.set_tqdm_hook(previous_hook)


def _make_hidden_progress_bar(make_bar: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    hidden_options = options | {"disable": True}
    return make_bar(*args, **hidden_options)

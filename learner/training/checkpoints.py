"""Checkpoints: a stage's whole state as one safetensors file, which is written atomically."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
from pydantic import BaseModel
from safetensors import SafetensorError, safe_open
from torch import Tensor

from capcritic.common.console import say
from capcritic.common.errors import DamagedError, StorageError
from capcritic.common.files import parse_record, reporting_write_errors, write_atomically

_STEP_DIGITS = 9


class Progress(BaseModel):
    """The counters of a stage. They are stored as JSON in a checkpoint's metadata."""

    format_version: int = 4
    step: int = 0
    """The number of updates that have been made."""
    best_step: int = 0
    """The step at which the best model was validated."""
    best_cider: float | None = None
    """The validation CIDEr of the best model."""
    best_score: float | None = None
    """The weighted validation score that chose the best model. Earlier versions chose by CIDEr, and have none."""
    validations_since_best: int = 0
    owes_validation: bool = False
    """Whether this step's validation could not get its rewards, and must be repeated when the stage resumes."""
    digest: str | None = None
    """The SHA-256 of the other fields and of every tensor. Earlier versions have none."""


@dataclass(frozen=True)
class Checkpoint:
    """All that is needed to resume a stage."""

    progress: Progress
    weights: dict[str, Tensor]
    best_weights: dict[str, Tensor]
    optimizer: dict[int, dict[str, Tensor]]
    """The optimizer's state for each parameter, by the parameter's index."""


class CheckpointStore:
    """The checkpoint files of one stage, of which the newest `keep` are kept."""

    def __init__(self, folder: Path, stage: str, keep: int) -> None:
        self._folder = folder
        self._stage = stage
        self._keep = keep

    def paths(self) -> list[Path]:
        """Returns the paths of the stage's checkpoints, oldest first."""
        any_step = "[0-9]" * _STEP_DIGITS
        return sorted(self._folder.glob(f"{self._stage}-{any_step}.safetensors"))

    def save(self, checkpoint: Checkpoint) -> None:
        """Writes the checkpoint, and then deletes those that are too old to keep."""
        tensors = _flatten_tensors(checkpoint)
        digest = _compute_digest(checkpoint.progress.model_dump_json(), tensors)
        progress = checkpoint.progress.model_copy(update={"digest": digest})
        content = safetensors.torch.save(tensors, metadata={"progress": progress.model_dump_json()})

        write_atomically(self._folder / f"{self._stage}-{progress.step:0{_STEP_DIGITS}d}.safetensors", content)
        self.prune(self._keep)

    def prune(self, keep: int) -> None:
        """Deletes all but the newest `keep` checkpoints, and any drafts left by a process that was killed mid-write."""
        with reporting_write_errors(self._folder):
            old_checkpoints = self.paths()[:-keep]
            drafts = list(self._folder.glob(".*.draft"))
            for path in old_checkpoints + drafts:
                path.unlink()

    def set_aside_damaged(self) -> None:
        """Renames the damaged checkpoints that are newer than the newest intact one, so that they are not loaded.

        Raises `StorageError`, and renames nothing, if every checkpoint is damaged.
        """
        paths = self.paths()
        damaged: dict[Path, DamagedError] = {}
        for path in reversed(paths):
            try:
                _load(path)
                break
            except DamagedError as error:
                damaged[path] = error

        if damaged and len(damaged) == len(paths):
            causes = "\n".join(str(cause) for cause in damaged.values())
            raise StorageError(
                f"{causes}\nNo earlier checkpoint is whole. "
                f"Delete the damaged files to train {self._stage.upper()} again."
            )
        for path, cause in damaged.items():
            with reporting_write_errors(path):
                path.rename(path.with_suffix(".damaged"))
            say(f"Warning: {cause} It is set aside, and the run goes on from the checkpoint before.")

    def load_newest(self) -> Checkpoint | None:
        """Returns the newest checkpoint, or None if the stage has none."""
        paths = self.paths()
        return _load(paths[-1]) if paths else None


def _flatten_tensors(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Returns all of a checkpoint's tensors on the CPU, under keys of the form "GROUP/NAME"."""
    groups = {"weights": checkpoint.weights, "best": checkpoint.best_weights}
    for index, state in checkpoint.optimizer.items():
        groups[f"optimizer{index}"] = state

    tensors = {}
    for group, members in groups.items():
        for name, tensor in members.items():
            tensors[f"{group}/{name}"] = tensor
    return storable_tensors(tensors)


def storable_tensors(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns the tensors as safetensors needs them: on the CPU, contiguous, and with tied weights copied apart."""
    storable = {}
    addresses = set()
    for name, tensor in tensors.items():
        stored = tensor.cpu().contiguous()
        address = stored.untyped_storage().data_ptr()
        storable[name] = stored.clone() if address in addresses else stored
        addresses.add(address)
    return storable


def _load(path: Path) -> Checkpoint:
    """Reads a checkpoint. Raises `DamagedError` if it cannot be parsed, or does not match its digest."""
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            progress_json = metadata.get("progress", "")
            progress = parse_record(Progress, progress_json, path)
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118 (not a mapping)
    except SafetensorError as error:
        raise DamagedError(f"{path} is damaged ({error}).") from error
    except OSError as error:
        raise StorageError(f"Cannot read {path}: {error.strerror or error}.") from error
    if progress.digest is not None and progress.digest != _compute_digest(progress_json, tensors):
        raise DamagedError(f"{path} is damaged: its content is not what was written.")

    groups: dict[str, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        group, _, name = key.partition("/")
        groups.setdefault(group, {})[name] = tensor
    weights = groups.pop("weights", {})
    best_weights = groups.pop("best", {})
    optimizer = {int(group.removeprefix("optimizer")): state for group, state in groups.items()}
    return Checkpoint(progress, weights, best_weights, optimizer)


def _compute_digest(progress_json: str, tensors: Mapping[str, Tensor]) -> str:
    """Hashes the fields as they are stored, so that the digest holds even if a later version parses them otherwise."""
    fields = json.loads(progress_json) | {"digest": None}
    digest = hashlib.sha256(json.dumps(fields, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.detach().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()

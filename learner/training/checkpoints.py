"""A stage's whole state as one safetensors file, written atomically."""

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
from capcritic.common.files import parse_record, write_atomically, writing


class Progress(BaseModel):
    format_version: int = 4
    step: int = 0
    best_step: int = 0
    best_cider: float | None = None
    """That of the best model."""
    best_score: float | None = None
    """What made it the best. Earlier versions chose by CIDEr, and have none."""
    validations_since_best: int = 0
    owes_validation: bool = False
    """This step's validation could not get its rewards."""
    digest: str | None = None
    """The SHA-256 of the other fields and of every tensor. Earlier versions have none."""


@dataclass(frozen=True)
class Checkpoint:
    progress: Progress
    weights: dict[str, Tensor]
    best_weights: dict[str, Tensor]
    optimizer: dict[int, dict[str, Tensor]]


class Checkpoints:
    """The newest few checkpoints of one stage."""

    def __init__(self, folder: Path, stage: str, keep: int) -> None:
        self._folder, self._stage, self._keep = folder, stage, keep

    def paths(self) -> list[Path]:
        """Oldest first."""
        return sorted(self._folder.glob(f"{self._stage}-{'[0-9]' * 9}.safetensors"))

    def save(self, checkpoint: Checkpoint) -> None:
        groups = {"weights": checkpoint.weights, "best": checkpoint.best_weights}
        groups |= {f"optimizer{index}": state for index, state in checkpoint.optimizer.items()}
        tensors = {
            f"{group}/{name}": tensor.cpu().contiguous()
            for group, members in groups.items()
            for name, tensor in members.items()
        }
        # safetensors refuses two names for one tensor, which is what a tied embedding has.
        last_names = {tensor.data_ptr(): name for name, tensor in tensors.items()}
        tensors |= {name: each.clone() for name, each in tensors.items() if last_names[each.data_ptr()] != name}
        digest = _digest_of(checkpoint.progress.model_dump_json(), tensors)
        progress = checkpoint.progress.model_copy(update={"digest": digest})
        content = safetensors.torch.save(tensors, {"progress": progress.model_dump_json()})
        write_atomically(self._folder / f"{self._stage}-{checkpoint.progress.step:09d}.safetensors", content)
        self.prune(self._keep)

    def prune(self, keep: int) -> None:
        with writing(self._folder):
            # Drafts are what a kill in the middle of a write leaves.
            for path in [*self.paths()[:-keep], *self._folder.glob(".*.draft")]:
                path.unlink()

    def set_aside_damaged(self) -> None:
        """Renames the damaged ones that are newer than the newest whole one. With no whole one, it is an error."""
        damaged: dict[Path, DamagedError] = {}
        for path in reversed(self.paths()):
            try:
                _load(path)
                break
            except DamagedError as error:
                damaged[path] = error
        if damaged and len(damaged) == len(self.paths()):
            causes = "\n".join(map(str, damaged.values()))
            raise StorageError(
                f"{causes}\nNo earlier checkpoint is whole. Delete the damaged to train {self._stage.upper()} again."
            )
        for path, cause in damaged.items():
            with writing(path):
                path.rename(path.with_suffix(".damaged"))
            say(f"Warning: {cause} It is set aside, and the run goes on from the checkpoint before.")

    def load_newest(self) -> Checkpoint | None:
        paths = self.paths()
        return _load(paths[-1]) if paths else None


def _load(path: Path) -> Checkpoint:
    try:
        with safe_open(path, "pt") as file:
            progress_json = (file.metadata() or {}).get("progress", "")
            progress = parse_record(Progress, progress_json, path)
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118 (not a mapping)
    except SafetensorError as error:
        raise DamagedError(f"{path} is damaged ({error}).") from error
    except OSError as error:
        raise StorageError(f"Cannot read {path}: {error.strerror or error}.") from error
    if progress.digest not in (None, _digest_of(progress_json, tensors)):
        raise DamagedError(f"{path} is damaged: its content is not what was written.")

    groups: dict[str, dict[str, Tensor]] = {"weights": {}, "best": {}}
    for key, tensor in tensors.items():
        group, _, name = key.partition("/")
        groups.setdefault(group, {})[name] = tensor
    weights = groups.pop("weights")
    best_weights = groups.pop("best")
    optimizer = {int(group.removeprefix("optimizer")): state for group, state in groups.items()}
    return Checkpoint(progress, weights, best_weights, optimizer)


def _digest_of(progress_json: str, tensors: Mapping[str, Tensor]) -> str:
    """Hashes the fields as they are stored, so the digest holds even if a later version reads them otherwise."""
    fields = json.loads(progress_json) | {"digest": None}
    digest = hashlib.sha256(json.dumps(fields, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.detach().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()

"""A stage's whole state as one safetensors file, written atomically."""

from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
from pydantic import BaseModel
from safetensors import SafetensorError, safe_open
from torch import Tensor

from capcritic.common.errors import StorageError
from capcritic.common.files import parse_record, write_atomically, writing


class Progress(BaseModel):
    format_version: int = 3
    step: int = 0
    best_step: int = 0
    best_cider: float | None = None
    """That of the best model."""
    best_score: float | None = None
    """What made it the best. Earlier versions chose by CIDEr, and have none."""
    validations_since_best: int = 0
    owes_validation: bool = False
    """This step's validation could not get its rewards."""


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
            f"{group}/{name}": tensor.contiguous() for group, each in groups.items() for name, tensor in each.items()
        }
        # safetensors refuses two names for one tensor, which is what a tied embedding has.
        last_names = {tensor.data_ptr(): name for name, tensor in tensors.items()}
        tensors |= {name: each.clone() for name, each in tensors.items() if last_names[each.data_ptr()] != name}
        content = safetensors.torch.save(tensors, {"progress": checkpoint.progress.model_dump_json()})
        write_atomically(self._folder / f"{self._stage}-{checkpoint.progress.step:09d}.safetensors", content)
        self.prune(self._keep)

    def prune(self, keep: int) -> None:
        with writing(self._folder):
            # Drafts are what a kill in the middle of a write leaves.
            for path in [*self.paths()[:-keep], *self._folder.glob(".*.draft")]:
                path.unlink()

    def load_newest(self) -> Checkpoint | None:
        if not (paths := self.paths()):
            return None
        groups: dict[str, dict[str, Tensor]] = {"weights": {}, "best": {}}
        try:
            with safe_open(paths[-1], "pt") as file:
                progress = parse_record(Progress, (file.metadata() or {}).get("progress", ""), paths[-1])
                for key in file.keys():  # noqa: SIM118 (not a mapping)
                    group, _, name = key.partition("/")
                    groups.setdefault(group, {})[name] = file.get_tensor(key).clone()
        except (SafetensorError, OSError) as error:
            raise StorageError(f"{paths[-1]} is damaged ({error}). Delete it to go on from the one before.") from error
        weights, best = groups.pop("weights"), groups.pop("best")
        optimizer = {int(group.removeprefix("optimizer")): state for group, state in groups.items()}
        return Checkpoint(progress, weights, best, optimizer)

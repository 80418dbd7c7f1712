"""A model folder: the captioner, its vocabulary and its image encoder, as safetensors and JSON."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
from pydantic import BaseModel
from safetensors import SafetensorError

from capcritic.common.errors import StorageError
from capcritic.common.files import read_record, replacing_folder, write_json
from capcritic.common.tokenizer import TRAINING_TOKENIZER
from capcritic.embedder.backbone import EncoderDescription, ImageEncoder
from capcritic.learner.captioner import Captioner
from capcritic.learner.settings import DecodingSettings, ModelSettings
from capcritic.learner.vocabulary import Vocabulary

MODELS_FOLDER = "models"
_CARD, _WEIGHTS, _ENCODER = "model.json", "captioner.safetensors", "encoder"


class ModelCard(BaseModel):
    format_version: int = 1
    stage: str
    val_cider: float | None = None
    model: ModelSettings
    decoding: DecodingSettings
    encoder: EncoderDescription
    recipe: dict[str, Any]
    """How it was trained. Captioning does not need it; `--from` starts from it."""
    tokenizer: str = TRAINING_TOKENIZER
    words: list[str]


@dataclass
class SavedModel:
    card: ModelCard
    captioner: Captioner
    encoder: ImageEncoder

    def save(self, folder: Path) -> None:
        with replacing_folder(folder) as draft:
            (draft / _WEIGHTS).write_bytes(safetensors.torch.save(self.captioner.state_dict()))
            try:
                self.encoder.save(draft / _ENCODER)
            except SafetensorError as error:  # How its writer reports a full disk.
                raise OSError(str(error)) from error
            write_json(draft / _CARD, self.card.model_dump(mode="json"))

    @classmethod
    def load(cls, folder: Path) -> Self:
        card = read_card(folder)
        encoder = ImageEncoder.load(folder / _ENCODER, card.encoder)
        with torch.random.fork_rng(devices=[]):  # Loading leaves the caller's random numbers alone.
            captioner = card.model.build(Vocabulary(card.words), encoder.feature_shape[-1])
        try:
            captioner.load_state_dict(safetensors.torch.load_file(folder / _WEIGHTS))
        except (OSError, SafetensorError, RuntimeError) as error:
            raise StorageError(f"Cannot load {folder / _WEIGHTS}: {error}") from error
        return cls(card, captioner, encoder)

    def to(self, device: torch.device) -> Self:
        self.captioner.to(device)
        self.encoder.to(device)
        return self


def read_card(folder: Path) -> ModelCard:
    return read_record(ModelCard, folder / _CARD)


def find_model(path: Path) -> Path:
    """`path` itself if it is a model folder; for a run, its model with the highest validation CIDEr."""
    if (path / _CARD).is_file():
        return path
    folders = [card.parent for card in sorted(path.glob(f"{MODELS_FOLDER}/[!.]*/{_CARD}"))]
    if not folders:
        reason = "holds no model (a run has one after its first validation)" if path.exists() else "does not exist"
        raise StorageError(f"{path} {reason}. Give a run folder, or a model folder with a {_CARD}.")
    return max(folders, key=lambda folder: read_card(folder).val_cider or 0)

"""A model folder: the captioner, its vocabulary, its image encoder and its detector, as safetensors and JSON."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, cast

import safetensors.torch
import torch
from pydantic import BaseModel, Field
from safetensors import SafetensorError

from capcritic.common.errors import StorageError
from capcritic.common.files import read_record, replacing_folder, write_json
from capcritic.embedder.images.backbone import EncoderDescription, ImageEncoder
from capcritic.embedder.images.detector import Detector
from capcritic.learner.policies.captioner import Captioner, Source
from capcritic.learner.policies.pretrained.storage import ImageTower, load_halves, save_whole
from capcritic.learner.policies.pretrained.text_half import PretrainedCaptioner
from capcritic.learner.policies.vocabulary import Vocabulary
from capcritic.learner.settings import DecodingSettings, ModelSettings

MODELS_FOLDER = "models"
_CARD, _WEIGHTS = "model.json", "captioner.safetensors"
_ENCODER_FOLDERS: dict[Source, str] = {"image": "encoder", "objects": "detector"}


class ModelCard(BaseModel):
    format_version: int = 5
    stage: str
    val_cider: float | None = None
    val_gain: float | None = None
    """For an RL model that was chosen by its reward: by how much that is above the starting model's."""
    model: ModelSettings
    decoding: DecodingSettings
    encoder: EncoderDescription | None
    feature_size: int | None = None
    """Of the precomputed features that a model without an encoder takes."""
    detector: EncoderDescription | None = None
    object_size: int | None = None
    """The same two for the object stream."""
    recipe: dict[str, Any]
    """How it was trained. Captioning does not need it; `--from` starts from it."""
    words: list[str]
    """Empty for a pretrained model. Its files, encoder and tokenizer included, are as transformers saves them."""
    trigrams: list[int] = Field(default_factory=list)
    """For `decoding.unseen_cost`."""

    @property
    def precomputed(self) -> dict[Source, int]:
        """The size of each kind of features that the model must be given, since it cannot compute them."""
        sizes: dict[Source, int | None] = {"image": self.feature_size, "objects": self.object_size}
        return {source: size for source, size in sizes.items() if size}


@dataclass
class SavedModel:
    card: ModelCard
    captioner: Captioner
    encoders: dict[Source, ImageEncoder]

    def save(self, folder: Path) -> None:
        with replacing_folder(folder) as draft:
            try:
                self._save_weights(draft)
            except SafetensorError as error:  # How its writer reports a full disk.
                raise OSError(str(error)) from error
            write_json(draft / _CARD, self.card.model_dump(mode="json"))

    def _save_weights(self, folder: Path) -> None:
        if isinstance(self.captioner, PretrainedCaptioner):
            save_whole(self.captioner, cast(ImageTower, self.encoders["image"]), self.card.decoding, folder)
            return
        (folder / _WEIGHTS).write_bytes(safetensors.torch.save(self.captioner.state_dict()))
        for source, encoder in self.encoders.items():
            encoder.save(folder / _ENCODER_FOLDERS[source])

    @classmethod
    def pretrained(cls, card: ModelCard, name: str) -> Self:
        captioner, tower = load_halves(name, card.model)
        return cls(card, captioner, {"image": tower})

    @classmethod
    def untrained(cls, card: ModelCard, encoders: dict[Source, ImageEncoder]) -> Self:
        known = card.precomputed | {source: encoder.feature_shape[-1] for source, encoder in encoders.items()}
        if set(known) != set(card.model.sources):
            raise StorageError(f"A {_CARD} needs an encoder or a size for each stream of its model.")
        sizes = {source: known[source] for source in card.model.sources}
        return cls(card, card.model.build(Vocabulary(card.words, card.model.tokenizer, card.trigrams), sizes), encoders)

    @classmethod
    def load(cls, folder: Path) -> Self:
        card = read_card(folder)
        if card.model.pretrained:
            return cls.pretrained(card, str(folder.resolve()))
        encoders: dict[Source, ImageEncoder] = {}
        if card.encoder:
            encoders["image"] = ImageEncoder.load(folder / _ENCODER_FOLDERS["image"], card.encoder)
        if card.detector:
            encoders["objects"] = Detector.load(folder / _ENCODER_FOLDERS["objects"], card.detector)
        with torch.random.fork_rng(devices=[]):  # Loading leaves the caller's random numbers alone.
            model = cls.untrained(card, encoders)
        try:
            model.captioner.load_state_dict(safetensors.torch.load_file(folder / _WEIGHTS))
        except (OSError, SafetensorError, RuntimeError) as error:
            raise StorageError(f"Cannot load {folder / _WEIGHTS}: {error}") from error
        return model

    def to(self, device: torch.device) -> Self:
        self.captioner.to(device)
        for encoder in self.encoders.values():
            encoder.to(device)
        return self


def read_card(folder: Path) -> ModelCard:
    return read_record(ModelCard, folder / _CARD)


def find_model(path: Path) -> Path:
    """`path` itself if it is a model folder; for a run, the best of its models on the validation split."""
    if (path / _CARD).is_file():
        return path
    folders = [card.parent for card in sorted(path.glob(f"{MODELS_FOLDER}/[!.]*/{_CARD}"))]
    if not folders:
        reason = "holds no model (a run has one after its first validation)" if path.exists() else "does not exist"
        raise StorageError(f"{path} {reason}. Give a run folder, or a model folder with a {_CARD}.")
    cards = {folder: read_card(folder) for folder in folders}
    by_reward = any(card.val_gain is not None for card in cards.values())
    return max(folders, key=lambda folder: (cards[folder].val_gain if by_reward else cards[folder].val_cider) or 0)

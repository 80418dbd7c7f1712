"""A user's reward, as they would write it: with settings, a state, a model and the photo, and only public names."""

import hashlib
import json
import os
from pathlib import Path

import numpy as np

import capcritic


class Palette(capcritic.Model):
    """For a photo, the share of its pixels that have each colour of a file."""

    file: str

    def load(self, device):
        return json.loads(Path(self.file).read_text())

    def fingerprint(self, loaded):
        return hashlib.sha256(json.dumps(loaded).encode()).hexdigest()

    def encode(self, loaded, photos):
        with Path(f"{self.file}.calls").open("a") as calls:
            print(os.getpid(), len(photos), file=calls)
        return [[(np.asarray(photo) == rgb).all(axis=2).mean() for rgb in loaded.values()] for photo in photos]


class TrueColours(capcritic.Reward):
    """Pays for each colour that a caption names and its photo shows, and charges for one that it does not show."""

    class Settings(capcritic.Settings):
        palette: str
        cost: float = 1

    needs = ("photo",)

    @property
    def models(self):
        return [Palette(file=self.settings.palette)]

    def prepare(self, data, models):
        return list(json.loads(Path(self.settings.palette).read_text()))

    def score(self, batch, names):
        shown = batch.models.encode(self.models[0], batch.photos) > 0.01
        named = np.array([[name in text.split() for name in names] for text in batch.tokenized])
        return (named * np.where(shown, 1, -self.settings.cost)).sum(axis=1)

"""capcritic's public Python interface. Names that are not exported here may change in any release."""

from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from capcritic.common.errors import CapcriticError, needs_extra

if TYPE_CHECKING:
    from capcritic.learner.inference import PhotoCaptioner

__all__ = ["CapcriticError", "__version__", "load_captioner"]
__version__ = version("capcritic")


def load_captioner(path: str | PathLike[str], *, device: str = "auto") -> "PhotoCaptioner":
    """Load a model folder, or the best model of a run folder, to caption photos with."""
    with needs_extra("train"):
        from capcritic.learner.devices import choose_device
        from capcritic.learner.inference import PhotoCaptioner
        from capcritic.learner.saved_model import SavedModel, find_model

    return PhotoCaptioner(SavedModel.load(find_model(Path(path))), choose_device(device))

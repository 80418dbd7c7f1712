"""Imports the tests' builders of tiny models from `tests/support`, which is not a package."""

import sys
from importlib import import_module
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[2] / "tests" / "support"))

tiny_chat = import_module("tiny_chat")
tiny_judges = import_module("tiny_judges")
tiny_pretrained = import_module("tiny_pretrained")
tiny_text = import_module("tiny_text")

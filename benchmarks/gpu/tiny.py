"""The tests' builders of tiny models, which are not in a package."""

import sys
from importlib import import_module
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[2] / "tests" / "support"))
tiny_chat, tiny_judges, tiny_pretrained, tiny_text = (
    import_module(f"tiny_{name}") for name in ("chat", "judges", "pretrained", "text")
)

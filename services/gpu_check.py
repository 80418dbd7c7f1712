"""Runs the GPU check from a source checkout, with only torch installed.

Usage: python3 services/gpu_check.py [DEVICE]
"""

import sys
from pathlib import Path
from types import ModuleType


def main() -> int:
    """Checks the device that the command line names, and returns the exit status."""
    _make_checkout_importable()
    from capcritic.common.errors import CapcriticError
    from capcritic.learner.device_check import check_device

    device = sys.argv[1] if len(sys.argv) > 1 else "cuda"
    try:
        passed = check_device(device)
    except CapcriticError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    return 0 if passed else 1


def _make_checkout_importable() -> None:
    """Registers a `capcritic` package whose subpackages are the checkout's top-level folders, as installing would."""
    package = ModuleType("capcritic")
    package.__path__ = [str(Path(__file__).resolve().parent.parent)]
    sys.modules["capcritic"] = package


if __name__ == "__main__":
    sys.exit(main())

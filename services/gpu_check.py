"""`python3 services/gpu_check.py [DEVICE]`: the GPU check from a source folder, with only torch installed."""

import sys
from pathlib import Path
from types import ModuleType


def main() -> int:
    # Stands in for the install: the source folder's own folders become capcritic's packages.
    package = sys.modules["capcritic"] = ModuleType("capcritic")
    package.__path__ = [str(Path(__file__).resolve().parent.parent)]

    from capcritic.common.errors import CapcriticError
    from capcritic.learner.device_check import check_device

    try:
        return 0 if check_device(sys.argv[1] if len(sys.argv) > 1 else "cuda") else 1
    except CapcriticError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())

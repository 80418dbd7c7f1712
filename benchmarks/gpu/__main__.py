"""Usage: python3 -m benchmarks.gpu [DEVICE], from a source folder. Only torch must be installed."""

import sys
from collections.abc import Iterator
from importlib import import_module

import torch

from benchmarks.gpu.steps import step_findings
from capcritic.common.errors import CapcriticError
from capcritic.embedder.devices import choose_device
from capcritic.learner.device_check import Finding, check_captioners, report

_WITH_MORE_PACKAGES = [
    ("models", ["pretrained_findings", "server_findings"], "the pretrained captioners and the model server"),
    ("chat", ["chat_findings"], "the chat models"),
]


def findings(device: torch.device, left_out: list[str]) -> Iterator[Finding]:
    yield from check_captioners(device)
    for module, checks, title in _WITH_MORE_PACKAGES:
        try:
            found = import_module(f"benchmarks.gpu.{module}")
        except ModuleNotFoundError as error:
            left_out.append(f"{title}, which need {error.name}")
        else:
            for check in checks:
                yield from getattr(found, check)(device)
    yield from step_findings(device)  # Last, since a graph's capture that fails can leave the GPU unusable.


def main() -> int:
    try:
        device, left_out = choose_device(sys.argv[1] if sys.argv[1:] else "cuda"), list[str]()
    except CapcriticError as error:
        sys.exit(f"Error: {error}")
    print(f"{torch.cuda.get_device_name(device) if device.type == 'cuda' else 'CPU'}, torch {torch.__version__}")
    passed = report(findings(device, left_out))
    for each in left_out:
        print(f"Not run: {each}.")
    if device.type == "cpu":
        print("This was a small rehearsal on the CPU. It checked nothing about a GPU.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())

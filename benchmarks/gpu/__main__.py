"""Checks that the models give correct results on a GPU, and times them there.

Results are compared with float32 on the CPU, and the RL step's time with that of a textbook SCST step. All models have
random weights, so nothing is downloaded. Only torch must be installed. Checks that need a missing package are skipped,
and are listed at the end.

Usage, from the repository's root: `make gpu-bench`, or `python3 -m benchmarks.gpu [DEVICE]`. DEVICE is `cuda` by
default. On `cpu`, the benchmark runs at small sizes, which only shows that its code works.
"""

import sys
from collections.abc import Iterator

import torch

from benchmarks.gpu.steps import step_findings
from capcritic.common.errors import CapcriticError
from capcritic.embedder.devices import choose_device
from capcritic.learner.device_check import Finding, check_captioners, report


def run_checks(device: torch.device, skipped: list[str]) -> Iterator[Finding]:
    """Yields the findings of every check that can run, and appends a description of the others to `skipped`."""
    yield from check_captioners(device)

    try:
        from benchmarks.gpu.models import pretrained_findings, server_findings
    except ModuleNotFoundError as error:
        skipped.append(f"the pretrained captioners and the model server, which need {error.name}")
    else:
        yield from pretrained_findings(device)
        yield from server_findings(device)

    try:
        from benchmarks.gpu.chat import chat_findings
        from benchmarks.gpu.long_captions import long_caption_findings
    except ModuleNotFoundError as error:
        skipped.append(f"the chat models, which need {error.name}")
    else:
        yield from chat_findings(device)
        yield from long_caption_findings(device)

    # These checks come last, because a failed CUDA graph capture can leave the GPU unusable.
    yield from step_findings(device)


def main() -> int:
    """Runs the benchmark, and returns an exit status of 0 if every check passed."""
    try:
        device = choose_device(sys.argv[1] if len(sys.argv) > 1 else "cuda")
    except CapcriticError as error:
        sys.exit(f"Error: {error}")
    device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    print(f"{device_name}, torch {torch.__version__}")

    skipped: list[str] = []
    passed = report(run_checks(device, skipped))

    for description in skipped:
        print(f"Not run: {description}.")
    if device.type == "cpu":
        print("This was a small rehearsal on the CPU. It checked nothing about a GPU.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())

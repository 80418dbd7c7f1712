"""Prints a table of how long each feature takes through each interface, and how that compares with its peer.

Each contestant runs in a new process. The cold time runs from there to the first result, so it includes imports,
models, references and starting a server. The warm time is the mean of the later calls, which have new captions.

Usage: python -m benchmarks.interfaces DATA [FEATURE...], where DATA has the folders `judgments` and `coco-mini`, and
each FEATURE is a part of a feature's name.
"""

import sys
import tempfile
from pathlib import Path

import capcritic
from benchmarks.interfaces.contestant import Contestant
from benchmarks.interfaces.features import FEATURES, Feature
from benchmarks.interfaces.inputs import Inputs, InputWriter
from benchmarks.interfaces.timing import Times, time_in_new_process


def print_rows(feature: Feature, size_name: str, inputs: Inputs) -> None:
    """Times a feature's interfaces and their peers on one input, and prints a row for each interface."""
    times_by_peer: dict[Contestant, Times] = {}
    for interface, (contestant, peer) in feature.interfaces.items():
        if peer not in times_by_peer:
            times_by_peer[peer] = time_in_new_process(peer, feature, inputs)
        peer_times = times_by_peer[peer]
        our_times = time_in_new_process(contestant, feature, inputs)

        cold = f"{our_times.cold:.1f} | {peer_times.cold / our_times.cold:.1f}"
        warm = f"{1000 * our_times.warm:,.1f} | {peer_times.warm / our_times.warm:,.1f}"
        print(f"| {feature.name} | {interface} | {size_name} | {cold} | {warm} |", flush=True)


def fill_caches() -> None:
    """Compiles the kernels and indexes METEOR's paraphrases. Only the commands are timed without those."""
    scorer = capcritic.Scorer({1: ["a dog"], 2: ["a cat"]}, ["cider", "bleu_4", "rouge_l", "chrf", "meteor"])
    scorer.score(["a dog"], image_ids=[1])


def main() -> None:
    data, *wanted_names = sys.argv[1:]
    fill_caches()
    print("| feature | interface | input | cold, s | cold speed-up | warm, ms | warm speed-up |")
    print("|---|---|---|---|---|---|---|")
    for feature in FEATURES:
        if wanted_names and not any(name in feature.name for name in wanted_names):
            continue
        for size in feature.sizes:
            with tempfile.TemporaryDirectory() as folder:
                inputs = InputWriter(Path(data)).write(size, Path(folder) / "inputs")
                print_rows(feature, size.name, inputs)


if __name__ == "__main__":
    main()

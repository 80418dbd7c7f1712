"""Writes an archive of what a release stores, with tiny random models. Usage: make.py COMMIT ARCHIVE.tar.xz

It needs the commit in git, and `tests/support` and `benchmarks` on PYTHONPATH.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import httpx
from captions import COMPILED, REFERENCES, items
from runs import CAPCRITIC, released, start, wait_for_step
from servers import Service
from tiny import save_backbone
from tiny_text import save_text_encoder

from capcritic.services.train.sample import write_sample

SETTINGS = "encoder.model=backbone model.hidden_size=12 model.embedding_size=8 model.min_word_count=1 xe.epochs=6"
SETTINGS += " xe.batch_size=16 xe.lr=0.03 rl.steps=40 rl.batch_size=4 rl.log_every=1 rl.bad_endings=['cross']"
SETTINGS += " hinge.encoder=bert hinge.bank=9 hinge.variant=similarity checkpoint.keep=1"
TRAIN = ["train", "scenes/captions.jsonl", "--cache=cache", "--rewards=inline", "--device=cpu"]
TRAIN += ["--reward=hinge", "--reward=ending_penalty=0.1", *(f"--set={each}" for each in SETTINGS.split())]
SERVE = ["--rewards=hinge", "--set=hinge.encoder=../bert", "--embedding-cache-mib=1"]


def store_sets():
    """Gives requests on them, each with its answer."""
    references = dict(list(REFERENCES.items())[:20])
    vectors = {image: [int(image) % 3, int(image) % 5, 1] for image in references}
    asked = {"items": [item for item in items(120) if item["image_id"] in references][:4], "end_token": True}
    asked |= {"rewards": COMPILED | {"hinge": 1}, "baseline": "group", "bad_endings": ["dog"]}
    with Service(Path("store").absolute(), *SERVE) as service, httpx.Client(base_url=service.url, timeout=99) as http:

        def create(**fields):
            return http.post("/v1/reference-sets", json={"references": references} | fields).json()["reference_set"]

        names = [create(hinge={"margin": 0.5, "bank": 9}), create(image_vectors=vectors, tokenizer="simple")]
        names.append(
            create(
                image_vectors={image: row[::-1] for image, row in vectors.items()},
                tokenizer="simple",
                ranked_as=names[1],
            )
        )
        requests = [asked | {"reference_set": name} for name in names]
        return [[each, http.post("/v1/score", json=each).raise_for_status().json()] for each in requests]


def main(commit, archive):
    with tempfile.TemporaryDirectory() as code, tempfile.TemporaryDirectory() as folder:
        os.environ.update(released(commit, Path(code)))
        os.chdir(folder)
        write_sample(Path("scenes"), count=24)
        save_backbone(Path("backbone"))
        save_text_encoder(Path("bert"))
        with start([*CAPCRITIC, *TRAIN, "--out=unfinished"]) as process:
            wait_for_step(process, Path("unfinished"), "rl", 20)
            process.terminate()
            process.communicate()
        shutil.copytree("unfinished", "finished")
        subprocess.run([*CAPCRITIC, *TRAIN, "--out=finished"], check=True)
        Path("commands.json").write_text(json.dumps({"train": TRAIN, "serve": SERVE, "scores": store_sets()}))
        with tarfile.open(archive, "w:xz") as files:
            for name in sorted(Path().iterdir()):
                files.add(name, filter=lambda each: None if "log" in each.name.split("/") else each)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]).absolute())

"""Measures the peak memory of `capcritic caption` on 8,000 photos and on 80,000, which are links to one photo.

Usage: python -m benchmarks.captioning.memory RUN PHOTO

The smaller the run's model is, the more any growth shows.
"""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

PHOTO_COUNTS = (8000, 80_000)
# A file system limits the number of links to one file.
LINKS_PER_COPY = 1000


def link_photos(photo: Path, folder: Path, count: int) -> None:
    folder.mkdir()
    for number in range(count):
        path = folder / f"photo-{number:06}{photo.suffix}"
        if number % LINKS_PER_COPY == 0:
            copy = shutil.copy(photo, path)
        else:
            path.hardlink_to(copy)


def main() -> None:
    run = Path(sys.argv[1]).absolute()
    for count in PHOTO_COUNTS:
        with TemporaryDirectory() as scratch:
            link_photos(Path(sys.argv[2]), Path(scratch) / "photos", count)
            command = [sys.executable, "-m", "capcritic", "caption", str(run), "photos", "--out", "captions.jsonl"]
            started = time.perf_counter()
            process = subprocess.Popen([*command, "--beam=1", "--batch-size=256"], cwd=scratch)
            _, status, usage = os.wait4(process.pid, 0)
            written_count = len((Path(scratch) / "captions.jsonl").read_bytes().splitlines())
        if status or written_count != count:
            raise SystemExit(f"Only {written_count:,} of {count:,} photos were captioned.")
        print(f"{count:,} photos: peak {usage.ru_maxrss / 1024:.0f} MiB, {time.perf_counter() - started:.0f} s")


if __name__ == "__main__":
    main()

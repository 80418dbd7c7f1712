"""WebDataset shards: tar files in which a photo and its sidecars have the same name up to the first dot."""

import hashlib
import re
import tarfile
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from capcritic.common import photos
from capcritic.common.errors import DataError
from capcritic.common.matching import IMAGE_SUFFIX
from capcritic.common.readers.lines import MAX_FILE_BYTES, MAX_RECORDS, most_that_packs_into
from capcritic.common.readers.options import Reading
from capcritic.common.readers.rows import Embedded, Purpose
from capcritic.common.readers.sidecars import SUFFIXES, Sample, Sidecar, table_of_samples
from capcritic.common.readers.table import Table

_MAX_SIDECAR_BYTES = 16 << 20
_is_a_photo = re.compile(rf".*{IMAGE_SUFFIX}", re.DOTALL).fullmatch
_is_a_tar = re.compile(r".*\.(?:tar|tar\.gz|tgz)", re.IGNORECASE | re.DOTALL).fullmatch


def is_a_shard(path: Path) -> bool:
    return bool(_is_a_tar(path.name))


def read_shards(shards: Sequence[Path], source: str, purpose: Purpose, reading: Reading) -> Table:
    """Nothing is unpacked. Only training reads the photos' bytes, to know them by their digests."""
    by_shard = [_samples_in(shard, with_digests=purpose == "training") for shard in shards]
    names = Counter(_name_of(sample) for samples in by_shard for sample in samples)
    has_repeats = max(names.values(), default=0) > 1  # Then each shard numbers its own samples.
    samples: list[Sample] = []
    for shard, in_shard in zip(shards, by_shard, strict=True):
        samples += [_named_after(shard, sample) for sample in in_shard] if has_repeats else in_shard
    return table_of_samples(samples, source, purpose, reading)


def photos_in_shard(shard: Path) -> Iterator[bytes]:
    for name, content in _members(shard, with_photos=True):
        if _is_a_photo(name):
            yield content


def _samples_in(shard: Path, with_digests: bool) -> list[Sample]:
    photo_by_key: dict[str, str | Embedded] = {}
    sidecars_by_key: dict[str, dict[str, Sidecar]] = {}
    for name, content in _members(shard, with_photos=with_digests):
        folder, slash, file = name.rpartition("/")
        key = folder + slash + file.partition(".")[0]
        sidecars = sidecars_by_key.setdefault(key, {})
        suffix = file.rpartition(".")[2].lower()
        if suffix in sidecars or (_is_a_photo(name) and key in photo_by_key):
            raise DataError(f"{shard}: the sample {key!r:.80} has two such files as {name!r:.80}. Keep one.")
        if not _is_a_photo(name):
            sidecars[suffix] = Sidecar(shard / name, content)
        elif with_digests:
            photo_by_key[key] = Embedded(hashlib.sha256(content).hexdigest(), name, shard, column="")
        else:
            photo_by_key[key] = name
    return [Sample(photo_by_key.get(key, key), sidecars, shard / key) for key, sidecars in sidecars_by_key.items()]


def _members(shard: Path, with_photos: bool) -> Iterator[tuple[str, bytes]]:
    """The names and the bytes of the photos and sidecars. Without `with_photos`, a photo's bytes are empty."""
    try:
        most_unpacked = most_that_packs_into(shard.stat().st_size)
        unpacked = 0
        text_bytes = 0
        with tarfile.open(shard) as archive:
            for count, member in enumerate(archive):
                name = member.name.removeprefix("./").lstrip("/")
                is_a_photo = bool(_is_a_photo(name))
                is_a_sidecar = name.rpartition(".")[2].lower() in SUFFIXES
                unpacked += member.size
                text_bytes += member.size if is_a_sidecar else 0
                if unpacked > most_unpacked or text_bytes > MAX_FILE_BYTES or count > MAX_RECORDS:
                    raise DataError(f"{shard} is past the limits for a shard, of its text or of its size unpacked.")
                if not member.isfile() or name.rpartition("/")[2].startswith(".") or not (is_a_photo or is_a_sidecar):
                    continue
                limit = photos.MAX_FILE_BYTES if is_a_photo else _MAX_SIDECAR_BYTES
                if member.size > limit:
                    raise DataError(f"{shard}: {name!r:.80} is larger than the limit of {limit >> 20} MiB.")
                file = archive.extractfile(member) if is_a_sidecar or with_photos else None
                yield name, file.read() if file else b""
            _require_the_end(archive)
    except (tarfile.TarError, EOFError, zlib.error, OSError) as error:
        cause = str(error).partition("\n")[0].removesuffix(":")
        raise DataError(f"{shard} is a damaged or unfinished tar file ({cause}).") from error


def _require_the_end(archive: tarfile.TarFile) -> None:
    """tarfile stops in silence at a damaged header, or where a download broke off between two members."""
    assert archive.fileobj is not None
    archive.fileobj.seek(archive.offset)
    if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError(f"it breaks off at byte {archive.offset:,}")


def _name_of(sample: Sample) -> str:
    return sample.photo if isinstance(sample.photo, str) else sample.photo.name or ""


def _named_after(shard: Path, sample: Sample) -> Sample:
    name = f"{shard.name.partition('.')[0]}/{_name_of(sample)}"
    return sample._replace(photo=name if isinstance(sample.photo, str) else replace(sample.photo, name=name))

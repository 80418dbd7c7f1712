"""Reads WebDataset shards: tar files in which a photo and its sidecars have the same name up to the first dot."""

import hashlib
import re
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

from capcritic.common import photos
from capcritic.common.errors import DataError
from capcritic.common.matching import IMAGE_SUFFIX
from capcritic.common.readers.lines import MAX_FILE_BYTES, MAX_RECORDS, max_plausible_unpacked_bytes
from capcritic.common.readers.options import ReadOptions
from capcritic.common.readers.rows import EmbeddedPhoto, Purpose
from capcritic.common.readers.sidecars import SIDECAR_SUFFIXES, Sample, Sidecar, table_from_samples
from capcritic.common.readers.table import Table

_MAX_SIDECAR_BYTES = 16 << 20
_is_photo_name = re.compile(rf".*{IMAGE_SUFFIX}", re.DOTALL).fullmatch
_is_tar_name = re.compile(r".*\.(?:tar|tar\.gz|tgz)", re.IGNORECASE | re.DOTALL).fullmatch


def is_tar_shard(path: Path) -> bool:
    """Returns whether the path has the suffix of a tar file, compressed or not."""
    return bool(_is_tar_name(path.name))


def read_tar_shards(shards: Sequence[Path], source: str, purpose: Purpose, reading: ReadOptions) -> Table:
    """Reads the shards as one table, without unpacking them. Only training reads the photos' bytes, to hash them."""
    samples_by_shard = [_read_samples(shard, hash_photos=purpose == "training") for shard in shards]
    samples = list(chain.from_iterable(samples_by_shard))

    # If names repeat, each shard numbers its own samples, and the shard's name is needed to tell them apart.
    if len({_photo_name(sample) for sample in samples}) < len(samples):
        samples = []
        for shard, shard_samples in zip(shards, samples_by_shard, strict=True):
            samples += [_prefix_with_shard_name(sample, shard) for sample in shard_samples]
    return table_from_samples(samples, source, purpose, reading)


def iter_shard_photos(shard: Path) -> Iterator[bytes]:
    """Yields the bytes of each photo in a shard."""
    for name, content in _iter_members(shard, read_photos=True):
        if _is_photo_name(name):
            yield content


def _read_samples(shard: Path, hash_photos: bool) -> list[Sample]:
    photo_by_key: dict[str, str | EmbeddedPhoto] = {}
    sidecars_by_key: dict[str, dict[str, Sidecar]] = {}
    for name, content in _iter_members(shard, read_photos=hash_photos):
        folder, slash, file_name = name.rpartition("/")
        key = folder + slash + file_name.partition(".")[0]
        suffix = file_name.rpartition(".")[2].lower()
        sidecars = sidecars_by_key.setdefault(key, {})
        if suffix in sidecars or (_is_photo_name(name) and key in photo_by_key):
            raise DataError(f"{shard}: the sample {key!r:.80} has two such files as {name!r:.80}. Keep one.")

        if not _is_photo_name(name):
            sidecars[suffix] = Sidecar(shard / name, content)
        elif hash_photos:
            photo_by_key[key] = EmbeddedPhoto(hashlib.sha256(content).hexdigest(), name, file=shard, column="")
        else:
            photo_by_key[key] = name
    return [Sample(photo_by_key.get(key, key), sidecars, shard / key) for key, sidecars in sidecars_by_key.items()]


def _iter_members(shard: Path, read_photos: bool) -> Iterator[tuple[str, bytes]]:
    """Yields the name and the bytes of each photo and sidecar. Without `read_photos`, a photo's bytes are empty."""
    try:
        max_unpacked_bytes = max_plausible_unpacked_bytes(shard.stat().st_size)
        unpacked_bytes = 0
        text_bytes = 0
        with tarfile.open(shard) as archive:
            for position, member in enumerate(archive):
                name = member.name.removeprefix("./").lstrip("/")
                is_photo = bool(_is_photo_name(name))
                is_sidecar = name.rpartition(".")[2].lower() in SIDECAR_SUFFIXES

                unpacked_bytes += member.size
                if is_sidecar:
                    text_bytes += member.size
                if unpacked_bytes > max_unpacked_bytes or text_bytes > MAX_FILE_BYTES or position > MAX_RECORDS:
                    raise DataError(f"{shard} is past the limits for a shard, of its text or of its size unpacked.")

                is_hidden = name.rpartition("/")[2].startswith(".")
                if not member.isfile() or is_hidden or not (is_photo or is_sidecar):
                    continue
                limit = photos.MAX_FILE_BYTES if is_photo else _MAX_SIDECAR_BYTES
                if member.size > limit:
                    raise DataError(f"{shard}: {name!r:.80} is larger than the limit of {limit >> 20} MiB.")

                file = archive.extractfile(member) if is_sidecar or read_photos else None
                yield name, file.read() if file else b""
            _require_end_marker(archive)
    except (tarfile.TarError, EOFError, zlib.error, OSError) as error:
        cause = str(error).partition("\n")[0].removesuffix(":")
        raise DataError(f"{shard} is a damaged or unfinished tar file ({cause}).") from error


def _require_end_marker(archive: tarfile.TarFile) -> None:
    """Raises `tarfile.ReadError` unless the last member is followed by the block of zeros that ends a tar file.

    tarfile itself stops silently at a damaged header, or where a download broke off between two members.
    """
    assert archive.fileobj is not None
    archive.fileobj.seek(archive.offset)
    if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError(f"it breaks off at byte {archive.offset:,}")


def _photo_name(sample: Sample) -> str:
    if isinstance(sample.photo, str):
        return sample.photo
    return sample.photo.name or ""


def _prefix_with_shard_name(sample: Sample, shard: Path) -> Sample:
    name = f"{shard.name.partition('.')[0]}/{_photo_name(sample)}"
    if isinstance(sample.photo, str):
        return sample._replace(photo=name)
    return sample._replace(photo=replace(sample.photo, name=name))

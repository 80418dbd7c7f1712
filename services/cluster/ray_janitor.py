"""A small process that cleans up after a local Ray, even if the command that started Ray is killed.

Ray's main processes die with their parent, but its agents then spend a minute trying to report that.
"""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

# Ray's socket paths are about 70 characters longer than its folder's path, and the limit for a socket path is little
# over 100.
_MAX_TEMP_FOLDER_CHARACTERS = 16


@contextmanager
def temporary_ray_folder() -> Iterator[str]:
    """Yields a private temporary folder for Ray.

    When the block or this process ends, the folder is deleted, and any Ray agent that still uses it is killed.
    """
    parent = tempfile.gettempdir()
    if len(parent) > _MAX_TEMP_FOLDER_CHARACTERS:
        parent = "/tmp"
    folder = tempfile.mkdtemp(prefix="capray-", dir=parent)

    # The janitor cleans up when its standard input closes, which the system also does if this process dies.
    # It has its own session, so Ctrl-C does not reach it.
    command = [sys.executable, "-P", __file__, folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True):
        yield folder


def _clean_up(folder: Path) -> None:
    """Kills the Ray processes that have a file open in the folder, and deletes the folder."""
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            is_ray = "".join(process.cmdline()).startswith("ray::")
            if is_ray and any(Path(file.path).is_relative_to(folder) for file in process.open_files()):
                process.kill()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    sys.stdin.read()
    _clean_up(Path(sys.argv[1]).resolve())

"""A small process that clears up after a local Ray, also when the command that started it is killed.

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

# Ray's sockets lie about 70 characters below its folder, and a socket's path can have little over 100.
_MAX_TEMP_FOLDER_CHARACTERS = 16


@contextmanager
def ray_folder() -> Iterator[str]:
    """A private folder for Ray. It goes, with any agent still using it, when the block or this process ends."""
    parent = None if len(tempfile.gettempdir()) <= _MAX_TEMP_FOLDER_CHARACTERS else "/tmp"
    folder = tempfile.mkdtemp(prefix="capray-", dir=parent)
    # In its own session, out of reach of Ctrl-C. It acts when its input closes, as the system does at our death.
    command = [sys.executable, "-P", __file__, folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True):
        yield folder


def _clear_up(folder: Path) -> None:
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            is_ray = "".join(process.cmdline()).startswith("ray::")
            if is_ray and any(Path(file.path).is_relative_to(folder) for file in process.open_files()):
                process.kill()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    sys.stdin.read()
    _clear_up(Path(sys.argv[1]).resolve())

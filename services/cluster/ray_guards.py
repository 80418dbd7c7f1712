"""What keeps Ray from contacting anything that the user did not name."""

import os
import site
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from capcritic.common.errors import SettingError

GUARDS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # A head that `ray start` starts would still report that reporting is off. This is no URL, so nothing is sent.
    "RAY_USAGE_STATS_REPORT_URL": "nowhere",
    # Otherwise a process that is not told its address finds it by opening a route to a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


def require_no_other_ray() -> None:
    """A process can be in one Ray only, and ending ours would end the caller's."""
    if (ray := sys.modules.get("ray")) and ray.is_initialized():
        raise SettingError('This process has started Ray already. Call ray.shutdown() first, or give backend="inline".')


def private_home(folder: str) -> dict[str, str]:
    """The variables that give Ray's processes `folder` as their home."""
    # Without this file in its home, Ray asks cloud metadata addresses which cloud it is on.
    (Path(folder) / "ray_bootstrap_config.yaml").write_text("{}\n")
    # They keep that home, so they are told where the user's caches and packages really are.
    caches = os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")
    return {"HOME": folder, "XDG_CACHE_HOME": caches, "PYTHONUSERBASE": site.getuserbase()}


@contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    previous = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(previous)

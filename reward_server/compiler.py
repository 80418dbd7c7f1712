"""How the kernels are compiled: by numba, on first use, with the machine code kept for later processes."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import numpy as np
from numba import njit

from capcritic.common.console import say

Function = TypeVar("Function", bound=Callable[..., Any])
Array = TypeVar("Array", bound=np.ndarray[Any, Any])


def compiled(function: Function) -> Function:
    """numba keeps the code in NUMBA_CACHE_DIR, else beside the source, else in the user's cache folder."""
    try:
        return njit(cache=True, nogil=True)(function)
    except RuntimeError:  # None of those can be written, as in a read-only container.
        _say_that_nothing_is_kept()
        return njit(nogil=True)(function)


def inlined(function: Function) -> Function:
    """For a kernel's helpers, which become part of its code."""
    return njit(inline="always")(function)


def frozen(array: Array) -> Array:
    """Ray hands arrays out read-only, and numba would compile a second time for writable ones."""
    array.flags.writeable = False
    return array


@cache
def _say_that_nothing_is_kept() -> None:
    say("No folder for compiled code can be written, so every start compiles it again. Set NUMBA_CACHE_DIR to one.")

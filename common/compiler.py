"""Kernels: Python functions that numba compiles on first use, to machine code that later processes load without it.

numba's own cache needs numba, and importing that takes longer than scoring 5,000 images. The price of going without is
that a kernel cannot allocate or raise. It takes whole numbers, arrays and tuples of arrays, and returns a whole number.
"""

import ctypes
import re
import threading
from collections.abc import Callable
from functools import wraps
from types import CodeType, FunctionType, ModuleType
from typing import Any, ParamSpec, TypeVar

import numpy as np

from capcritic.common import machine_code

Arguments = ParamSpec("Arguments")
Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy"}
_helpers_to_register: list[Callable[..., Any]] = []
_loading = threading.Lock()


def helper(function: Function) -> Function:
    """Lets kernels call the function."""
    _helpers_to_register.append(function)
    return function


def kernel(function: Callable[Arguments, int]) -> Callable[Arguments, int]:
    by_kinds: dict[tuple[object, ...], Any] = {}

    @wraps(function)
    def call(*arguments: Any) -> int:
        words: list[int] = []
        kinds: list[object] = []
        _flatten(arguments, words, kinds)
        if (compiled := by_kinds.get(key := tuple(kinds))) is None:
            with _loading:
                compiled = by_kinds[key] = by_kinds.get(key) or _load(function, _kinds(arguments))
        return compiled(*words)

    return call  # type: ignore[return-value]


def _kinds(value: Any) -> str:
    """The arguments as the expression that rebuilds them, with @ for each address and # for each whole number."""
    if isinstance(value, tuple):
        return f"({''.join(f'{_kinds(each)}, ' for each in value)})"
    if isinstance(value, np.ndarray):
        assert value.dtype.isnative
        return f"carray(@, ({'#, ' * value.ndim}), np.{value.dtype.type.__name__})"
    return "#"


def _flatten(values: tuple[Any, ...], words: list[int], kinds: list[object]) -> None:
    """Adds the words that the machine code takes, and what tells apart the arguments that need other code."""
    for value in values:
        if isinstance(value, np.ndarray):
            assert value.flags.c_contiguous
            words += (value.ctypes.data, *value.shape)
            kinds += (value.dtype.str, value.ndim)
        elif isinstance(value, tuple):
            kinds.append(len(value))
            _flatten(value, words, kinds)
        else:
            words.append(int(value))
            kinds.append(None)


def _load(function: Callable[..., int], kinds: str) -> Any:
    words = re.findall("[@#]", kinds)
    prototype = ctypes.CFUNCTYPE(
        ctypes.c_int64, *(ctypes.c_void_p if each == "@" else ctypes.c_int64 for each in words)
    )
    name = f"{function.__module__.rpartition('.')[2]}.{function.__name__}"
    return prototype(machine_code.load(name, kinds + _described(function), lambda: _compile(function, kinds)))


def _described(value: Any) -> str:
    """All that numba compiles into a kernel: its code, and the helpers and constants that it names, in any file."""
    if isinstance(value, FunctionType):
        names, scope = _names_in(value.__code__), value.__globals__
        modules = [vars(each) for each in map(scope.get, names) if isinstance(each, ModuleType) and each is not np]
        named = [each.get(name) for each in (scope, *modules) for name in names]
        enclosed = [cell.cell_contents for cell in value.__closure__ or ()]
        return repr([*map(_described, (value.__code__, value.__defaults__, *named, *enclosed))])
    if isinstance(value, CodeType):
        return repr([value.co_code, value.co_names, *map(_described, value.co_consts)])
    if isinstance(value, np.ndarray):
        return repr(value.tolist())
    return value.__name__ if isinstance(value, ModuleType) else repr(value)


def _names_in(code: CodeType) -> list[str]:
    inner = (name for each in code.co_consts if isinstance(each, CodeType) for name in _names_in(each))
    return [*code.co_names, *inner]


def _compile(function: Callable[..., int], kinds: str) -> tuple[str, str]:
    """LLVM's text for a C function that calls `function`, and that function's name."""
    import numba
    from numba.extending import register_jitable

    while _helpers_to_register:
        register_jitable(**_OPTIONS)(_helpers_to_register.pop())
    words = re.findall("[@#]", kinds)
    names = [f"word{number}" for number in range(len(words))]
    scope = {"__name__": __name__, "np": np, "carray": numba.carray, "run": numba.njit(**_OPTIONS)(function)}
    exec(f"def entry({', '.join(names)}): return run{re.sub('[@#]', '{}', kinds).format(*names)}", scope)
    signature = numba.int64(*(numba.types.voidptr if each == "@" else numba.int64 for each in words))
    compiled = numba.cfunc(signature)(scope["entry"])
    return compiled.inspect_llvm(), compiled.native_name

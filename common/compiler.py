"""Compiles Python functions to machine code with numba, in a form that later processes can load without numba.

numba's own cache needs numba, and importing that takes longer than scoring 5,000 images. The price of doing without
it is that a kernel cannot allocate or raise. A kernel takes integers, arrays and tuples of arrays, and returns an
integer.

Each kernel is wrapped in a C function whose parameters are all addresses or 64-bit integers. An array is passed as
its address, followed by its shape.
"""

import ctypes
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, wraps
from types import CodeType, FunctionType, ModuleType
from typing import Any, ParamSpec, TypeVar

import numpy as np

from capcritic.common import machine_code

Arguments = ParamSpec("Arguments")
Function = TypeVar("Function", bound=Callable[..., Any])

# Without numba's runtime (NRT) there is no allocation, and with NumPy's error model a division by zero does not raise.
_NUMBA_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy"}
# Only compiled code calls a kernel, and numba's wrappers for other callers take an eighth of the time to compile.
_NUMBA_OPTIONS |= {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}

# The placeholders for the C function's parameters in an argument template. See `_argument_template`.
_ADDRESS = "@"
_INTEGER = "#"
_PLACEHOLDER = re.compile(f"[{_ADDRESS}{_INTEGER}]")

# As Python, a kernel takes about 0.15 seconds for this many array elements. Compiling it takes about 0.5.
_MAX_INTERPRETED_ELEMENTS = 100_000

_may_interpret = ContextVar("may_interpret", default=False)
_unregistered_helpers: list[Callable[..., Any]] = []
_load_lock = threading.Lock()


def kernel_helper(function: Function) -> Function:
    """Marks a function as one that kernels may call. Called from Python, it stays an ordinary function."""
    _unregistered_helpers.append(function)
    return function


def kernel(function: Callable[Arguments, int]) -> Callable[Arguments, int]:
    """Makes a function run as machine code, which is loaded or compiled on the first call with each set of types."""
    compiled_by_types: dict[tuple[object, ...], Any] = {}
    interpreted_elements = 0

    @wraps(function)
    def call(*arguments: Any) -> int:
        nonlocal interpreted_elements
        c_arguments: list[int] = []
        argument_types: list[object] = []
        _flatten_arguments(arguments, c_arguments, argument_types)

        cache_key = tuple(argument_types)
        if cache_key in compiled_by_types:
            return compiled_by_types[cache_key](*c_arguments)

        may_compile = True
        if _may_interpret.get():
            # The count carries over from call to call, so that a loop of small calls is compiled in the end.
            interpreted_elements += _count_elements(arguments)
            may_compile = interpreted_elements > _MAX_INTERPRETED_ELEMENTS

        with _load_lock:
            # Another thread may have loaded it in the meantime.
            compiled = compiled_by_types.get(cache_key) or _load(function, _argument_template(arguments), may_compile)
            if compiled:
                compiled_by_types[cache_key] = compiled
        return compiled(*c_arguments) if compiled else _interpret(function, arguments)

    return call  # type: ignore[return-value]


@contextmanager
def interpreting_small_calls() -> Iterator[None]:
    """Runs a kernel that was never compiled as plain Python during the block, for as long as that is quicker.

    NumPy's integer types can differ from numba's, so use this only for kernels that are tested both ways.
    """
    token = _may_interpret.set(True)
    try:
        yield
    finally:
        _may_interpret.reset(token)


def _count_elements(value: Any) -> int:
    if isinstance(value, tuple):
        return sum(_count_elements(element) for element in value)
    return np.size(value)


def _interpret(function: Callable[..., int], arguments: tuple[Any, ...]) -> int:
    # Machine code gets a flag as 0 or 1, whereas NumPy would take a boolean index for a mask.
    values = [value if isinstance(value, np.ndarray | tuple) else int(value) for value in arguments]
    with np.errstate(over="ignore"):  # Hashes are meant to overflow.
        return int(function(*values))


def _flatten_arguments(values: tuple[Any, ...], c_arguments: list[int], argument_types: list[object]) -> None:
    """Appends the C function's arguments to `c_arguments`, and a description of their types to `argument_types`.

    Calls with equal `argument_types` can use the same machine code.
    """
    for value in values:
        if isinstance(value, np.ndarray):
            assert value.flags.c_contiguous
            c_arguments += (value.ctypes.data, *value.shape)
            argument_types += (value.dtype.str, value.ndim)
        elif isinstance(value, tuple):
            argument_types.append(len(value))
            _flatten_arguments(value, c_arguments, argument_types)
        else:
            c_arguments.append(int(value))
            argument_types.append(None)


def _argument_template(value: Any) -> str:
    """Returns a Python expression that rebuilds a value from the C function's parameters, shown as placeholders.

    For a vector of floats and an integer, that is `(carray(@, (#, ), np.float32), #, )`.
    """
    if isinstance(value, tuple):
        elements = "".join(f"{_argument_template(element)}, " for element in value)
        return f"({elements})"
    if isinstance(value, np.ndarray):
        assert value.dtype.isnative
        shape = f"{_INTEGER}, " * value.ndim
        return f"carray({_ADDRESS}, ({shape}), np.{value.dtype.type.__name__})"
    return _INTEGER


def _load(function: Callable[..., int], template: str, may_compile: bool) -> Any:
    """Returns a ctypes function that runs the kernel, or None if it is not cached and may not be compiled."""
    parameter_types = [
        ctypes.c_void_p if placeholder == _ADDRESS else ctypes.c_int64 for placeholder in _PLACEHOLDER.findall(template)
    ]
    prototype = ctypes.CFUNCTYPE(ctypes.c_int64, *parameter_types)

    module_name = function.__module__.rpartition(".")[2]
    address = machine_code.load_kernel(
        name=f"{module_name}.{function.__name__}",
        cache_key=template + _fingerprint(function),
        compile_kernel=partial(_compile, function, template) if may_compile else None,
    )
    return None if address is None else prototype(address)


def _fingerprint(value: Any) -> str:
    """Returns a text that changes whenever anything changes that numba would compile from the value.

    For a function, that is its bytecode and all the helpers and constants that it refers to, in any file.
    """
    if isinstance(value, FunctionType):
        return repr([_fingerprint(dependency) for dependency in _function_dependencies(value)])
    if isinstance(value, CodeType):
        constants = [_fingerprint(constant) for constant in value.co_consts]
        return repr([value.co_code, value.co_names, *constants])
    if isinstance(value, np.ndarray):
        return repr(value.tolist())
    if isinstance(value, ModuleType):
        return value.__name__
    return repr(value)


def _function_dependencies(function: FunctionType) -> list[Any]:
    """Returns a function's code and defaults, the globals that it may refer to, and the values of its closure."""
    names = _referenced_names(function.__code__)

    # Bytecode does not say which names are attributes, so each is also looked up in every module that is referred to.
    namespaces = [function.__globals__]
    for name in names:
        value = function.__globals__.get(name)
        if isinstance(value, ModuleType) and value is not np:
            namespaces.append(vars(value))

    dependencies: list[Any] = [function.__code__, function.__defaults__]
    for namespace in namespaces:
        dependencies.extend(namespace.get(name) for name in names)
    if function.__closure__:
        dependencies.extend(cell.cell_contents for cell in function.__closure__)
    return dependencies


def _referenced_names(code: CodeType) -> list[str]:
    """Returns the global and attribute names in a code object, and in the code objects nested in it."""
    names = list(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names.extend(_referenced_names(constant))
    return names


def _compile(function: Callable[..., int], template: str) -> machine_code.KernelIR:
    """Compiles a C function that rebuilds the kernel's arguments according to `template`, and calls the kernel."""
    import numba
    from numba.extending import register_jitable

    while _unregistered_helpers:
        register_jitable(**_NUMBA_OPTIONS)(_unregistered_helpers.pop())

    placeholders = _PLACEHOLDER.findall(template)
    parameter_names = [f"parameter{index}" for index in range(len(placeholders))]
    call_arguments = _PLACEHOLDER.sub("{}", template).format(*parameter_names)
    source = f"def entry({', '.join(parameter_names)}): return run{call_arguments}"

    namespace = {"__name__": __name__, "np": np, "carray": numba.carray, "run": numba.njit(**_NUMBA_OPTIONS)(function)}
    exec(source, namespace)

    parameter_types = [numba.types.voidptr if placeholder == _ADDRESS else numba.int64 for placeholder in placeholders]
    signature = numba.int64(*parameter_types)
    c_function = numba.cfunc(signature)(namespace["entry"])
    return machine_code.KernelIR(text=c_function.inspect_llvm(), entry_name=c_function.native_name)

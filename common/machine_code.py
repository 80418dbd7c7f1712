"""Caches compiled kernels on disk, and loads them into this process with llvmlite."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite
from llvmlite import binding as llvm

from capcritic.common.console import say

_SOURCE_FOLDER = Path(__file__).parent
_ENTRY_SYMBOL = "capcritic_kernel"
# A cache file is the SHA-256 of the object code, followed by that code.
_CHECKSUM_BYTES = 32
# Symbols with these prefixes belong to numba's runtime or to CPython.
_RUNTIME_SYMBOL_PREFIXES = ("NRT_", "numba_", "Py", "_Py")

# Each execution engine owns the memory of its code, so it must never be garbage-collected.
_engines: list[Any] = []


class KernelIR(NamedTuple):
    """A kernel in LLVM's intermediate representation (IR)."""

    text: str
    entry_name: str
    """The name of the function to call."""


def load_kernel(name: str, cache_key: str, compile_kernel: Callable[[], KernelIR] | None) -> int | None:
    """Loads a kernel's machine code, and returns the address of its entry point.

    `cache_key` must cover the kernel's code and argument types. `compile_kernel` is called only on a cache miss.
    Without `compile_kernel`, a cache miss returns None.
    """
    digest = hashlib.sha256(_toolchain_fingerprint() + cache_key.encode()).hexdigest()
    file_name = f"{name}-{digest[:24]}.kernel"
    object_code = _read_cached(file_name)
    if object_code is None:
        if compile_kernel is None:
            return None
        kernel_ir = compile_kernel()
        object_code = _emit_object_code(kernel_ir.text, kernel_ir.entry_name)
        _write_cached(file_name, object_code)

    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _create_target_machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(object_code))
    engine.finalize_object()
    _engines.append(engine)
    return engine.get_function_address(_ENTRY_SYMBOL)


def _cache_folders() -> list[Path]:
    """Returns the folders that kernels may be cached in, in order of preference."""
    numba_cache = os.environ.get("NUMBA_CACHE_DIR")
    if numba_cache:
        return [Path(numba_cache) / "capcritic"]

    # `Path.expanduser` would raise if the user has no home folder.
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return [_SOURCE_FOLDER / "__pycache__", Path(user_cache) / "capcritic" / "kernels"]


def _read_cached(file_name: str) -> bytes | None:
    """Returns the cached object code, or None if no folder has an intact copy."""
    for folder in _cache_folders():
        with suppress(OSError):
            content = (folder / file_name).read_bytes()
            checksum = content[:_CHECKSUM_BYTES]
            object_code = content[_CHECKSUM_BYTES:]
            # A mismatch means that the file is damaged, or that another process is still writing it.
            if hashlib.sha256(object_code).digest() == checksum:
                return object_code
    return None


def _write_cached(file_name: str, object_code: bytes) -> None:
    """Stores object code in the first cache folder that can be written."""
    checksum = hashlib.sha256(object_code).digest()
    for folder in _cache_folders():
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / file_name).write_bytes(checksum + object_code)
            return
    _warn_once_about_unwritable_cache()


@cache
def _warn_once_about_unwritable_cache() -> None:
    say("No folder for compiled code can be written, so every start compiles it again. Set NUMBA_CACHE_DIR to one.")


@cache
def _toolchain_fingerprint() -> bytes:
    """Returns a hash of everything besides the kernel itself that determines the machine code.

    It includes the CPU, since a cluster's machines may share one cache folder.
    """
    digest = hashlib.sha256(f"{llvmlite.__version__} {llvm.get_process_triple()} {_cpu_name_and_features()}".encode())
    for file_name in ("compiler.py", "machine_code.py"):
        digest.update((_SOURCE_FOLDER / file_name).read_bytes())
    return digest.digest()


@cache
def _cpu_name_and_features() -> tuple[str, str]:
    """Returns the CPU that numba optimises for. numba's code may use instructions that other CPUs lack."""
    name = os.environ.get("NUMBA_CPU_NAME", "")
    features = os.environ.get("NUMBA_CPU_FEATURES")
    if features is None and name.lower() != "generic":
        with suppress(RuntimeError):  # LLVM cannot detect the features on every system, and numba then uses none.
            features = llvm.get_host_cpu_features().flatten()
    return name or llvm.get_host_cpu_name(), features or ""


def _create_target_machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    cpu_name, cpu_features = _cpu_name_and_features()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(cpu_name, cpu_features, opt=3, jit=True)


def _emit_object_code(ir_text: str, entry_name: str) -> bytes:
    """Optimises LLVM IR, and returns an object file that exports only the entry point, as `_ENTRY_SYMBOL`."""
    module = llvm.parse_assembly(ir_text)
    target_machine = _create_target_machine()

    # Internal linkage lets the optimiser drop whatever the entry point does not use.
    module.get_function(entry_name).name = _ENTRY_SYMBOL
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.name != _ENTRY_SYMBOL and not symbol.name.startswith("llvm."):
            symbol.linkage = "internal"

    tuning_options = llvm.create_pipeline_tuning_options(speed_level=3)
    pass_builder = llvm.create_pass_builder(target_machine, tuning_options)
    pass_builder.getModulePassManager().run(module, pass_builder)

    _require_no_runtime_calls(module)
    return target_machine.emit_object(module)


def _require_no_runtime_calls(module: Any) -> None:
    """Raises `RuntimeError` if the module calls into numba's runtime or CPython.

    Such a call would work in this process, which has imported numba, but crash a later one that loads the cached code.
    """
    runtime_calls = [
        function.name
        for function in module.functions
        if function.is_declaration and function.name.startswith(_RUNTIME_SYMBOL_PREFIXES)
    ]
    if runtime_calls:
        raise RuntimeError(f"A kernel cannot allocate or raise, but this one calls {runtime_calls}.")

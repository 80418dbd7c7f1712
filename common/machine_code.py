"""Keeping compiled kernels on disk, and loading them into this process."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
from llvmlite import binding as llvm

from capcritic.common.console import say

_SOURCES = Path(__file__).parent
_ENTRY = "capcritic_kernel"
_CHECKSUM_BYTES = 32
_RUNTIME = ("NRT_", "numba_", "Py", "_Py")
_engines: list[Any] = []  # Each owns the memory of its code.


def load(name: str, variant: str, compile_kernel: Callable[[], tuple[str, str]]) -> int:
    """The address of the kernel that `variant` describes. `compile_kernel` gives its LLVM text and its name there."""
    file_name = f"{name}-{hashlib.sha256(_what_shapes_the_code() + variant.encode()).hexdigest()[:24]}.kernel"
    code = _read(file_name)
    if code is None:
        code = _object_code(*compile_kernel())
        _write(file_name, code)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _engines.append(engine)
    return engine.get_function_address(_ENTRY)


def _folders() -> list[Path]:
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        return [Path(chosen) / "capcritic"]
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111 (Path's can raise.)
    return [_SOURCES / "__pycache__", Path(user_cache) / "capcritic" / "kernels"]


def _read(file_name: str) -> bytes | None:
    for folder in _folders():
        with suppress(OSError):
            content = (folder / file_name).read_bytes()
            checksum, code = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
            if hashlib.sha256(code).digest() == checksum:  # Else it is damaged, or another process is writing it.
                return code
    return None


def _write(file_name: str, code: bytes) -> None:
    for folder in _folders():
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / file_name).write_bytes(hashlib.sha256(code).digest() + code)
            return
    _say_that_nothing_is_kept()


@cache
def _say_that_nothing_is_kept() -> None:
    say("No folder for compiled code can be written, so every start compiles it again. Set NUMBA_CACHE_DIR to one.")


@cache
def _what_shapes_the_code() -> bytes:
    """The processor is among it, since a cluster's machines may share one folder."""
    digest = hashlib.sha256(f"{llvmlite.__version__} {llvm.get_process_triple()} {_processor()}".encode())
    for name in ("compiler.py", "machine_code.py"):
        digest.update((_SOURCES / name).read_bytes())
    return digest.digest()


@cache
def _processor() -> tuple[str, str]:
    """The name and the features that numba optimises for. Its code may use instructions that no other one has."""
    name, features = os.environ.get("NUMBA_CPU_NAME"), os.environ.get("NUMBA_CPU_FEATURES")
    if features is None and (name or "").lower() != "generic":
        with suppress(RuntimeError):  # LLVM cannot tell on every system, and numba then takes none.
            features = llvm.get_host_cpu_features().flatten()
    return name or llvm.get_host_cpu_name(), features or ""


def _target() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    name, features = _processor()
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(name, features, opt=3, jit=True)


def _object_code(text: str, entry: str) -> bytes:
    module, target = llvm.parse_assembly(text), _target()
    module.get_function(entry).name = _ENTRY
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != _ENTRY and not value.name.startswith("llvm."):
            value.linkage = "internal"
    passes = llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options(speed_level=3))
    passes.getModulePassManager().run(module, passes)
    # Such a call would work in this process, which has imported numba, and crash the next.
    if calls := [each.name for each in module.functions if each.is_declaration and each.name.startswith(_RUNTIME)]:
        raise RuntimeError(f"A kernel cannot allocate or raise, but this one calls {calls}.")
    return target.emit_object(module)

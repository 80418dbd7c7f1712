import os
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest
from runs import ROOT

from capcritic.common.compiler import kernel

PROGRAM = """
import sys, numpy
from capcritic.reward_server.kernels.ngrams import hash_words
print(hash_words(["a b c"], numpy.ones(1, bool))[1], "numba" in sys.modules)
"""


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))


def test_kept_code_loads_without_numba_when_the_package_cannot_be_written(tmp_path):
    package = tmp_path / "site" / "capcritic"
    for name in ("common", "reward_server"):
        shutil.copytree(ROOT / name, package / name, ignore=shutil.ignore_patterns("__pycache__"))
    (package / "__init__.py").touch()
    (package / "common" / "__pycache__").touch()  # A file in its place stops root too, as permissions do not.
    environment = os.environ | {"PYTHONPATH": str(package.parent), "NUMBA_CACHE_DIR": ""}

    def run(cache):
        command = [sys.executable, "-c", PROGRAM]
        return subprocess.run(
            command, env=environment | {"XDG_CACHE_HOME": str(cache)}, cwd=tmp_path, capture_output=True, text=True
        )

    assert [run(tmp_path / "cache").stdout for _ in range(2)] == ["[4] True\n", "[4] False\n"]
    (kept,) = (tmp_path / "cache").rglob("*.kernel")
    kept.write_bytes(kept.read_bytes()[:-100])
    assert run(tmp_path / "cache").stdout == "[4] True\n"
    nowhere = run(package / "__init__.py")
    assert (nowhere.stdout, "Set NUMBA_CACHE_DIR" in nowhere.stderr) == ("[4] True\n", True)


def test_a_change_to_a_helper_or_a_constant_in_any_file_is_compiled_again(tmp_path):
    imports = "from capcritic.common.compiler import kernel, kernel_helper\n"
    (tmp_path / "mine.py").write_text(f"{imports}import far\n@kernel\ndef run(n): return far.step(n)")
    program = "import sys, mine; print(mine.run(10), 'numba' in sys.modules)"
    seen = []
    for size, sign in [(1, "+"), (1, "+"), (2, "+"), (2, "-")]:
        (tmp_path / "far.py").write_text(f"{imports}SIZE = {size}\n@kernel_helper\ndef step(n): return n {sign} SIZE")
        seen.append(subprocess.check_output([sys.executable, "-B", "-c", program], cwd=tmp_path, text=True).strip())
    assert seen == ["11 True", "11 False", "12 True", "8 True"]


def test_a_kernel_releases_the_gil():
    @kernel
    def wait_for(flag):
        flag[0] = 1
        for step in range(1_000_000_000):
            flag[2 + step % flag[0]] = step  # It may be any cell, so the flag has to be read again.
            if flag[1]:
                return 1
        return 0

    flag, seen = np.zeros(3, np.int64), []
    thread = threading.Thread(target=lambda: seen.append(wait_for(flag)))
    thread.start()
    while not flag[0] and thread.is_alive():
        thread.join(0.01)
    flag[1] = 1  # Reached while the kernel runs only if this thread can run beside it.
    thread.join()
    assert seen == [1]


def test_a_kernel_that_needs_numba_at_run_time_is_refused():
    @kernel
    def raises(number):
        if number:
            raise ValueError
        return 0

    with pytest.raises(RuntimeError, match="cannot allocate or raise"):
        raises(0)


FOR_GRAVITON = """
from llvmlite import binding as llvm
from capcritic.common import machine_code
llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
llvm.get_process_triple = lambda: "aarch64-unknown-linux-gnu"
print(machine_code._emit_object_code('''
declare i64 @llvm.vscale.i64()
define i64 @entry() {
  %lanes = call i64 @llvm.vscale.i64()
  ret i64 %lanes
}''', "entry")[:4])
"""


def test_code_that_numba_optimised_for_a_processor_is_emitted_for_it():
    """On Graviton3, numba's loops ask for the length of a vector, which a generic Arm processor cannot tell."""
    processor = {"NUMBA_CPU_NAME": "neoverse-v1", "NUMBA_CPU_FEATURES": "+sve"}
    done = subprocess.run(
        [sys.executable, "-c", FOR_GRAVITON], env=os.environ | processor, capture_output=True, text=True
    )
    assert done.stdout == "b'\\x7fELF'\n", done.stderr


def test_another_processor_does_not_load_this_ones_code(tmp_path):
    for name in ("generic", ""):
        environment = {key: value for key, value in (os.environ | {"NUMBA_CPU_NAME": name}).items() if value}
        assert subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment) == b"[4] True\n"


EVALUATE_RANDOM_SYSTEMS = """
import random, sys, warnings
import capcritic
from capcritic.common import compiler

compiler._MAX_INTERPRETED_ELEMENTS = int(sys.argv[1])
warnings.simplefilter("ignore", capcritic.CapcriticWarning)
rng = random.Random(0)
words = "a the dog cat runs sits on grass naïve собака 3".split()
for _ in range(12):
    longest = rng.choice([4, 20, 140])  # The longest captions take several blocks of ROUGE-L's bit masks.
    captions = [" ".join(rng.choices(words, k=rng.randint(0, longest))) for _ in range(3)]
    references = [[" ".join(rng.choices(words, k=rng.randint(1, longest))) for _ in range(3)] for _ in range(3)]
    by_id = dict(enumerate(captions)), dict(enumerate(references))
    result = capcritic.evaluate(*by_id, tokenizer="simple", metrics="bleu,rouge_l,cider,chrf")
    print(result.scores, result.per_image)
print("numba" in sys.modules)
"""


def test_small_evaluations_compile_nothing_and_get_the_same_bits():
    def run(max_interpreted_elements):
        command = [sys.executable, "-W", "error::RuntimeWarning", "-c", EVALUATE_RANDOM_SYSTEMS]
        return subprocess.check_output([*command, str(max_interpreted_elements)], text=True).splitlines()

    *interpreted, first_compiled = run(10**9)
    # The limit is passed on the way, so this run starts as Python and ends as machine code.
    *mixed, second_compiled = run(2000)
    *compiled, _ = run(0)
    assert (first_compiled, second_compiled) == ("False", "True")
    assert interpreted == mixed == compiled


def test_the_readmes_first_command_compiles_nothing(tmp_path):
    files = [ROOT / "examples" / "captions" / name for name in ("tuned.json", "references.json")]
    output = subprocess.check_output([sys.executable, "-m", "capcritic", "evaluate", *files], text=True)
    assert "CIDEr" in output and not list(tmp_path.rglob("*.kernel"))

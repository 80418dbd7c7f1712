"""What can be shown about GPUs on a machine that has none."""

import subprocess
import sys

import pytest
import torch
from runs import ROOT
from tiny_text import served

from capcritic.common.errors import SettingError
from capcritic.embedder import devices
from capcritic.embedder.devices import choose_device

# torch's own dispatcher and its own test of shapes, with the CPU in CUDA's place and Triton without its compiler.
WITHOUT_A_COMPILER = """
import sys, torch
from torch._native import registry
from torch._native.ops.bmm_outer_product.triton_impl import _is_outer_product
sys.path.insert(0, sys.argv[1])
from tiny import random_features, tiny_captioner
from capcritic.embedder.devices import prepare_gpu

def compile_it(a, b):
    raise RuntimeError("no C compiler")

def trains(kind):
    model = tiny_captioner(kind)
    try:
        model.step(model.encode(random_features(4)), torch.ones(4, dtype=torch.long))[0].sum().backward()
    except RuntimeError as error:
        return error
    return "trains"

registry.register_op_override("triton", "aten", "bmm", "CPU", _is_outer_product, compile_it)
registry._register_all_overrides()
print(trains("att"), trains("attentive"))
prepare_gpu(torch.device("cpu"))
print(trains("att"), trains("attentive"))
"""


def test_no_step_needs_a_c_compiler():
    pytest.importorskip("torch._native.ops.bmm_outer_product", reason="this torch sends nothing to Triton")
    output = subprocess.check_output([sys.executable, "-c", WITHOUT_A_COMPILER, ROOT / "tests" / "support"], text=True)
    assert output == "no C compiler no C compiler\ntrains trains\n"


@pytest.mark.skipif(torch.cuda.device_count() > 0, reason="this machine has a GPU")
def test_a_gpu_that_torch_cannot_use_is_an_error_with_its_cause(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "DEVICE_FILES", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert choose_device("auto").type == "cpu"
    (tmp_path / "nvidia0").touch()
    cause = r"(?s)cannot be used by torch .*CUDA.*--device cpu"
    with pytest.raises(SettingError, match=cause):
        choose_device("auto")
    with pytest.raises(SettingError, match=cause):
        served("never loaded", device="cuda")
    assert choose_device("cpu").type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose_device("auto").type == "cpu"

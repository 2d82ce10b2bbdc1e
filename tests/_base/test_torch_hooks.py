"""The two places where the package leans on how torch works inside. A new torch may defeat them."""

import torch
from torch import nn
from twins import run_python

import torch_tiers as tt

FOREIGN_KERNELS = """
import torch
def kernels():
    return {name for name in torch.library._impls if not name.startswith("torch_tiers/")}
def functions():
    owners = torch, torch.Tensor, torch.nn.Module, torch.nn.Parameter, torch.nn.functional
    return {(owner, k, id(v)) for owner in owners for k, v in vars(owner).items() if callable(v)}
before = kernels(), functions()
"""


def test_importing_patches_nothing_and_the_first_weight_adds_one_kernel():
    code = """
from torch_tiers import *
print(kernels() - before[0], before[1] - functions())
quantize(torch.ones(16, 32)), quantize(torch.ones(16, 32))
print(*(name for name in kernels() - before[0] if "shallow_copy" in name))
"""
    imported, used = run_python(FOREIGN_KERNELS + code).splitlines()
    assert imported == "set() set()"
    assert used == "aten/_has_compatible_shallow_copy_type/PythonTLSSnapshot"


def test_torch_still_asks_before_a_plain_tensor_takes_our_data():
    """In a process of its own, since without the hook the sum reads a null address."""
    code = """
        import torch, torch_tiers as tt
        plain = torch.zeros(16, 32)
        try:
            plain.data = tt.quantize(torch.ones(16, 32))
        except tt.FormatError:
            print("refused", float(plain.sum()))
    """
    assert run_python(code).split() == ["refused", "0.0"]


def test_a_module_cast_still_leaves_our_parameter_unswapped():
    layer = tt.quantize(nn.Linear(64, 64), "int8")
    layer.weight.tag, view = "kept", layer.weight[:3]
    assert layer.bfloat16().weight.tag == "kept"
    assert (layer.weight.dtype, view.dtype) == (torch.bfloat16, torch.float32)


def test_the_compiler_still_sees_our_parameter_as_a_wrapper():
    weight = tt.quantize(torch.ones(16, 32))
    assert torch.utils._python_dispatch.is_traceable_wrapper_subclass(weight)

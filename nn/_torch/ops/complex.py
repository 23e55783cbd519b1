"""Sums and products of complex numbers, from their parts. Rotary embeddings are often written with them."""

from __future__ import annotations

from typing import Any

import torch

from lazygrad.nn._torch import layouts
from lazygrad.nn._torch.dispatch import FOR_COMPLEX, Function, elementwise, kernel, named
from lazygrad.nn._torch.memory import DEVICE

Parts = tuple[torch.Tensor, torch.Tensor]  # the real and the imaginary one


def _parts(value: Any, dtype: torch.dtype) -> Parts:
    value = value.to(dtype) if isinstance(value, torch.Tensor) else torch.tensor(value, dtype=dtype, device="cpu")
    return value.real, value.imag


def _product(a: Parts, b: Parts) -> Parts:
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]


def _sum(a: Parts, b: Parts) -> Parts:
    return a[0] + b[0], a[1] + b[1]


def _difference(a: Parts, b: Parts) -> Parts:
    return a[0] - b[0], a[1] - b[1]


def _from_parts(function: Function) -> Function:
    def apply(a: Any, b: Any, alpha: complex = 1) -> Any:
        dtype = torch.result_type(a, b)
        if dtype not in (torch.complex64, torch.complex128) or alpha != 1:
            return NotImplemented
        real, imaginary = function(_parts(a, dtype), _parts(b, dtype))
        shape = tuple(real.shape)
        strides = elementwise(shape, (a, b)) or layouts.row_major(shape)
        result = torch.empty_strided(shape, strides, dtype=dtype, device=DEVICE)
        torch.view_as_real(result).copy_(torch.stack([real, imaginary], -1))
        return result

    return apply


for _name, _function in {"mul": _product, "add": _sum, "sub": _difference}.items():
    FOR_COMPLEX[named(f"{_name}.Tensor")] = _from_parts(_function)


@kernel("conj_physical.out")
def conjugate(tensor: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    return out.resize_(tensor.shape).copy_(tensor.conj().clone())

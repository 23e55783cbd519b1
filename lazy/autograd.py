"""Gradients, with the names and arguments of `torch.autograd`."""

from lazygrad._absent import lookup
from lazygrad.functions.legacy import Variable
from lazygrad.gradients.backward import backward, grad
from lazygrad.gradients.function import Function
from lazygrad.gradients.gradcheck import GradcheckError, gradcheck, gradgradcheck
from lazygrad.tensor.grad_mode import enable_grad, inference_mode, is_grad_enabled, no_grad, set_grad_enabled

__all__ = [
    "Function", "GradcheckError", "Variable", "backward", "enable_grad", "grad", "gradcheck", "gradgradcheck",
    "inference_mode", "is_grad_enabled", "no_grad", "set_grad_enabled",
]  # fmt: skip

__getattr__ = lookup(__name__)


def __dir__() -> list[str]:
    return __all__

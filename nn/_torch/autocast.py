"""`torch.autocast("wgpu")`. PyTorch has a list of ops for each kind of device, and ours follows that for CUDA."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from lazygrad.nn._torch.dispatch import Function, aten
from lazygrad.nn._torch.fallback import Op
from lazygrad.nn._torch.memory import NAME, is_ours

_NARROW = """
    _convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d convolution prelu
    addmm addmv addr matmul einsum mm mv linalg_vecdot linear addbmm baddbmm bmm chain_matmul linalg_multi_dot
    _thnn_fused_lstm_cell _thnn_fused_gru_cell lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
    scaled_dot_product_attention
"""
_FLOAT32 = """
    acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow softplus layer_norm
    native_layer_norm rms_norm group_norm frobenius_norm nuclear_norm cosine_similarity poisson_nll_loss
    cosine_embedding_loss nll_loss nll_loss2d hinge_embedding_loss kl_div l1_loss smooth_l1_loss huber_loss mse_loss
    margin_ranking_loss multilabel_margin_loss soft_margin_loss triplet_margin_loss multi_margin_loss
    binary_cross_entropy binary_cross_entropy_with_logits cross_entropy_loss dist pdist cdist renorm logsumexp
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d upsample_trilinear3d
    upsample_bicubic2d prod softmax log_softmax cumprod cumsum linalg_vector_norm linalg_matrix_norm norm sum
"""
_WIDEST = "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add"

_WITHOUT_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)


def _is_covered(value: Any) -> bool:
    is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
    return is_float and value.dtype is not torch.float64 and is_ours(value)


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if type(value) is list:
        return [_cast(item, dtype) for item in value]
    return value.to(dtype) if _is_covered(value) else value


def _widest(args: Sequence[Any]) -> torch.dtype:
    narrow = torch.get_autocast_dtype(NAME)
    return narrow if all(x.dtype is narrow for x in args if _is_covered(x)) else torch.float32


def _casting(op: Op, choose: Callable[[Sequence[Any]], torch.dtype]) -> Function:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        with torch._C._ExcludeDispatchKeyGuard(_WITHOUT_AUTOCAST):
            dtype = choose(args)
            return op(*[_cast(each, dtype) for each in args], **kwargs)

    return kernel


def kernels() -> Iterator[tuple[Op, Function]]:
    rules: dict[str, Callable[[Sequence[Any]], torch.dtype]] = {
        _NARROW: lambda _: torch.get_autocast_dtype(NAME),
        _FLOAT32: lambda _: torch.float32,
        _WIDEST: _widest,
    }
    for names, choose in rules.items():
        for packet in [getattr(aten, name) for name in names.split()]:
            for op in [getattr(packet, overload) for overload in packet.overloads()]:
                if torch._C._dispatch_has_kernel(op.name()) and not op._schema.is_mutable:
                    yield op, _casting(op, choose)

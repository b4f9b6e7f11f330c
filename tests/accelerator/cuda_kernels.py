"""What CUDA's kernels compute and refuse, on CPU tensors, for operators whose CPU kernel is missing or takes more."""

import torch

aten = torch.ops.aten


def _widening(op, tensors):
    def kernel(*args, **kwargs):
        assert args[tensors - 1].dtype == args[tensors - 2].dtype
        return op(*(x.float() for x in args[:tensors]), **kwargs).to(args[tensors])

    return kernel


def _batch_norm(*args):
    return *aten.native_batch_norm(*args), torch.empty(0, dtype=torch.uint8)


def _batch_norm_backward(x, grad, weight, running_mean, running_var, mean, inverse_std, eps, reserve=None):
    statistics = running_mean, running_var, mean, inverse_std
    return aten.native_batch_norm_backward(grad, x, weight, *statistics, True, eps, [True] * 3)


def _scaled_mm(a, b, scale_a, scale_b, bias=None, scale_result=None, out_dtype=None, use_fast_accum=False):
    assert a.stride(1) == b.stride(0) == 1, "cuBLASLt multiplies only a row-major by a column-major matrix"
    assert b.shape[0] % 16 == b.shape[1] % 16 == 0, "both sizes of the second matrix must be multiples of 16"

    def scaled(x, scale):
        """A scale serves the whole matrix, a row or column, or a block."""
        scale = torch.atleast_2d(scale)
        return x.float() * scale.kron(torch.ones(len(x) // len(scale), x.shape[1] // scale.shape[1]))

    out = scaled(a, scale_a.contiguous()) @ scaled(b, scale_b.contiguous())
    return (out if bias is None else out + bias).to(out_dtype or a.dtype)


KERNELS = {
    aten.mm.dtype: _widening(torch.mm, 2),
    aten.bmm.dtype: _widening(torch.bmm, 2),
    aten.addmm.dtype: _widening(torch.addmm, 3),
    aten.baddbmm.dtype: _widening(torch.baddbmm, 3),
    aten.cudnn_batch_norm.default: _batch_norm,
    aten.cudnn_batch_norm_backward.default: _batch_norm_backward,
    aten.miopen_batch_norm.default: aten.native_batch_norm,
    aten.miopen_batch_norm_backward.default: _batch_norm_backward,
    aten._scaled_mm.default: _scaled_mm,
    aten.histc.default: lambda x, *args: torch.histc(x.double(), *args).to(x.dtype),
}

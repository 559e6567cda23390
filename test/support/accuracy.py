"""How close a result must be: about as close to fp64 as plain PyTorch gets at the same precision."""

import torch
from buffers import bits
from torch.overrides import TorchFunctionMode

ERROR_MULTIPLE = 2

# An fp32 result has no final rounding that would hide the order of its sums or a fast exponential.
FP32_EPS = 32 * torch.finfo(torch.float32).eps


class RoundedProducts(TorchFunctionMode):
    """Makes a reference round the operands and results of its matrix products, as a model in `dtype` does."""

    def __init__(self, dtype):
        super().__init__()
        # A product of FP8 operands, which bf16 holds exactly, has a bf16 result.
        self.dtype = torch.bfloat16 if dtype.itemsize == 1 else dtype

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is not torch.einsum:
            return func(*args, **(kwargs or {}))
        equation, *operands = args
        return self._round(func(equation, *map(self._round, operands)))

    def _round(self, tensor):
        return tensor.to(self.dtype).to(tensor.dtype)


def inaccuracy(actual, plain, exact, log_of=None):
    """Says where `actual` is too far from `exact`, or returns None.

    Each row has its own bound, or the large outputs of short requests would excuse any error in the
    small outputs of long ones. One rounding is allowed on top, because `plain` may be exact by luck.
    For the logarithm of a value computed in the dtype `log_of`, that rounding is absolute.
    """
    if actual.numel() == 0:
        return None

    def row_max(tensor):
        return tensor.abs().nan_to_num(0.0, 0.0).amax(-1, keepdim=True)

    info = torch.finfo(actual.dtype)
    rounding = max(info.eps, FP32_EPS) * row_max(exact).clamp(min=info.tiny)
    if log_of is not None:
        rounding += max(torch.finfo(log_of).eps, FP32_EPS)
    allowed = ERROR_MULTIPLE * row_max(plain.double() - exact) + rounding
    actual = actual.double()
    right = ((actual - exact).abs() <= allowed) | (actual == exact) | (actual.isnan() & exact.isnan())
    return _report(~right, actual, exact, allowed)


def fp8_inaccuracy(actual, plain):
    """Says where FP8 values differ by more than a tie that fell the other way, or returns None.

    Such a tie moves a value by one step, and is rare. Rounding in the wrong direction is not.
    """

    def rank(tensor):
        codes = bits(tensor).short()
        return torch.where(codes < 128, codes, 128 - codes)

    steps = (rank(actual) - rank(plain)).abs()
    actual, plain = actual.float(), plain.float()
    steps[actual.isnan() & plain.isnan()] = 0
    allowed = 1 if steps.count_nonzero() <= 2 + steps.numel() // 100 else 0
    wrong = (steps > allowed) | (actual.isfinite() != plain.isfinite())
    return _report(wrong, actual, plain, torch.zeros(()))


def difference(actual, expected):
    """Says where the bits differ, or returns None. All NaNs count as one."""
    wrong = bits(actual) != bits(expected)
    if not wrong.any():
        return None
    actual, expected = actual.double(), expected.double()
    return _report(wrong & ~(actual.isnan() & expected.isnan()), actual, expected, torch.zeros(()))


def _report(wrong, actual, expected, allowed):
    if not wrong.any():
        return None
    rows = torch.atleast_2d(wrong).any(-1)
    leading = rows.reshape(len(rows), -1).any(-1).nonzero().flatten().tolist()
    first = tuple(wrong.nonzero()[0].tolist())
    return (
        f"is wrong in {int(rows.sum())} of {rows.numel()} rows ({int(actual[wrong].isnan().sum())} NaNs), "
        f"at leading indices {leading[:12]}{'...' * (len(leading) > 12)}; {list(first)} is "
        f"{actual[first]:.6g}, not {expected[first]:.6g} +- {allowed.expand(wrong.shape)[first]:.2g}"
    )

"""Tensors inside guarded allocations, with the strides and alignments that callers use.

Bytes are laid out and inspected on the host and move by plain copies, so a GPU runs no kernel but
the one under test. That keeps the suite quick, above all under compute-sanitizer.
"""

import torch

POISON = 0xFF  # NaN in every floating-point type, and -1 in every index type.
GUARD_BYTES = 256

# "padded" permutes the outer dimensions and leaves gaps that keep 16-byte alignment, "odd" does the
# same with gaps that break it, and "mixed" picks one of the others for each tensor. An op need not
# accept the one further layout, "spread", whose last stride is 2.
LAYOUTS = ("dense", "padded", "odd", "mixed")


def bits(tensor):
    """An integer view, in which NaN equals itself and -0 differs from 0."""
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return tensor.view(integers[tensor.element_size()])


def poisoned(shape, dtype):
    tensor = torch.empty(shape, dtype=dtype)
    tensor.untyped_storage().fill_(POISON)
    return tensor


def _geometry(shape, itemsize, layout, rng):
    """Strides, an offset and the number of elements spanned, for a tensor of `shape`."""
    layout = rng.choice(LAYOUTS[:-1]) if layout == "mixed" else layout
    gap = {"dense": 0, "spread": 0, "padded": 16 // itemsize, "odd": 1}[layout]
    order = list(reversed(range(len(shape))))
    if gap:
        order[1:] = rng.sample(order[1:], len(order[1:]))
    strides, span = [0] * len(shape), 2 if layout == "spread" else 1
    for dim in order:
        strides[dim] = rng.choice([0, 1, 3, 1000]) if gap and shape[dim] == 1 else span
        span = span * max(shape[dim], 1) + gap * rng.choice([0, 1, 1, 3])
    return strides, gap, span


class Buffer:
    """`tensor` is a copy of `value` on `device`, with poison before it, after it and in its gaps.

    A `packed` cache is laid out as if each page were a row of 32-bit words.
    """

    def __init__(self, value, device, layout, rng, packed=False):
        size = value.element_size()
        if packed and layout != "spread":
            (stride, _), offset, span = _geometry((len(value), value.shape[1:].numel() // 4), 4, layout, rng)
            strides, offset, span = (4 * stride, value.shape[2], 1), 4 * offset, 4 * span
        else:
            strides, offset, span = _geometry(value.shape, size, layout, rng)
        self._dtype = value.dtype
        self._geometry = (value.shape, strides, GUARD_BYTES // size + offset)
        self._initial = poisoned(2 * GUARD_BYTES + (offset + span) * size, torch.uint8)
        self.bytes = torch.empty_like(self._initial, device=device)
        self.tensor = self._view(self.bytes).detach()
        self.load(value)

    def _view(self, raw):
        return raw.view(self._dtype).as_strided(*self._geometry)

    def load(self, value):
        """Put new data at the same address."""
        self._view(self._initial).copy_(value)
        self.reset()

    def reset(self):
        self.bytes.copy_(self._initial)

    def is_unchanged(self):
        return torch.equal(self.bytes.cpu(), self._initial)

    def read(self):
        """The tensor on the host, and whether every byte around it is still poison."""
        raw = self.bytes.to("cpu", copy=True)
        value = self._view(raw).clone(memory_format=torch.contiguous_format)
        bits(self._view(raw)).copy_(bits(self._view(self._initial)))
        return value, torch.equal(raw, self._initial)

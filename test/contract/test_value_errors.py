"""A bad argument is a ValueError by every way of calling, and no other failure becomes one."""

import pytest
import torch

import torch_fi_ops as fi
from torch_fi_ops import _value_errors


def test_a_wrapper_an_overload_and_a_packet_raise_it():
    for function in fi.rmsnorm, torch.ops.fi.rmsnorm.default, torch.ops.fi.rmsnorm:
        with pytest.raises(ValueError, match=r"^rmsnorm: x has shape \[\]"):
            function(torch.ones(()), None)


@pytest.mark.parametrize(
    ("message", "kind"),
    [
        ("paged_decode: q has 7 heads, but needs a multiple of k_cache's 2", ValueError),
        ("torch_fi_ops: an illegal memory access was encountered", RuntimeError),
        ("allreduce: the communicator is closed", RuntimeError),
        (
            "allreduce: rank 1 timed out after waiting 2 s, and every rank needs a new communicator",
            RuntimeError,
        ),
        ("fi::rmsnorm() Expected a value of type 'Tensor' for argument 'x'", RuntimeError),
        ("CUDA error: out of memory", RuntimeError),
    ],
)
def test_only_the_checks_errors_are_converted(message, kind):
    def op():
        raise RuntimeError(message)

    with pytest.raises(kind) as error:
        _value_errors._with_value_errors(op)()
    assert str(error.value) == message

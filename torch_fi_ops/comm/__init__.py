"""All-reduce, alone or fused with a residual add, RMSNorm and FP8 quantisation after it."""

from .communicator import Communicator

__all__ = ["Communicator"]

"""Switches a Hugging Face model to torch_fi_ops: `pip install "torch_fi_ops[transformers]"`."""

from . import _version  # noqa: F401  First, so that a wrong version is named before another import fails.
from ._patch import Report, patch

__all__ = ["Report", "patch"]

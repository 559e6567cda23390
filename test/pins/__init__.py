"""Each op's schemas and error messages, by name."""

from . import attention, cache, norm, topk

PINS = attention.PINS | cache.PINS | norm.PINS | topk.PINS

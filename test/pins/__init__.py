"""Each op's schemas and error messages, by name."""

from . import attention, cache, mla, norm, topk

PINS = attention.PINS | cache.PINS | mla.PINS | norm.PINS | topk.PINS

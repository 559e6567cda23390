"""Each op's schemas and error messages, by name."""

from . import attention, cache, merge, mla, norm, topk

PINS = attention.PINS | cache.PINS | merge.PINS | mla.PINS | norm.PINS | topk.PINS

"""Each pin is a statement of its own, since expecttest cannot rewrite a string within an assignment."""

from . import attention, cache, indexer, linear, merge, mla, norm, sampling, topk

_FAMILIES = (attention, cache, indexer, linear, merge, mla, norm, sampling, topk)
PINS = {name: pin for family in _FAMILIES for name, pin in family.PINS.items()}

"""`mla_decode` on an FP8 cache. Compare with the `mla` case of the same size."""

from benchmarks.case import Builder
from benchmarks.mla import Mla


class MlaFp8(Mla):
    def peers(self) -> dict[str, Builder]:
        return {}

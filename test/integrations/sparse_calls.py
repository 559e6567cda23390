"""Tokens that name their own keys, as FlashMLA's and FlashInfer's callers pass them, and plain attention."""

import math

import torch
from accuracy import RoundedProducts, inaccuracy

import torch_fi_ops as fi

BATCH, Q_LEN, K, PAGES, PAGE_SIZE, SCALE = 3, 2, 128, 5, 64, 0.07


class Selection:
    def __init__(self, device, heads=16, packed=False):
        torch.manual_seed(0)
        self.device, keys = device, PAGES * PAGE_SIZE
        self.q = torch.randn(BATCH, Q_LEN, heads, 576, device=device).bfloat16()
        self.rows = torch.randn(keys, 576, device=device).bfloat16()
        self.cache = self.rows.view(PAGES, PAGE_SIZE, 576)
        if packed:
            self.cache = torch.empty(PAGES, PAGE_SIZE, 656, dtype=torch.uint8, device=device)
            fi.append_packed(self.rows, self.cache, torch.arange(keys, device=device), pow2_scales=True)
            values, scales, rope = self.cache.view(keys, 656).split([512, 16, 128], -1)
            latent = values.view(torch.float8_e4m3fn).float() * scales.view(torch.float32).repeat_interleave(
                128, 1
            )
            self.rows = torch.cat([latent.bfloat16(), rope.view(torch.bfloat16)], -1)
        slots = torch.rand(BATCH, Q_LEN, keys, device=device).argsort()[..., :K].int()
        self.slots = slots.masked_fill(torch.rand(slots.shape, device=device) < 0.2, -1)
        self.slots[1, 0] = -1
        self.sink = torch.randn(heads, device=device) + 5
        self.sink[:2] = torch.tensor([math.inf, -math.inf])

    def ints(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def decode(self, sink=False, lengths=False):
        arguments = {"q": self.q, "k_cache": self.cache[:, :, None], "indices": self.slots, "head_dim_v": 512}
        arguments |= dict.fromkeys(["block_table", "cache_seqlens", "tile_scheduler_metadata"])
        arguments |= {"softmax_scale": SCALE, "is_fp8_kvcache": self.cache.itemsize == 1}
        return arguments | self._extras(sink, lengths and [70, 128, 0])

    def prefill(self, sink=False, lengths=False):
        """Half of the holes are past the last key."""
        beyond = len(self.rows) + torch.arange(K, dtype=torch.int32, device=self.device) - 1
        indices = torch.where((self.slots < 0) & (beyond % 2 == 0), beyond, self.slots).view(-1, 1, K)
        arguments = {
            "q": self.q.flatten(0, 1),
            "kv": self.rows[:, None],
            "indices": indices,
            "sm_scale": SCALE,
        }
        return arguments | self._extras(sink, lengths and [70, 128, 9, 1, 0, 64])

    def _extras(self, sink, lengths):
        return ({"attn_sink": self.sink} if sink else {}) | (
            {"topk_length": self.ints(lengths)} if lengths else {}
        )

    def flashinfer(self, **options):
        arguments = {"query": self.q, "kv_cache": self.cache[:, None], "workspace_buffer": torch.empty(0)}
        arguments |= {"qk_nope_head_dim": 128, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "max_seq_len": K}
        arguments |= {
            "block_tables": self.slots,
            "seq_lens": None,
            "sparse_mla_top_k": K,
            "bmm1_scale": SCALE,
        }
        return arguments | options

    def _attend(self, dtype, counts, sink):
        slots = self.slots.flatten(0, 1)
        hidden = (slots < 0) | (torch.arange(K, device=self.device) >= self.ints(counts)[:, None])
        keys = self.rows.to(dtype)[slots]
        scores = torch.einsum("thd,tkd->thk", self.q.flatten(0, 1).to(dtype), keys) * SCALE
        scores = scores.masked_fill(hidden[:, None], -math.inf)
        lse = scores.logsumexp(-1)
        total = lse if sink is None else torch.logaddexp(lse, sink.to(dtype))
        return torch.einsum(
            "thk,tkd->thd", (scores - total[..., None]).exp().nan_to_num(), keys[..., :512]
        ), lse

    def check(self, out, lse, counts=(K,) * (BATCH * Q_LEN), sink=None, empty_lse=-math.inf):
        """`out` is `[T, H, 512]`. `lse` is `[T, H]`, in natural logs and without the sink."""
        exact_out, exact_lse = self._attend(torch.float64, counts, sink)
        with RoundedProducts(torch.bfloat16):
            plain_out, _ = self._attend(torch.float32, counts, sink)
        assert out.shape == exact_out.shape and out.dtype == torch.bfloat16
        assert inaccuracy(out, plain_out, exact_out) is None
        expected = exact_lse.masked_fill(exact_lse == -math.inf, empty_lse).float()
        torch.testing.assert_close(lse, expected, rtol=0, atol=torch.finfo(torch.bfloat16).eps)

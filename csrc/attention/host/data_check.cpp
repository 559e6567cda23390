#include "attention/host/data_check.h"

namespace fi::attention {

void check_data(const Call& call, const Params& p) {
  if (p.packed() && p.batch == 0 && (p.cu_seqlens_q[0] < 0 || p.cu_seqlens_q[0] > p.q_tokens)) {
    call.fail("cu_seqlens_q[0] is ", p.cu_seqlens_q[0], ", but must be within q's ", p.q_tokens, " rows");
  }
  for (int i = 0; i < p.batch; ++i) {
    const Request r = read_request(p, i);
    if (r.fault == Fault::length && p.ragged()) {
      call.fail("cu_seqlens_k goes from ", p.cu_seqlens_k[i], " to ", p.cu_seqlens_k[i + 1], " at request ",
                i, ", but must not fall, nor leave k's ", p.max_keys, " rows");
    } else if (r.fault == Fault::length) {
      call.fail("seq_lens[", i, "] is ", p.seq_lens[i], ", but must be from 0 to the ", p.max_keys,
                " tokens that a row of block_tables holds");
    } else if (r.fault == Fault::offsets) {
      call.fail("cu_seqlens_q goes from ", p.cu_seqlens_q[i], " to ", p.cu_seqlens_q[i + 1], " at request ",
                i, ", but must not fall, nor leave q's ", p.q_tokens, " rows");
    } else if (r.fault == Fault::too_many_queries) {
      call.fail("cu_seqlens_q gives request ", i, " ", r.q_len, " queries, but max_q_len is ", p.max_q_len);
    }
    if (p.ragged() || r.q_len == 0 || r.first_key == r.length) continue;
    const Indices pages = table_row(p, i);
    for (int j = 0; p.sparse && j < r.length; ++j) {
      if (pages[j] < -1 || pages[j] >= p.pages) {
        call.fail("slots[", i, ", ", j, "] is ", pages[j], ", but must be -1 or one of the cache's ", p.pages,
                  " slots");
      }
    }
    if (p.sparse) continue;
    for (int j = p.page_size.quotient(r.first_key); j <= p.page_size.quotient(r.length - 1); ++j) {
      if (pages[j] < 0 || pages[j] >= p.pages) {
        call.fail("block_tables[", i, ", ", j, "] is ", pages[j], ", but must be one of the cache's ",
                  p.pages, " pages");
      }
    }
  }
}

}  // namespace fi::attention

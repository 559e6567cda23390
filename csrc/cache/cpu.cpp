// Cache writes on the CPU, with or without RoPE.
#include <algorithm>
#include <cmath>

#include "cache/params.h"
#include "cpu/buffer.h"
#include "cpu/convert.h"
#include "host/parallel.h"

namespace fi::cache {
namespace {

constexpr int64_t kElementsPerThread = 1 << 15;
// Slots are dealt to threads in runs of this many, so that neighbours seldom share a cache line.
constexpr int64_t kSlotRun = 16;

// Normalises and rotates the heads of q, or those of K.
class Rotator {
 public:
  Rotator(const RopeParams& p, const Floats& weight)
      : p_(p), width_(p.kv.writes[0].width), normalizes_(weight.data) {
    if (normalizes_) cpu::load_row(weight.dtype, weight.data, width_, weight_);
  }

  void start_token(int64_t token) {
    const int64_t position = p_.positions.data ? p_.positions[token] : token;
    const int pairs = p_.rotary_dim / 2;
    for (int i = 0; i < 2; ++i) {
      cpu::load_row(p_.cos_sin_dtype, p_.cos_sin[i].at(position, 0), pairs, cos_sin_ + i * pairs);
    }
  }

  // The head in fp32, valid until the next call.
  float* rotated(const char* head) {
    cpu::load_row(p_.kv.dtype, head, width_, row_);
    if (normalizes_) normalize();
    p_.interleaved ? rotate<2>(row_ + 1) : rotate<1>(row_ + p_.rotary_dim / 2);
    return row_;
  }

 private:
  using Sums = cpu::Vector<8>;
  static_assert(kMaxRopeHeadDim % Sums::kSize == 0);

  const RopeParams& p_;
  const int width_;
  const bool normalizes_;
  // `row_` stays 0 past the head's end.
  alignas(64) float row_[kMaxRopeHeadDim] = {}, weight_[kMaxRopeHeadDim], cos_sin_[kMaxRopeHeadDim];

  void normalize() {
    Sums squares{};
    for (int i = 0; i < width_; i += Sums::kSize) {
      const Sums x = Sums::load(row_ + i);
      squares.lanes += x.lanes * x.lanes;
    }
    const float inverse_rms = 1 / std::sqrt(squares.sum() / width_ + p_.eps);
#pragma omp simd
    for (int i = 0; i < width_; ++i) row_[i] = row_[i] * inverse_rms * weight_[i];
  }

  template <int kStep>
  void rotate(float* partners) {
    const int pairs = p_.rotary_dim / 2;
    const float *cos = cos_sin_, *sin = cos_sin_ + pairs;
#pragma omp simd
    for (int i = 0; i < pairs; ++i) {
      const float a = row_[i * kStep], b = partners[i * kStep];
      row_[i * kStep] = a * cos[i] - b * sin[i];
      partners[i * kStep] = b * cos[i] + a * sin[i];
    }
  }
};

// Each slot has one writer, so the last of the tokens that share a slot wins, whatever the threads do.
// `keys` is null if they are stored as they are.
FI_VECTORIZED void append_shares(const Params& p, Rotator* keys, int64_t shares, int64_t begin, int64_t end) {
  const cpu::Buffer row(greater(p.writes[0].width, p.writes[1].width));
  for (int64_t token = 0; token < p.tokens; ++token) {
    const int64_t slot = p.slots[token], share = slot / kSlotRun % shares;
    if (slot < 0 || share < begin || share >= end) continue;
    const int64_t page = slot / p.page_size, offset = slot % p.page_size;
    if (keys) keys->start_token(token);
    for (const Write& write : p.writes) {
      for (int head = 0; head < write.heads; ++head) {
        const char* from = write.x.at(token, head);
        char* to = write.pool.at(page, offset, head);
        if (keys && &write == p.writes) {
          cpu::store_scaled_row(keys->rotated(from), write.width, write.scale[head], p.cache_dtype, to);
        } else if (!write.scale.given() && p.dtype == p.cache_dtype) {
          std::copy_n(from, int64_t{write.width} * size_of(p.dtype), to);
        } else {
          cpu::load_row(p.dtype, from, write.width, row.data());
          cpu::store_scaled_row(row.data(), write.width, write.scale[head], p.cache_dtype, to);
        }
      }
    }
  }
}

FI_VECTORIZED void rotate_queries(const RopeParams& p, int64_t begin, int64_t end) {
  Rotator queries(p, p.q_norm);
  for (int64_t token = begin; token < end; ++token) {
    queries.start_token(token);
    for (int head = 0; head < p.q_heads; ++head) {
      cpu::store_row(queries.rotated(p.q.at(token, head)), p.kv.writes[0].width, p.kv.dtype,
                     p.out.at(token, head));
    }
  }
}

// As `append_shares`.
FI_VECTORIZED void pack_shares(const PackedParams& packed, int64_t shares, int64_t begin, int64_t end) {
  const Params& p = packed.rows;
  alignas(64) float row[kLatentValues];
  for (int64_t token = 0; token < p.tokens; ++token) {
    const int64_t slot = p.slots[token], share = slot / kSlotRun % shares;
    if (slot < 0 || share < begin || share >= end) continue;
    const auto [values, scales] = packed.place(slot);
    cpu::load_row(p.dtype, p.writes[0].x.at(token, 0), p.writes[0].width, row);
    for (int first = 0; first < p.writes[0].width; first += kPackedGroup) {
      float *group = row + first, amax = 0;
      for (int i = 0; i < kPackedGroup; ++i) amax = greater(amax, std::abs(group[i]));  // Skips NaN.
      const float scale = packed_scale(amax, packed.latent, packed.pow2_scales);
      reinterpret_cast<float*>(scales)[first / kPackedGroup] = scale;
#pragma omp simd
      for (int i = 0; i < kPackedGroup; ++i) {
        const float x = group[i] / scale;
        group[i] = cpu::select(x != x, NAN, x);  // A GPU's NaN has no sign.
      }
      cpu::store_row(group, kPackedGroup, DType::e4m3, values + first);
    }
    if (packed.latent && p.dtype == DType::bf16) {
      std::copy_n(p.writes[1].x.at(token, 0), 2 * kLatentRope, values + kLatentRopeOffset);
    } else if (packed.latent) {
      cpu::load_row(p.dtype, p.writes[1].x.at(token, 0), kLatentRope, row);
      cpu::store_row(row, kLatentRope, DType::bf16, values + kLatentRopeOffset);
    }
  }
}

int64_t count_shares(const Params& p, int64_t other_elements) {
  int64_t elements = other_elements;
  for (const Write& write : p.writes) elements += p.tokens * write.heads * write.width;
  return clamp<int64_t>(elements / kElementsPerThread, 1, thread_count());
}

}  // namespace

void append_cpu(const Params& p) {
  const int64_t shares = count_shares(p, 0);
  parallel_for(shares, 1, [&](int64_t begin, int64_t end) { append_shares(p, nullptr, shares, begin, end); });
}

void append_packed_cpu(const PackedParams& p) {
  const int64_t shares = count_shares(p.rows, 0);
  parallel_for(shares, 1, [&](int64_t begin, int64_t end) { pack_shares(p, shares, begin, end); });
}

void rope_append_cpu(const RopeParams& p) {
  const int64_t shares = count_shares(p.kv, p.q_tokens * p.q_heads * p.kv.writes[0].width);
  parallel_for(shares, 1, [&](int64_t begin, int64_t end) {
    rotate_queries(p, p.q_tokens * begin / shares, p.q_tokens * end / shares);
    Rotator keys(p, p.k_norm);
    append_shares(p.kv, &keys, shares, begin, end);
  });
}

}  // namespace fi::cache

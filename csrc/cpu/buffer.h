// Working memory for CPU kernels.
#pragma once

#include <memory>
#include <new>

#include "core/base.h"
#include "cpu/simd.h"

namespace fi::cpu {

constexpr int64_t round_up(int64_t x, int64_t multiple) { return ceil_div(x, multiple) * multiple; }

// Floats that start as 0, aligned so that no vector straddles two cache lines.
class Buffer {
 public:
  explicit Buffer(int64_t count) : data_(new (kAlignment) float[count]()) {}
  float* data() const { return data_.get(); }

 private:
  static constexpr std::align_val_t kAlignment{kLanes * sizeof(float)};
  struct Free {
    void operator()(float* data) const { operator delete[](data, kAlignment); }
  };
  std::unique_ptr<float, Free> data_;
};

}  // namespace fi::cpu

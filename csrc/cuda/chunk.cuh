// Eight consecutive elements of a row, the unit in which a thread reads and writes it.
#pragma once

#include "cuda/numeric.cuh"

namespace fi::cuda {

constexpr int kChunk = 8;

struct Chunk {
  float values[kChunk];

  __device__ float& operator[](int i) { return values[i]; }
  __device__ float operator[](int i) const { return values[i]; }
};

// A chunk as it lies in memory. Loading several before widening any keeps them all in flight.
struct RawChunk {
  uint32_t words[kChunk];

  // Of `count` elements, the first eight at most are read, and the rest are zeros. An `aligned` row has
  // only whole chunks. The type is 16 or 32 bits wide.
  static __device__ __forceinline__ RawChunk load(DType type, const char* from, int count, bool aligned) {
    RawChunk raw{};
    if (aligned) {
      const auto* vectors = reinterpret_cast<const uint4*>(from);
      const uint4 a = count > 0 ? vectors[0] : uint4{},
                  b = count > 0 && type == DType::f32 ? vectors[1] : uint4{};
      raw = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
    } else if (type == DType::f32) {
#pragma unroll
      for (int i = 0; i < kChunk; ++i)
        raw.words[i] = i < count ? reinterpret_cast<const uint32_t*>(from)[i] : 0;
    } else {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        if (i < count) raw.words[i / 2] |= uint32_t{reinterpret_cast<const uint16_t*>(from)[i]} << i % 2 * 16;
      }
    }
    return raw;
  }

  static __device__ __forceinline__ RawChunk narrow(DType type, const Chunk& x) {
    RawChunk raw{};
    if (type == DType::f32) {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) raw.words[i] = __float_as_uint(x[i]);
    } else if (size_of(type) == 2) {
#pragma unroll
      for (int i = 0; i < kChunk; i += 2) raw.words[i / 2] = pack(type, x[i], x[i + 1]);
    } else {
#pragma unroll
      for (int i = 0; i < kChunk; i += 4) {
        raw.words[i / 4] = pack_fp8(type, x[i], x[i + 1]) | pack_fp8(type, x[i + 2], x[i + 3]) << 16;
      }
    }
    return raw;
  }

  __device__ __forceinline__ Chunk widen(DType type) const {
    Chunk x;
#pragma unroll
    for (int i = 0; i < kChunk; i += 2) {
      const float2 pair = type == DType::f32
                              ? float2{__uint_as_float(words[i]), __uint_as_float(words[i + 1])}
                              : unpack(type, words[i / 2]);
      x[i] = pair.x, x[i + 1] = pair.y;
    }
    return x;
  }

  __device__ __forceinline__ void store(int element_bytes, char* to, int count, bool aligned) const {
    if (count <= 0) return;
    if (!aligned) {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        if (i < count && element_bytes == 4) reinterpret_cast<uint32_t*>(to)[i] = words[i];
        if (i < count && element_bytes == 2) reinterpret_cast<uint16_t*>(to)[i] = words[i / 2] >> i % 2 * 16;
        if (i < count && element_bytes == 1) to[i] = words[i / 4] >> i % 4 * 8;
      }
    } else if (element_bytes == 1) {
      *reinterpret_cast<uint2*>(to) = {words[0], words[1]};
    } else {
      reinterpret_cast<uint4*>(to)[0] = {words[0], words[1], words[2], words[3]};
      if (element_bytes == 4) reinterpret_cast<uint4*>(to)[1] = {words[4], words[5], words[6], words[7]};
    }
  }
};

}  // namespace fi::cuda

// CPU kernels are plain loops that the compiler vectorises, once for each instruction set.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>

// Compiles a function, with all that it calls, for AVX-512, AVX2 and plain x86-64. The loader picks one.
#if defined(__x86_64__) && defined(__GLIBC__) && __GNUC__ >= 12
#define FI_VECTORIZED [[gnu::target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default"), gnu::flatten]]
#define FI_NATIVE_LANES \
  (__builtin_cpu_supports("x86-64-v4") ? 16 : __builtin_cpu_supports("x86-64-v3") ? 8 : 4)
#else
#define FI_VECTORIZED [[gnu::flatten]]
#define FI_NATIVE_LANES 4
#endif

namespace fi::cpu {

// The floats in the widest vector.
constexpr int kLanes = 16;

// For values that must stay in registers, which only a vector of the machine's own width does.
template <int kCount>
struct Vector {
  static constexpr int kSize = kCount;
  typedef float Lanes __attribute__((vector_size(kCount * sizeof(float))));
  Lanes lanes;

  static Vector load(const float* from) {
    Vector v;
    std::memcpy(&v.lanes, from, sizeof v);
    return v;
  }
  void store(float* to) const { std::memcpy(to, &lanes, sizeof lanes); }

  // Adds halves, down to one lane.
  float sum() const {
    if constexpr (kCount == 2) {
      const auto [low, high] = std::bit_cast<std::array<float, 2>>(*this);
      return low + high;
    } else {
      const auto [low, high] = std::bit_cast<std::array<Vector<kCount / 2>, 2>>(*this);
      return Vector<kCount / 2>{low.lanes + high.lanes}.sum();
    }
  }
};

// Calls `body` with the Vector of the clone that the loader picked.
template <class Body>
void with_native_vector(Body body) {
  const int lanes = FI_NATIVE_LANES;
  lanes == 16 ? body(Vector<16>{}) : lanes == 8 ? body(Vector<8>{}) : body(Vector<4>{});
}

inline int32_t bits_of(float x) { return std::bit_cast<int32_t>(x); }
inline float float_of(int32_t bits) { return std::bit_cast<float>(bits); }

// The compiler may turn `?:` into a branch around float arithmetic, and then not vectorise the loop.
inline int32_t select(bool condition, int32_t yes, int32_t no) {
  return no ^ ((yes ^ no) & -int32_t{condition});
}
inline float select(bool condition, float yes, float no) {
  return float_of(select(condition, bits_of(yes), bits_of(no)));
}

}  // namespace fi::cpu

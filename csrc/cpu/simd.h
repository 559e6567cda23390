// CPU kernels are plain loops that the compiler vectorises, once for each instruction set.
#pragma once

#include <bit>
#include <cstdint>

// Compiles a function, with all that it calls, for AVX-512, AVX2 and plain x86-64. The loader picks one.
#if defined(__x86_64__) && defined(__GLIBC__) && __GNUC__ >= 12
#define FI_VECTORIZED [[gnu::target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default"), gnu::flatten]]
#else
#define FI_VECTORIZED [[gnu::flatten]]
#endif

namespace fi::cpu {

// The floats in the widest vector.
constexpr int kLanes = 16;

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

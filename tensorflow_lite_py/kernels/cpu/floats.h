// Moves rows between their stored type and the float32 that all arithmetic runs in.
//
// The loops are plain, and the compiler vectorises them once for each instruction set. Only
// float16 needs help, so that is all that `Portable` and `Avx2` hold.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

// A function takes on its caller's instruction set only if it is inlined.
#define TFL_INLINE [[gnu::always_inline]] inline

namespace tfl {

enum class Type { kFloat32, kBfloat16, kFloat16, kOther };

template <class To, class From>
TFL_INLINE To BitCast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

TFL_INLINE float FromBfloat16(uint16_t bits) { return BitCast<float>(uint32_t{bits} << 16); }

// The nearest bfloat16, ties to even, in the upper half of the result.
TFL_INLINE uint32_t NearestBfloat16(float x) {
  uint32_t bits = BitCast<uint32_t>(x);
  return (x != x ? 0x7FC00000u : bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000u;
}

// XLA flushes subnormal float32 to zero, so neither conversion passes through one.
struct Portable {
  TFL_INLINE static void FromFloat16(const uint16_t* from, float* to, int64_t count) {
    for (int64_t i = 0; i < count; ++i) {
      int32_t size = from[i] & 0x7FFF;
      int32_t rebiased = (size << 13) + ((size >= 0x7C00 ? 255 - 31 : 127 - 15) << 23);
      uint32_t bits = size < 0x400 ? BitCast<uint32_t>(size * 0x1p-24f) : rebiased;
      to[i] = BitCast<float>(bits | (from[i] & 0x8000u) << 16);
    }
  }

  TFL_INLINE static void ToFloat16(const float* from, uint16_t* to, int64_t count) {
    for (int64_t i = 0; i < count; ++i) {
      uint32_t bits = BitCast<uint32_t>(from[i]), size = bits & 0x7FFFFFFF;
      // The last bit of a float32 near 0.5 is worth one subnormal float16, so the sum rounds.
      uint32_t subnormal = BitCast<uint32_t>(BitCast<float>(size) + 0.5f) & 0x7FF;
      uint32_t normal = (size - ((127 - 15) << 23) + 0xFFF + ((size >> 13) & 1)) >> 13;
      uint32_t half = size < (127 - 14) << 23 ? subnormal : std::min(normal, 0x7C00u);
      to[i] = (size > 0x7F800000 ? 0x7E00 : half) | (bits >> 16 & 0x8000);
    }
  }
};

#if defined(__x86_64__)
#define TFL_AVX2 gnu::target("avx2,f16c")

struct Avx2 {
  [[TFL_AVX2]] static void FromFloat16(const uint16_t* from, float* to, int64_t count) {
    int64_t i = 0;
    for (; i + 8 <= count; i += 8) {
      __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i));
      _mm256_storeu_ps(to + i, _mm256_cvtph_ps(halves));
    }
    for (; i < count; ++i) to[i] = _cvtsh_ss(from[i]);
  }

  [[TFL_AVX2]] static void ToFloat16(const float* from, uint16_t* to, int64_t count) {
    int64_t i = 0;
    for (; i + 8 <= count; i += 8) {
      __m128i halves = _mm256_cvtps_ph(_mm256_loadu_ps(from + i), _MM_FROUND_TO_NEAREST_INT);
      _mm_storeu_si128(reinterpret_cast<__m128i*>(to + i), halves);
    }
    for (; i < count; ++i) to[i] = _cvtss_sh(from[i], _MM_FROUND_TO_NEAREST_INT);
  }
};
#endif

constexpr int64_t kStrip = 256;  // how many float16 are converted on the stack at a time

// Calls `use(i, x)` for each of the numbers at `from`.
template <class Isa, class Use>
TFL_INLINE void ForEachFloat(Type type, const void* from, int64_t count, Use use) {
  auto* wide = static_cast<const float*>(from);
  auto* narrow = static_cast<const uint16_t*>(from);
  if (type == Type::kFloat32) {
    for (int64_t i = 0; i < count; ++i) use(i, wide[i]);
  } else if (type == Type::kBfloat16) {
    for (int64_t i = 0; i < count; ++i) use(i, FromBfloat16(narrow[i]));
  } else {
    for (int64_t start = 0; start < count; start += kStrip) {
      float strip[kStrip];
      int64_t length = std::min(kStrip, count - start);
      Isa::FromFloat16(narrow + start, strip, length);
      for (int64_t i = 0; i < length; ++i) use(start + i, strip[i]);
    }
  }
}

template <class Isa>
TFL_INLINE void Load(Type type, const void* from, float* __restrict to, int64_t count) {
  if (type == Type::kFloat16)
    return Isa::FromFloat16(static_cast<const uint16_t*>(from), to, count);
  ForEachFloat<Isa>(type, from, count, [=](int64_t i, float x) { to[i] = x; });
}

template <class Isa>
TFL_INLINE void Accumulate(Type type, const void* from, float weight, float* __restrict sums,
                           int64_t count) {
  ForEachFloat<Isa>(type, from, count, [=](int64_t i, float x) { sums[i] += weight * x; });
}

template <class Isa>
TFL_INLINE void Store(Type type, const float* __restrict from, void* to, int64_t count) {
  auto* wide = static_cast<float*>(to);
  auto* narrow = static_cast<uint16_t*>(to);
  if (type == Type::kFloat32) {
    for (int64_t i = 0; i < count; ++i) wide[i] = from[i];
  } else if (type == Type::kBfloat16) {
    for (int64_t i = 0; i < count; ++i) narrow[i] = NearestBfloat16(from[i]) >> 16;
  } else {
    Isa::ToFloat16(from, narrow, count);
  }
}

template <class Isa>
TFL_INLINE void RoundToFloat16(const float* from, float* to, int64_t count) {
  for (int64_t start = 0; start < count; start += kStrip) {
    uint16_t strip[kStrip];
    int64_t length = std::min(kStrip, count - start);
    Isa::ToFloat16(from + start, strip, length);
    Isa::FromFloat16(strip, to + start, length);
  }
}

}  // namespace tfl

// Vectors of the float32 that all arithmetic runs in, and the types that rows are stored in.
//
// The library is built once for each instruction set, and `kLanes` follows the compiler's flags.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#if defined(__F16C__)
#include <immintrin.h>
#endif

namespace tfl {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

enum class Type { kFloat32, kBfloat16, kFloat16, kOther };

template <class To, class From>
To BitCast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

template <class Number, int kCount>
struct VectorOf {
  typedef Number type __attribute__((vector_size(sizeof(Number) * kCount)));
};

// Reads and writes `kCount` numbers of a row that is stored as `kType`.
template <Type kType, int kCount>
struct Lanes {
  using Floats = typename VectorOf<float, kCount>::type;
  using Ints = typename VectorOf<int32_t, kCount>::type;
  using Bits = typename VectorOf<uint32_t, kCount>::type;
  using Halves = typename VectorOf<uint16_t, kCount>::type;
  using Stored = std::conditional_t<kType == Type::kFloat32, Floats, Halves>;
  using Wide = Lanes<Type::kFloat32, kCount>;

  static Floats Load(const void* row, int64_t at) {
    Stored stored;
    std::memcpy(&stored, static_cast<const char*>(row) + at * kBytes, sizeof stored);
    return Widen(stored);
  }

  static void Store(void* row, int64_t at, Floats x) {
    Stored stored = Narrow(x);
    std::memcpy(static_cast<char*>(row) + at * kBytes, &stored, sizeof stored);
  }

  static Floats Round(Floats x) {
    if constexpr (kType == Type::kBfloat16) return BitCast<Floats>(NearestBfloat16(x) & 0xFFFF0000);
    return Widen(Narrow(x));
  }

 private:
  static constexpr int64_t kBytes = sizeof(Stored) / kCount;

  // Ties go to even. The answer is the upper half of the result.
  static Bits NearestBfloat16(Floats x) {
    Bits bits = BitCast<Bits>(x);
    return x != x ? Bits{} + 0x7FC00000 : bits + 0x7FFF + (bits >> 16 & 1);
  }

  // XLA flushes subnormal float32 to zero, so neither float16 conversion passes through one.
  static Floats Widen(Stored stored) {
    if constexpr (kType == Type::kFloat32) {
      return stored;
#if defined(__AVX512F__)
    } else if constexpr (kType == Type::kFloat16 && kCount == 16) {
      return _mm512_maskz_cvtph_ps(0xFFFF, BitCast<__m256i>(stored));
#endif
#if defined(__F16C__)
    } else if constexpr (kType == Type::kFloat16 && kCount == 8) {
      return _mm256_cvtph_ps(BitCast<__m128i>(stored));
#endif
    } else {
      Bits bits = __builtin_convertvector(stored, Bits);
      if constexpr (kType == Type::kBfloat16) return BitCast<Floats>(bits << 16);
      Ints size = BitCast<Ints>(bits & 0x7FFF);
      Ints normal = (size << 13) + (size >= 0x7C00 ? Ints{} + (224 << 23) : Ints{} + (112 << 23));
      Ints subnormal = BitCast<Ints>(__builtin_convertvector(size, Floats) * 0x1p-24f);
      return BitCast<Floats>(BitCast<Bits>(size < 0x400 ? subnormal : normal) | bits >> 15 << 31);
    }
  }

  static Stored Narrow(Floats x) {
    if constexpr (kType == Type::kFloat32) {
      return x;
    } else if constexpr (kType == Type::kBfloat16) {
      return __builtin_convertvector(NearestBfloat16(x) >> 16, Halves);
#if defined(__AVX512F__)
    } else if constexpr (kCount == 16) {
      return BitCast<Halves>(_mm512_maskz_cvtps_ph(0xFFFF, x, _MM_FROUND_TO_NEAREST_INT));
#endif
#if defined(__F16C__)
    } else if constexpr (kCount == 8) {
      return BitCast<Halves>(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#endif
    } else {
      Bits size = BitCast<Bits>(x) & 0x7FFFFFFF, infinity = Bits{} + 0x7C00;
      // The last bit of a float32 near 0.5 is worth one subnormal float16, so the sum rounds.
      Bits subnormal = BitCast<Bits>(BitCast<Floats>(size) + 0.5f) & 0x7FF;
      Bits normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
      Bits half = size < 113 << 23 ? subnormal : normal < infinity ? normal : infinity;
      half = size > 0x7F800000 ? infinity | 0x200 : half;
      return __builtin_convertvector(half | BitCast<Bits>(x) >> 31 << 15, Halves);
    }
  }
};

// Calls `visit(lanes, at)` along a row: with whole vectors, then with smaller ones.
template <Type kType, int kCount = kLanes, class Visit>
void AlongRow(int64_t width, Visit visit, int64_t at = 0) {
  for (; at + kCount <= width; at += kCount) visit(Lanes<kType, kCount>{}, at);
  if constexpr (kCount > 1) {
    if (at < width) AlongRow<kType, kCount / 2>(width, visit, at);
  }
}

template <class Visit>
void AlongRow(Type type, int64_t width, Visit visit) {
  if (type == Type::kFloat32) return AlongRow<Type::kFloat32>(width, visit);
  if (type == Type::kBfloat16) return AlongRow<Type::kBfloat16>(width, visit);
  AlongRow<Type::kFloat16>(width, visit);
}

// Adds up weighted rows in the order given, several at a time so that sums stay in registers.
class RowSum {
 public:
  RowSum(Type type, float* sums, int64_t width) : type_(type), sums_(sums), width_(width) {}

  void Add(const void* row, float weight) {
    if (count_ == kMostRows) Finish();
    rows_[count_] = row;
    weights_[count_++] = weight;
  }

  void Finish() {
    int64_t done = 0;
    for (; type_ == Type::kFloat32 && done + 4 * kLanes <= width_; done += 4 * kLanes) {
      AddColumns<4>(Lanes<Type::kFloat32, kLanes>{}, done);
    }
    auto add = [&](auto lanes, int64_t at) { AddColumns<1>(lanes, done + at); };
    if (done < width_) AlongRow(type_, width_ - done, add);
    count_ = 0, begun_ = true;
  }

 private:
  static constexpr int kMostRows = 32;

  template <int kVectors, class Own>
  void AddColumns(Own, int64_t at) const {
    typename Own::Floats sums[kVectors] = {};
    constexpr int64_t kCount = sizeof sums[0] / sizeof(float);
    float* const out = sums_ + at;
    for (int j = 0; begun_ && j < kVectors; ++j) sums[j] = Own::Wide::Load(out, j * kCount);
    for (int i = 0; i < count_; ++i) {
      for (int j = 0; j < kVectors; ++j)
        sums[j] += weights_[i] * Own::Load(rows_[i], at + j * kCount);
    }
    for (int j = 0; j < kVectors; ++j) Own::Wide::Store(out, j * kCount, sums[j]);
  }

  const Type type_;
  float* const sums_;
  const int64_t width_;
  const void* rows_[kMostRows];
  float weights_[kMostRows];
  int count_ = 0;
  bool begun_ = false;
};

}  // namespace tfl

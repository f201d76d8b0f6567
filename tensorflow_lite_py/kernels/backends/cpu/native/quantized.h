// Quantized rows and their bags, as _quantized.py defines them.
#pragma once

#include "pages.h"

namespace tfl {

// Calls `visit(lanes, at, floats)` along a row. An odd row of 4 bits gives one float too many.
template <class Visit>
void Decode(const char* row, int bits, int64_t width, float weight, Visit visit) {
  const int64_t bytes = (width * bits + 7) >> 3;
  const auto line = weight * Lanes<Type::kFloat32, 2>::Load(row + bytes, 0);
  const float scale = line[0], offset = line[1];
  AlongRow<Type::kFloat32>(bytes, [&](auto lanes, int64_t at) {
    typename decltype(lanes)::Ints codes;
    for (size_t i = 0; i < sizeof codes / 4; ++i) codes[i] = uint8_t(row[at + i]);
#if defined(__AVX2__)  // GCC takes a dozen instructions for that
    if constexpr (sizeof codes == 4 * kLanes)
      asm("vpmovzxbd %1, %0" : "=v"(codes) : "m"(*(const char (*)[kLanes])(row + at)));
#endif
    auto real = [](auto x) { return __builtin_convertvector(x, typename decltype(lanes)::Floats); };
    if (bits == 8) return visit(lanes, at, offset + scale * (real(codes) - 127.5f));
    visit(lanes, at, offset + scale * (real(codes & 15) - 7.5f));
    visit(lanes, bytes + at, offset + scale * (real(codes >> 4) - 7.5f));
  });
}

struct QuantizedBags {
  Rows table, ids, weights, out;
  int64_t bits, width;

  explicit QuantizedBags(Plan& plan) { plan.Read(table, ids, weights, out, bits, width); }
  int64_t items() const { return out.size() / width; }
  int64_t item_width() const { return ids.size() / items() * width; }
  void Prepare() { UseHugePagesForTable(table); }

  void Run(Range range) const {
    const int64_t size = ids.size() / items();
    const auto [table, ids, weights, out, bits, width] = *this;  // into registers
    std::vector<Lanes<Type::kFloat32, kLanes>::Floats> sums(width / kLanes + 1);
    auto add = [to = &sums[0]](auto v, int64_t at, auto x) { v.Store(to, at, v.Load(to, at) + x); };
    for (int64_t bag = range.begin, i = bag * size; bag < range.end; ++bag) {
      for (std::memset(&sums[0], 0, 4 * width); i < (bag + 1) * size; ++i) {
        if (i + 32 < ids.size()) table.Prefetch(ids.ints()[i + 32]);
        const int64_t id = ids.ints()[i], own = weights.size() > 1 ? i : 0;
        if (table.Holds(id)) Decode(table[id], bits, width, weights.floats()[own], add);
        if (id < 0 || id > table.height) std::memset(&sums[0], 0xFF, 4 * width);  // NaN
      }
      std::memcpy(out.floats() + bag * width, &sums[0], 4 * width);
    }
  }
};

}  // namespace tfl

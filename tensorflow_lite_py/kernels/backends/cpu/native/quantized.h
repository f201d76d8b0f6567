// Quantized rows and their bags, as _quantized.py defines them.
#pragma once

#include "pages.h"

namespace tfl {

inline auto Tail(const char* end) { return Lanes<Type::kFloat32, 2>::Load(end, -2); }

// Sums rows, each with its weighted scale and offset. A vector of sums stays in a register.
template <int kBits = 8, class Terms>
void Decode(const Terms& terms, int bits, int64_t width, float* out) {
  if (kBits == 8 && bits == 4) return Decode<4>(terms, bits, width, out);
  for (int shift = 0, bytes = (width * kBits + 7) / 8; shift < 8; shift += kBits, out += bytes)
    AlongRow<Type::kFloat32>(shift ? width - bytes : bytes, [&](auto lanes, int64_t at) {
      auto sum = -typename decltype(lanes)::Floats{};  // adding to -0 takes no instruction
      for (const auto& [row, tail] : terms) {
        typename decltype(lanes)::Ints codes;
        for (size_t i = 0; i < sizeof codes / 4; ++i) codes[i] = uint8_t(row[at + i]);
#if defined(__AVX2__)  // GCC takes a dozen instructions for that
        if constexpr (sizeof codes >= 16) asm("vpmovzxbd %1, %0" : "=v"(codes) : "m"(row[at]));
#endif
        auto x = __builtin_convertvector(kBits == 8 ? codes : codes >> shift & 15, decltype(sum));
        sum += tail[1] + tail[0] * (x - (kBits == 8 ? 127.5f : 7.5f));
      }
      lanes.Store(out, at, sum);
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
    const int64_t slots = ids.size(), size = slots / items(), stride = weights.size() == slots;
    std::vector<std::pair<const char*, decltype(Tail(nullptr))>> terms(size);
    for (int64_t bag = range.begin, i = bag * size; bag < range.end; ++bag) {
      for (auto& term : terms) {
        if (i + 64 < slots) table.Prefetch(ids.ints()[i + 64]);
        const int64_t id = ids.ints()[i], own = i++ * stride;
        term = {table[0], decltype(term.second){0, id == table.height ? 0 : __builtin_nanf("")}};
        if (table.Holds(id)) term = {table[id], weights.floats()[own] * Tail(table[id + 1])};
      }
      Decode(terms, bits, width, out.floats() + bag * width);
    }
  }
};

}  // namespace tfl

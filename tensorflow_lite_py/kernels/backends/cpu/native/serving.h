// Bags of quantized rows, and the best rows for each query, as _quantized.py and _top_k.py define.
#pragma once

#include "pages.h"
#include "threads.h"

namespace tfl {

// Calls `visit(lanes, at, floats)` along a row. An odd row of 4 bits gives one float too many.
template <class Visit>
void Decode(const char* row, int bits, int64_t width, float weight, Visit visit) {
  const int64_t bytes = (width * bits + 7) >> 3;
  const auto line = weight * Lanes<Type::kFloat32, 2>::Load(row + bytes, 0);  // scale and offset
  AlongRow<Type::kFloat32>(bytes, [&](auto lanes, int64_t at) {
    typename decltype(lanes)::Ints x;
    for (size_t i = 0; i < sizeof x / 4; ++i) x[i] = uint8_t(row[at + i]);
#if defined(__AVX2__)  // GCC takes a dozen instructions for that
    if constexpr (sizeof x == 4 * kLanes)
      asm("vpmovzxbd %1, %0" : "=v"(x) : "m"(*(const char (*)[kLanes])(row + at)));
#endif
    auto real = [](auto x) { return __builtin_convertvector(x, typename decltype(lanes)::Floats); };
    if (bits == 8) return visit(lanes, at, line[1] + line[0] * (real(x) - 127.5f));
    visit(lanes, at, line[1] + line[0] * (real(x & 15) - 7.5f));
    visit(lanes, bytes + at, line[1] + line[0] * (real(x >> 4) - 7.5f));
  });
}

struct QuantizedBags {
  Plan& plan;
  Rows table = plan.Buffer(), ids = plan.Buffer(), weights = plan.Buffer(), out = plan.Buffer();
  int64_t bits = plan.Number(), width = plan.Number(), size = ids.size() / items();
  explicit QuantizedBags(Plan& plan) : plan(plan) {}
  int64_t items() const { return out.size() / width; }
  int64_t item_width() const { return size * width; }
  void Prepare() { UseHugePagesForTable(table); }

  void Run(Range range) const {
    const auto [_, table, ids, weights, out, bits, width, size] = *this;  // into registers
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

struct TopK {  // an item searches a part of the table for a block of queries
  using Wide = Lanes<Type::kFloat32, kLanes>;
  static constexpr int64_t kBlock = 256, kRows = 6;
  static inline const int64_t kItems = std::max(1u, 2 * std::thread::hardware_concurrency());
  static inline std::mutex merging;
  Plan& plan;
  Rows table = plan.Buffer(), queries = plan.Buffer(), exclude = plan.Buffer();
  Rows mask = plan.Buffer(), masks = plan.Buffer();  // or the scores, if there are no masks
  Rows scores = masks.type == Type::kOther ? plan.Buffer() : std::exchange(masks, {});
  Rows ids = plan.Buffer();
  int64_t k = plan.Number(), bits = plan.Number(), count = mask.size(), e = exclude.size() / count;
  int64_t width = queries.size() / count, blocks = (count + kBlock - 1) / kBlock;
  int64_t parts = 1 + std::min((kItems - 1) / blocks, table.height / k / 256);

  explicit TopK(Plan& plan) : plan(plan) {}
  int64_t items() const { return blocks * parts; }
  int64_t item_width() const { return table.height * width / parts * (count / blocks / 16 + 1); }
  void Prepare() { std::fill_n(ids.ints(), count * k, -1); }
  void Run(Range range) const {
    for (int64_t i = range.begin; i < range.end; ++i) Search(i % blocks * kBlock, i / blocks);
  }

  void Search(int64_t first, int64_t part) const {
    const int64_t n = std::min(kBlock, count - first), end = (part + 1) * table.height / parts;
    std::vector<float> floats(kRows * width + 1), bars(n, NAN);
    std::vector<Wide::Floats> asked((n / kLanes + 2) * width);
    std::vector<std::vector<std::tuple<float, uint32_t, float>>> hits(n);  // the least is the best
    auto add = [&](auto& to, int id, float x) { to.emplace_back(x == x ? -x : INFINITY, id, x); };
    for (int64_t q = 0, i = first * width; q < n; ++q)
      for (int j = 0; j < width; ++j)
        asked[q / kLanes * width + j][q % kLanes] = queries.floats()[i++];
    bars.resize(kBlock, INFINITY);  // a hit has to pass its query's bar, and all pass a NaN
    auto offer = [&](int64_t q, int32_t id, float score) {
      if (score <= bars[q] || q >= n || (masks && !masks[mask.ints()[first + q]][id])) return;
      const int32_t* struck = exclude.ints() + (first + q) * e;
      if (std::binary_search(struck, struck + e, id)) return;
      if (add(hits[q], id, score); int64_t(hits[q].size()) < 2 * k) return;
      std::nth_element(hits[q].begin(), hits[q].begin() + k - 1, hits[q].end());
      hits[q].resize(k), bars[q] = -std::get<0>(hits[q].back());
    };
    for (int64_t id = part * table.height / parts, held[kRows], rows; id < end;) {
      for (rows = 0; rows < kRows && id < end; ++id) {
        if (masks.height == 1 && !masks.data[id]) continue;
        auto put = [p = &floats[rows * width]](auto, int j, auto x) {
          memcpy(p + j, &x, sizeof x);
        };
        auto load = [&](auto v, int64_t j) { put(v, j, v.Load(table[id], j)); };
        if (held[rows++] = id; !bits) table.Prefetch(id + 24);
        bits ? Decode(table[id], bits, width, 1, put) : AlongRow(table.type, width, load);
      }
      for (int64_t r = 0; r < rows && count == 1; ++r) {  // one query would leave most lanes idle
        float sums[4] = {}, *row = &floats[r * width];
        AlongRow<Type::kFloat32, 4>(width, [&](auto v, int64_t j) {
          v.Store(sums, 0, v.Load(sums, 0) + v.Load(row, j) * v.Load(queries.data, j));
        });
        offer(0, held[r], (sums[0] + sums[2]) + (sums[1] + sums[3]));
      }
      for (int64_t q = 0; q < n && count > 1; q += 2 * kLanes) {
        Wide::Floats sums[2 * kRows] = {};
        Wide::Ints open = {}, none = {};
        for (int64_t j = 0; j < width; ++j)
          for (int i = 0; i < 2 * kRows; ++i)
            sums[i] += floats[i / 2 * width + j] * asked[(q / kLanes + i % 2) * width + j];
        for (int i = 0; i < 2 * kRows; ++i)
          open |= ~(sums[i] <= Wide::Load(&bars[q], i % 2 * kLanes)) & 1 << i;
        if (!std::memcmp(&open, &none, sizeof open)) continue;
        for (int lane = 0; lane < kLanes; ++lane)
          for (int m = open[lane], i; m && (i = __builtin_ctz(m)) < 2 * rows; m &= m - 1)
            offer(q + i % 2 * kLanes + lane, held[i / 2], sums[i][lane]);
      }
    }
    for (int64_t q = 0, at = first * k; q < n; ++q, at += k) {
      std::sort(hits[q].begin(), hits[q].end());
      auto [best, found] = std::pair(scores.floats() + at, ids.ints() + at);
      std::lock_guard lock(merging);  // hits have one order, so parts may come in any
      for (int64_t i = 0; i < k; ++i) add(hits[q], found[i], found[i] < 0 ? -INFINITY : best[i]);
      std::inplace_merge(hits[q].begin(), hits[q].end() - k, hits[q].end());
      for (int64_t i = 0; i < k; ++i) std::tie(std::ignore, found[i], best[i]) = hits[q][i];
    }
  }
};

}  // namespace tfl

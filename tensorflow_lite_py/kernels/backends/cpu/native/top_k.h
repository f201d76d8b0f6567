// The best rows for each query, as _top_k.py defines them.
//
// An item searches a part of the table for a block of queries. A score is compared, in its
// register, with its query's bar: the k-th best so far. The few that pass are kept as hits.
#pragma once

#include "quantized.h"
#include "threads.h"

namespace tfl {

class TopK {
 public:
  explicit TopK(Plan& plan) {
    plan.Read(table_, queries_, exclude_, mask_of_, masks_);
    scores_ = masks_.type == Type::kOther ? plan.Buffer() : std::exchange(masks_, {});  // optional
    plan.Read(ids_, k_, bits_);
    count_ = mask_of_.size(), width_ = queries_.size() / count_;
    blocks_ = (count_ + kBlock - 1) / kBlock;
    const int64_t items = blocks_ > 1 ? 2 * kThreads : kThreads;  // each part finds its own bars
    parts_ = 1 + std::min((items - 1) / blocks_, table_.height / k_ / 128);
  }

  int64_t items() const { return blocks_ * parts_; }
  int64_t item_width() const { return table_.height / parts_ * width_ * (count_ / 16 + 1); }
  void Prepare() { std::fill_n(ids_.ints(), count_ * k_, -1); }
  void Run(Range range) const {
    for (int64_t i = range.begin; i < range.end; ++i) {
      count_ > kLanes ? Search<2>(i % blocks_ * kBlock, i / blocks_) : Search<1>(0, i);
    }
  }

 private:
  using Wide = Lanes<Type::kFloat32, kLanes>;
  using Hit = std::tuple<float, uint32_t, float>;     // rank, id and score. The least is the best.
  static constexpr int64_t kBlock = 256, kSums = 12;  // vectors of scores in a tile
  static inline const int64_t kThreads = std::max(1u, std::thread::hardware_concurrency());

  static Hit HitOf(int32_t id, float x) { return {x == x ? -x : INFINITY, id, x}; }

  template <int kVectors, int kRows = kSums / kVectors>
  void Search(int64_t first, int64_t part) const {
    const int64_t count = std::min(kBlock, count_ - first), width = width_;
    std::vector<Wide::Floats> asked((count / kLanes + 2) * width);  // a query in each lane
    for (int64_t query = 0, i = first * width; query < count; ++query) {
      Wide::Floats* own = &asked[query / kLanes * width];
      for (int64_t at = 0; at < width; ++at) own[at][query % kLanes] = queries_.floats()[i++];
    }
    std::vector<float> copies(kRows * width + 1), bars(count, NAN);  // every score passes a NaN
    bars.resize(kBlock, INFINITY);
    std::vector<std::vector<Hit>> hits(count);
    auto offer = [&](int64_t query, int32_t id, float score) {
      if (score <= bars[query] || query >= count || !IsAllowed(first + query, id)) return;
      std::vector<Hit>& own = hits[query];
      if (own.push_back(HitOf(id, score)); int64_t(own.size()) < 2 * k_) return;
      std::nth_element(own.begin(), own.begin() + k_ - 1, own.end());
      own.resize(k_), bars[query] = -std::get<0>(own.back());
    };
    std::vector<const float*> rows(kRows, copies.data());
    const int64_t end = (part + 1) * table_.height / parts_;
    for (int64_t id = part * table_.height / parts_, ids[kRows], held; id < end;) {
      for (held = 0; held < kRows && id < end; ++id) {
        if (masks_.height == 1 && !masks_.data[id]) continue;
        ids[held] = id, rows[held] = AsFloats(id, &copies[held * width]), ++held;
      }
      if (count_ > 1) {
        for (int64_t query = 0; query < count; query += kVectors * kLanes) {
          auto pass = [&](int lane, int row, float x) {
            if (row < held) offer(query + lane, ids[row], x);
          };
          ScoreTile<kVectors>(rows.data(), &asked[query / kLanes * width], &bars[query], pass);
        }
      } else {  // one query would leave most lanes idle
        for (int64_t row = 0; row < held; ++row) offer(0, ids[row], ScoreAlone(rows[row]));
      }
    }
    for (int64_t query = 0; query < count; ++query) Merge(first + query, hits[query]);
  }

  const float* AsFloats(int64_t id, float* copy) const {
    auto put = [=](auto lanes, int64_t at, auto x) { decltype(lanes)::Wide::Store(copy, at, x); };
    if (bits_) Decode(std::array{std::pair{table_[id], Tail(table_[id + 1])}}, bits_, width_, copy);
    if (bits_) return copy;
    table_.Prefetch(id + 24);
    if (table_.type == Type::kFloat32) return table_.floats() + id * width_;
    AlongRow(table_.type, width_, [&](auto v, int64_t at) { put(v, at, v.Load(table_[id], at)); });
    return copy;
  }

  // Scores rows for `kVectors` vectors of queries, and calls `pass` with those over their bars.
  template <int kVectors, class Pass>
  void ScoreTile(const float** rows, const Wide::Floats* asked, float* bars, Pass pass) const {
    Wide::Floats sums[kSums] = {};
    Wide::Ints passed = {}, none = {};  // a bit for each of `sums`
    for (int64_t at = 0, width = width_; at < width; ++at) {
      for (int i = 0; i < kSums; ++i)
        sums[i] += rows[i / kVectors][at] * asked[i % kVectors * width + at];
    }
    for (int i = 0; i < kSums; ++i)
      passed |= ~(sums[i] <= Wide::Load(bars, i % kVectors * kLanes)) & 1 << i;
    if (!std::memcmp(&passed, &none, sizeof none)) return;
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int left = passed[lane]; left; left &= left - 1) {
        const int i = __builtin_ctz(left);
        pass(i % kVectors * kLanes + lane, i / kVectors, sums[i][lane]);
      }
    }
  }

  float ScoreAlone(const float* row) const {
    float sums[4] = {};
    AlongRow<Type::kFloat32, 4>(width_, [&](auto v, int64_t at) {
      v.Store(sums, 0, v.Load(sums, 0) + v.Load(row, at) * v.Load(queries_.data, at));
    });
    return (sums[0] + sums[2]) + (sums[1] + sums[3]);
  }

  bool IsAllowed(int64_t query, int32_t id) const {
    const int32_t size = exclude_.size() / count_, *excluded = exclude_.ints() + query * size;
    if (masks_ && !masks_[mask_of_.ints()[query]][id]) return false;
    return !std::binary_search(excluded, excluded + size, id);
  }

  // Hits have one order, so the parts may come in any.
  void Merge(int64_t query, std::vector<Hit>& hits) const {
    static std::mutex mutex;
    std::sort(hits.begin(), hits.end());
    auto [scores, ids] = std::pair(scores_.floats() + query * k_, ids_.ints() + query * k_);
    std::lock_guard lock(mutex);
    for (int64_t i = 0; i < k_; ++i)
      hits.push_back(HitOf(ids[i], ids[i] < 0 ? -INFINITY : scores[i]));
    std::inplace_merge(hits.begin(), hits.end() - k_, hits.end());
    for (int64_t i = 0; i < k_; ++i) std::tie(std::ignore, ids[i], scores[i]) = hits[i];
  }

  Rows table_, queries_, exclude_, mask_of_, masks_, scores_, ids_;
  int64_t k_, bits_, count_, width_, blocks_, parts_;
};

}  // namespace tfl

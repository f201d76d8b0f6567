// Finds duplicate ids, and sums their rows. The first slot that holds an id owns it.
#pragma once

#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

#include "floats.h"
#include "plan.h"

namespace tfl {

// Slots race for hash buckets, as in _merge.py, so no branch depends on an id. The first slot in a
// bucket owns all those with its id, and the others race again under a new hash.
class Grouping {
 public:
  explicit Grouping(Plan& plan) {
    plan.Read(ids_, distinct_, owners_, height_);
    while ((int64_t{1} << bits_) < 4 * ids_.height && bits_ < 31) ++bits_;
  }

  int64_t items() const { return 1; }
  int64_t item_width() const { return 8 * ids_.height; }
  void Prepare() {}

  void Run(Range) const {
    const int32_t slots = ids_.height, height = height_, *ids = ids_.ints();
    // Made here, so that a thread's groupings all use the same memory.
    const std::unique_ptr<int32_t[]> buckets(new int32_t[std::min(int64_t{1} << bits_, height_)]);
    int32_t *firsts = buckets.get(), *distinct = distinct_.ints(), *owners = owners_.ints();
    int32_t *racing = distinct, count = 0;
    for (int32_t slot = 0; slot < slots; ++slot) {
      owners[slot] = slots;
      racing[count] = slot;
      count += static_cast<uint32_t>(ids[slot]) < static_cast<uint32_t>(height);
    }
    // If there is a bucket for every row, an id is its own hash.
    const uint32_t shift = height >> bits_ ? 32 - bits_ : 0;
    for (uint32_t factor = shift ? 0x9E3779B1 : 1; count > 0; factor *= 0x2C1B3C6D) {
      auto first = [=](int32_t slot) -> int32_t& { return firsts[ids[slot] * factor >> shift]; };
      for (int32_t i = count - 1; i >= 0; --i) first(racing[i]) = racing[i];
      for (int32_t i = 0; i < count; ++i) owners[racing[i]] = first(racing[i]);
      for (int32_t i = 0, raced = std::exchange(count, 0); i < raced; ++i) {
        const int32_t slot = racing[count] = racing[i];
        count += ids[owners[slot]] != ids[slot];
      }
    }
    for (int32_t slot = 0; slot < slots; ++slot) {
      distinct[slot] = owners[slot] == slot ? ids[slot] : height;
    }
  }

 private:
  Rows ids_, distinct_, owners_;
  int64_t height_, bits_ = 1;
};

// Each owner's rows, added in slot order, so that no number of threads changes a bit.
class Sums {
 public:
  // A run of slots, of which every `repeats` share one row, as a bag's share its gradient.
  struct Term {
    explicit Term(Plan& plan)
        : rows(plan.Buffer()), weights(plan.Buffer()), repeats(plan.Number()) {}
    float Weight(int64_t slot) const { return weights ? weights.floats()[slot] : 1.0f; }
    Rows rows, weights;
    int32_t repeats, begin = 0, end = 0;
  };

  explicit Sums(Plan& plan)
      : owners_(plan.Buffer()), count_(plan.Number()), terms_(plan.List<Term>()) {
    int32_t slots = 0;
    for (Term& term : terms_) {
      term.begin = slots;
      term.end = slots += term.rows.height * term.repeats;
    }
  }

  // Narrow rows are summed at once, which costs less than finding each owner's slots.
  void Prepare() {
    const int64_t width = terms_[0].rows.width;
    if (width <= 4 || (width <= 16 && count_ <= kCachedRows)) return SumAll(width);
    first_.assign(count_ + 1, -1);  // the last chain is of padding
    next_.reset(new int32_t[owners_.height]);
    const int32_t *owners = owners_.ints(), count = count_;
    int32_t *first = first_.data(), *next = next_.get();
    for (int64_t slot = owners_.height - 1; slot >= 0; --slot) {
      next[slot] = std::exchange(first[std::min<uint32_t>(owners[slot], count)], slot);
    }
  }

  // All the sums, if `Prepare` made them. Otherwise each is to be `Read`.
  const Rows& all() const { return all_; }

  [[gnu::always_inline]] void Prefetch(int64_t owner) const {
    for (const Term& term : terms_) {
      if (term.repeats == 1 && !all_) term.rows.Prefetch(first_[owner] - term.begin);
    }
  }

  void Read(int64_t owner, float* sums, int64_t width) const {
    const Term* term = terms_.data();
    RowSum sum(term->rows.type, sums, width);
    for (int32_t slot = first_[owner]; slot >= 0; slot = next_[slot]) {
      while (slot >= term->end) ++term;
      uint32_t index = slot - term->begin;
      sum.Add(term->rows[term->repeats > 1 ? index / term->repeats : index], term->Weight(index));
    }
    sum.Finish();
  }

 private:
  static constexpr int64_t kCachedRows = 1 << 14;

  void SumAll(int64_t width) {
    totals_.resize(count_ * width);
    all_ = {reinterpret_cast<char*>(totals_.data()), Type::kFloat32, count_, width, 4 * width};
    for (const Term& term : terms_) {
      const int32_t* owners = owners_.ints() + term.begin;
      AlongRow(term.rows.type, width, [term, owners, all = all_](auto lanes, int64_t at) {
        using Wide = typename decltype(lanes)::Wide;
        for (int64_t i = 0, row = 0, left = term.repeats; row < term.rows.height; ++i) {
          auto share = term.Weight(i) * lanes.Load(term.rows[row], at);
          if (all.Holds(owners[i])) {
            Wide::Store(all[owners[i]], at, Wide::Load(all[owners[i]], at) + share);
          }
          if (--left == 0) ++row, left = term.repeats;
        }
      });
    }
  }

  Rows owners_, all_;
  int64_t count_;
  std::vector<Term> terms_;
  std::vector<float> totals_;
  std::vector<int32_t> first_;  // each owner's slots are a chain, which goes on in `next_`
  std::unique_ptr<int32_t[]> next_;
};

}  // namespace tfl

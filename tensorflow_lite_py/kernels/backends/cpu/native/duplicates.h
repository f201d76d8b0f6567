// Finds duplicate ids, and sums their rows. The first slot that holds an id owns it.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "floats.h"
#include "plan.h"

namespace tfl {

// One item, because a hash table is filled in order. Each table's ids get a job of their own.
class Grouping {
 public:
  explicit Grouping(Plan& plan)
      : ids_(plan.Buffer()), distinct_(plan.Buffer()), owners_(plan.Buffer()) {
    height_ = plan.Number();
    while ((int64_t{1} << bits_) < 4 * ids_.height && bits_ < 32) ++bits_;
    buckets_ = std::min(int64_t{1} << bits_, height_);
    firsts_.reset(new int32_t[buckets_]);
  }

  int64_t items() const { return 1; }
  int64_t item_width() const { return 8 * ids_.height; }
  void Prepare() {}

  void Run(Range) const {
    const int32_t slots = ids_.height, height = height_, *ids = ids_.ints();
    int32_t *firsts = firsts_.get(), *distinct = distinct_.ints(), *owners = owners_.ints();
    const bool hashed = buckets_ < height_;
    const uint32_t shift = 32 - bits_, mask = buckets_ - 1;
    std::fill_n(firsts, buckets_, slots);
    // `owners` holds each slot's home bucket until its turn comes.
    for (int32_t slot = 0; slot < slots; ++slot) {
      uint32_t mixed = static_cast<uint32_t>(ids[slot]) * 0x9E3779B1u;
      mixed = (mixed ^ mixed >> 15) * 0x2C1B3C6Du;  // or strided ids would cluster
      owners[slot] = hashed ? mixed >> shift : ids[slot];
    }
    for (int32_t slot = 0; slot < slots; ++slot) {
      int32_t id = ids[slot], owner = slots;
      if (hashed && slots - slot > kSlotsAhead)
        __builtin_prefetch(firsts + owners[slot + kSlotsAhead]);
      if (0 <= id && id < height) {
        // An empty bucket names this very slot, so only a collision takes another turn.
        uint32_t bucket = owners[slot];
        while (ids[owner = std::min(firsts[bucket], slot)] != id) bucket = (bucket + 1) & mask;
        firsts[bucket] = owner;
      }
      owners[slot] = owner;
    }
    for (int32_t slot = 0; slot < slots; ++slot) {
      distinct[slot] = owners[slot] == slot ? ids[slot] : height;
    }
  }

 private:
  static constexpr int32_t kSlotsAhead = 16;

  Rows ids_, distinct_, owners_;
  int64_t height_, bits_ = 1, buckets_;
  std::unique_ptr<int32_t[]> firsts_;
};

// Each owner's rows, added in slot order, so that no number of threads changes a bit.
class Sums {
 public:
  // A run of slots, of which every `repeats` share one row, as a bag's share its gradient.
  struct Term {
    explicit Term(Plan& plan)
        : rows(plan.Buffer()), weights(plan.Buffer()), repeats(plan.Number()) {}
    Rows rows, weights;
    int32_t repeats, begin = 0, end = 0;
  };

  explicit Sums(Plan& plan)
      : owners_(plan.Buffer()),
        count_(plan.Number()),
        terms_(plan.List<Term>()),
        first_(new int32_t[count_]),
        next_(new int32_t[owners_.height]) {
    int32_t slots = 0;
    for (Term& term : terms_) {
      term.begin = slots;
      term.end = slots += term.rows.height * term.repeats;
    }
  }

  // Chains each owner's slots.
  void Prepare() {
    const int32_t* owners = owners_.ints();
    int32_t *first = first_.get(), *next = next_.get();
    std::fill_n(first, count_, -1);
    for (int64_t slot = owners_.height - 1; slot >= 0; --slot) {
      if (int32_t owner = owners[slot]; 0 <= owner && owner < count_) {
        next[slot] = first[owner];
        first[owner] = slot;
      }
    }
  }

  void Read(int64_t owner, float* sums, int64_t width) const {
    const Term* term = terms_.data();
    RowSum sum(term->rows.type, sums, width);
    for (int32_t slot = first_[owner]; slot >= 0; slot = next_[slot]) {
      while (slot >= term->end) ++term;
      uint32_t index = slot - term->begin;
      float weight = term->weights ? term->weights.floats()[index] : 1.0f;
      sum.Add(term->rows[term->repeats > 1 ? index / term->repeats : index], weight);
    }
    sum.Finish();
  }

 private:
  Rows owners_;
  int64_t count_;
  std::vector<Term> terms_;
  std::unique_ptr<int32_t[]> first_, next_;
};

}  // namespace tfl

// Lines slots up by the device that they are to be sent to, as _queue.py defines.
#pragma once

#include <algorithm>
#include <vector>

#include "plan.h"

namespace tfl {

class Queues {
 public:
  explicit Queues(Plan& plan) { plan.Read(homes_, slots_, places_, capacity_); }

  int64_t items() const { return 1; }
  int64_t item_width() const { return 2 * homes_.height; }
  void Prepare() {}

  void Run(Range) const {
    const int32_t *homes = homes_.ints(), capacity = capacity_, devices = slots_.height / capacity;
    int32_t *slots = slots_.ints(), *places = places_.ints();
    std::vector<int32_t> lengths(devices);
    std::fill_n(slots, slots_.height, homes_.height);
    for (int32_t slot = 0; slot < homes_.height; ++slot) {
      int32_t home = homes[slot];
      bool fits = 0 <= home && home < devices && lengths[home] < capacity;
      places[slot] = fits ? home * capacity + lengths[home]++ : slots_.height;
      if (fits) slots[places[slot]] = slot;
    }
  }

 private:
  Rows homes_, slots_, places_;
  int64_t capacity_;
};

}  // namespace tfl

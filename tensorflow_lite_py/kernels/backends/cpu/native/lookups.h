// The jobs that read a table: lookups and bags.
//
// An id equal to the table's height is padding, and reads zeros. Any other wrong id reads NaN.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>

#include "floats.h"
#include "plan.h"

namespace tfl {

inline int64_t RowsAhead(const Rows& table) { return table.row_bytes > kCacheLine ? 16 : 48; }

class Lookup {
 public:
  explicit Lookup(Plan& plan) { plan.Read(table_, ids_, out_, clamps_); }

  int64_t items() const { return ids_.size(); }
  int64_t item_width() const { return table_.width; }
  void Prepare() {}

  void Run(Range range) const {
    // A narrow row of a known size is one move, and not a call.
    if (table_.row_bytes == 4) return Copy(range, 4);
    if (table_.row_bytes == 8) return Copy(range, 8);
    if (table_.row_bytes == 16) return Copy(range, 16);
    Copy(range, table_.row_bytes);
  }

 private:
  void Copy(Range range, int64_t bytes) const {
    const Rows table{table_.data, table_.type, table_.height, table_.width, bytes};
    const int32_t* ids = ids_.ints();
    const int64_t ahead = RowsAhead(table);
    for (int64_t i = range.begin; i < range.end; ++i) {
      if (i + ahead < range.end) table.Prefetch(ids[i + ahead]);
      int64_t id = clamps_ ? std::clamp<int64_t>(ids[i], 0, table.height - 1) : ids[i];
      if (table.Holds(id)) {
        std::memcpy(out_.data + i * bytes, table[id], bytes);
      } else {  // all ones is a NaN in every float type
        std::memset(out_.data + i * bytes, id == table.height ? 0 : 0xFF, bytes);
      }
    }
  }

  Rows table_, ids_, out_;
  int64_t clamps_;
};

class Bags {
 public:
  explicit Bags(Plan& plan) { plan.Read(table_, ids_, weights_, out_); }

  int64_t items() const { return ids_.height; }
  int64_t item_width() const { return ids_.width * table_.width; }
  void Prepare() {}

  void Run(Range range) const {
    const Rows table = table_;
    const int32_t* ids = ids_.ints();
    // Padding is put aside first, because a branch on it would be guessed wrong half the time.
    std::vector<int64_t> live((range.end - range.begin) * ids_.width + 1);
    int64_t count = 0, next = 0, ahead = RowsAhead(table);
    for (int64_t i = range.begin * ids_.width, end = range.end * ids_.width; i <= end; ++i) {
      live[count] = i, count += i < end && ids[i] != table.height;
    }
    for (int64_t bag = range.begin; bag < range.end; ++bag) {
      float* sums = out_.floats() + bag * table.width;
      RowSum sum(table.type, sums, table.width);
      bool has_wrong_id = false;
      for (int64_t i, end = (bag + 1) * ids_.width; (i = live[next]) < end; ++next) {
        if (next + ahead < count) table.Prefetch(ids[live[next + ahead]]);
        has_wrong_id |= !table.Holds(ids[i]);
        if (!has_wrong_id) sum.Add(table[ids[i]], weights_ ? weights_.floats()[i] : 1.0f);
      }
      sum.Finish();
      if (has_wrong_id) std::fill_n(sums, table.width, NAN);
    }
  }

 private:
  Rows table_, ids_, weights_, out_;
};

}  // namespace tfl

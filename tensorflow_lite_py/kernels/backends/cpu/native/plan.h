// A launch's buffers, and the plan that says what to do with them.
//
// A plan is a list of integers that _plan.py writes, so it is trusted. The ids in the buffers are
// the user's, and are checked wherever they become an address.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "floats.h"

namespace tfl {

constexpr int64_t kCacheLine = 64;

// An array, seen as rows along its first axis.
struct Rows {
  char* data = nullptr;
  Type type = Type::kOther;
  int64_t height = 0, width = 0, row_bytes = 0;

  explicit operator bool() const { return data != nullptr; }
  int64_t size() const { return height * width; }
  int64_t bytes() const { return height * row_bytes; }
  bool Holds(int64_t row) const { return 0 <= row && row < height; }
  char* operator[](int64_t row) const { return data + row * row_bytes; }
  int32_t* ints() const { return reinterpret_cast<int32_t*>(data); }
  float* floats() const { return reinterpret_cast<float*>(data); }

  // The same numbers as more rows: a stack of tables, seen as one.
  Rows WithHeight(int64_t rows) const { return {data, type, rows, size() / rows, bytes() / rows}; }

  // Asks for the start of a row. The processor sees the rest of a long one coming. Unless this is
  // inlined at once, GCC finds that it has no effect, and drops the call.
  [[gnu::always_inline]] void Prefetch(int64_t row) const {
    if (!Holds(row)) return;
    int64_t length = std::min(row_bytes, 16 * kCacheLine);
    for (int64_t at = 0; at < length; at += kCacheLine) __builtin_prefetch((*this)[row] + at);
    if (row_bytes % kCacheLine) __builtin_prefetch((*this)[row] + length - 1);
  }
};

// The part of a job's items that one task does.
struct Range {
  int64_t begin, end;
};

class Plan {
 public:
  Plan(const int64_t* begin, const int64_t* end, std::vector<Rows> buffers)
      : next_(begin), end_(end), buffers_(std::move(buffers)) {}

  bool done() const { return next_ == end_; }
  int64_t Number() { return *next_++; }

  // Operands are numbered first, then results. -1 stands for no buffer.
  Rows Buffer() {
    int64_t index = Number();
    return index < 0 ? Rows{} : buffers_[index];
  }

  void Read(Rows& buffer) { buffer = Buffer(); }
  void Read(int64_t& number) { number = Number(); }
  template <class... Fields>
  void Read(Fields&... fields) {
    (Read(fields), ...);
  }

  template <class Item>
  std::vector<Item> List() {
    std::vector<Item> items;
    for (int64_t count = Number(); count > 0; --count) items.emplace_back(*this);
    return items;
  }

 private:
  const int64_t *next_, *end_;
  std::vector<Rows> buffers_;
};

}  // namespace tfl

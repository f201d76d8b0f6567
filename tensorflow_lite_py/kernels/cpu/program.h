// Runs an optimizer's arithmetic on the touched rows, in one pass over memory.
//
// The arithmetic is a list of instructions on registers. A register holds a block of a few rows,
// so all of them stay in the first-level cache, and an instruction is one vectorised loop.
#pragma once

#include <cmath>
#include <cstring>
#include <vector>

#include "duplicates.h"
#include "floats.h"
#include "plan.h"

namespace tfl {

// _program.py lists these in the same order. Booleans are 0 and 1.
enum class Op {
  kConstant,
  kTile,
  kLoadTable,
  kLoadSlots,
  kLoadSums,
  kStoreTable,
  kStoreSlots,
  kBroadcast,
  kRowSum,
  kRoundToBfloat16,
  kRoundToFloat16,
  kAdd,
  kSub,
  kMul,
  kDiv,
  kMax,
  kMin,
  kAbs,
  kSign,
  kSqrt,
  kLess,
  kLessOrEqual,
  kEqual,
  kSelect,
};

struct Instruction {
  explicit Instruction(Plan& plan)
      : op(static_cast<Op>(plan.Number())),
        width(plan.Number()),
        buffer(plan.Buffer()),
        immediate(plan.Number()),
        registers{plan.Number(), plan.Number(), plan.Number(), plan.Number()} {}

  Op op;
  int64_t width;  // of the rows that it works on
  Rows buffer;
  int64_t immediate;
  int64_t registers[4];  // the result, which is none of the others, then the operands
};

class Program {
 public:
  explicit Program(Plan& plan)
      : ids_(plan.Buffer()),
        slots_(plan.Number()),
        height_(plan.Number()),
        registers_(plan.Number()),
        sums_(plan.List<Sums>()),
        constants_(plan.List<Instruction>()),
        body_(plan.List<Instruction>()) {
    for (const Instruction& step : body_) {
      width_ = std::max(width_, step.width);
      // A table that is read and written is one buffer.
      if (step.op == Op::kLoadTable || step.op == Op::kStoreTable) {
        auto same = [&](const Rows& table) { return table.data == step.buffer.data; };
        if (std::none_of(tables_.begin(), tables_.end(), same)) tables_.push_back(step.buffer);
      }
    }
  }

  int64_t items() const { return slots_; }
  int64_t item_width() const { return width_; }

  void Prepare() {
    for (Sums& sums : sums_) sums.Prepare();
  }

  template <class Isa>
  TFL_INLINE void Run(Range range) const {
    const std::vector<int32_t> slots = SkipPadding(range);
    const int64_t count = slots.size(), block_rows = std::max<int64_t>(1, kBlockFloats / width_);
    const int64_t lines = (block_rows * width_ + kLineFloats - 1) / kLineFloats;
    std::vector<Line> memory(registers_ * lines);
    Block block{memory.front().floats, lines * kLineFloats, slots.data(), block_rows};
    for (const Instruction& step : constants_) Execute<Isa>(step, block);

    int64_t fetched = 0;
    for (int64_t start = 0; start < count; start += block_rows) {
      block.slots = slots.data() + start;
      block.rows = std::min(block_rows, count - start);
      // The next rows are asked for between instructions, so that they arrive during the work.
      const int64_t wanted = std::min(count, start + block_rows + std::max(block_rows, kRowsAhead));
      const int64_t share = (wanted - fetched) / body_.size() + 1;
      for (const Instruction& step : body_) {
        for (int64_t stop = std::min(wanted, fetched + share); fetched < stop; ++fetched) {
          for (const Rows& table : tables_) table.Prefetch(ids_.ints()[slots[fetched]]);
        }
        Execute<Isa>(step, block);
      }
    }
  }

 private:
  static constexpr int64_t kBlockFloats = 256, kLineFloats = 16, kRowsAhead = 4;

  struct alignas(kCacheLine) Line {
    float floats[kLineFloats];
  };

  struct Block {
    float* registers;
    int64_t register_floats;
    const int32_t* slots;
    int64_t rows;
  };

  // The slots that hold a row's id. The others get zeros in every result, and cost nothing more.
  TFL_INLINE std::vector<int32_t> SkipPadding(Range range) const {
    std::vector<int32_t> slots(range.end - range.begin);
    size_t count = 0;
    for (int64_t slot = range.begin; slot < range.end; ++slot) {
      slots[count] = slot;
      count += !ids_ || static_cast<uint32_t>(ids_.ints()[slot]) < height_;
    }
    for (const Instruction& step : body_) {
      if (step.op == Op::kStoreSlots && count < slots.size()) {
        std::memset(step.buffer[range.begin], 0, slots.size() * step.buffer.row_bytes);
      }
    }
    slots.resize(count);
    return slots;
  }

  template <class Isa>
  TFL_INLINE void Execute(const Instruction& step, const Block& block) const {
    auto at = [&](int i) { return block.registers + step.registers[i] * block.register_floats; };
    float* __restrict out = at(0);
    const float *a = at(1), *b = at(2), *c = at(3);
    const Rows buffer = step.buffer;
    const int32_t *slots = block.slots, *ids = ids_.ints();
    const int64_t rows = block.rows, width = step.width, count = rows * width;

#define EACH_ROW(statement)                       \
  for (int64_t row = 0; row < rows; ++row) {      \
    [[maybe_unused]] int64_t start = row * width; \
    statement;                                    \
  }                                               \
  return
#define EACH_FLOAT(expression)                               \
  for (int64_t i = 0; i < count; ++i) out[i] = (expression); \
  return

    switch (step.op) {
      case Op::kConstant:
        EACH_FLOAT(BitCast<float>(static_cast<uint32_t>(step.immediate)));
      case Op::kTile:
        for (int64_t i = 0; i < count; ++i) out[i] = buffer.floats()[0];
        if (buffer.size() == 1) return;
        EACH_ROW(std::copy_n(buffer.floats(), width, out + start));
      case Op::kLoadTable:
        EACH_ROW(Load<Isa>(buffer.type, buffer[ids[slots[row]]], out + start, width));
      case Op::kLoadSlots:
        EACH_ROW(Load<Isa>(buffer.type, buffer[slots[row]], out + start, width));
      case Op::kLoadSums:
        EACH_ROW(sums_[step.immediate].Read<Isa>(slots[row], out + start, width));
      case Op::kStoreTable:
        EACH_ROW(Store<Isa>(buffer.type, a + start, buffer[ids[slots[row]]], width));
      case Op::kStoreSlots:
        EACH_ROW(Store<Isa>(buffer.type, a + start, buffer[slots[row]], width));
      case Op::kBroadcast:
        EACH_ROW(std::fill_n(out + start, width, a[row]));
      case Op::kRowSum:
        EACH_ROW(out[row] = SumOf(a + start, width));
      case Op::kRoundToBfloat16:
        EACH_FLOAT(BitCast<float>(NearestBfloat16(a[i])));
      case Op::kRoundToFloat16:
        return RoundToFloat16<Isa>(a, out, count);
      case Op::kAdd:
        EACH_FLOAT(a[i] + b[i]);
      case Op::kSub:
        EACH_FLOAT(a[i] - b[i]);
      case Op::kMul:
        EACH_FLOAT(a[i] * b[i]);
      case Op::kDiv:
        EACH_FLOAT(a[i] / b[i]);
      case Op::kMax:  // a NaN on either side wins, as in XLA
        EACH_FLOAT(Choose((a[i] > b[i]) | (a[i] != a[i]), a[i], b[i]));
      case Op::kMin:
        EACH_FLOAT(Choose((a[i] < b[i]) | (a[i] != a[i]), a[i], b[i]));
      case Op::kAbs:
        EACH_FLOAT(std::fabs(a[i]));
      case Op::kSign:
        EACH_FLOAT(Choose(std::fabs(a[i]) > 0, std::copysign(1.0f, a[i]), a[i]));
      case Op::kSqrt:
        EACH_FLOAT(std::sqrt(a[i]));
      case Op::kLess:
        EACH_FLOAT(Choose(a[i] < b[i], 1, 0));
      case Op::kLessOrEqual:
        EACH_FLOAT(Choose(a[i] <= b[i], 1, 0));
      case Op::kEqual:
        EACH_FLOAT(Choose(a[i] == b[i], 1, 0));
      case Op::kSelect:
        EACH_FLOAT(Choose(a[i] != 0, c[i], b[i]));
    }
#undef EACH_ROW
#undef EACH_FLOAT
  }

  // Both sides are read first, so this compiles to a blend and not to a branch.
  TFL_INLINE static float Choose(bool condition, float yes, float no) {
    return condition ? yes : no;
  }

  // Eight running sums, which a compiler may keep in one vector without reordering any.
  TFL_INLINE static float SumOf(const float* row, int64_t width) {
    float lanes[8] = {}, total = 0;
    int64_t i = 0;
    for (; i + 8 <= width; i += 8) {
      for (int lane = 0; lane < 8; ++lane) lanes[lane] += row[i + lane];
    }
    for (; i < width; ++i) total += row[i];
    for (float lane : lanes) total += lane;
    return total;
  }

  Rows ids_;  // if there are none, no slot is padding
  int64_t slots_, height_, registers_;
  std::vector<Sums> sums_;
  std::vector<Instruction> constants_, body_;
  int64_t width_ = 1;
  std::vector<Rows> tables_;
};

}  // namespace tfl

// Runs an optimizer's arithmetic on the touched rows, in one pass over memory.
//
// The arithmetic is a list of instructions on registers. A register holds a block of a few rows,
// so all of them stay in the first-level cache, and an instruction is one vectorised loop.
#pragma once

#include <cmath>
#include <vector>

#include "duplicates.h"
#include "floats.h"
#include "plan.h"

namespace tfl {

// _instructions.py lists these in the same order. Booleans are 0 and 1.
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
  kBfloat16AtRandom,
  kFloat16AtRandom,
};

struct Instruction {
  explicit Instruction(Plan& plan) : op(static_cast<Op>(plan.Number())) {
    plan.Read(width, buffer, immediate, registers[0], registers[1], registers[2], registers[3]);
  }

  Op op;
  int64_t width;  // of the rows that it works on
  Rows buffer;
  int64_t immediate;
  int64_t registers[4];  // the result, then the operands
};

class Program {
 public:
  explicit Program(Plan& plan) {
    plan.Read(ids_, slots_, height_, registers_);
    sums_ = plan.List<Sums>();
    constants_ = plan.List<Instruction>();
    body_ = plan.List<Instruction>();
    for (Instruction& step : body_) {
      width_ = std::max(width_, step.width);
      if (step.op == Op::kLoadSlots || step.op == Op::kStoreSlots) by_slot_.push_back(step.buffer);
      // A table that is read and written is one buffer.
      if (step.op == Op::kLoadTable || step.op == Op::kStoreTable) {
        step.buffer = step.buffer.WithHeight(height_);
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

  void Run(Range range) const {
    const std::vector<int32_t> slots = SkipPadding(range);
    const int64_t count = slots.size(), block_rows = std::max<int64_t>(1, kBlockFloats / width_);
    const int64_t vectors = ((block_rows * width_ - 1) / (kStride * kLanes) + 1) * kStride;
    std::vector<Vector> memory(registers_ * vectors);
    Block block{memory.data(), vectors, nullptr, nullptr, block_rows};
    for (const Instruction& step : constants_) Execute(step, block);

    std::vector<int32_t> ids(count);
    for (int64_t i = 0; ids_ && i < count; ++i) ids[i] = ids_.ints()[slots[i]];
    const int64_t ahead = std::max(block_rows, kRowsAhead), share = block_rows / body_.size() + 1;
    // A row of one cache line is all there once it is found.
    int64_t found = 0, fetched = width_ * sizeof(float) > kCacheLine ? 0 : count;
    for (int64_t start = 0; start < count; start += block_rows) {
      block.slots = slots.data() + start;
      block.ids = ids.data() + start;
      block.rows = std::min(block_rows, count - start);
      const int64_t wanted = std::min(count, start + block_rows + ahead);
      // Finding a row takes a walk of the page tables. Walks overlap only if they come together.
      for (; found < wanted; ++found) {
        for (const Rows& table : tables_) __builtin_prefetch(table[ids[found]]);
      }
      // The rest of each row is asked for between instructions, so that it arrives during the work.
      for (const Instruction& step : body_) {
        for (int64_t stop = std::min(wanted, fetched + share); fetched < stop; ++fetched) {
          for (const Rows& table : tables_) table.Prefetch(ids[fetched]);
          for (const Rows& rows : by_slot_) rows.Prefetch(slots[fetched]);
          for (const Sums& sums : sums_) sums.Prefetch(slots[fetched]);
        }
        Execute(step, block);
      }
    }
  }

 private:
  static constexpr int64_t kBlockFloats = 512, kRowsAhead = 4;
  static constexpr int64_t kStride = 4;  // vectors in a turn of a loop
  using Vector = Lanes<Type::kFloat32, kLanes>::Floats;
  using Bits = Lanes<Type::kFloat32, kLanes>::Bits;
  using Ints = Lanes<Type::kFloat32, kLanes>::Ints;

  struct Block {
    Vector* registers;
    int64_t register_vectors;
    const int32_t *slots, *ids;
    int64_t rows;
  };

  // The slots that hold a row's id. The others get zeros in every result, and cost nothing more.
  std::vector<int32_t> SkipPadding(Range range) const {
    std::vector<int32_t> slots(range.end - range.begin + 1);
    size_t count = 0;
    for (int64_t slot = range.begin; slot < range.end; ++slot) {
      slots[count] = slot;
      count += !ids_ || static_cast<uint32_t>(ids_.ints()[slot]) < height_;
    }
    slots[count] = range.end;
    for (const Instruction& step : body_) {
      if (step.op != Op::kStoreSlots) continue;
      for (size_t i = 0; i <= count; ++i) {
        int64_t gap = i ? slots[i - 1] + 1 : range.begin;
        std::fill(step.buffer[gap], step.buffer[slots[i]], char{});
      }
    }
    slots.resize(count);
    return slots;
  }

  void Execute(const Instruction& step, const Block& block) const {
    auto at = [&](int i) { return block.registers + step.registers[i] * block.register_vectors; };
    Vector* const result = at(0);
    const Vector *const a = at(1), *const b = at(2), *const c = at(3);
    float* const out = reinterpret_cast<float*>(result);
    const float* const in = reinterpret_cast<const float*>(a);
    const Rows& buffer = step.buffer;
    const int32_t* slots = block.slots;
    const int64_t rows = block.rows, width = step.width, vectors = (rows * width - 1) / kLanes + 1;
    const Vector zero{}, one = zero + 1;
    constexpr uint32_t kSignBit = 0x80000000;

#define EACH_ROW(statement)                       \
  for (int64_t row = 0; row < rows; ++row) {      \
    [[maybe_unused]] int64_t start = row * width; \
    statement;                                    \
  }                                               \
  return
#define EACH_VECTOR(expression)                                               \
  for (int64_t turn = 0; turn < vectors; turn += kStride) {                   \
    for (int64_t i = turn; i < turn + kStride; ++i) result[i] = (expression); \
  }                                                                           \
  return

    switch (step.op) {
      case Op::kConstant:
        EACH_VECTOR(BitCast<Vector>(Bits{} + static_cast<uint32_t>(step.immediate)));
      case Op::kTile:
        if (buffer.size() == 1) return void(std::fill_n(out, rows * width, buffer.floats()[0]));
        EACH_ROW(std::copy_n(buffer.floats(), width, out + start));
      case Op::kLoadTable:
        return Load(buffer, block.ids, rows, out);
      case Op::kLoadSlots:
        return Load(buffer, slots, rows, out);
      case Op::kLoadSums:
        if (const Rows& all = sums_[step.immediate].all()) return Load(all, slots, rows, out);
        EACH_ROW(sums_[step.immediate].Read(slots[row], out + start, width));
      case Op::kStoreTable:
        return Store(in, rows, buffer, block.ids);
      case Op::kStoreSlots:
        return Store(in, rows, buffer, slots);
      case Op::kBroadcast:
        return AlongRow<Type::kFloat32>(width, [=](auto lanes, int64_t at) {
          using Own = decltype(lanes);
          auto bits = [=](int64_t i) { return typename Own::Bits{} + BitCast<uint32_t>(in[i]); };
          EACH_ROW(Own::Store(out + start, at, BitCast<typename Own::Floats>(bits(row))));
        });
      case Op::kRowSum:
        EACH_ROW(out[row] = SumOf(in + start, width));
      case Op::kRoundToBfloat16:
        EACH_VECTOR((Lanes<Type::kBfloat16, kLanes>::Round(a[i])));
      case Op::kRoundToFloat16:
        EACH_VECTOR((Lanes<Type::kFloat16, kLanes>::Round(a[i])));
      case Op::kAdd:
        EACH_VECTOR(a[i] + b[i]);
      case Op::kSub:
        EACH_VECTOR(a[i] - b[i]);
      case Op::kMul:
        EACH_VECTOR(a[i] * b[i]);
      case Op::kDiv:
        EACH_VECTOR(a[i] / b[i]);
      case Op::kMax:  // a NaN on either side wins, as in XLA
        EACH_VECTOR(a[i] != a[i] ? a[i] : a[i] > b[i] ? a[i] : b[i]);
      case Op::kMin:
        EACH_VECTOR(a[i] != a[i] ? a[i] : a[i] < b[i] ? a[i] : b[i]);
      case Op::kAbs:
        EACH_VECTOR(BitCast<Vector>(BitCast<Bits>(a[i]) & ~kSignBit));
      case Op::kSign:
        EACH_VECTOR(a[i] > 0 ? one : a[i] < 0 ? -one : a[i]);
      case Op::kSqrt:
        EACH_VECTOR(Sqrt(a[i]));
      case Op::kLess:
        EACH_VECTOR(a[i] < b[i] ? one : zero);
      case Op::kLessOrEqual:
        EACH_VECTOR(a[i] <= b[i] ? one : zero);
      case Op::kEqual:
        EACH_VECTOR(a[i] == b[i] ? one : zero);
      case Op::kSelect:
        EACH_VECTOR(a[i] != 0 ? c[i] : b[i]);
      case Op::kBfloat16AtRandom:
        EACH_VECTOR(RoundAtRandom(a[i], b[i], c[i], 0x1p-7f, 0x1p-126f));
      case Op::kFloat16AtRandom:
        EACH_VECTOR(RoundAtRandom(a[i], b[i], c[i], 0x1p-10f, 0x1p-24f));
    }
#undef EACH_ROW
#undef EACH_VECTOR
  }

  // These go down the block's rows within each run of columns, so a narrow row is one move.
  static void Load(Rows from, const int32_t* indices, int64_t rows, float* to) {
    AlongRow(from.type, from.width, [=](auto lanes, int64_t at) {
      for (int64_t row = 0; row < rows; ++row) {
        decltype(lanes)::Wide::Store(to + row * from.width, at, lanes.Load(from[indices[row]], at));
      }
    });
  }

  static void Store(const float* from, int64_t rows, Rows to, const int32_t* indices) {
    AlongRow(to.type, to.width, [=](auto lanes, int64_t at) {
      for (int64_t row = 0; row < rows; ++row) {
        lanes.Store(to[indices[row]], at, decltype(lanes)::Wide::Load(from + row * to.width, at));
      }
    });
  }

  // As _rounding.py defines it, for a type with that epsilon and that smallest spacing.
  static Vector RoundAtRandom(Vector x, Vector row, Vector column, float epsilon, float smallest) {
    Bits hash = BitCast<Bits>(row) + BitCast<Bits>(column);
    hash = (hash ^ hash >> 16) * 0x85EBCA6B;
    hash = (hash ^ hash >> 13) * 0xC2B2AE35;
    Vector draw = __builtin_convertvector(BitCast<Ints>((hash ^ hash >> 16) >> 8), Vector);
    Vector spacing = BitCast<Vector>(BitCast<Bits>(x) & 0x7F800000) * epsilon;
    spacing = spacing > smallest ? spacing : Vector{} + smallest;
    Vector steps = x / spacing, nearest = steps + 0x1.8p23f - 0x1.8p23f;
    Vector below = nearest > steps ? nearest - 1 : nearest;
    return (draw * 0x1p-24f < steps - below ? below + 1 : below) * spacing;
  }

  static Vector Sqrt(Vector x) {
    for (int lane = 0; lane < kLanes; ++lane) x[lane] = std::sqrt(x[lane]);
    return x;
  }

  // Eight running sums, which a compiler may keep in one vector without reordering any.
  static float SumOf(const float* row, int64_t width) {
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
  std::vector<Rows> tables_, by_slot_;
};

}  // namespace tfl

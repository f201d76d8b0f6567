// The one call that XLA makes: a launch, which runs any number of independent jobs.

#include <algorithm>
#include <mutex>
#include <vector>

#include "blake2b.h"
#include "jobs.h"
#include "pages.h"
#include "threads.h"
#include "xla/ffi/api/ffi.h"

namespace tfl {
namespace {

namespace ffi = xla::ffi;

constexpr int64_t kFloatsPerTask = 1 << 15;
constexpr int64_t kFloatsPerHelper = 1 << 16;  // less is done before a sleeping thread wakes

Rows AsRows(const ffi::AnyBuffer& buffer) {
  ffi::DataType dtype = buffer.element_type();
  Rows rows{static_cast<char*>(buffer.untyped_data()), Type::kOther, 1, 1};
  if (dtype == ffi::F32) rows.type = Type::kFloat32;
  if (dtype == ffi::BF16) rows.type = Type::kBfloat16;
  if (dtype == ffi::F16) rows.type = Type::kFloat16;
  auto shape = buffer.dimensions();
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    (axis ? rows.width : rows.height) *= shape[axis];
  }
  rows.row_bytes = rows.width * ffi::ByteWidth(dtype);
  return rows;
}

template <class Kind>
[[gnu::flatten, gnu::noinline]] void Run(const Kind& job, Range range) {
  job.Run(range);
}

void RunJobs(ffi::ThreadPool& pool, std::vector<Job>& jobs) {
  std::vector<std::pair<const Job*, Range>> tasks;
  int64_t floats = 0;
  for (const Job& job : jobs) {
    int64_t items = std::visit([](auto& kind) { return kind.items(); }, job);
    int64_t width = std::visit([](auto& kind) { return kind.item_width(); }, job);
    width = std::max<int64_t>(16, width);  // a row costs a cache line, however narrow it is
    int64_t step = std::max<int64_t>(1, kFloatsPerTask / width);
    for (int64_t begin = 0; begin < items; begin += step) {
      tasks.push_back({&job, {begin, std::min(items, begin + step)}});
    }
    floats += items * width;
  }
  // A grouping cannot be shared, so it would keep the other threads waiting if it came last.
  std::stable_partition(tasks.begin(), tasks.end(),
                        [](auto task) { return std::holds_alternative<Grouping>(*task.first); });
  // A first phase of its own would cost a second wake-up, so each job's first task prepares it.
  std::vector<std::once_flag> prepared(jobs.size());
  int64_t helpers = std::min(pool.num_threads() - 1, floats / kFloatsPerHelper);
  ParallelFor(pool, helpers, jobs.size() + tasks.size(), [&](size_t index) {
    size_t job = index < jobs.size() ? index : tasks[index - jobs.size()].first - jobs.data();
    std::call_once(prepared[job],
                   [&] { std::visit([](auto& kind) { kind.Prepare(); }, jobs[job]); });
    if (index < jobs.size()) return;
    std::visit([&](auto& kind) { Run(kind, tasks[index - jobs.size()].second); }, jobs[job]);
  });
}

ffi::Error Launch(ffi::ThreadPool pool, ffi::Span<const int64_t> numbers,
                  ffi::RemainingArgs operands, ffi::RemainingRets results) try {
  std::vector<Rows> buffers, fresh;
  for (size_t i = 0; i < operands.size(); ++i) {
    buffers.push_back(AsRows(*operands.get<ffi::AnyBuffer>(i)));
  }
  for (size_t i = 0; i < results.size(); ++i) {
    Rows result = AsRows(**results.get<ffi::AnyBuffer>(i));
    auto is_result = [&](const Rows& operand) { return operand.data == result.data; };
    bool in_place = std::any_of(buffers.begin(), buffers.end(), is_result);
    in_place ? UseHugePagesForTable(result) : fresh.push_back(result);
    buffers.push_back(result);
  }
  UseHugePagesForResults(fresh);
  Plan plan(numbers.begin(), numbers.end(), std::move(buffers));
  std::vector<Job> jobs;
  while (!plan.done()) jobs.push_back(ReadJob(plan.Number(), plan));
  RunJobs(pool, jobs);
  return ffi::Error::Success();
} catch (const std::bad_alloc&) {
  return ffi::Error(ffi::ErrorCode::kResourceExhausted, "The row kernels ran out of memory.");
}

}  // namespace
}  // namespace tfl

#pragma GCC visibility push(default)

// A digest of these files, by which _library.py notices a library built from other ones.
extern "C" const char* tfl_source_digest() { return TFL_SOURCE_DIGEST; }

XLA_FFI_DEFINE_HANDLER_SYMBOL(tfl_launch, tfl::Launch,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::ThreadPool>()
                                  .Attr<xla::ffi::Span<const int64_t>>("plan")
                                  .RemainingArgs()
                                  .RemainingRets());

extern "C" void tfl_hash_texts(const char* data, const int64_t* offsets, uint64_t* out, int64_t n) {
  for (int64_t i = 0; i < n; i += tfl::kTexts) {
    tfl::Blake2b(data, offsets + i, std::min<int64_t>(tfl::kTexts, n - i), out + i);
  }
}

// The best build for this processor, by its name in _build.py. The portable one is asked.
extern "C" const char* tfl_best_instructions() {
#if defined(__x86_64__)
  bool is_wide = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq");
  if (is_wide && __builtin_cpu_supports("avx512vl")) return "avx512";
  if (__builtin_cpu_supports("avx2")) return "avx2";  // every such processor has F16C too
#endif
  return "portable";
}

#pragma GCC visibility pop

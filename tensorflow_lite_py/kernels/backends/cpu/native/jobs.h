// The kinds of job that a launch can hold.
//
// Each reads itself from the plan, and has `items()` of about `item_width()` floats each. Any
// thread may `Run` any range of those, once `Prepare` has been called.
#pragma once

#include <variant>

#include "duplicates.h"
#include "lookups.h"
#include "program.h"
#include "quantized.h"
#include "queues.h"
#include "top_k.h"

namespace tfl {

// As in _jobs.py.
using Job = std::variant<Lookup, Bags, Program, Grouping, Queues, QuantizedBags, TopK>;

template <size_t kKind = 0>
Job ReadJob(size_t kind, Plan& plan) {
  if constexpr (kKind + 1 < std::variant_size_v<Job>) {
    if (kind != kKind) return ReadJob<kKind + 1>(kind, plan);
  }
  return Job(std::in_place_index<kKind>, plan);
}

}  // namespace tfl

// Shares tasks with XLA's thread pool.
#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <new>
#include <thread>

#include "xla/ffi/api/ffi.h"

namespace tfl {

// Runs `task(0)` to `task(count - 1)`, on this thread and at most `helpers` others.
//
// The caller is often one of the pool's own threads. It takes tasks too, and waits only for those
// that another thread has begun, so a busy pool cannot make it hang.
template <class Task>
void ParallelFor(xla::ffi::ThreadPool& pool, int64_t helpers, int64_t count, const Task& task) {
  struct Progress {
    std::atomic<int64_t> begun{0}, done{0};
    std::atomic<bool> out_of_memory{false};
  };
  // A helper that starts late finds no task left, and so never touches `task`.
  auto progress = std::make_shared<Progress>();
  auto work = [progress, count, task = &task] {
    for (int64_t index; (index = progress->begun++) < count; ++progress->done) {
      try {
        (*task)(index);
      } catch (const std::bad_alloc&) {
        progress->out_of_memory = true;
      }
    }
  };
  for (int64_t i = std::min(helpers, count - 1); i > 0; --i) pool.Schedule([work] { work(); });
  work();
  while (progress->done < count) std::this_thread::yield();
  if (progress->out_of_memory) throw std::bad_alloc();
}

}  // namespace tfl

// Asks Linux for 2 MiB pages. With 4 KiB ones, nearly every row of a tall table misses the
// processor's cache of page addresses, and a large fresh buffer costs a fault for each page.
#pragma once

#include <algorithm>
#include <chrono>
#include <fstream>
#include <map>
#include <mutex>
#include <string>

#include "plan.h"

#if defined(__linux__)
#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>
#endif

namespace tfl {

#if defined(__linux__)
constexpr int64_t kHugePage = 2 << 20;
constexpr int kCollapse = 25;  // MADV_COLLAPSE, which older headers lack and older kernels refuse

// Advises on the huge pages that lie wholly within the bytes. A refusal only costs speed.
inline void Advise(const char* data, int64_t bytes, int advice) {
  uintptr_t begin = reinterpret_cast<uintptr_t>(data), end = (begin + bytes) & -kHugePage;
  begin = (begin + kHugePage - 1) & -kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, advice);
}

// From 32 MiB up, the block that holds all XLA's temporaries is mapped afresh in each call. Linux
// tells its bounds from 6.11 on, by PROCMAP_QUERY, which older headers lack.
inline void UseHugePagesForBlockOf(const char* data) {
  uintptr_t query[13] = {sizeof query, 0, reinterpret_cast<uintptr_t>(data)};
  const int file = data > sbrk(0) ? open("/proc/self/maps", O_RDONLY | O_CLOEXEC) : -1;
  if (file >= 0) ioctl(file, _IOWR('f', 17, uint64_t[13]), query), close(file);
  const int64_t bytes = query[4] - query[3];
  if (bytes >= 16 * kHugePage) Advise(reinterpret_cast<char*>(query[3]), bytes, MADV_HUGEPAGE);
}

// XLA lays its temporaries end to end, so neighbours are taken as one, with the pages between them.
inline void UseHugePagesForResults(std::vector<Rows>& results) {
  std::sort(results.begin(), results.end(), [](auto& a, auto& b) { return a.data < b.data; });
  for (size_t i = 0; i < results.size();) {
    const char *begin = results[i].data, *end = begin;
    while (i < results.size() && results[i].data < end + kCacheLine) {
      end = results[i].data + results[i].bytes(), ++i;
    }
    if (end - begin >= kHugePage / 2) UseHugePagesForBlockOf(begin);
    if (end - begin >= 2 * kHugePage) Advise(begin, end - begin, MADV_HUGEPAGE);
  }
}

// MADV_COLLAPSE ignores the system's setting, so an administrator's "never" is read here.
inline bool SystemAllowsHugePages() {
  std::string setting;
  std::getline(std::ifstream("/sys/kernel/mm/transparent_hugepage/enabled"), setting);
  return setting.find("[never]") == std::string::npos;
}

// After a fork, parent and child share each page that neither has written. Moving such a table
// would give the parent a second copy. If none of a few pages is shared, few can be.
inline bool MayBeShared(const Rows& table) {
  constexpr int64_t kSamples = 128;
  constexpr uint64_t kPresent = uint64_t{1} << 63, kExclusive = uint64_t{1} << 56;
  const int file = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
  if (file < 0) return true;
  bool shared = false;
  for (int64_t i = 0; i < kSamples && !shared; ++i) {
    uintptr_t address = reinterpret_cast<uintptr_t>(table.data + i * (table.bytes() / kSamples));
    uint64_t flags = 0;
    shared = pread(file, &flags, sizeof flags, address / getpagesize() * sizeof flags) < 0 ||
             (flags & (kPresent | kExclusive)) == kPresent;
  }
  close(file);
  return shared;
}

// A table's pages exist already, so moving it is a copy. That pays if the same buffer comes back,
// as a donated one does. An address may pass to a new table unseen, so it is tried again from time
// to time, which is nearly free if nothing is left to move.
inline void UseHugePagesForTable(const Rows& table) {
  using Clock = std::chrono::steady_clock;
  struct Tries {
    Clock::time_point next;
    Clock::duration last_cost;
  };
  constexpr size_t kMostTables = 4096;
  static const bool allowed = SystemAllowsHugePages();
  static std::mutex mutex;
  static std::map<const char*, Tries> tries;
  if (!allowed || table.bytes() < 2 * kHugePage) return;
  std::unique_lock lock(mutex, std::try_to_lock);
  if (!lock) return;
  if (tries.size() > kMostTables) tries.clear();
  const Clock::time_point start = Clock::now();
  auto [entry, is_new] = tries.try_emplace(table.data, Tries{start, {}});
  if (is_new || start < entry->second.next) return;
  if (!MayBeShared(table)) {
    Advise(table.data, table.bytes(), MADV_HUGEPAGE);
    Advise(table.data, table.bytes(), kCollapse);
  }
  // Two costly tries in a row mean that moving does not last, so it gets a small share of the time.
  const Clock::duration cost = Clock::now() - start;
  const Clock::duration pause = 20 * std::min(cost, entry->second.last_cost);
  entry->second = {start + cost + std::chrono::milliseconds(500) + pause, cost};
}
#else
inline void UseHugePagesForResults(std::vector<Rows>&) {}
inline void UseHugePagesForTable(const Rows&) {}
#endif

}  // namespace tfl

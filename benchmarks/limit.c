// The least that a step must do: read and write each row that it names, in a table and in its
// accumulator, once. Each thread has the ids of one residue, so no two write one row.
#include <omp.h>
#include <stdint.h>

enum { kAhead = 16, kLine = 16 };

void touch(float* table, float* sums, int64_t width, const int32_t* ids, int64_t count) {
#pragma omp parallel
  {
    const int threads = omp_get_num_threads(), own = omp_get_thread_num();
    int32_t mine[count + 1];
    int64_t length = 0;
    for (int64_t i = 0; i < count; ++i) {
      mine[length] = ids[i];
      length += ids[i] % threads == own;
    }
    for (int64_t i = 0; i < length; ++i) {
      for (int64_t j = 0; i + kAhead < length && j < width; j += kLine) {
        __builtin_prefetch(table + mine[i + kAhead] * width + j);
        __builtin_prefetch(sums + mine[i + kAhead] * width + j);
      }
      for (int64_t j = mine[i] * width; j < (mine[i] + 1) * width; ++j) table[j] += sums[j] += 1;
    }
  }
}

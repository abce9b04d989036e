// Runs the tiles of several launches on a few threads. It follows cpu.h and common.h.
#include <pthread.h>

struct Job {
  void (*kernel)(const int64_t* entry, int member, int members, int64_t tile, void* const* arrays);
  int64_t members;
  const int64_t* table;
  void* arrays[];
};

struct Work {
  const Job* const* jobs;
  int64_t count, next_tile;
};

// Tiles are numbered through all jobs. Each thread takes the next one until none is left.
static void* work_off(void* shared) {
  Work& work = *static_cast<Work*>(shared);
  int64_t tile = __atomic_fetch_add(&work.next_tile, 1, __ATOMIC_RELAXED), before = 0;
  for (int64_t number = 0; number < work.count; number++) {
    const Job& job = *work.jobs[number];
    for (int member = 0; member < job.members; member++) {
      const int64_t* entry = job.table + member * refopt::COLUMNS;
      while (tile - before < entry[refopt::COLUMNS + refopt::FIRST_TILE]) {
        job.kernel(entry, member, int(job.members), tile - before, job.arrays);
        tile = __atomic_fetch_add(&work.next_tile, 1, __ATOMIC_RELAXED);
      }
    }
    before += job.table[job.members * refopt::COLUMNS + refopt::FIRST_TILE];
  }
  return nullptr;
}

extern "C" int run(const Job* const* jobs, int count, int threads) {
  Work work = {jobs, count, 0};
  pthread_t helpers[threads];
  int started = 0;
  while (started < threads - 1 && !pthread_create(helpers + started, nullptr, work_off, &work)) {
    started++;
  }
  work_off(&work);
  while (started) pthread_join(helpers[--started], nullptr);
  return 0;
}

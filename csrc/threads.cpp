#include "threads.h"

#include <pthread.h>

#include <atomic>

namespace tt {
namespace {

constexpr int64_t kMostStretches = 128;

std::atomic<tt_parallel_for> parallel_for{nullptr};
std::atomic<tt_thread_count> thread_count{nullptr};

// GNU OpenMP keeps a team for each calling thread. In a forked child the team of the thread that
// forked is gone, and waiting for it hangs. Threads started later get teams of their own.
thread_local bool lost_its_team = false;
[[maybe_unused]] const int fork_hook =
    pthread_atfork(nullptr, nullptr, [] { lost_its_team = true; });

// Each thread walks a stretch of its own, which keeps its reads sequential. It then helps with
// the others, so that a slow or busy core does not hold up the call.
struct alignas(64) Stretch {
    std::atomic<int64_t> next;
    int64_t end;
};

struct Job {
    int64_t count, step;
    tt_range_function work;
    void* context;
    int64_t stretch_count;
    Stretch* stretches;
};

void walk(int64_t first, int64_t, void* context) {
    const Job& job = *static_cast<Job*>(context);
    for (int64_t i = 0; i < job.stretch_count; ++i) {
        Stretch& stretch = job.stretches[(first + i) % job.stretch_count];
        while (stretch.next.load(std::memory_order_relaxed) < stretch.end) {
            int64_t taken = stretch.next.fetch_add(1, std::memory_order_relaxed);
            if (taken >= stretch.end) break;
            int64_t begin = taken * job.step;
            job.work(begin, begin + least(job.step, job.count - begin), job.context);
        }
    }
}

}  // namespace

void use_threads(tt_parallel_for run, tt_thread_count count) {
    thread_count = count;
    parallel_for = run;
}

int64_t team_size() {
    tt_thread_count ask = thread_count;
    uint32_t threads = 1;
    return !ask || lost_its_team || ask(&threads) != 0 ? 1 : most(threads, 1);
}

void share_ranges(int64_t count, int64_t step, tt_range_function work, void* context) {
    if (count == 0) return;
    tt_parallel_for run = parallel_for;
    int64_t threads = count <= step || !run ? 1 : team_size();
    if (threads < 2) return work(0, count, context);
    int64_t steps = divide_up(count, step);
    Stretch stretches[kMostStretches];
    Job job{count, step, work, context, least(least(threads, steps), kMostStretches), stretches};
    int64_t each = steps / job.stretch_count, spare = steps % job.stretch_count;
    for (int64_t i = 0, begin = 0; i < job.stretch_count; ++i) {
        stretches[i].next.store(begin, std::memory_order_relaxed);
        stretches[i].end = begin += each + (i < spare);
    }
    // If the pool fails, this thread does whatever is left.
    if (run(0, least(threads, steps), 1, walk, &job) != 0) walk(0, 1, &job);
}

}  // namespace tt

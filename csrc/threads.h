// Shares work among the threads of a borrowed pool, or among our own while that one is held up.
#pragma once

#include "workers.h"

namespace tt {

void use_threads(tt_parallel_for, tt_thread_count);

// How many threads would share work that this one starts.
int64_t team_size();

void share_ranges(int64_t count, int64_t step, tt_range_function, void* context);

// Says what each thread will read in the job after the next. `context` must outlive the next one.
using Forecast = Reads (*)(const void* context, int64_t rank, int64_t threads);
void forecast(Forecast, const void* context);

// Runs `lead(context)` here. The borrowed threads stay for all the jobs that it shares, which
// spares each job their start and their barrier.
void with_team(void (*lead)(void*), void* context);

// Calls `work(begin, end)` on ranges that cover 0 to `count` and start at multiples of `step`.
// Work of a single step stays on the calling thread.
template <class Work>
static inline void share(int64_t count, int64_t step, Work work) {
    auto call = [](int64_t begin, int64_t end, void* context) {
        (*static_cast<Work*>(context))(begin, end);
    };
    share_ranges(count, step, call, &work);
}

}  // namespace tt

// If the borrowed pool is being held up, gives 1, and this thread's work then goes to `threads` of
// our own until its next call here. So its caller can shrink that pool. 0 threads end that.
extern "C" TT_EXPORT int32_t tt_leave_pool(int32_t threads);

#include "threads.h"

#include <atomic>
#include <chrono>
#include <new>
#include <utility>

#include "system/system.h"
#include "workers.h"

namespace tt {
namespace {

constexpr int64_t kMostStretches = 128;

std::atomic<tt_parallel_for> parallel_for{nullptr};
std::atomic<tt_thread_count> thread_count{nullptr};

// GNU OpenMP keeps a team for each calling thread. In a forked child the team of the thread that
// forked is gone, and waiting for it hangs. Threads started later get teams of their own.
thread_local bool lost_its_team = false;
// Never destroyed, as its threads outlive `main`. A forked child has none of them.
Workers* workers = new Workers;
[[maybe_unused]] const bool is_hooked = (system::after_fork([] {
    lost_its_team = true;
    workers = new (workers) Workers;
}), true);

int64_t now_us() {
    auto time = std::chrono::steady_clock::now().time_since_epoch();
    return std::chrono::duration_cast<std::chrono::microseconds>(time).count();
}

// The borrowed threads spin for milliseconds after each of torch's ops, so any others would have
// to fight them for the cores. But their calls end at a barrier, which waits a whole time slice
// for a thread that has lost its core. This tells when such waits have become the greater evil.
class Stalls {
public:
    bool rule_out_borrowing(int64_t time_us) const { return time_us < until_us_; }

    void add(int64_t wait_us, int64_t time_us) {
        if (wait_us < kLeastUs) return;
        int64_t forgiven_us = (time_us - wait_us - last_us_) / kBearableShare;
        // A single long wait, as when the process was stopped, proves nothing.
        lost_us_ = most(lost_us_ - forgiven_us, 0) + least(wait_us, kMostLostUs / 2);
        last_us_ = time_us;
        if (lost_us_ <= kMostLostUs) return;
        bool is_still_busy = time_us - until_us_ < pause_us_;
        pause_us_ = is_still_busy ? least(2 * pause_us_, kLongestPauseUs) : kFirstPauseUs;
        until_us_ = time_us + pause_us_;
    }

private:
    static constexpr int64_t kLeastUs = 500, kMostLostUs = 10'000, kBearableShare = 4;
    static constexpr int64_t kFirstPauseUs = 250'000, kLongestPauseUs = 4'000'000;
    int64_t lost_us_ = 0, last_us_ = 0, until_us_ = 0, pause_us_ = 0;
};

thread_local Stalls stalls;
thread_local int64_t own_threads = 0;  // See tt_leave_pool.

struct Team {
    void (*lead)(void*);
    void* context;
    int64_t threads;
    Workers workers{true};
    int64_t done_us = 0;
};
thread_local Team* team = nullptr;  // The one that this thread leads.

struct Later {
    Forecast reads;
    const void* context;
};
thread_local Later later = {};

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
    int64_t threads, stretch_count;
    Stretch* stretches;
    Later later;
    bool is_timed;
    // How long the first thread worked, and on how many steps.
    int64_t worked_us = 0, steps_done = 0;
};

void walk(int64_t first, int64_t, void* context) {
    Job& job = *static_cast<Job*>(context);
    int64_t start_us = first || !job.is_timed ? 0 : now_us(), done = 0;
    for (int64_t i = 0; i < job.stretch_count; ++i) {
        Stretch& stretch = job.stretches[(first + i) % job.stretch_count];
        while (stretch.next.load(std::memory_order_relaxed) < stretch.end) {
            int64_t taken = stretch.next.fetch_add(1, std::memory_order_relaxed);
            if (taken >= stretch.end) break;
            int64_t begin = taken * job.step;
            job.work(begin, begin + least(job.step, job.count - begin), job.context);
            ++done;
        }
    }
    if (job.later.reads) fetch_while_waiting(job.later.reads(job.later.context, first, job.threads));
    if (first || !job.is_timed) return;
    job.worked_us = now_us() - start_us;
    job.steps_done = done;
}

}  // namespace

void use_threads(tt_parallel_for run, tt_thread_count count) {
    thread_count = count;
    parallel_for = run;
}

int64_t team_size() {
    tt_thread_count ask = thread_count;
    uint32_t threads = 1;
    if (team) return team->threads;
    if (own_threads && !lost_its_team) return own_threads;
    return !ask || lost_its_team || ask(&threads) != 0 ? 1 : most(threads, 1);
}

void forecast(Forecast reads, const void* context) { later = {team ? reads : nullptr, context}; }

void with_team(void (*lead)(void*), void* context) {
    const tt_parallel_for run = parallel_for;
    Team own{lead, context, run ? team_size() : 1};
    if (own.threads < 2 || team || own_threads || stalls.rule_out_borrowing(now_us())) return lead(context);
    // A pool that runs its ranges one after another starts with the first, and finds the rest dismissed.
    run(0, own.threads, 1, [](int64_t first, int64_t, void* shared) {
        Team& own = *static_cast<Team*>(shared);
        if (first) return own.workers.serve();
        team = &own;
        own.lead(own.context);
        team = nullptr;
        own.workers.dismiss();
        own.done_us = now_us();
    }, &own);
    if (!own.done_us) return lead(context);  // The pool has failed.
    const int64_t end_us = now_us();
    stalls.add(end_us - own.done_us, end_us);
}

void share_ranges(int64_t count, int64_t step, tt_range_function work, void* context) {
    const Later next = std::exchange(later, {});
    if (count == 0) return;
    tt_parallel_for run = parallel_for;
    int64_t threads = count <= step || !run ? 1 : team_size();
    if (threads < 2) return work(0, count, context);
    int64_t steps = divide_up(count, step);
    Stretch stretches[kMostStretches];
    Job job{count, step, work, context, threads, least(least(threads, steps), kMostStretches), stretches, next, !team};
    int64_t each = steps / job.stretch_count, spare = steps % job.stretch_count;
    for (int64_t i = 0, begin = 0; i < job.stretch_count; ++i) {
        stretches[i].next.store(begin, std::memory_order_relaxed);
        stretches[i].end = begin += each + (i < spare);
    }
    if (team) return team->workers.run(threads, walk, &job, run);
    int64_t start_us = now_us();
    if (own_threads || stalls.rule_out_borrowing(start_us)) {
        return workers->run(threads, walk, &job, run);
    }
    // If the pool fails, this thread does whatever is left.
    if (run(0, least(threads, steps), 1, walk, &job) != 0) walk(0, 1, &job);
    // To wait for another thread's last step is no stall.
    int64_t end_us = now_us(), step_us = job.worked_us / most(job.steps_done, 1);
    stalls.add(end_us - start_us - job.worked_us - step_us, end_us);
}

}  // namespace tt

int32_t tt_leave_pool(int32_t threads) {
    tt::own_threads = threads > 1 && tt::stalls.rule_out_borrowing(tt::now_us()) ? threads : 0;
    return tt::own_threads != 0;
}

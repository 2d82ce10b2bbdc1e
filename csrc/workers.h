// Threads that wait for jobs: borrowed ones during a long call, or our own on a busy machine.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>

#include "layout.h"

namespace tt {

// Two runs of memory that a thread will soon read. It fetches them while it has to wait.
struct Reads {
    uintptr_t starts[2];
    int64_t nbytes;
};
void fetch_while_waiting(const Reads&);

// A caller does its own job, and whichever workers are running meanwhile join in. It waits only
// for those that have joined. Workers sleep soon after the last job.
class Workers {
public:
    explicit Workers(bool are_borrowed = false) : are_borrowed_(are_borrowed) {}

    // Runs `work(rank, rank + 1, context)` here with rank 0, and on up to `threads - 1` workers.
    // Any one of those calls must finish the job if it is left alone. `lender` starts new workers.
    void run(int64_t threads, tt_range_function work, void* context, tt_parallel_for lender);

    // A borrowed thread is a worker from `serve` until `dismiss`.
    void serve();
    void dismiss();

private:
    static constexpr uint64_t kOpen = 1 << 16, kNextJob = kOpen << 1;

    void start(int64_t threads, tt_parallel_for lender);
    template <class Condition>
    void wait_for(Condition holds, std::condition_variable& signal, std::atomic<int>& sleepers);
    void wake(std::condition_variable& signal, std::atomic<int>& sleepers);

    // The job's number, whether it can be joined, and in the low bits how many are inside it.
    alignas(64) std::atomic<uint64_t> state_{0};
    // Written by the owner, and only while nobody is inside.
    tt_range_function work_ = nullptr;
    void* context_ = nullptr;
    std::atomic<int64_t> threads_{0};

    std::atomic<bool> is_dismissed_{false};
    const bool are_borrowed_;

    alignas(64) std::atomic<bool> owned_{false};
    int64_t started_ = 1;
    std::atomic<int64_t> ranks_{0};

    std::mutex sleep_;  // Orders a last look at `state_` before a wake-up.
    std::condition_variable job_opened_, job_left_;
    std::atomic<int> sleeping_workers_{0}, sleeping_owners_{0};
};

}  // namespace tt

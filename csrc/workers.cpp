#include "workers.h"

#include <chrono>
#include <thread>

#include "system/system.h"

namespace tt {
namespace {

// Longer than the serial work between two products, and far shorter than a time slice.
constexpr auto kSpin = std::chrono::microseconds(100);

thread_local Reads soon = {};

// Keeps RAM busy through the serial work between two products. False if there is nothing to fetch.
bool fetch_a_little() {
    constexpr int64_t kLineBytes = 64, kBytes = 4 * kLineBytes;
    Reads& reads = soon;
    if (reads.nbytes <= 0) return false;
    for (uintptr_t& start : reads.starts) {
        for (int64_t at = 0; at < kBytes; at += kLineBytes) {
            __builtin_prefetch(reinterpret_cast<const void*>(start + uintptr_t(at)), 0, 2);
        }
        start += kBytes;
    }
    reads.nbytes -= kBytes;
    return true;
}

// Leaves the core's other hardware thread more of it.
void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
}

}  // namespace

void fetch_while_waiting(const Reads& reads) { soon = reads; }

void Workers::dismiss() {
    is_dismissed_ = true;
    wake(job_opened_, sleeping_workers_);
}

void Workers::run(int64_t threads, tt_range_function work, void* context, tt_parallel_for lender) {
    if (owned_.exchange(true, std::memory_order_acquire)) return work(0, 1, context);
    if (threads > started_ && !are_borrowed_) start(threads, lender);
    work_ = work;
    context_ = context;
    threads_.store(threads, std::memory_order_relaxed);
    state_ += kNextJob + kOpen;
    wake(job_opened_, sleeping_workers_);
    work(0, 1, context);
    state_ -= kOpen;
    wait_for([&] { return state_ % kOpen == 0; }, job_left_, sleeping_owners_);
    owned_.store(false, std::memory_order_release);
}

// Each of the lender's threads starts one worker, which so inherits the cores that it may use.
void Workers::start(int64_t threads, tt_parallel_for lender) {
    auto start_some = [](int64_t begin, int64_t end, void* context) {
        auto serve = [](void* self) -> void* {
            static_cast<Workers*>(self)->serve();
            return nullptr;
        };
        for (int64_t i = most(begin, static_cast<Workers*>(context)->started_); i < end; ++i) {
            // Where no thread can be had, the others do its share.
            system::Thread thread;
            if (system::start_thread(&thread, serve, context)) system::detach(thread);
        }
    };
    lender(0, threads, 1, start_some, this);
    started_ = threads;
}

void Workers::serve() {
    int64_t rank = ++ranks_;
    for (uint64_t last = 0, state;;) {
        auto is_wanted = [&] {
            state = state_;
            return is_dismissed_ || (state & kOpen && state / kNextJob != last && rank < threads_);
        };
        wait_for(is_wanted, job_opened_, sleeping_workers_);
        if (is_dismissed_) return;
        if (!state_.compare_exchange_strong(state, state + 1)) continue;
        last = state / kNextJob;
        work_(rank, rank + 1, context_);
        if (--state_ % kNextJob == 0) wake(job_left_, sleeping_owners_);
        // Better to lose a shared core now than later, with a piece of work in hand.
        if (!are_borrowed_) std::this_thread::yield();
    }
}

template <class Condition>
void Workers::wait_for(Condition holds, std::condition_variable& signal,
                       std::atomic<int>& sleepers) {
    const bool yields = &signal == &job_opened_ && !are_borrowed_;
    for (int spins = 0; are_borrowed_ && spins < 64; spins += !fetch_a_little()) {
        if (holds()) return;
    }
    for (auto end = std::chrono::steady_clock::now() + kSpin; !holds();) {
        yields ? std::this_thread::yield() : relax();
        if (std::chrono::steady_clock::now() < end) continue;
        std::unique_lock lock(sleep_);
        ++sleepers;
        signal.wait(lock, holds);
        --sleepers;
        return;
    }
}

void Workers::wake(std::condition_variable& signal, std::atomic<int>& sleepers) {
    if (sleepers == 0) return;
    { std::lock_guard lock(sleep_); }
    signal.notify_all();
}

}  // namespace tt

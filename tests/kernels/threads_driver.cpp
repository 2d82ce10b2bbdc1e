// Shares work through a lent pool whose threads come late, as they do on busy cores.
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <thread>
#include <vector>

#include "threads.h"

#define CHECK(condition) ((condition) || (std::fputs(#condition, stderr), std::abort(), false))

std::atomic<int> loans{0}, helped{0};
std::atomic<uint32_t> team{3};

int32_t late_pool(int64_t begin, int64_t end, int64_t, tt_range_function work, void* context) {
    ++loans;
    std::vector<std::thread> threads;
    for (int64_t i = begin + 1; i < end; ++i)
        threads.emplace_back([=] { usleep(8000), work(i, i + 1, context); });
    work(begin, begin + 1, context);
    for (std::thread& thread : threads) thread.join();
    return 0;
}

void run_jobs(int jobs) {
    auto caller = std::this_thread::get_id();
    for (int job = 0; job < jobs; ++job) {
        std::vector<int> visits(job % 97 + 4);
        tt::share(int64_t(visits.size()), 3, [&](int64_t begin, int64_t end) {
            if (job % 100 == 50) usleep(300);
            if (std::this_thread::get_id() != caller) ++helped;
            for (int64_t i = begin; i < end; ++i) ++visits[i];
        });
        for (int count : visits) CHECK(count == 1);
    }
}

int main(int forks, char**) {
    tt::use_threads(late_pool, [](uint32_t* count) -> int32_t { return *count = team, 0; });
    run_jobs(2000);
    CHECK(loans < 200 && helped > 0);
    team = 5;
    std::thread other(run_jobs, 2000);
    run_jobs(2000);
    other.join();
    team = 2;
    run_jobs(500);
    // A new thread has met no stall yet, so it borrows its team: once, for all of its jobs.
    const int before_team = loans;
    helped = 0;
    std::thread([] { tt::with_team([](void*) { usleep(20'000), run_jobs(2000); }, nullptr); }).join();
    CHECK(loans == before_team + 1 && helped > 0);

    usleep(50'000);
    std::clock_t before = std::clock();
    usleep(200'000);
    CHECK(std::clock() - before < CLOCKS_PER_SEC / 50);

    if (forks > 1 && fork() == 0) {
        run_jobs(100);
        std::thread(run_jobs, 500).join();
        _exit(0);
    }
    int status = 0;
    wait(&status);
    CHECK(status == 0);
}

// What Linux and macOS do alike. Only their own files include it.
#pragma once

#include <pthread.h>
#include <time.h>
#include <unistd.h>

#include "system.h"

namespace tt::system {

static uint64_t nanoseconds(const timespec& time) { return uint64_t(time.tv_sec) * 1'000'000'000 + uint64_t(time.tv_nsec); }

bool start_thread(Thread* thread, void* (*body)(void*), void* context) {
    pthread_attr_t settings;
    if (pthread_attr_init(&settings) != 0) return false;
    pthread_t started = {};
    const bool is_started = pthread_attr_setstacksize(&settings, kStackBytes) == 0 && pthread_create(&started, &settings, body, context) == 0;
    pthread_attr_destroy(&settings);
    *thread = Thread(started);
    return is_started;
}

void join(Thread thread) { pthread_join(pthread_t(thread), nullptr); }

void detach(Thread thread) { pthread_detach(pthread_t(thread)); }

void after_fork(void (*hook)()) { pthread_atfork(nullptr, nullptr, hook); }

int64_t read_at(int64_t file, uint8_t* buffer, int64_t nbytes, int64_t offset) {
    return pread(int(file), buffer, size_t(nbytes), offset);
}

}  // namespace tt::system

// All that differs between operating systems. The build takes one file of this folder for each:
// linux.cpp, macos.cpp or windows.cpp. posix.h is what the first two share.
#pragma once

#include <stdint.h>

namespace tt::system {

using Thread = uintptr_t;

// Attention keeps 600 KiB on the stack, which is more than macOS or musl give a thread unasked.
constexpr unsigned kStackBytes = 8 << 20;

// A new thread runs `body(context)`. False if none can be had. It must be joined or detached.
bool start_thread(Thread* thread, void* (*body)(void*), void* context);
void join(Thread);
void detach(Thread);

// `hook` runs in each forked child, on its only thread.
void after_fork(void (*hook)());

// Reads at `offset`, from many threads at once. Gives the count of bytes, or -1. A file is a
// descriptor, or on Windows a HANDLE, since there a descriptor belongs to one C runtime.
int64_t read_at(int64_t file, uint8_t* buffer, int64_t nbytes, int64_t offset);

// The sum of a file's size and its times of modification and change, in nanoseconds from the
// system's epoch, modulo 2^64. False if it cannot be had.
bool file_version(int64_t file, uint64_t* version);

// An Arm CPU tells only the system what it can do.
bool has_arm_dot_product();

}  // namespace tt::system

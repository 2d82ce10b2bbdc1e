#define WIN32_LEAN_AND_MEAN
#include <process.h>
#include <windows.h>

#include <new>

#include "system.h"

namespace tt::system {
namespace {

struct Start {
    void* (*body)(void*);
    void* context;
};

unsigned __stdcall run_thread(void* argument) {
    const Start start = *static_cast<Start*>(argument);
    delete static_cast<Start*>(argument);
    start.body(start.context);
    return 0;
}

}  // namespace

bool start_thread(Thread* thread, void* (*body)(void*), void* context) {
    Start* start = new (std::nothrow) Start{body, context};
    *thread = start ? _beginthreadex(nullptr, kStackBytes, run_thread, start, STACK_SIZE_PARAM_IS_A_RESERVATION, nullptr) : 0;
    if (!*thread) delete start;
    return *thread != 0;
}

void join(Thread thread) {
    WaitForSingleObject(HANDLE(thread), INFINITE);
    detach(thread);
}

void detach(Thread thread) { CloseHandle(HANDLE(thread)); }

void after_fork(void (*)()) {}  // Windows has no fork.

// Serves any handle, but only one that was opened as overlapped has several reads in flight.
int64_t read_at(int64_t file, uint8_t* buffer, int64_t nbytes, int64_t offset) {
    OVERLAPPED request = {};
    request.Offset = DWORD(offset);
    request.OffsetHigh = DWORD(offset >> 32);
    // Without an event of its own, a read would be woken by the end of any other.
    if (nbytes > MAXDWORD || !(request.hEvent = CreateEventW(nullptr, TRUE, FALSE, nullptr))) return -1;
    DWORD count = 0;
    const bool is_begun = ReadFile(HANDLE(file), buffer, DWORD(nbytes), nullptr, &request) || GetLastError() == ERROR_IO_PENDING;
    const bool is_done = is_begun && GetOverlappedResult(HANDLE(file), &request, &count, TRUE);
    CloseHandle(request.hEvent);
    return is_done ? int64_t(count) : -1;
}

bool file_version(int64_t file, uint64_t* version) {
    constexpr uint64_t kTickNanoseconds = 100;
    FILE_BASIC_INFO times;
    LARGE_INTEGER size;
    if (!GetFileInformationByHandleEx(HANDLE(file), FileBasicInfo, &times, sizeof times) || !GetFileSizeEx(HANDLE(file), &size)) {
        return false;
    }
    const uint64_t ticks = uint64_t(times.LastWriteTime.QuadPart) + uint64_t(times.ChangeTime.QuadPart);
    *version = uint64_t(size.QuadPart) + kTickNanoseconds * ticks;
    return true;
}

bool has_arm_dot_product() {
    constexpr DWORD kDotProduct = 43;  // PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE, which older headers lack.
    return IsProcessorFeaturePresent(kDotProduct);
}

}  // namespace tt::system

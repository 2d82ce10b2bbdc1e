// torch's CPU allocator over two arenas, with a C ABI for Python.
//
// Once installed, the shim stays for the life of the process and passes requests on while it is
// switched off. oneDNN frees through whichever allocator is current at the time, so putting the
// earlier one back would hand it our pointers. Nothing here is ever destroyed, because tensors
// die after static destructors have run.

#include <c10/core/CPUAllocator.h>
#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <mutex>

#include "arena.h"

namespace tiers {
namespace {

// Below this, rounding to pages would waste over an eighth, and malloc keeps its own cache.
constexpr size_t kSmallestBytes = 32 << 10;
// From here on, blocks lie on huge pages and apart from the small ones that would split them.
constexpr size_t kLargeBytes = 2 << 20;

size_t page_bytes() { return sysconf(_SC_PAGESIZE); }

// The addresses that one arena may take: more than memory can fill, but a small part of any cap.
size_t span_bytes() {
  size_t span = 4 * page_bytes() * sysconf(_SC_PHYS_PAGES);
  rlimit cap;
  if (getrlimit(RLIMIT_AS, &cap) == 0) span = std::min<size_t>(span, cap.rlim_cur / 8);
  return span;
}

// Pages above 4 KiB come with huge pages larger than a grain, which would escape the count.
int large_advice() { return page_bytes() == 4096 ? MADV_HUGEPAGE : MADV_NOHUGEPAGE; }

struct Counts {
  uint64_t hits, misses, live_bytes, cached_bytes, peak_bytes;
};

class Shim;
Shim* shim = nullptr;

class Shim final : public c10::Allocator {
 public:
  explicit Shim(c10::Allocator* earlier) : earlier_(earlier) {}

  c10::DataPtr allocate(size_t nbytes) override {
    const bool pooled = nbytes >= kSmallestBytes && on_.load(std::memory_order_relaxed);
    void* data = pooled ? take(nbytes) : nullptr;
    if (!data) return earlier_->allocate(nbytes);
    c10::profiledCPUMemoryReporter().New(data, nbytes);
    // `raw_allocate` needs the context to be the data.
    return {data, data, &release, c10::Device(c10::DeviceType::CPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }

  void copy_data(void* target, const void* source, size_t nbytes) const override {
    default_copy_data(target, source, nbytes);
  }

  void configure(bool on, size_t cached_limit, size_t total_limit) {
    std::lock_guard lock(mutex_);
    on_ = on;
    cached_limit_ = cached_limit;
    total_limit_ = total_limit;
    hold_limits();
    if (!on) close_unused_tops();
  }

  void trim(size_t keep_bytes) {
    std::lock_guard lock(mutex_);
    evict(keep_bytes);
    close_unused_tops();
  }

  // Hits, misses and the peak are those since the last call.
  Counts take_counts() {
    std::lock_guard lock(mutex_);
    return {std::exchange(hits_, 0), std::exchange(misses_, 0), live_bytes(), cached_bytes(),
            std::exchange(peak_bytes_, live_bytes() + cached_bytes())};
  }

  static void before_fork() { shim->mutex_.lock(); }
  static void after_fork_in_parent() { shim->mutex_.unlock(); }
  static void after_fork_in_child() {
    // While the child holds a cached page, the parent's next write to it makes a second copy.
    shim->evict(0);
    shim->mutex_.unlock();
  }

 private:
  void* take(size_t nbytes) {
    std::lock_guard lock(mutex_);
    bool missed = false;
    void* data = (nbytes < kLargeBytes ? small_ : large_).allocate(nbytes, missed);
    if (data && !missed) {
      ++hits_;
      return data;
    }
    ++misses_;
    if (!data) evict(0);  // The earlier allocator is about to need the room.
    hold_limits();
    peak_bytes_ = std::max(peak_bytes_, live_bytes() + cached_bytes());
    return data;
  }

  // As the raw deleter, this also gets pointers that the earlier allocator made.
  static void release(void* data) {
    Arena& arena = shim->small_.owns(data) ? shim->small_ : shim->large_;
    if (!arena.owns(data)) return shim->earlier_->raw_deallocate(data);
    c10::profiledCPUMemoryReporter().Delete(data);
    std::lock_guard lock(shim->mutex_);
    arena.free(data);
    shim->hold_limits();
  }

  void hold_limits() {
    evict(std::min(cached_limit_, total_limit_ - std::min(total_limit_, live_bytes())));
  }

  void evict(size_t keep_bytes) {
    while (cached_bytes() > keep_bytes) {
      Arena& fuller = small_.cached_bytes() > large_.cached_bytes() ? small_ : large_;
      fuller.give_back(cached_bytes() - keep_bytes);
    }
  }

  void close_unused_tops() {
    small_.close_unused_top();
    large_.close_unused_top();
  }

  size_t live_bytes() const { return small_.live_bytes() + large_.live_bytes(); }
  size_t cached_bytes() const { return small_.cached_bytes() + large_.cached_bytes(); }

  c10::Allocator* const earlier_;
  std::atomic<bool> on_{false};

  std::mutex mutex_;  // Guards all that follows.
  Arena small_{span_bytes(), page_bytes(), page_bytes(), MADV_NOHUGEPAGE};
  Arena large_{span_bytes(), page_bytes(), kLargeBytes, large_advice()};
  size_t cached_limit_ = 0, total_limit_ = 0;
  size_t hits_ = 0, misses_ = 0, peak_bytes_ = 0;
};

}  // namespace
}  // namespace tiers

#pragma GCC visibility push(default)
extern "C" {

// Whether torch now allocates through the shim. The caller sees to it that calls do not overlap.
bool tiers_install() {
  using tiers::Shim;
  if (!tiers::shim) {
    c10::Allocator* earlier = c10::GetCPUAllocator();
    if (!earlier->raw_deleter()) return false;
    tiers::shim = new Shim(earlier);
    pthread_atfork(Shim::before_fork, Shim::after_fork_in_parent, Shim::after_fork_in_child);
    // At the lowest priority, so that this does nothing where another library has claimed more.
    c10::SetCPUAllocator(tiers::shim);
  }
  return c10::GetCPUAllocator() == tiers::shim;
}

void tiers_configure(bool on, size_t cached_limit, size_t total_limit) {
  tiers::shim->configure(on, cached_limit, total_limit);
}

void tiers_trim(size_t keep_bytes) { tiers::shim->trim(keep_bytes); }

void tiers_take_counts(tiers::Counts* counts) { *counts = tiers::shim->take_counts(); }

}  // extern "C"
#pragma GCC visibility pop

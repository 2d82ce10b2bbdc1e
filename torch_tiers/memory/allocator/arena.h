// One range of addresses, carved by best fit. Knows nothing of torch, and takes no lock.
//
// Placement and residency are kept apart. Where a block goes depends only on the blocks that are
// live, so a loop that repeats its requests repeats their addresses and finds the pages there.
// Residency is counted in grains: a grain is live while any block overlaps it, cached from then
// until it is given back, and otherwise absent.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <map>
#include <set>
#include <utility>
#include <vector>

namespace tiers {

class Arena {
 public:
  // Blocks are whole pages. `advice` says whether the kernel is to use huge pages.
  Arena(size_t span_bytes, size_t page_bytes, size_t grain_bytes, int advice)
      : page_(page_bytes), grain_(grain_bytes), advice_(advice) {
    // Inaccessible addresses are charged to nobody, but `ulimit -v` may still refuse so many.
    for (size_t span = round_up(span_bytes, grain_); span; span = span / 2 / grain_ * grain_) {
      void* start = mmap(nullptr, span + grain_, PROT_NONE, kFlags, -1, 0);
      if (start != MAP_FAILED) {
        base_ = reinterpret_cast<char*>(round_up(reinterpret_cast<uintptr_t>(start), grain_));
        span_ = span;
        break;
      }
    }
  }

  // Reads only what the constructor set, so any thread may ask.
  bool owns(const void* data) const {
    return reinterpret_cast<uintptr_t>(data) - reinterpret_cast<uintptr_t>(base_) < span_;
  }

  size_t live_bytes() const { return live_ * grain_; }
  size_t cached_bytes() const { return cached_ * grain_; }

  // Null when there is no room. Sets `missed` if any of the block's pages are new.
  void* allocate(size_t nbytes, bool& missed) {
    if (nbytes > span_) return nullptr;
    const size_t size = round_up(nbytes, page_);
    size_t offset = top_;
    if (auto best = by_size_.lower_bound({size, 0}); best != by_size_.end()) {
      const size_t room = best->first;
      offset = best->second;
      remove_hole(offset, room);
      if (room > size) add_hole(offset + size, room - size);
    } else if (size <= span_ - top_ && open_up_to(top_ + size)) {
      top_ += size;
    } else {
      return nullptr;
    }
    blocks_.emplace(offset, size);
    for (size_t i = offset / grain_, end = grains_in(offset + size); i < end; ++i) {
      Grain& grain = grains_[i];
      if (grain.blocks++) continue;
      ++live_;
      if (std::exchange(grain.resident, true)) {
        --cached_;
      } else {
        missed = true;
      }
    }
    return base_ + offset;
  }

  void free(void* data) {
    size_t offset = static_cast<char*>(data) - base_;
    size_t size = blocks_.extract(offset).mapped();
    for (size_t i = offset / grain_, end = grains_in(offset + size); i < end; ++i) {
      if (--grains_[i].blocks) continue;
      --live_;
      ++cached_;
      cached_end_ = std::max(cached_end_, i + 1);
    }
    if (auto after = holes_.find(offset + size); after != holes_.end()) {
      size += after->second;
      remove_hole(after->first, after->second);
    }
    if (auto next = holes_.lower_bound(offset); next != holes_.begin()) {
      if (const auto [start, room] = *std::prev(next); start + room == offset) {
        remove_hole(start, room);
        offset = start;
        size += room;
      }
    }
    if (offset + size == top_) {
      top_ = offset;
    } else {
      add_hole(offset, size);
    }
  }

  // Gives back at least `nbytes`, or all that is cached. The highest addresses go first, being
  // the last that `allocate` turns to.
  void give_back(size_t nbytes) {
    size_t wanted = std::min(cached_, grains_in(nbytes));
    while (wanted) {
      while (!grains_[cached_end_ - 1].cached()) --cached_end_;
      const size_t end = cached_end_;
      for (; wanted && cached_end_ && grains_[cached_end_ - 1].cached(); --wanted, --cached_) {
        grains_[--cached_end_].resident = false;
      }
      madvise(base_ + cached_end_ * grain_, (end - cached_end_) * grain_, MADV_DONTNEED);
    }
  }

  // Writable addresses count against the system's commit limit even when no page is behind them.
  void close_unused_top() {
    size_t keep = grains_.size();
    while (keep && !grains_[keep - 1].resident) --keep;
    const size_t nbytes = (grains_.size() - keep) * grain_;
    if (!nbytes) return;
    if (mmap(base_ + keep * grain_, nbytes, PROT_NONE, kFlags | MAP_FIXED, -1, 0) != MAP_FAILED) {
      grains_.resize(keep);
      cached_end_ = std::min(cached_end_, keep);
    }
  }

 private:
  struct Grain {
    uint16_t blocks = 0;
    bool resident = false;
    bool cached() const { return resident && !blocks; }
  };

  static constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS;

  static size_t round_up(size_t n, size_t unit) { return (n + unit - 1) / unit * unit; }
  size_t grains_in(size_t nbytes) const { return (nbytes + grain_ - 1) / grain_; }

  // The kernel refuses here what it would refuse to malloc.
  bool open_up_to(size_t end) {
    const size_t had = grains_.size(), needed = grains_in(end);
    if (needed <= had) return true;
    char* start = base_ + had * grain_;
    const size_t nbytes = (needed - had) * grain_;
    madvise(start, nbytes, advice_);  // Fails only where there are no huge pages to advise on.
    if (mprotect(start, nbytes, PROT_READ | PROT_WRITE) != 0) return false;
    grains_.resize(needed);
    return true;
  }

  void add_hole(size_t offset, size_t size) {
    holes_.emplace(offset, size);
    by_size_.emplace(size, offset);
  }

  void remove_hole(size_t offset, size_t size) {
    holes_.erase(offset);
    by_size_.erase({size, offset});
  }

  const size_t page_, grain_;
  const int advice_;
  char* base_ = nullptr;
  size_t span_ = 0;

  // Blocks and holes tile [0, top_), by offset. No hole touches another hole or the top.
  size_t top_ = 0;
  std::map<size_t, size_t> blocks_, holes_;
  std::set<std::pair<size_t, size_t>> by_size_;

  std::vector<Grain> grains_;  // One for each writable grain.
  size_t live_ = 0, cached_ = 0;
  size_t cached_end_ = 0;  // No grain from here on is cached.
};

}  // namespace tiers

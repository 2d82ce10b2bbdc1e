// Takes an op through the pages of a cache, of which some may be on disk.
#pragma once

#include "feed.h"
#include "op_kernels.h"

namespace tt {

// Asks for those on disk, in their order.
static inline void ask_for_pages(const tt_cache& cache, tt_reader& reader) {
    tt_chunk* chunk = cache.spilled;
    if (!chunk) return;
    for (int64_t page = cache.first / cache.capacity; page <= (cache.length - 1) / cache.capacity; ++page) {
        if (!cache.pages[page]) reader.ask(tt_reader::kKnown, chunk++);
    }
}

// Calls `visit(begin, end)` on runs of tokens, each of which ends with a page that has just been
// read, or with the last. Both give a status.
template <class Visit>
int32_t each_part(const tt_cache& cache, const Feed& feed, Visit visit) {
    int32_t status = TT_OK;
    const int64_t last = (cache.length - 1) / cache.capacity;
    for (int64_t page = cache.first / cache.capacity, begin = 0; page <= last && status == TT_OK; ++page) {
        uint8_t* const resident = cache.pages[page];
        if (resident && page < last) continue;
        if (!resident) cache.pages[page] = feed.reader->take(tt_reader::kKnown);
        const int64_t end = (page + 1) * cache.capacity;
        status = cache.pages[page] ? visit(begin, end) : TT_BAD_READ;
        begin = end, cache.pages[page] = resident;
    }
    return status;
}

}  // namespace tt

// Which experts of one stack stay in memory: those with the most heat, which is uses that fade.
// Python counts into the same heat and cools it alike: see COOLING in tiers/runtime/chunk_table.py.
// benchmarks/expert_cache.py replays real routing through this policy and others.
#pragma once

#include <algorithm>
#include <vector>

#include "pieces.h"

namespace tt {

constexpr double kCooling = 0.97;  // What a token leaves of the heat.
// The next token is likely to pick what this one has, so an expert in use counts as so much hotter.
constexpr double kHeatInUse = 6;

class ExpertCache {
  public:
    // A stack that is whole is one chunk for each expert, and only its uses are counted.
    ExpertCache(const tt_matrix& stack, tt_chunks* table, int64_t experts)
        : table(table), slice_bytes(stack.nbytes / experts) {
        for (int64_t start = 0; stack.data && start < stack.nbytes; start += slice_bytes) {
            whole.push_back({0, start, slice_bytes, stack.data + start, nullptr, 0, {}, 0});
        }
        all = stack.data ? ChunkRange(whole.data(), whole.data() + experts) : ChunkRange(*table);
    }

    ChunkRange chunks_of(int64_t expert) const { return {at(expert), at(expert + 1)}; }
    int64_t offset_in_expert(const tt_chunk& chunk) const { return chunk.start % slice_bytes; }

    // Takes each expert's new heat, which is 0 only if it is unused, and what is left of the old.
    // A chunk that is missed gets the buffer of the coldest unused one, if it is the hotter.
    void use(const std::vector<double>& heat, double left) {
        int64_t bytes[2] = {};
        for (tt_chunk& chunk : all) chunk.heat = chunk.heat * left + heat[expert_of(chunk)];
        for (tt_chunk& chunk : all) {
            if (heat[expert_of(chunk)] == 0) continue;
            bytes[!chunk.data] += chunk.nbytes;
            if (!chunk.data && !chunk.buffer) admit(chunk, heat);
        }
        if (!table) return;
        // Calls on a whole stack hold no lock.
        __atomic_fetch_add(&table->found_bytes, bytes[0], __ATOMIC_RELAXED);
        __atomic_fetch_add(&table->missed_bytes, bytes[1], __ATOMIC_RELAXED);
    }

    // Takes a chunk that has just been read. To read it straight into its buffer would be slower:
    // on the small pages of such a buffer, a virtual disk has reached a quarter of its rate.
    static void keep(tt_chunk& chunk, const uint8_t* data) {
        if (!chunk.buffer) return;
        share(chunk.nbytes, 1 << 16, [&](int64_t begin, int64_t end) {
            std::memcpy(chunk.buffer + begin, data + begin, size_t(end - begin));
        });
        chunk.data = chunk.buffer;
    }

  private:
    tt_chunks* const table;
    const int64_t slice_bytes;
    std::vector<tt_chunk> whole;
    ChunkRange all{nullptr, nullptr};

    size_t expert_of(const tt_chunk& chunk) const { return size_t(chunk.start / slice_bytes); }

    tt_chunk* at(int64_t expert) const {
        auto is_before = [&](const tt_chunk& chunk) { return chunk.start < expert * slice_bytes; };
        return std::partition_point(all.first, all.last, is_before);
    }

    void admit(tt_chunk& missed, const std::vector<double>& heat) const {
        tt_chunk* coldest = nullptr;
        double least_heat = missed.heat + kHeatInUse;
        for (tt_chunk& chunk : all) {
            bool can_serve = chunk.buffer && chunk.buffer_bytes >= missed.nbytes;
            if (can_serve && chunk.heat < least_heat && heat[expert_of(chunk)] == 0) {
                coldest = &chunk, least_heat = chunk.heat;
            }
        }
        if (!coldest) return;
        missed.buffer = coldest->buffer, missed.buffer_bytes = coldest->buffer_bytes;
        coldest->data = coldest->buffer = nullptr;
    }
};

}  // namespace tt

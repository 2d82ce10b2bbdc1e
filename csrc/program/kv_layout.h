// Where a KV cache keeps each token. torch_tiers/kernels/kv_layout.py is the other side.
//
// A page holds a run of panels for each key head of the batch. A panel is 16 tokens of one head:
// the keys as [element][token], and the values as [token][element]. An element is a float or a byte.
// If they are rounded, the bf16 scales of the keys and of the values follow, each as [block][token],
// and then the keys' exact features as [feature][token]. In TT_FP16 a whole row is one block.
// In TT_Q4, byte i of a block has the codes of features i and i + 16, the first in its low bits.
#pragma once

#include <cstring>

#include "../layout.h"
#include "abi.h"

namespace tt {

constexpr int kKvBlock = 32;  // Features that share a scale.
constexpr int kTileKeys = TT_TILE_KEYS;

// The keys or the values of a panel.
struct KvHalf {
    int64_t width;  // Padded with zeros.
    int64_t row_bytes, scale_bytes;
    int64_t offset, scales_offset;
};

struct KvLayout {
    int64_t format;
    KvHalf keys, values;
    int64_t exact_count, exact_offset, panel_bytes;
};

// For the keys and values of TT_STORE, TT_ATTEND or TT_INDEX. A cache without pages has them as they are.
static inline KvLayout kv_layout(const tt_cache& cache, int64_t dtype, const tt_op& op) {
    const int64_t format = cache.pages ? cache.format : dtype, exact_count = cache.pages ? cache.exact_count : 0;
    auto half = [&](int64_t width) {
        const int64_t step = is_packed(format) ? kKvBlock : kPanel;
        width = divide_up(width, step) * step;
        const int64_t row_bytes = format == TT_Q4 ? width / 2 : format == TT_INT8 ? width : width * element_bytes(format);
        return KvHalf{width, row_bytes, is_packed(format) ? width / kKvBlock * 2 : format == dtype ? 0 : 2, 0, 0};
    };
    KvHalf keys = half(op.in.cols), values = op.other.buffer == TT_NONE ? keys : half(op.code == TT_INDEX ? 0 : op.other.cols);
    values.offset = kPanel * keys.row_bytes;
    keys.scales_offset = values.offset + kPanel * values.row_bytes;
    values.scales_offset = keys.scales_offset + kPanel * keys.scale_bytes;
    const int64_t offset = values.scales_offset + kPanel * values.scale_bytes;
    return {format, keys, values, exact_count, offset, offset + kPanel * exact_count * element_bytes(dtype)};
}

// The panel that holds `token`, which must be in a page that is there.
static inline uint8_t* panel_of(const tt_cache& cache, const KvLayout& layout, int64_t head, int64_t token) {
    int64_t panel = (head * cache.capacity + token % cache.capacity) / kPanel;
    return cache.pages[token / cache.capacity] + panel * layout.panel_bytes;
}

// Copies one token's bytes from a place in a panel to a place in another, or in the same.
static inline void copy_token(const KvLayout& layout, int64_t dtype, const uint8_t* from, int64_t source,
                              uint8_t* to, int64_t target) {
    auto by_token = [&](int64_t offset, int64_t nbytes, int64_t size) {
        auto copy = [=](auto unit) {
            constexpr int64_t step = sizeof unit;
            for (int64_t at = offset; at < offset + nbytes * kPanel; at += step * kPanel) {
                std::memcpy(&unit, from + at + source * step, step);
                std::memcpy(to + at + target * step, &unit, step);
            }
        };
        size == 1 ? copy(uint8_t{}) : size == 2 ? copy(uint16_t{}) : copy(uint32_t{});
    };
    const int64_t row_bytes = layout.values.row_bytes, values = layout.values.offset;
    by_token(0, layout.keys.row_bytes, is_packed(layout.format) ? 1 : element_bytes(layout.format));
    std::memmove(to + values + target * row_bytes, from + values + source * row_bytes, size_t(row_bytes));
    by_token(layout.keys.scales_offset, layout.keys.scale_bytes + layout.values.scale_bytes, 2);
    by_token(layout.exact_offset, layout.exact_count * element_bytes(dtype), element_bytes(dtype));
}

static inline void move_token(const tt_cache& cache, const KvLayout& layout, int64_t dtype, int64_t head, int64_t from, int64_t to) {
    if (from == to) return;
    copy_token(layout, dtype, panel_of(cache, layout, head, from), from % kPanel, panel_of(cache, layout, head, to), to % kPanel);
}

// What a query carries from one part of the keys to the next: its output, totals and peak.
static inline int64_t carried_floats(int64_t width) { return divide_up(width, kKvBlock) * kKvBlock + 32; }

}  // namespace tt

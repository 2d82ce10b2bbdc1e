// Where a KV cache keeps each token. torch_tiers/kernels/kv_layout.py is the other side.
//
// A page holds a run of panels for each key head of the batch. A panel is 16 tokens of one head:
// the keys as [element][token], the values as [token][element], and in a packed format the fp16
// scales of the keys and of the values, each as [block][token]. An element is a float or a byte.
// In TT_Q4, byte i of a block has the codes of features i and i + 16, the first in its low bits.
#pragma once

#include "../layout.h"
#include "abi.h"

namespace tt {

constexpr int kKvBlock = 32;  // Features that share a scale.
constexpr int kTileKeys = TT_TILE_KEYS;

struct KvLayout {
    int64_t format, width;  // The width is padded with zeros.
    int64_t row_bytes, scale_bytes, panel_bytes;
};

static inline KvLayout kv_layout(int64_t format, int64_t width) {
    bool has_scales = is_packed(format);
    int64_t step = has_scales ? kKvBlock : kPanel;
    width = divide_up(width, step) * step;
    int64_t row_bytes = format == TT_Q4 ? width / 2 : has_scales ? width : width * element_bytes(format);
    int64_t scale_bytes = has_scales ? width / kKvBlock * 2 : 0;
    return {format, width, row_bytes, scale_bytes, 2 * kPanel * (row_bytes + scale_bytes)};
}

// The panel that holds `token`, which must be in a page that is there.
static inline uint8_t* panel_of(const tt_cache& cache, const KvLayout& layout, int64_t head, int64_t token) {
    int64_t panel = (head * cache.capacity + token % cache.capacity) / kPanel;
    return cache.pages[token / cache.capacity] + panel * layout.panel_bytes;
}

// What a query carries from one part of the keys to the next: its output, totals and peak.
static inline int64_t carried_floats(int64_t width) { return divide_up(width, kKvBlock) * kKvBlock + 32; }

}  // namespace tt

// The C ABI of weights that are not in memory in one piece.
// torch_tiers/kernels/chunks.py is the other side; change the two together.
#pragma once

#include "torch_tiers.h"

#ifdef __cplusplus
extern "C" {
#endif

// Reads around the page cache move whole blocks, so a buffer has a block to spare at either end.
enum { TT_BLOCK_BYTES = 4096, TT_SLACK_BYTES = 2 * TT_BLOCK_BYTES };

// Where bytes can be read with no further check, for as long as the file has this version modulo
// 2^63, or with 0 any. system/system.h says what descriptors and versions are on each system.
typedef struct {
    int64_t descriptor, offset, version;
} tt_place;

// Whole panels of a weight.
typedef struct {
    int64_t owner, start, nbytes;
    uint8_t* data;  // Null while the chunk is on disk alone.
    // The memory under `data`, if a hotter chunk of the same weight may take it over.
    uint8_t* buffer;
    int64_t buffer_bytes;
    tt_place place;  // With a negative descriptor, `fetch` reads the chunk.
    double heat;
} tt_chunk;

// All of a weight's chunks, in order. The counts are of a stack's bytes that tokens have picked.
typedef struct {
    tt_chunk* chunks;
    int64_t count, found_bytes, missed_bytes;
} tt_chunks;

// Reads a chunk into `buffer` and checks it. Gives where its bytes begin, or null. It is called
// on a reading thread, where there is no `place` and whenever a read from there looks wrong.
typedef uint8_t* (*tt_fetch)(tt_chunk*, uint8_t* buffer);

typedef struct tt_reader tt_reader;

// What one call reads with. A reader and a weight's chunks serve one call at a time.
typedef struct {
    tt_reader* reader;
    uint8_t* const* slots;  // At least two aligned buffers.
    int64_t slot_count, slot_bytes;
    tt_fetch fetch;
    int64_t is_traced;   // If so, `fetch` does every read.
    int64_t bytes_read;  // Grows by what `fetch` did not read.
} tt_reading;

// Its threads sleep between calls. A forked child must leave its parent's reader alone.
TT_EXPORT tt_reader* tt_open_reader(void);
TT_EXPORT void tt_close_reader(tt_reader*);

#ifdef __cplusplus
}
#endif

// Shares among the threads the ops that mix the rows of each sequence. Sizes are trusted.
#pragma once

#include "feed.h"
#include "op_kernels.h"

namespace tt {

// TT_ATTEND, TT_POOL, TT_INDEX, TT_CONVOLVE, TT_DELTA_RULE or TT_SCAN. Gives a status.
int32_t run_mixer(const KernelSet&, Frame&, const tt_op&, uint8_t* room, const Feed&);

// What any op needs of that `room`, for each token.
int64_t mixer_room_bytes(const tt_op&, int64_t dtype);

// Asks for the pages on disk that TT_ATTEND or TT_INDEX will take, in their order.
void ask_for_pages(const tt_op&, const Segment&, tt_reader&);

// Keeps what an op has made of a tree's accepted rows.
void accept_rows(const KernelSet&, const tt_op&, const Segment&);

}  // namespace tt

// Every kernel, written once over vectors of kLanes 32-bit lanes.
//
// A file in isa/ includes this after it has defined the following in tt's unnamed namespace, which
// keeps its copy of the kernels apart from those of the other instruction sets.
//
//   kLanes, kRegisters                 4, 8 or 16 lanes; how many vector registers there are
//   Floats, Ints, Unsigneds            Vector<..., kLanes>
//   kDirectTokens                      up to so many tokens are multiplied without staging
//   kDirectPasses                      and up to so many groups of them, one after another
//   kTileTokens, kTilePanels           the register tile for more tokens than that
//   lesser, greater, multiply_add      kFusedMultiplyAdd says whether the last rounds only once
//   load_ and store_ fp16, uint16, int8    kLanes narrow values, at any alignment
//   look_up(sixteen, indices)          the byte at each index below 16
//   look_up_shorts<Entries>(table, indices)    the same for entries and indices of 16 bits
//   kLooksUpBytes                      whether 256 entries come faster from `look_up`, 16 at a time
//   DotProduct<Bits>                   start(origin), add(sums, codes, inputs) for up to kMostWords
//                                      words, then finish(sums, origin): origin plus the products
//                                      of bytes in each lane. Inputs are signed.
//   kNarrowSums                        whether sums of fewer bits than that are 16 bits wide
//   kUnsignedInt8                      whether DotProduct<8> wants its codes plus 128
#pragma once

// clang-format off
#include "product_set.h"
#include "activations.h"
#include "plain_product.h"
#include "unpack.h"
#include "search.h"
#include "elementwise.h"
#include "kv_panels.h"
#include "attention.h"
#include "index_keys.h"
#include "streams.h"
#include "absorb.h"
#include "low_rank.h"
#include "delta_net.h"
#include "scan.h"
#include "moments.h"
#include "training_rows.h"
#include "training_attention.h"
// clang-format on

namespace tt {
namespace {

constexpr OpKernels kOps = {apply,  multiply_floats, add_low_rank,  attend, convolve,        recur,
                            accept, absorb,          attend_picked, pool,   store_index_key, score_index_keys};
constexpr TrainingKernels kTraining = {train_norm, train_gate, train_mix, train_attention};

constexpr KernelSet kernel_set(const char* name) {
    return {kDotKernels, name,        kDirectTokens, kTileTokens,    kTilePanels, quantize_panel,
            unpack_rows, round_token, widen_token,   multiply_plain, &kOps,       convert_moments,
            &kTraining};
}

}  // namespace
}  // namespace tt

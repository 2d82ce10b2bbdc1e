// The kernels that take dot products of bytes. kernel_set.h says what they need.
#pragma once

// clang-format off
#include "floats.h"
#include "stored_tile.h"
#include "codebook_tile.h"
#include "fp8_tile.h"
#include "plain_tile.h"
#include "tile_product.h"
#include "packed_product.h"
#include "transposed_product.h"
// clang-format on

namespace tt {
namespace {

constexpr DotKernels kDotKernels = {multiply_packed, bound_token, multiply_transposed};

}  // namespace
}  // namespace tt

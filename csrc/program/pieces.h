// Products with a matrix that is whole, or comes chunk by chunk.
#pragma once

#include "../products.h"
#include "abi.h"

namespace tt {

struct ChunkRange {
    tt_chunk *first, *last;

    ChunkRange(tt_chunk* first, tt_chunk* last) : first(first), last(last) {}
    explicit ChunkRange(const tt_chunks& table) : first(table.chunks), last(first + table.count) {}
    tt_chunk* begin() const { return first; }
    tt_chunk* end() const { return last; }
};

static inline tt_chunks* chunks_of(const tt_program& program, int64_t weight) {
    return program.chunks ? program.chunks[weight] : nullptr;
}

// The rows that are stored together, and their bytes. A chunk holds whole granules.
static inline int64_t granule_rows(const tt_matrix& matrix) { return is_packed(matrix.format) ? kPanel : 1; }
static inline int64_t granule_bytes(const tt_matrix& matrix) {
    return is_packed(matrix.format) ? panel_bytes(matrix.format, matrix.cols)
                                    : matrix.cols * element_bytes(matrix.format);
}

// The part of a product that takes the matrix's bytes from `start` on, which are at `data`.
static inline Product piece_of(Product product, int64_t start, int64_t nbytes, uint8_t* data) {
    auto& [matrix, output] = product;
    int64_t rows = granule_rows(matrix), bytes = granule_bytes(matrix), first = start / bytes * rows;
    matrix = {data, nbytes, matrix.format, least(nbytes / bytes * rows, matrix.rows - first), matrix.cols};
    output.out.data = element(output.out, 0, first);
    if (output.bias) output.bias += first * element_bytes(output.bias_dtype);
    return product;
}

// With a float matrix. False if there is no memory.
bool multiply_floats(const KernelSet&, const Product&, const tt_floats& x, int64_t tokens);

}  // namespace tt

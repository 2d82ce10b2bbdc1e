#include "latent.h"

#include "pieces.h"

namespace tt {
namespace {

constexpr int64_t kSlabTokens = 48;

tt_matrix rows_between(const tt_matrix& matrix, int64_t begin, int64_t end) {
    const int64_t granule = granule_rows(matrix), nbytes = granule_bytes(matrix);
    return {matrix.data + begin / granule * nbytes, (end - begin) / granule * nbytes, matrix.format, end - begin, matrix.cols};
}

void expand(const KernelSet& kernels, const tt_matrix& rows, tt_floats x, int64_t tokens, tt_floats out) {
    if (!is_packed(rows.format)) return kernels.ops->multiply_floats(rows, x, tokens, {out, nullptr, 0}, 0, rows.rows);
    RoundedBlock room[kSlabTokens * TT_MOST_HEAD_WIDTH / kInputBlock];
    for (int64_t done = 0; done < tokens; done += kSlabTokens) {
        const Rounded slab = rounded_in(kernels, room, least(kSlabTokens, tokens - done), rows.cols);
        for (int64_t token = 0; token < slab.tokens; ++token) kernels.round_token(x, rows.cols, token, slab);
        kernels.multiply_packed(rows, slab, {out, nullptr, 0}, 0, rows.rows / kPanel);
        x.data = element(x, slab.tokens, 0), out.data = element(out, slab.tokens, 0);
    }
}

}  // namespace

void multiply_by_head(const KernelSet& kernels, const Frame& frame, const tt_op& op, const tt_matrix& piece, int64_t first_row) {
    const bool absorbs = op.code == TT_ABSORB;
    const int64_t size = absorbs ? op.in.cols : op.out.cols, end_row = first_row + piece.rows;
    const int64_t first_head = first_row / op.count;
    share(divide_up(end_row, op.count) - first_head, 1, [&](int64_t from, int64_t to) {
        for (int64_t head = first_head + from; head < first_head + to; ++head) {
            const int64_t start = head * op.count + (absorbs ? 0 : op.count - size);
            const int64_t begin = most(start, first_row), end = least(start + size, end_row);
            if (begin >= end) continue;
            const tt_matrix rows = rows_between(piece, begin - first_row, end - first_row);
            tt_floats x = rows_of(frame, op.in, head), out = rows_of(frame, op.out, head);
            tt_floats& by_row = absorbs ? x : out;
            by_row.data = element(by_row, 0, begin - start);
            if (absorbs) {
                kernels.ops->absorb(rows, x, frame.tokens(), out, begin == start);
            } else {
                expand(kernels, rows, x, frame.tokens(), out);
            }
        }
    });
}

}  // namespace tt

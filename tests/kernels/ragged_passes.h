// Runs a program over paged sequences of its own: a tree beside a chain, against chains alone.
#pragma once

#include <cstring>
#include <deque>
#include <vector>

#include "program/kv_layout.h"
#include "program/op_kernels.h"

// An empty state for a program's mixer. Each part ends where its allocation does.
class PagedState {
public:
    tt_context context;

    PagedState(const tt_pass& pass, int64_t format, int64_t past) : context(pass.batch->sequences->contexts[0]) {
        const int64_t dtype = pass.batch->dtype, size = tt::element_bytes(dtype), rows = TT_MOST_TREE_ROWS;
        context.mask = {TT_SEE_EARLIER, nullptr, 0, 0, 0, context.mask.window, 0, 0};
        context.cache = {nullptr, nullptr, TT_TILE_KEYS, past, 0, pages, 3, format, 0, nullptr, &exact, format != dtype};
        tt_recurrence& recurrence = context.recurrence = {nullptr, nullptr, nullptr, nullptr, rows};
        for (const tt_op* op = pass.program->ops; op < pass.program->ops + pass.program->op_count; ++op) {
            if (op->code == TT_STORE) {
                const int64_t panel_bytes = tt::kv_layout(context.cache, dtype, *op).panel_bytes;
                for (uint8_t*& page : pages) page = zeros(op->in.groups * TT_TILE_KEYS / tt::kPanel * panel_bytes);
            } else if (op->code == TT_CONVOLVE) {
                recurrence.window = zeros(op->in.cols * op->count * size);
                recurrence.noted_inputs = zeros(rows * op->in.cols * 4);
            } else if (op->code == TT_DELTA_RULE || op->code == TT_SCAN) {
                recurrence.memory = zeros(op->out.groups * op->in.cols * op->out.cols * 4);
                recurrence.noted_changes = zeros(rows * op->out.groups * (op->in.cols + op->out.cols + tt::memory_shape(*op).decays) * 4);
            }
        }
    }

private:
    const int64_t exact = 1;
    uint8_t* pages[3] = {};
    std::deque<std::vector<uint8_t>> buffers;

    uint8_t* zeros(int64_t nbytes) { return buffers.emplace_back(size_t(nbytes) + 1).data() + 1; }
};

// The results of these rows of the pass's `x`, or nothing if a call is refused.
inline std::vector<uint8_t> run_rows(tt_pass pass, const std::vector<tt_sequence>& sequences, const std::vector<int64_t>& rows) {
    const int64_t dtype = pass.batch->dtype, count = int64_t(rows.size());
    const int64_t row_bytes = pass.program->cols[TT_X] * tt::element_bytes(dtype);
    std::vector<uint8_t> x, workspace(size_t(tt_workspace_bytes(pass.program, dtype, count)));
    for (int64_t row : rows) x.insert(x.end(), pass.x + row * row_bytes, pass.x + (row + 1) * row_bytes);
    const tt_batch batch{dtype, sequences.data(), int64_t(sequences.size()), workspace.data(), int64_t(workspace.size())};
    pass.batch = &batch, pass.x = pass.out = x.data(), pass.extra = {};
    if (tt_run(&pass, 1, nullptr, nullptr) || tt_accept(&pass, 1)) x.clear();
    return x;
}

// Whether a branch that crosses a page's end, and the row after it, have the bits of a chain.
inline bool trees_are_chains(const tt_pass& pass) {
    if (pass.batch->sequences->tokens < 9) return true;
    const int64_t parents[] = {-1, 0, 0, 1, 2, 2, 5, 3};
    for (int64_t format : {pass.batch->dtype, int64_t(TT_Q4)}) {
        PagedState chain(pass, format, 62), tree(pass, format, 62), neighbour(pass, format, 3);
        const auto expected = run_rows(pass, {{1, 5, 0, nullptr, 0, 0, &chain.context, 1}}, {0, 2, 5, 6, 8});
        const auto branches = run_rows(pass, {{1, 2, 0, nullptr, 0, 0, &neighbour.context, 1}, {1, 8, 0, parents, 0, 6, &tree.context, 1}},
                                       {4, 4, 0, 1, 2, 3, 4, 5, 6, 7});
        const auto next = run_rows(pass, {{1, 1, 4, nullptr, 0, 0, &tree.context, 1}}, {8});
        const size_t size = next.size();
        if (!size || expected.empty() || branches.empty() || std::memcmp(&next[0], &expected[4 * size], size) ||
            std::memcmp(&branches[(2 + 6) * size], &expected[3 * size], size)) {
            return false;
        }
    }
    return true;
}

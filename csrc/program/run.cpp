// The workspace holds the rows of TT_ROW, those of TT_WIDE, and the rounded input of the products.
#include "run.h"

#include "../products.h"

namespace tt {
namespace {

constexpr int64_t kLineBytes = 64;
constexpr int kMostSharing = 8;  // Products with one input that are handed to the threads at once.
// Fewer elements than this, of keys or of float weights, are not worth handing to another thread.
constexpr int64_t kStepElements = 1 << 13;

int64_t rounded_bytes(int64_t cols) {
    return divide_up(cols, kInputBlock) * int64_t(sizeof(RoundedBlock));
}

bool same(const tt_span& a, const tt_span& b) { return a.buffer == b.buffer && a.col == b.col; }

// Rows of a float matrix that make a step of shared work.
int64_t row_step(int64_t cols, int64_t tokens, int64_t multiple) {
    return divide_up(divide_up(kStepElements / 2, cols * tokens), multiple) * multiple;
}

class Run {
  public:
    Run(const KernelSet& kernels, const tt_pass& pass, const tt_part& part)
        : kernels(kernels), program(*pass.program), part(part),
          tokens(pass.tokens.batch * pass.tokens.tokens), frame{pass, program.weights, {}} {
        const int64_t* cols = program.cols;
        int64_t dtype = pass.tokens.dtype;
        frame.buffers[TT_X] = {pass.tokens.x, dtype, cols[TT_X], 1};
        frame.buffers[TT_OUT] = {pass.tokens.out, dtype, cols[TT_OUT], 1};
        frame.buffers[TT_EXTRA] = pass.extra;
        frame.buffers[TT_ROW] = {pass.tokens.workspace, dtype, cols[TT_ROW], 1};
        frame.buffers[TT_WIDE] = {line_after(TT_ROW), TT_FP32, cols[TT_WIDE], 1};
        room = reinterpret_cast<RoundedBlock*>(line_after(TT_WIDE));
    }

    bool all() {
        const tt_op *op = program.ops + part.first, *end = program.ops + part.end;
        while (op && op < end) op = next(op, end);
        return op;
    }

  private:
    const KernelSet& kernels;
    const tt_program& program;
    const tt_part& part;
    const int64_t tokens;
    Frame frame;
    RoundedBlock* room;

    uint8_t* line_after(int buffer) const {
        uint8_t* end = element(frame.buffers[buffer], tokens, 0);
        return end + (-reinterpret_cast<uintptr_t>(end) & (kLineBytes - 1));
    }

    // Runs `op` and those that are best run with it. Gives the one after them, or null on failure.
    const tt_op* next(const tt_op* op, const tt_op* end) {
        switch (op->code) {
            case TT_PRODUCT: return is_rounded(*op) ? multiply_packed(op, end) : multiply_floats(op);
            case TT_LOW_RANK: return add_low_ranks(op, end);
            case TT_ATTEND: attend(*op); break;
            case TT_CONVOLVE: convolve(*op); break;
            case TT_DELTA_RULE: delta_rule(*op); break;
            default: return token_by_token(op, end);
        }
        return op + 1;
    }

    bool is_rounded(const tt_op& op) const { return is_packed(program.weights[op.weight].format); }

    template <class Visit>
    void each_slab(int64_t cols, Visit visit) const {
        int64_t size = slab_tokens(tokens, rounded_bytes(cols), kernels.tile_tokens);
        for (int64_t first = 0; first < tokens; first += size) {
            RoundedBlock* start = room + first * divide_up(cols, kInputBlock);
            visit(first, rounded_in(kernels, start, least(size, tokens - first), cols));
        }
    }

    // A token goes through all the ops before the next product while its row is in the cache.
    const tt_op* token_by_token(const tt_op* first, const tt_op* end) const {
        const tt_op* last = first;
        int64_t cols = 0;
        for (; last < end && last->code < TT_ROUND; ++last) cols += last->out.groups * last->out.cols;
        auto apply = [&](int64_t token) {
            for (const tt_op* op = first; op < last; ++op) {
                if (op->code == TT_GATHER) {
                    gather(*op, token);
                } else {
                    kernels.ops->apply(frame, *op, token);
                }
            }
        };
        if (last == end || last->code != TT_ROUND) {
            share(tokens, token_step(cols), [&](int64_t token, int64_t stop) {
                for (; token < stop; ++token) apply(token);
            });
            return last;
        }
        each_slab(last->in.cols, [&](int64_t start, const Rounded& slab) {
            tt_floats x = rows_of(frame, last->in);
            x.data = element(x, start, 0);
            each_token(slab, [&](int64_t token) {
                apply(start + token);
                kernels.round_token(x, last->in.cols, token, slab);
            });
        });
        return last + 1;
    }

    void gather(const tt_op& op, int64_t token) const {
        const tt_matrix& table = program.weights[op.weight];
        // It has been checked, but another thread may be writing the indices.
        int64_t row = most(0, least(load<int64_t>(frame.pass.tokens.x + token * 8), table.rows - 1));
        if (is_packed(table.format)) return kernels.unpack_rows(table, row, 1, rows_of(frame, op.out), token);
        Frame from = frame;
        from.buffers[TT_X] = {table.data + row * table.cols * element_bytes(table.format), table.format, 0, 1};
        tt_op copy = op;
        copy.code = TT_ACTIVATE, copy.kind = TT_IDENTITY, copy.other.buffer = TT_NONE;
        copy.in = {TT_X, 0, 1, table.cols, 0};
        kernels.ops->apply(from, copy, token);
    }

    Product product(const tt_op& op, int64_t token) const {
        tt_matrix matrix = program.weights[op.weight];
        tt_matrix bias = op.second == TT_NONE ? tt_matrix{} : program.weights[op.second];
        int64_t row = 0;
        if (part.piece) {
            matrix = {part.piece, part.piece_bytes, matrix.format, part.rows, matrix.cols};
            row = part.first_row;
            if (bias.data) bias.data += row * element_bytes(bias.format);
        }
        tt_floats out = rows_of(frame, op.out);
        out.data = element(out, token, row);
        return {matrix, {out, bias.data, bias.format}};
    }

    const tt_op* multiply_packed(const tt_op* ops, const tt_op* end) const {
        int count = 1;
        while (count < least(kMostSharing, end - ops) && ops[count].code == TT_PRODUCT &&
               is_rounded(ops[count])) {
            ++count;
        }
        each_slab(ops->in.cols, [&](int64_t token, Rounded slab) {
            // The other blocks come before these weights do again, and the caller's data matters.
            slab.spares_caches = streams_at_full_speed();
            Product products[kMostSharing];
            for (int i = 0; i < count; ++i) products[i] = product(ops[i], token);
            multiply(kernels, slab, products, count);
        });
        return ops + count;
    }

    const tt_op* multiply_floats(const tt_op* op) const {
        const Product p = product(*op, 0);
        tt_floats x = rows_of(frame, op->in);
        if (is_plain(p.matrix.format)) {
            tt_linear_call call{program.kernel, p.matrix, tokens, x, p.output.out, p.output.bias, p.output.bias_dtype};
            return linear(kernels, call) ? op + 1 : nullptr;
        }
        share(p.matrix.rows, row_step(p.matrix.cols, tokens, 4), [&](int64_t begin, int64_t end) {
            kernels.ops->multiply_floats(p.matrix, x, tokens, p.output, begin, end);
        });
        return op + 1;
    }

    // Shares the rows of several matrices, which count on from one to the next.
    template <class Rows, class Work>
    static void share_rows(const tt_op* ops, int count, int64_t step, Rows rows, Work work) {
        int64_t starts[kMostSharing + 1] = {};
        for (int i = 0; i < count; ++i) starts[i + 1] = starts[i] + divide_up(rows(ops[i]), step) * step;
        share(starts[count], step, [&](int64_t begin, int64_t end) {
            for (int i = 0; i < count; ++i) {
                int64_t first = most(begin - starts[i], 0), last = least(end - starts[i], rows(ops[i]));
                if (first < last) work(ops[i], first, last);
            }
        });
    }

    const tt_op* add_low_ranks(const tt_op* ops, const tt_op* end) const {
        int count = 1;
        // A second adapter on the same output waits for the first.
        while (count < least(kMostSharing, end - ops) && ops[count].code == TT_LOW_RANK &&
               same(ops[count].in, ops->in) && ops[count].out.buffer == ops->out.buffer &&
               ops[count].out.col >= ops[count - 1].out.col + ops[count - 1].out.cols) {
            ++count;
        }
        share_rows(ops, count, row_step(ops->in.cols, tokens, 4), [](const tt_op& op) { return op.other.cols; },
            [&](const tt_op& op, int64_t begin, int64_t stop) {
                kernels.ops->multiply_floats(program.weights[op.weight], rows_of(frame, op.in), tokens,
                                             {rows_of(frame, op.other), nullptr, 0}, begin, stop);
            });
        share_rows(ops, count, row_step(ops->other.cols, least(tokens, 2), 4 * kPanel), [](const tt_op& op) { return op.out.cols; },
            [&](const tt_op& op, int64_t begin, int64_t stop) {
                kernels.ops->add_low_rank(frame, op, tokens, begin, stop);
            });
        return ops + count;
    }

    void attend(const tt_op& op) const {
        const tt_pass& pass = frame.pass;
        int64_t heads = pass.tokens.batch * op.count;
        int64_t queries = pass.tokens.tokens * (op.in.groups / op.count);
        // A head's queries are kept together, as they share its reads, until threads would idle.
        int64_t parts = most(divide_up(queries, most_queries(op.in.cols)), team_size() / heads);
        int64_t each = divide_up(queries, parts);
        parts = divide_up(queries, each);
        int64_t step = divide_up(divide_up(kStepElements, each), pass.cache.length);
        share(heads * parts, divide_up(step, op.in.cols), [&](int64_t i, int64_t end) {
            for (; i < end; ++i) {
                int64_t first = i % parts * each;
                kernels.ops->attend(frame, op, i / parts, first, least(each, queries - first));
            }
        });
    }

    void convolve(const tt_op& op) const {
        const tt_tokens& sizes = frame.pass.tokens;
        share(op.in.cols, row_step(op.count, least(sizes.tokens, 4), 4 * kPanel), [&](int64_t begin, int64_t end) {
            for (int64_t sample = 0; sample < sizes.batch; ++sample) {
                kernels.ops->convolve(frame, op, sample, begin, end);
            }
        });
    }

    void delta_rule(const tt_op& op) const {
        int64_t heads = op.out.groups;
        share(frame.pass.tokens.batch * heads, 1, [&](int64_t i, int64_t end) {
            for (; i < end; ++i) kernels.ops->delta_rule(frame, op, i / heads, i % heads);
        });
    }
};

}  // namespace

int64_t workspace_bytes(const tt_program& program, int64_t dtype, int64_t tokens) {
    int64_t widest = 0;
    for (const tt_op* op = program.ops; op < program.ops + program.op_count; ++op) {
        if (op->code == TT_ROUND) widest = most(widest, op->in.cols);
    }
    int64_t floats = program.cols[TT_ROW] * element_bytes(dtype) + program.cols[TT_WIDE] * 4;
    return tokens * (floats + rounded_bytes(widest)) + 2 * kLineBytes;
}

bool run_ops(const KernelSet& kernels, const tt_pass& pass, const tt_part& part) {
    return Run(kernels, pass, part).all();
}

}  // namespace tt

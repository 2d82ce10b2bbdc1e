// The workspace holds the rows of TT_ROW, those of TT_WIDE, and then either the rounded input of
// the products or what experts work in.
#include "run.h"

#include <cstdlib>

#include "experts.h"
#include "kv_layout.h"
#include "pieces.h"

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
    Run(const KernelSet& kernels, const tt_pass& pass, const Feed& feed)
        : kernels(kernels), program(*pass.program), feed(feed),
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

    int32_t all() {
        const tt_op *op = program.ops, *end = op + program.op_count;
        while (op < end && status == TT_OK) op = next(op, end);
        return status;
    }

  private:
    const KernelSet& kernels;
    const tt_program& program;
    const Feed& feed;
    const int64_t tokens;
    Frame frame;
    RoundedBlock* room;
    int32_t status = TT_OK;

    uint8_t* line_after(int buffer) const {
        uint8_t* end = element(frame.buffers[buffer], tokens, 0);
        return end + (-reinterpret_cast<uintptr_t>(end) & (kLineBytes - 1));
    }

    // Runs `op` and those that are best run with it. Gives the one after them.
    const tt_op* next(const tt_op* op, const tt_op* end) {
        switch (op->code) {
            case TT_PRODUCT: return can_share(*op) ? multiply_together(op, end) : multiply_alone(op);
            case TT_EXPERTS: status = run_experts(kernels, frame, *op, line_after(TT_WIDE), feed); break;
            case TT_LOW_RANK: return add_low_ranks(op, end);
            case TT_ATTEND: frame.pass.cache.spilled ? attend_in_parts(*op) : attend(*op); break;
            case TT_CONVOLVE: convolve(*op); break;
            case TT_DELTA_RULE: delta_rule(*op); break;
            default: return token_by_token(op, end);
        }
        return op + 1;
    }

    bool can_share(const tt_op& op) const {
        const tt_matrix& matrix = program.weights[op.weight];
        return is_packed(matrix.format) && matrix.data && !feed.observer;
    }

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
                if (op->code == TT_ROUTE) {
                    route(kernels, frame, *op, token);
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

    Product product(const tt_op& op) const {
        tt_matrix bias = op.second == TT_NONE ? tt_matrix{} : program.weights[op.second];
        return {program.weights[op.weight], {rows_of(frame, op.out), bias.data, bias.format}};
    }

    void multiply_packed(Product* products, int count) const {
        each_slab(products->matrix.cols, [&](int64_t, Rounded slab) {
            // The other blocks come before these weights do again, and the caller's data matters.
            slab.spares_caches = streams_at_full_speed();
            multiply(kernels, slab, products, count);
            for (int i = 0; i < count; ++i) products[i].output.out.data = element(products[i].output.out, slab.tokens, 0);
        });
    }

    const tt_op* multiply_together(const tt_op* ops, const tt_op* end) const {
        Product products[kMostSharing];
        int count = 0;
        for (; count < least(kMostSharing, end - ops) && ops[count].code == TT_PRODUCT && can_share(ops[count]); ++count) {
            products[count] = product(ops[count]);
        }
        multiply_packed(products, count);
        return ops + count;
    }

    const tt_op* multiply_alone(const tt_op* op) {
        const Product whole = product(*op);
        if (whole.matrix.data) return multiply_piece(*op, whole), op + 1;
        for (const tt_chunk& chunk : ChunkRange(*chunks_of(program, op->weight))) {
            uint8_t* data = chunk.data ? chunk.data : feed.take(tt_reader::kKnown, op->weight);
            if (!data) return status = TT_BAD_READ, op;
            multiply_piece(*op, piece_of(whole, chunk.start, chunk.nbytes, data));
        }
        return op + 1;
    }

    void multiply_piece(const tt_op& op, Product piece) {
        feed.tell(TT_COMPUTES, op.weight);
        if (is_packed(piece.matrix.format)) {
            multiply_packed(&piece, 1);
        } else if (!multiply_floats(kernels, piece, rows_of(frame, op.in), tokens)) {
            status = TT_NO_MEMORY;
        }
        feed.tell(TT_GOES_ON, op.weight);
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

    // Each part ends with a page that has just been read, or with the last.
    void attend_in_parts(const tt_op& op) {
        const tt_cache& cache = frame.pass.cache;
        auto& [begin, end, carried] = frame.part;
        carried = static_cast<float*>(std::malloc(size_t(tokens * op.in.groups * carried_floats(op.in.cols)) * 4));
        if (!carried) status = TT_NO_MEMORY;
        const int64_t last = (cache.length - 1) / cache.capacity;
        for (int64_t page = cache.first / cache.capacity; page <= last && status == TT_OK; ++page) {
            uint8_t* const resident = cache.pages[page];
            if (resident && page < last) continue;
            if (!resident) cache.pages[page] = feed.reader->take(tt_reader::kKnown);
            end = (page + 1) * cache.capacity;
            if (cache.pages[page]) attend(op);
            if (!cache.pages[page]) status = TT_BAD_READ;
            begin = end, cache.pages[page] = resident;
        }
        std::free(carried);
        frame.part = {};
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

void ask_for_pages(const tt_cache& cache, tt_reader& reader) {
    tt_chunk* chunk = cache.spilled;
    for (int64_t page = cache.first / cache.capacity; page <= (cache.length - 1) / cache.capacity; ++page) {
        if (!cache.pages[page]) reader.ask(tt_reader::kKnown, chunk++);
    }
}

// Asks for all that the products and attention will take, in their order.
void start_reading(const tt_pass* passes, int64_t count, tt_reading& reading) {
    reading.reader->begin(reading);
    for (const tt_pass* pass = passes; pass < passes + count; ++pass) {
        const tt_program& program = *pass->program;
        for (const tt_op* op = program.ops; op < program.ops + program.op_count; ++op) {
            if (op->code == TT_EXPERTS) reading.reader->keep_slots_for_picks();
            if (op->code == TT_ATTEND && pass->cache.spilled) ask_for_pages(pass->cache, *reading.reader);
            if (op->code != TT_PRODUCT || program.weights[op->weight].data) continue;
            for (tt_chunk& chunk : ChunkRange(*chunks_of(program, op->weight))) {
                if (!chunk.data) reading.reader->ask(tt_reader::kKnown, &chunk);
            }
        }
    }
    reading.reader->start();
}

}  // namespace

bool multiply_floats(const KernelSet& kernels, const Product& product, const tt_floats& x, int64_t tokens) {
    const auto& [matrix, output] = product;
    if (is_plain(matrix.format)) return linear(kernels, {0, matrix, tokens, x, output.out, output.bias, output.bias_dtype});
    share(matrix.rows, row_step(matrix.cols, tokens, 4), [&](int64_t begin, int64_t end) {
        kernels.ops->multiply_floats(product.matrix, x, tokens, product.output, begin, end);
    });
    return true;
}

int64_t workspace_bytes(const tt_program& program, int64_t dtype, int64_t tokens) {
    int64_t last_bytes = 0;
    for (const tt_op* op = program.ops; op < program.ops + program.op_count; ++op) {
        if (op->code == TT_ROUND) last_bytes = most(last_bytes, tokens * rounded_bytes(op->in.cols));
        if (op->code == TT_EXPERTS) last_bytes = most(last_bytes, experts_workspace_bytes(program, *op, tokens));
    }
    int64_t floats = program.cols[TT_ROW] * element_bytes(dtype) + program.cols[TT_WIDE] * 4;
    return tokens * floats + last_bytes + 2 * kLineBytes;
}

int32_t run_passes(const tt_pass* passes, int64_t count, tt_reading* reading, tt_observer observer) {
    Feed feed{reading ? reading->reader : nullptr, observer, 0};
    if (reading) start_reading(passes, count, *reading);
    int32_t status = TT_OK;
    for (const tt_pass* pass = passes; pass < passes + count && status == TT_OK; ++pass) {
        status = Run(*find_kernels(pass->program->kernel), *pass, feed).all();
        feed.first_weight += pass->program->weight_count;
    }
    if (reading) feed.reader->end();
    return status;
}

}  // namespace tt

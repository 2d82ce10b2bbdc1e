// The workspace holds the rows of TT_ROW, those of TT_WIDE, and then either the rounded input of
// the products or what experts or a mixer work in.
#include "run.h"

#include <algorithm>
#include <vector>

#include "experts.h"
#include "latent.h"
#include "mixers.h"
#include "pieces.h"
#include "routers.h"

namespace tt {
namespace {

constexpr int64_t kLineBytes = 64;
constexpr int kMostSharing = 8;  // Products with one input that are handed to the threads at once.
// Fewer elements of float weights than this are not worth handing to another thread.
constexpr int64_t kStepElements = 1 << 13;

int64_t rounded_bytes(int64_t cols) {
    return divide_up(cols, kInputBlock) * int64_t(sizeof(RoundedBlock));
}

bool same(const tt_span& a, const tt_span& b) { return a.buffer == b.buffer && a.col == b.col; }

bool reads_whole_matrix(const tt_op& op) { return op.code == TT_PRODUCT || op.code == TT_ABSORB || op.code == TT_EXPAND; }

// Rows of a float matrix that make a step of shared work.
int64_t row_step(int64_t cols, int64_t tokens, int64_t multiple) {
    return divide_up(divide_up(kStepElements / 2, cols * tokens), multiple) * multiple;
}

class Run {
  public:
    Run(const KernelSet& kernels, const tt_pass& pass, const tt_program* following,
        const std::vector<Segment>& segments, const Feed& feed)
        : kernels(kernels), program(*pass.program), following(following), feed(feed), tokens(segments.back().end_row()),
          frame{pass, program.weights, segments.data(), segments.data() + segments.size(), {}} {
        const int64_t* cols = program.cols;
        int64_t dtype = pass.batch->dtype;
        frame.buffers[TT_X] = {pass.x, dtype, cols[TT_X], 1};
        frame.buffers[TT_OUT] = {pass.out, dtype, cols[TT_OUT], 1};
        frame.buffers[TT_EXTRA] = pass.extra;
        frame.buffers[TT_ROW] = {pass.batch->workspace, dtype, cols[TT_ROW], 1};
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
    const tt_program* const following;  // That of the next pass, or null.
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
            case TT_ABSORB:
            case TT_EXPAND: return multiply_alone(op);
            case TT_EXPERTS: status = run_experts(kernels, frame, *op, line_after(TT_WIDE), feed); break;
            case TT_LOW_RANK: return add_low_ranks(op, end);
            case TT_ATTEND:
            case TT_POOL:
            case TT_INDEX:
            case TT_CONVOLVE:
            case TT_SCAN:
            case TT_DELTA_RULE: status = run_mixer(kernels, frame, *op, line_after(TT_WIDE), feed); break;
            case TT_GATHER: gather(*op); break;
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
                if (op->code == TT_ROUTE || op->code == TT_PICK) {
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

    struct Sharing {
        const tt_matrix* matrices[kMostSharing];
        int count = 0;
    };

    // The matrices of the next products from `op` on, as far as they are packed and whole.
    Sharing sharing_after(const tt_op* op) const {
        Sharing found;
        for (const tt_program* each : {&program, following}) {
            if (!each) break;
            const tt_op* end = each->ops + each->op_count;
            op = std::find_if(each == &program ? op : each->ops, end, [](const tt_op& op) { return op.code == TT_PRODUCT; });
            for (; op < end && op->code == TT_PRODUCT && found.count < kMostSharing; ++op) {
                const tt_matrix& matrix = each->weights[op->weight];
                if (!matrix.data || !is_packed(matrix.format)) break;
                found.matrices[found.count++] = &matrix;
            }
            if (op < end || found.count) break;
        }
        return found;
    }

    const tt_op* multiply_together(const tt_op* ops, const tt_op* end) const {
        Product products[kMostSharing];
        int count = 0;
        for (; count < least(kMostSharing, end - ops) && ops[count].code == TT_PRODUCT && can_share(ops[count]); ++count) {
            products[count] = product(ops[count]);
        }
        const Sharing next = sharing_after(ops + count);
        auto reads = [](const void* context, int64_t rank, int64_t threads) {
            const Sharing& next = *static_cast<const Sharing*>(context);
            return first_reads(next.matrices, next.count, rank, threads);
        };
        if (next.count && tokens <= kernels.direct_tokens) forecast(reads, &next);
        multiply_packed(products, count);
        return ops + count;
    }

    const tt_op* multiply_alone(const tt_op* op) {
        const Product whole = product(*op);
        if (whole.matrix.data) return multiply_piece(*op, whole, 0), op + 1;
        for (const tt_chunk& chunk : ChunkRange(*chunks_of(program, op->weight))) {
            uint8_t* data = chunk.data ? chunk.data : feed.take(tt_reader::kKnown, op->weight);
            if (!data) return status = TT_BAD_READ, op;
            const int64_t first_row = chunk.start / granule_bytes(whole.matrix) * granule_rows(whole.matrix);
            multiply_piece(*op, piece_of(whole, chunk.start, chunk.nbytes, data), first_row);
        }
        return op + 1;
    }

    void multiply_piece(const tt_op& op, Product piece, int64_t first_row) {
        feed.tell(TT_COMPUTES, op.weight);
        if (op.code != TT_PRODUCT) {
            multiply_by_head(kernels, frame, op, piece.matrix, first_row);
        } else if (is_packed(piece.matrix.format)) {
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

    // The picks have been checked.
    void gather(const tt_op& op) const {
        const tt_matrix* table = op.weight == TT_NONE ? nullptr : &program.weights[op.weight];
        share(tokens, token_step(op.out.cols), [&](int64_t token, int64_t end) {
            for (; token < end; ++token) {
                const int64_t pick = frame.pass.picks[token];
                tt_floats out = rows_of(frame, op.out);
                if (table && is_packed(table->format)) {
                    kernels.unpack_rows(*table, pick, 1, out, token);
                    continue;
                }
                Frame row = frame;
                row.buffers[TT_X] = table ? tt_floats{table->data, table->format, table->cols, 1} : rows_of(frame, op.in);
                row.buffers[TT_X].data = element(row.buffers[TT_X], pick, 0);
                row.buffers[TT_OUT] = {element(out, token, 0), out.dtype, 0, 1};
                const tt_span from{TT_X, 0, 1, op.out.cols, 0}, to{TT_OUT, 0, 1, op.out.cols, 0}, none{TT_NONE, 0, 1, 0, 0};
                kernels.ops->apply(row, {TT_ACTIVATE, TT_IDENTITY, 0, to, from, none, none, TT_NONE, TT_NONE, 1, 0, TT_USUAL, 0}, 0);
            }
        });
    }
};

// Asks for all that the products and attention will take, in their order.
void start_reading(const tt_pass* passes, int64_t count, tt_reading& reading) {
    reading.reader->begin(reading);
    for (const tt_pass* pass = passes; pass < passes + count; ++pass) {
        const tt_program& program = *pass->program;
        for (const tt_op* op = program.ops; op < program.ops + program.op_count; ++op) {
            if (op->code == TT_EXPERTS) reading.reader->keep_slots_for_picks();
            for (int64_t i = 0; (op->code == TT_ATTEND || op->code == TT_INDEX) && i < pass->batch->sequence_count; ++i) {
                ask_for_pages(*op, segment_of(*pass, pass->batch->sequences[i], 0), *reading.reader);
            }
            if (!reads_whole_matrix(*op) || program.weights[op->weight].data) continue;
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
        last_bytes = most(last_bytes, tokens * mixer_room_bytes(*op, dtype));
    }
    int64_t floats = program.cols[TT_ROW] * element_bytes(dtype) + program.cols[TT_WIDE] * 4;
    return tokens * floats + last_bytes + 2 * kLineBytes;
}

static int32_t run_each(const tt_pass* passes, int64_t count, Feed feed) {
    int32_t status = TT_OK;
    std::vector<Segment> segments;
    for (const tt_pass* pass = passes; pass < passes + count && status == TT_OK; ++pass) {
        segments.clear();
        for (int64_t i = 0; i < pass->batch->sequence_count; ++i) {
            segments.push_back(segment_of(*pass, pass->batch->sequences[i], i ? segments.back().end_row() : 0));
        }
        const tt_program* following = pass + 1 < passes + count ? pass[1].program : nullptr;
        status = Run(*find_kernels(pass->program->kernel), *pass, following, segments, feed).all();
        feed.first_weight += pass->program->weight_count;
    }
    return status;
}

int32_t run_passes(const tt_pass* passes, int64_t count, tt_reading* reading, tt_observer observer) {
    if (reading) start_reading(passes, count, *reading);
    int32_t status = TT_OK;
    auto lead = [&] { status = run_each(passes, count, {reading ? reading->reader : nullptr, observer, 0}); };
    // An observer runs Python, which may itself need the borrowed threads.
    if (observer) {
        lead();
    } else {
        with_team([](void* context) { (*static_cast<decltype(lead)*>(context))(); }, &lead);
    }
    if (reading) reading->reader->end();
    return status;
}

void accept_trees(const tt_pass& pass) {
    const tt_program& program = *pass.program;
    for (int64_t i = 0; i < pass.batch->sequence_count; ++i) {
        const Segment segment = segment_of(pass, pass.batch->sequences[i], 0);
        for (const tt_op* op = program.ops; segment.parents && op < program.ops + program.op_count; ++op) {
            accept_rows(*find_kernels(program.kernel), *op, segment);
        }
    }
}

}  // namespace tt

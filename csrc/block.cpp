// The workspace has two parts, which the steps fill in turn: the rounded input of the next
// products, and a row for each token that takes their outputs side by side.
#include "block.h"

#include "products.h"

namespace tt {
namespace {

constexpr int64_t kLineBytes = 64;
constexpr int kMostSharing = 3;  // Products with one input.
// Attention to fewer elements of keys than this is not worth handing to another thread.
constexpr int64_t kStepKeyElements = 1 << 13;

int64_t query_width(const tt_block& block) { return block.heads * block.head_width; }
int64_t key_width(const tt_block& block) { return block.kv_heads * block.head_width; }

// Rows an odd number of lines apart fall in different cache sets.
int64_t row_bytes(const tt_block& block, int64_t dtype) {
    int64_t cols = most(query_width(block) + 2 * key_width(block), 2 * block.inner_width);
    return (divide_up(most(cols, block.width) * element_bytes(dtype), kLineBytes) | 1) * kLineBytes;
}

int64_t rounded_bytes(int64_t cols) {
    return divide_up(cols, kInputBlock) * int64_t(sizeof(RoundedBlock));
}

class Run {
  public:
    Run(const KernelSet& kernels, const tt_block& block, const tt_pass& pass)
        : kernels(kernels), block(block), pass(pass), tokens(pass.batch * pass.tokens) {
        uint8_t* start =
            pass.workspace + (-reinterpret_cast<uintptr_t>(pass.workspace) & (kLineBytes - 1));
        int64_t stride = row_bytes(block, pass.dtype);
        results = {start, pass.dtype, stride / element_bytes(pass.dtype), 1};
        room = reinterpret_cast<RoundedBlock*>(start + tokens * stride);
    }

    void step(int64_t step) {
        switch (step) {
            case TT_NORMALIZE:
                return round(block.width, [&](int64_t t, int64_t in_slab, const Rounded& slab) {
                    normalize(stream(pass.x, t), 0, in_slab, slab);
                });
            case TT_ATTEND: return attend();
            case TT_ADD_AND_NORMALIZE:
                return round(block.width, [&](int64_t t, int64_t in_slab, const Rounded& slab) {
                    add(pass.x, t);
                    normalize(stream(pass.out, t), 1, in_slab, slab);
                });
            case TT_ACTIVATE: return activate();
            case TT_ADD:
                return share(tokens, token_step(block.width), [&](int64_t begin, int64_t end) {
                    for (int64_t t = begin; t < end; ++t) add(pass.out, t);
                });
        }
    }

    // The products of steps `first` to `end`, which share an input.
    void multiply_steps(int64_t first, int64_t end, const tt_steps& steps) {
        int64_t cols = matrix_of(block, product_of(first)).cols;
        each_slab(cols, [&](int64_t token, Rounded slab) {
            // The other blocks come before these weights do again, and the caller's data matters.
            slab.spares_caches = streams_at_full_speed();
            Product products[kMostSharing];
            for (int64_t step = first; step < end; ++step) {
                products[step - first] = product(step, token, steps);
            }
            multiply(kernels, slab, products, int(end - first));
        });
    }

  private:
    const KernelSet& kernels;
    const tt_block& block;
    const tt_pass& pass;
    const int64_t tokens;
    tt_floats results;
    RoundedBlock* room;

    uint8_t* stream(uint8_t* base, int64_t token) const {
        return base + token * block.width * element_bytes(pass.dtype);
    }

    template <class Visit>
    void each_slab(int64_t cols, Visit visit) const {
        int64_t size = slab_tokens(tokens, rounded_bytes(cols), kernels.tile_tokens);
        for (int64_t first = 0; first < tokens; first += size) {
            RoundedBlock* start = room + first * divide_up(cols, kInputBlock);
            visit(first, rounded_in(kernels, start, least(size, tokens - first), cols));
        }
    }

    template <class Work>
    void round(int64_t cols, Work work) const {
        each_slab(cols, [&](int64_t first, const Rounded& slab) {
            each_token(slab, [&](int64_t in_slab) { work(first + in_slab, in_slab, slab); });
        });
    }

    Product product(int64_t step, int64_t token, const tt_steps& steps) const {
        tt_matrix matrix = matrix_of(block, product_of(step));
        tt_vector bias = block.biases[product_of(step)];
        int64_t col = step == TT_KEY     ? query_width(block)
                      : step == TT_VALUE ? query_width(block) + key_width(block)
                      : step == TT_UP    ? block.inner_width
                                         : 0;
        if (steps.piece) {
            matrix.data = steps.piece;
            matrix.rows = steps.rows;
            col += steps.first_row;
            if (bias.data) bias.data += steps.first_row * element_bytes(bias.dtype);
        }
        tt_floats out = results;
        out.data = element(results, token, col);
        return {matrix, {out, bias.data, bias.dtype}};
    }

    void normalize(const uint8_t* x, int which, int64_t in_slab, const Rounded& slab) const {
        Norm norm{block.norms[which], float(block.epsilons[which])};
        kernels.round_normalized(x, pass.dtype, block.width, norm, in_slab, slab);
    }

    void add(uint8_t* base, int64_t token) const {
        kernels.add_scaled(stream(base, token), element(results, token, 0),
                           float(block.residual_scale), stream(pass.out, token), pass.dtype,
                           block.width);
    }

    void activate() const {
        int64_t cols = block.inner_width;
        round(cols, [&](int64_t t, int64_t in_slab, const Rounded& slab) {
            kernels.round_gated(element(results, t, 0), element(results, t, cols), pass.dtype, cols,
                                in_slab, slab);
        });
    }

    void attend() const {
        Attention attention{block, pass, results};
        int64_t heads = pass.batch * block.kv_heads;
        int64_t queries = pass.tokens * (block.heads / block.kv_heads);
        // A head's queries are kept together, as they share its reads, until threads would idle.
        int64_t parts = most(divide_up(queries, kMostQueries), team_size() / heads);
        int64_t each = divide_up(queries, parts);
        parts = divide_up(queries, each);
        if (parts > 1) {
            share(heads, token_step(pass.tokens * block.head_width), [&](int64_t h, int64_t end) {
                for (; h < end; ++h) kernels.append_to_cache(attention, h);
            });
        }
        int64_t step = divide_up(divide_up(kStepKeyElements, each), pass.past + pass.tokens);
        share(heads * parts, divide_up(step, block.head_width), [&](int64_t i, int64_t end) {
            for (; i < end; ++i) {
                if (parts == 1) kernels.append_to_cache(attention, i);
                int64_t first = i % parts * each;
                kernels.attend(attention, i / parts, first, least(each, queries - first));
            }
        });
        round(query_width(block), [&](int64_t t, int64_t in_slab, const Rounded& slab) {
            tt_floats from = results;
            from.data = element(results, t - in_slab, 0);
            kernels.round_token(from, query_width(block), in_slab, slab);
        });
    }
};

}  // namespace

int product_of(int64_t step) {
    constexpr int kProducts[TT_STEPS] = {-1, 0, 1, 2, -1, 3, -1, 4, 5, -1, 6, -1};
    return kProducts[step];
}

tt_matrix matrix_of(const tt_block& block, int product) {
    int64_t width = block.width, inner = block.inner_width;
    int64_t query = query_width(block), key = key_width(block);
    const int64_t rows[TT_PRODUCTS] = {query, key, key, width, inner, inner, width};
    const int64_t cols[TT_PRODUCTS] = {width, width, width, query, width, width, inner};
    return {block.matrices[product], 0, block.formats[product], rows[product], cols[product]};
}

int64_t workspace_bytes(const tt_block& block, int64_t dtype, int64_t tokens) {
    int64_t widest = most(most(block.width, block.inner_width), query_width(block));
    return tokens * (row_bytes(block, dtype) + rounded_bytes(widest)) + kLineBytes;
}

void run_block(const KernelSet& kernels, const tt_block& block, const tt_pass& pass,
               const tt_steps& steps) {
    Run run(kernels, block, pass);
    for (int64_t step = steps.first, end; step < steps.end; step = end) {
        end = step + 1;
        if (product_of(step) < 0) {
            run.step(step);
        } else {
            while (end < steps.end && product_of(end) >= 0) ++end;
            run.multiply_steps(step, end, steps);
        }
    }
}

}  // namespace tt

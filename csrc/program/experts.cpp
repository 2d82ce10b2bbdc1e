// Tokens are grouped by expert, so a call reads each expert once. The experts go in waves that fit
// the workspace. Within a wave, what is in memory is multiplied while the rest is being read, and
// the results are then summed in the experts' order: so no bit depends on what was in memory.
#include "experts.h"

#include <algorithm>
#include <utility>

#include "../products.h"
#include "expert_cache.h"
#include "pieces.h"
#include "routers.h"

namespace tt {
namespace {

constexpr int64_t kLineBytes = 64;
constexpr int64_t kFewestWavePairs = 256;

bool alternates(const tt_op& op) { return op.form == TT_USUAL && op.limit > 0; }

// The sizes of an op's workspace. A pair is a token and one expert that it has picked.
struct Sizes {
    int64_t width, inner, projected_cols, picks, wave_pairs, rounded_blocks;

    Sizes(const tt_program& program, const tt_op& op, int64_t tokens)
        : width(op.in.cols), inner(program.weights[op.weight + 1].cols),
          projected_cols(inner * (alternates(op) ? 3 : op.form == TT_UNGATED ? 1 : 2)), picks(op.other.cols / 2),
          wave_pairs(least(tokens * picks, most(tokens, kFewestWavePairs))),
          rounded_blocks(divide_up(most(width, inner), kInputBlock)) {}

    int64_t rounded_bytes() const { return rounded_blocks * int64_t(sizeof(RoundedBlock)); }
};

struct Pair {
    int64_t token;
    float weight;
};

// Some pairs of one expert, from the wave's `first` on. They make one product.
struct Group {
    int64_t expert, first, count;
};
using Groups = std::vector<Group>;

// One of the two stacks, and where its products read and write.
struct Stack {
    int64_t number;
    const tt_matrix& matrix;
    tt_matrix bias;
    ExpertCache cache;
    tt_floats floats, out;  // A packed stack reads rounded tokens in place of `floats`.
};

class Experts {
  public:
    Experts(const KernelSet& kernels, const Frame& frame, const tt_op& op, uint8_t* workspace, const Feed& feed)
        : kernels(kernels), frame(frame), op(op), feed(feed),
          tokens(frame.tokens()), sizes(*frame.pass.program, op, tokens),
          projected{workspace + (-reinterpret_cast<uintptr_t>(workspace) & (kLineBytes - 1)), TT_FP32,
                    sizes.projected_cols, 1},
          results{element(projected, sizes.wave_pairs, 0), TT_FP32, sizes.width, 1},
          blocks(reinterpret_cast<RoundedBlock*>(element(results, sizes.wave_pairs, 0))),
          up(stack(0, results, projected)), down(stack(1, projected, results)) {}

    int32_t run() {
        if (!sort_pairs()) return TT_BAD_INDEX;
        note_uses();
        std::vector<Groups> waves = make_waves();
        for (const Groups& wave : waves) {
            for (Stack* each : {&up, &down}) {
                each_missed(*each, wave, [&](tt_chunk& chunk, int64_t) { feed.reader->ask(tt_reader::kPicked, &chunk); });
            }
        }
        if (feed.reader) feed.reader->start();
        for (int64_t token = 0; token < tokens; ++token) {
            std::fill_n(wide_row(frame, op.out, token), sizes.width, 0.0f);
        }
        for (size_t i = 0; i < waves.size() && status == TT_OK; ++i) run_wave(waves[i]);
        return status;
    }

  private:
    struct Job {
        Group group;
        Product product;
        int64_t step_panels, end_step;
    };

    const KernelSet& kernels;
    const Frame& frame;
    const tt_op& op;
    const Feed& feed;
    const int64_t tokens;
    const Sizes sizes;
    const tt_floats projected, results;
    RoundedBlock* const blocks;
    Stack up, down;
    std::vector<Pair> pairs;      // By expert, and then by token.
    std::vector<int64_t> starts;  // Of each expert's pairs, and their end.
    const Pair* wave_pairs = nullptr;
    std::vector<Job> jobs;
    int32_t status = TT_OK;

    Stack stack(int64_t which, const tt_floats& floats, const tt_floats& out) const {
        const int64_t number = op.weight + which;
        const tt_matrix& matrix = frame.weights[number];
        tt_matrix bias = op.second == TT_NONE ? tt_matrix{} : frame.weights[op.second + which];
        return {number, matrix, bias, {matrix, chunks_of(*frame.pass.program, number), op.count}, floats, out};
    }

    // False if an expert does not exist. A token that picks one twice makes one pair of that.
    bool sort_pairs() {
        starts.assign(size_t(op.count + 2), 0);
        pairs.resize(size_t(tokens * sizes.picks));
        auto is_repeated = [](const float* picks, int64_t i) { return std::find(picks, picks + i, picks[i]) < picks + i; };
        for (int64_t token = 0; token < tokens; ++token) {
            const float* picks = wide_row(frame, op.other, token);
            for (int64_t i = 0; i < sizes.picks; ++i) {
                if (!(picks[i] >= 0 && picks[i] < float(op.count) && picks[i] == float(int64_t(picks[i])))) return false;
                starts[size_t(picks[i]) + 2] += !is_repeated(picks, i);
            }
        }
        for (size_t i = 1; i < starts.size(); ++i) starts[i] += starts[i - 1];
        for (int64_t token = 0; token < tokens; ++token) {
            const float* picks = wide_row(frame, op.other, token);
            for (int64_t i = 0; i < sizes.picks; ++i) {
                int64_t& end = starts[size_t(picks[i]) + 1];
                if (is_repeated(picks, i)) {
                    pairs[size_t(end - 1)].weight += picks[sizes.picks + i];
                } else {
                    pairs[size_t(end++)] = {token, picks[sizes.picks + i]};
                }
            }
        }
        return true;
    }

    void note_uses() {
        int64_t length = 1;
        for (const Segment* each = frame.segments; each < frame.segments_end; ++each) {
            length = most(length, each->parents ? 1 : each->tokens);
        }
        std::vector<double> heat(size_t(op.count), 0.0), by_place(size_t(length), 1.0);
        for (size_t place = by_place.size() - 1; place > 0; --place) {
            by_place[place - 1] = std::max(by_place[place] * kCooling, 1e-30);
        }
        for (size_t expert = 0; expert < heat.size(); ++expert) {
            for (int64_t i = starts[expert]; i < starts[expert + 1]; ++i) {
                const int64_t row = pairs[size_t(i)].token;
                const Segment& segment = frame.segment_at(row);
                const int64_t later = segment.parents ? 0 : segment.tokens - 1 - (row - segment.first_row) % segment.tokens;
                heat[expert] += by_place[size_t(length - 1 - later)];
            }
        }
        for (Stack* each : {&up, &down}) each->cache.use(heat, by_place[0] * kCooling);
    }

    std::vector<Groups> make_waves() const {
        std::vector<Groups> waves(1);
        for (int64_t expert = 0, filled = 0; expert < op.count; ++expert) {
            int64_t count = starts[size_t(expert + 1)] - starts[size_t(expert)];
            if (count == 0) continue;
            if (filled + count > sizes.wave_pairs) waves.emplace_back(), filled = 0;
            int64_t slab = slab_tokens(count, sizes.rounded_bytes(), kernels.tile_tokens);
            for (int64_t done = 0; done < count; done += slab) {
                waves.back().push_back({expert, filled + done, least(slab, count - done)});
            }
            filled += count;
        }
        return waves;
    }

    template <class Visit>
    static void each_missed(const Stack& stack, const Groups& groups, Visit visit) {
        int64_t last = -1;
        for (const Group& group : groups) {
            if (std::exchange(last, group.expert) == group.expert) continue;
            for (tt_chunk& chunk : stack.cache.chunks_of(group.expert)) {
                if (!chunk.data) visit(chunk, group.expert);
            }
        }
    }

    void run_wave(const Groups& wave) {
        wave_pairs = pairs.data() + starts[size_t(wave[0].expert)];
        Groups ready, waiting;
        for (const Group& group : wave) {
            ChunkRange chunks = up.cache.chunks_of(group.expert);
            bool is_held = std::all_of(chunks.first, chunks.last, [](const tt_chunk& chunk) { return chunk.data; });
            (is_held ? ready : waiting).push_back(group);
        }
        each_pair(wave, sizes.width, [&](const Group& group, int64_t i) { take_token(group, i); });
        multiply_held(up, wave);
        activate(ready);
        multiply_held(down, ready);
        multiply_missed(up, waiting);
        if (status != TT_OK) return;
        activate(waiting);
        multiply_held(down, waiting);
        multiply_missed(down, wave);
        if (status == TT_OK) add_results(wave.back().first + wave.back().count);
    }

    template <class Work>
    void each_pair(const Groups& groups, int64_t cols, Work work) const {
        if (groups.empty()) return;
        int64_t count = int64_t(groups.size()), total = 0;
        for (const Group& group : groups) total += group.count;
        share(count, divide_up(token_step(cols) * count, total), [&](int64_t begin, int64_t end) {
            for (; begin < end; ++begin) {
                const Group& group = groups[size_t(begin)];
                for (int64_t i = 0; i < group.count; ++i) work(group, i);
            }
        });
    }

    Rounded rounded(const Group& group, int64_t cols) const {
        Rounded x = rounded_in(kernels, blocks + group.first * sizes.rounded_blocks, group.count, cols);
        x.spares_caches = streams_at_full_speed();
        return x;
    }

    void take_token(const Group& group, int64_t i) const {
        tt_floats x = rows_of(frame, op.in);
        x.data = element(x, wave_pairs[group.first + i].token, 0), x.row_stride = 0;
        if (is_packed(up.matrix.format)) {
            kernels.round_token(x, sizes.width, i, rounded(group, sizes.width));
        } else {
            map_row(kernels, frame, kCopy, x, nullptr, element(up.floats, group.first + i, 0), sizes.width);
        }
    }

    void activate(const Groups& groups) const {
        each_pair(groups, sizes.inner, [&](const Group& group, int64_t i) {
            tt_floats row{element(projected, group.first + i, 0), TT_FP32, 0, 1};
            float* gates = reinterpret_cast<float*>(row.data);
            float* ups = gates + sizes.projected_cols - sizes.inner;
            if (alternates(op)) clamp_and_part(gates, ups);
            if (op.form == TT_SCALES_INPUT) {
                const float weight = wave_pairs[group.first + i].weight;
                for (int64_t col = 0; col < sizes.projected_cols; ++col) gates[col] *= weight;
            }
            map_row(kernels, frame, op, row, op.form == TT_UNGATED ? nullptr : ups, gates, sizes.inner);
            if (is_packed(down.matrix.format)) kernels.round_token(row, sizes.inner, i, rounded(group, sizes.inner));
        });
    }

    // From [gate, up, gate, up, ...] to gates * scale and (ups + 1) / scale, both clamped.
    void clamp_and_part(float* row, float* __restrict ups) const {
        const float limit = float(op.limit), scale = float(op.scale), inverse = 1 / scale;
        for (int64_t i = 0; i < sizes.inner; ++i) {
            ups[i] = (std::min(std::max(row[2 * i + 1], -limit), limit) + 1) * inverse;
            row[i] = std::min(row[2 * i], limit) * scale;
        }
    }

    void multiply_held(const Stack& stack, const Groups& groups) {
        for (const Group& group : groups) {
            for (const tt_chunk& chunk : stack.cache.chunks_of(group.expert)) {
                if (chunk.data) add_job(stack, group, chunk, chunk.data);
            }
        }
        run_jobs(stack);
    }

    void multiply_missed(const Stack& stack, const Groups& groups) {
        each_missed(stack, groups, [&](tt_chunk& chunk, int64_t expert) {
            uint8_t* data = status == TT_OK ? feed.take(tt_reader::kPicked, stack.number) : nullptr;
            if (!data && status == TT_OK) status = TT_BAD_READ;
            if (!data) return;
            for (const Group& group : groups) {
                if (group.expert == expert) add_job(stack, group, chunk, data);
            }
            run_jobs(stack);
            ExpertCache::keep(chunk, data);
        });
    }

    void add_job(const Stack& stack, const Group& group, const tt_chunk& chunk, uint8_t* data) {
        Product whole{stack.matrix, {stack.out, stack.bias.data, stack.bias.format}};
        whole.matrix.rows /= op.count;
        whole.output.out.data = element(stack.out, group.first, 0);
        if (stack.bias.data) whole.output.bias += group.expert * whole.matrix.rows * element_bytes(stack.bias.format);
        Product piece = piece_of(whole, stack.cache.offset_in_expert(chunk), chunk.nbytes, data);
        int64_t step = packed_step(kernels, piece.matrix.cols, group.count);
        int64_t before = jobs.empty() ? 0 : jobs.back().end_step;
        jobs.push_back({group, piece, step, before + divide_up(piece.matrix.rows, kPanel * step)});
    }

    void run_jobs(const Stack& stack) {
        if (jobs.empty()) return;
        feed.tell(TT_COMPUTES, stack.number);
        if (is_packed(stack.matrix.format)) {
            share(jobs.back().end_step, 1, [&](int64_t begin, int64_t end) { multiply_steps(begin, end); });
        } else {
            for (const Job& job : jobs) {
                tt_floats x = stack.floats;
                x.data = element(x, job.group.first, 0);
                if (!multiply_floats(kernels, job.product, x, job.group.count)) status = TT_NO_MEMORY;
            }
        }
        jobs.clear();
        feed.tell(TT_GOES_ON, stack.number);
    }

    void multiply_steps(int64_t begin, int64_t end) const {
        auto job = std::partition_point(jobs.begin(), jobs.end(), [&](const Job& each) { return each.end_step <= begin; });
        for (; begin < end; begin = job++->end_step) {
            const auto& [matrix, output] = job->product;
            int64_t first = job == jobs.begin() ? 0 : job[-1].end_step;
            int64_t last = least((end - first) * job->step_panels, divide_up(matrix.rows, kPanel));
            kernels.multiply_packed(matrix, rounded(job->group, matrix.cols), output,
                                    (begin - first) * job->step_panels, last);
        }
    }

    // Threads share the columns, since two pairs may be of one token.
    void add_results(int64_t count) const {
        share(sizes.width, divide_up(token_step(count), 4 * kPanel) * 4 * kPanel, [&](int64_t begin, int64_t end) {
            for (int64_t i = 0; i < count; ++i) {
                const int64_t token = wave_pairs[i].token;
                const float weight = op.form == TT_SCALES_INPUT ? 1 : wave_pairs[i].weight;
                float* __restrict sum = wide_row(frame, op.out, token);
                const float* __restrict result = reinterpret_cast<float*>(element(results, i, 0));
                for (int64_t col = begin; col < end; ++col) sum[col] += weight * result[col];
            }
        });
    }
};

}  // namespace

int64_t experts_workspace_bytes(const tt_program& program, const tt_op& op, int64_t tokens) {
    Sizes sizes(program, op, tokens);
    return sizes.wave_pairs * ((sizes.projected_cols + sizes.width) * 4 + sizes.rounded_bytes()) + kLineBytes;
}

int32_t run_experts(const KernelSet& kernels, const Frame& frame, const tt_op& op, uint8_t* workspace, const Feed& feed) {
    return Experts(kernels, frame, op, workspace, feed).run();
}

}  // namespace tt

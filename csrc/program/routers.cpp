#include "routers.h"

#include <algorithm>
#include <cmath>

namespace tt {
namespace {

// The `count` largest values in order, and of two that tie the first. NaN wins, and so spreads.
void find_best(const float* values, int64_t size, int64_t count, float* numbers, float* best) {
    for (int64_t i = 0; i < size; ++i) {
        int64_t place = least(i, count);
        for (; place > 0 && (values[i] > best[place - 1] || std::isnan(values[i])); --place) {
            if (place < count) numbers[place] = numbers[place - 1], best[place] = best[place - 1];
        }
        if (place < count) numbers[place] = float(i), best[place] = values[i];
    }
}

float sum_of_exponentials(const float* values, int64_t size, float top) {
    float total = 0;
    for (int64_t i = 0; i < size; ++i) total += std::exp(values[i] - top);
    return total;
}

void route_by_softmax(const KernelSet& kernels, const Frame& frame, const tt_op& op, int64_t token) {
    const int64_t picks = op.out.cols / 2;
    const float* scores = wide_row(frame, op.in, token);
    float *experts = wide_row(frame, op.out, token), *shares = experts + picks;
    find_best(scores, op.in.cols, picks, experts, shares);
    const float top = shares[0];
    const float total = op.kind == TT_OVER_ALL ? sum_of_exponentials(scores, op.in.cols, top) : sum_of_exponentials(shares, picks, top);
    for (int64_t i = 0; i < picks; ++i) {
        shares[i] = std::exp(shares[i] - top) / total;
        if (op.weight == TT_NONE) continue;
        const tt_matrix& scales = frame.weights[op.weight];
        tt_floats scale{scales.data + int64_t(experts[i]) * element_bytes(scales.format), scales.format, 0, 1};
        map_row(kernels, frame, kCopy, scale, shares + i, shares + i, 1);
    }
}

void drop_worse_groups(const tt_op& op, float* ranks) {
    const int64_t groups = op.in.groups, size = op.in.cols;
    float sums[TT_MOST_GROUPS], kept[TT_MOST_GROUPS], best[TT_MOST_GROUPS];
    for (int64_t group = 0; group < groups; ++group) {
        find_best(ranks + group * size, size, op.kind, kept, best);
        sums[group] = op.kind == 1 ? best[0] : best[0] + best[1];
    }
    find_best(sums, groups, op.count, kept, best);
    for (int64_t group = 0; group < groups; ++group) {
        if (!std::count(kept, kept + op.count, float(group))) std::fill_n(ranks + group * size, size, -INFINITY);
    }
}

void pick(const KernelSet& kernels, const Frame& frame, const tt_op& op, int64_t token) {
    const int64_t picks = op.out.cols / 2, count = op.other.cols;
    float *scores = wide_row(frame, op.in, token), *ranks = wide_row(frame, op.other, token);
    float *experts = wide_row(frame, op.out, token), *shares = experts + picks;
    if (op.form == TT_SOFTMAX) {
        const float top = *std::max_element(scores, scores + count), total = sum_of_exponentials(scores, count, top);
        for (int64_t i = 0; i < count; ++i) scores[i] = std::exp(scores[i] - top) / total;
    }
    if (op.weight == TT_NONE) {
        std::fill_n(ranks, count, 0.0f);
    } else {
        const tt_matrix& biases = frame.weights[op.weight];
        map_row(kernels, frame, kCopy, {biases.data, biases.format, 0, 1}, nullptr, ranks, count);
    }
    for (int64_t i = 0; i < count; ++i) ranks[i] += scores[i];
    if (op.count < op.in.groups) drop_worse_groups(op, ranks);
    find_best(ranks, count, picks, experts, shares);
    float total = 0;
    for (int64_t i = 0; i < picks; ++i) total += shares[i] = scores[std::clamp(int64_t(experts[i]), int64_t(0), count - 1)];
    total = op.limit == 0 ? 1 : total + float(op.limit);
    for (int64_t i = 0; i < picks; ++i) shares[i] = shares[i] / total * float(op.scale);
}

}  // namespace

void route(const KernelSet& kernels, const Frame& frame, const tt_op& op, int64_t token) {
    (op.code == TT_PICK ? pick : route_by_softmax)(kernels, frame, op, token);
}

void map_row(const KernelSet& kernels, Frame frame, const tt_op& like, const tt_floats& in, void* other, void* out, int64_t cols) {
    frame.buffers[TT_X] = in;
    frame.buffers[TT_ROW] = {static_cast<uint8_t*>(other), TT_FP32, 0, 1};
    frame.buffers[TT_OUT] = {static_cast<uint8_t*>(out), TT_FP32, 0, 1};
    tt_op op = like;
    op.code = TT_ACTIVATE;
    op.in = {TT_X, 0, 1, cols, 0}, op.out = {TT_OUT, 0, 1, cols, 0};
    op.other = {other ? TT_ROW : TT_NONE, 0, 1, cols, 0};
    kernels.ops->apply(frame, op, 0);
}

}  // namespace tt

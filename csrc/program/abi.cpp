// The program's entry points: each checks its call before any memory is touched.
#include <algorithm>
#include <initializer_list>

#include "../checks.h"
#include "indexer.h"
#include "kv_layout.h"
#include "op_kernels.h"
#include "pieces.h"
#include "run.h"

using namespace tt;

namespace {

// Keeps every product of two sizes far from overflow.
bool is_size(int64_t size) { return size > 0 && size <= 1 << 24; }
bool is_size_or_zero(int64_t size) { return size == 0 || is_size(size); }
bool is_position(int64_t token) { return token >= 0 && token <= int64_t(1) << 40; }
bool is_absent(const tt_span& span) { return span.buffer == TT_NONE; }
bool alike(const tt_span& a, const tt_span& b) { return a.groups == b.groups && a.cols == b.cols; }

// Whether an op stays within its program's buffers and weights.
class OpCheck {
  public:
    OpCheck(const tt_program& program, const tt_op& op) : program(program), op(op) {}

    bool passes() const {
        if (op.form != TT_USUAL && !has_form()) return false;
        switch (op.code) {
            case TT_NORM:
                return maps() && may_be_vector(op.weight, op.in.cols * (op.form == TT_BY_FEATURE ? op.in.groups : 1)) &&
                       may_be_vector(op.second, op.in.cols);
            case TT_ACTIVATE:
                return maps() && is_kind(TT_FUNCTIONS) && (is_absent(op.other) || pairs());
            case TT_ADD: return maps() && pairs();
            case TT_SCALE:
                return maps() && may_be_vector(op.weight, op.form == TT_BY_FEATURE ? op.in.cols : 1) &&
                       (is_absent(op.other) || fits(op.other));
            case TT_SCALE_BY_POSITION: return is_output();
            case TT_ROTATE: return rotates();
            case TT_ANGLES: return is_output() && is_row(op.out, 2 * op.count) && is_size(op.count);
            case TT_COLLAPSE:
                return is_output() && has_streams() && is_row(op.out, op.in.cols) &&
                       (is_absent(op.other) || is_row(op.other, op.in.groups));
            case TT_SPREAD:
                return maps() && has_streams() && is_row(op.other, op.in.cols) &&
                       (is_row(op.third, op.in.groups) || is_row(op.third, op.in.groups * (op.in.groups + 1)));
            case TT_BALANCE:
                return op.count > 0 && op.count <= TT_MOST_STREAMS && is_size(op.kind) && op.out.buffer == TT_WIDE &&
                       is_row(op.out, op.count * (op.count + 2)) && is_floats(op.weight, 1, op.out.cols) && is_floats(op.second, 1, 3);
            case TT_POOL: return pools();
            case TT_INDEX: return indexes();
            case TT_STORE: return fits(op.in) && fits_if_any(op.other) && op.in.groups == op.other.groups;
            case TT_ROUND: return fits(op.in) && op.in.groups == 1;
            case TT_PRODUCT:
                return is_flat() && is_matrix(op.weight, op.out.cols, op.in.cols) &&
                       may_be_vector(op.second, op.out.cols) && follows_its_rounding();
            case TT_LOW_RANK:
                return is_flat() && fits(op.other) && op.other.buffer == TT_WIDE &&
                       is_floats(op.weight, op.other.cols, op.in.cols) &&
                       is_floats(op.second, op.out.cols, op.other.cols);
            case TT_ATTEND:
                return maps() && op.in.cols <= TT_MOST_HEAD_WIDTH && is_size(op.count) &&
                       op.in.groups % op.count == 0 && may_be_vector(op.weight, op.in.groups) &&
                       (is_absent(op.other) || (fits_if_any(op.other) && op.other.groups == op.in.groups &&
                                                op.other.cols <= TT_MOST_BESIDE_LATENT));
            case TT_ABSORB: return has_head_rows(op.in, op.out) && op.out.buffer == TT_WIDE;
            case TT_EXPAND: return has_head_rows(op.out, op.in);
            case TT_CONVOLVE:
                return maps() && is_flat() && op.count > 0 && op.count <= TT_MOST_TAPS &&
                       is_floats(op.weight, 1, op.in.cols * op.count) && may_be_vector(op.second, op.in.cols);
            case TT_DELTA_RULE: return recurs() && has_delta_gates();
            case TT_SCAN:
                return recurs() && op.third.groups == 1 && op.third.cols == op.out.groups &&
                       is_floats(op.second, 1, op.out.groups) && is_floats(op.second + 1, 1, op.out.groups);
            case TT_PICK: return picks();
            case TT_ROUTE:
                return is_flat() && op.in.buffer == TT_WIDE && is_route(op.out, op.in.cols) &&
                       is_kind(TT_SOFTMAXES) && may_be_vector(op.weight, op.in.cols);
            case TT_EXPERTS: return mixes();
            case TT_GATHER:
                if (op.weight == TT_NONE) return maps() && is_flat() && op.in.buffer == TT_X;
                return is_output() && op.out.groups == 1 && is_weight(op.weight) && program.weights[op.weight].cols == op.out.cols;
        }
        return false;
    }

  private:
    const tt_program& program;
    const tt_op& op;

    bool fits(const tt_span& span) const {
        return span.buffer >= 0 && span.buffer < TT_BUFFERS && is_size_or_zero(span.col) &&
               is_size(span.groups) && is_size(span.cols) && is_size_or_zero(span.stride) &&
               (span.groups == 1 || span.stride >= span.cols) &&
               span.col + (span.groups - 1) * span.stride + span.cols <= program.cols[span.buffer];
    }
    bool fits_if_any(tt_span span) const {
        if (span.cols == 0) span = {span.buffer, 0, span.groups, 1, 1};
        return fits(span);
    }
    bool is_row(const tt_span& span, int64_t cols) const { return fits(span) && span.groups == 1 && span.cols == cols; }
    bool has_streams() const { return fits(op.in) && op.in.groups <= TT_MOST_STREAMS; }
    bool is_output() const { return fits(op.out) && op.out.buffer != TT_X && op.out.buffer != TT_EXTRA; }
    bool maps() const { return is_output() && fits(op.in) && alike(op.in, op.out); }
    bool pairs() const { return fits(op.other) && alike(op.in, op.other); }
    bool is_flat() const { return is_output() && fits(op.in) && op.in.groups == 1 && op.out.groups == 1; }
    bool is_kind(int64_t kinds) const { return op.kind >= 0 && op.kind < kinds; }

    bool has_form() const {
        const bool is_bounded = op.limit > 0 && (op.form == TT_CLAMPED || (op.form == TT_CAPPED && op.bound > 0));
        switch (op.code) {
            case TT_ACTIVATE: return is_bounded && !is_absent(op.other);
            case TT_EXPERTS: return is_bounded || op.form == TT_UNGATED || (op.form == TT_SCALES_INPUT && op.second == TT_NONE);
            case TT_SCALE: return op.form == TT_BY_FEATURE && op.weight != TT_NONE;
            case TT_DELTA_RULE: return op.form == TT_BY_FEATURE;
            case TT_CONVOLVE: return op.form == TT_LINEAR;
            case TT_PICK: return op.form == TT_SOFTMAX;
            case TT_NORM: return op.form == TT_BY_FEATURE && op.weight != TT_NONE;
            case TT_ATTEND: return op.form == TT_PICKED && is_size(op.kind);
            case TT_ROTATE: return op.form == TT_GIVEN_ANGLES && is_size(op.count) && is_row(op.in, 2 * op.count);
        }
        return false;
    }

    bool is_weight(int64_t number) const { return number >= 0 && number < program.weight_count; }
    bool is_matrix(int64_t number, int64_t rows, int64_t cols) const {
        return is_weight(number) && program.weights[number].rows == rows && program.weights[number].cols == cols;
    }
    bool is_floats(int64_t number, int64_t rows, int64_t cols) const {
        return is_matrix(number, rows, cols) && is_float(program.weights[number].format) &&
               program.weights[number].data;
    }
    bool may_be_vector(int64_t number, int64_t size) const { return number == TT_NONE || is_floats(number, 1, size); }

    bool follows_its_rounding() const {
        const tt_op* before = &op;
        while (before > program.ops && before->code == TT_PRODUCT) --before;
        return before->code == TT_ROUND && before->in.cols == op.in.cols;
    }
    bool rotates() const {
        bool is_once = op.kind == TT_HALVES_ONCE || op.kind == TT_NEIGHBOURS_ONCE || op.kind == TT_PARTED;
        if (op.kind == TT_PARTED && op.out.cols > TT_MOST_HEAD_WIDTH) return false;
        return is_output() && is_kind(TT_ROTATIONS) && op.out.cols % 2 == 0 && is_size(op.count) &&
               op.count >= op.out.cols / (is_once ? 2 : 1);
    }
    bool pools() const {
        if (!is_flat() || op.in.buffer != TT_ROW || op.out.buffer != TT_ROW || !is_size(op.kind)) return false;
        if (op.count <= 0 || op.count > TT_MOST_POOLED) return false;
        if (op.weight == TT_NONE) return op.kind <= op.in.cols && op.out.cols == op.in.cols;
        return op.in.cols == 2 * op.kind && op.out.cols == op.kind && is_floats(op.weight, op.count, op.kind);
    }
    bool indexes() const {
        return is_size(op.kind) && is_size(op.count) && is_size(picks_width(op)) && op.out.buffer == TT_WIDE &&
               is_row(op.out, TT_SCORED_KEYS + 1 + 2 * op.kind) && fits(op.in) && op.in.cols <= TT_MOST_HEAD_WIDTH &&
               is_row(op.other, op.in.cols) && (is_absent(op.third) || is_row(op.third, op.in.groups));
    }
    bool is_route(const tt_span& span, int64_t experts) const {
        return fits(span) && span.buffer == TT_WIDE && span.cols % 2 == 0 && span.cols / 2 <= experts;
    }
    bool picks() const {
        if (!fits(op.in) || !fits(op.other) || op.in.buffer != TT_WIDE || op.other.buffer != TT_WIDE) return false;
        const int64_t experts = op.in.groups * op.in.cols;
        return op.in.groups <= TT_MOST_GROUPS && op.in.stride == op.in.cols && op.other.cols == experts && op.count > 0 &&
               op.count <= op.in.groups && (op.kind == 1 || op.kind == 2) && op.kind <= op.in.cols &&
               is_route(op.out, op.count * op.in.cols) && may_be_vector(op.weight, experts);
    }
    // A head takes as many rows of the weight as it has `features`.
    bool has_head_rows(const tt_span& features, const tt_span& latent) const {
        if (!is_output() || !fits(op.in) || op.in.groups != op.out.groups || !is_size(op.count) || op.second != TT_NONE) return false;
        if (!is_matrix(op.weight, op.in.groups * op.count, latent.cols)) return false;
        const int64_t granule = granule_rows(program.weights[op.weight]);
        return latent.cols <= TT_MOST_HEAD_WIDTH && features.cols <= op.count && op.count % granule == 0 &&
               features.cols % granule == 0;
    }
    bool is_stack(int64_t which, int64_t rows, int64_t cols) const {
        return is_matrix(op.weight + which, op.count * rows, cols) &&
               rows % granule_rows(program.weights[op.weight + which]) == 0 &&
               (op.second == TT_NONE || (is_weight(op.second) && is_floats(op.second + which, op.count, rows)));
    }
    bool mixes() const {
        if (!is_size(op.count) || !is_weight(op.weight) || !is_weight(op.weight + 1)) return false;
        int64_t inner = program.weights[op.weight + 1].cols;
        return maps() && is_flat() && op.out.buffer == TT_WIDE && is_route(op.other, op.count) &&
               is_kind(TT_FUNCTIONS) && is_stack(0, op.form == TT_UNGATED ? inner : 2 * inner, op.in.cols) &&
               is_stack(1, op.in.cols, inner);
    }
    bool recurs() const {
        int64_t heads = op.out.groups;
        return is_output() && fits(op.in) && fits(op.other) && fits(op.third) && alike(op.other, op.out) &&
               op.in.groups % 2 == 0 && heads % (op.in.groups / 2) == 0 && op.in.cols <= TT_MOST_HEAD_WIDTH &&
               is_floats(op.weight, 1, heads);
    }
    bool has_delta_gates() const {
        const int64_t heads = op.out.groups, decays = heads * memory_shape(op).decays;
        const bool is_flat = op.form == TT_BY_FEATURE;
        return op.third.groups == (is_flat ? 1 : 2) && op.third.cols == heads + is_flat * decays && is_floats(op.second, 1, decays);
    }
};

bool valid_weight(const tt_matrix& weight) {
    if (!is_size(weight.rows) || !is_size(weight.cols)) return false;
    if (weight.format == TT_FP32) return !weight.data || weight.nbytes == weight.rows * weight.cols * 4;
    return weight.data ? valid(weight) : is_plain(weight.format) || is_packed(weight.format);
}

bool valid_program(const tt_program* program) {
    if (!program || !find_kernels(program->kernel) || !is_size(program->op_count) || !program->ops ||
        !is_size_or_zero(program->weight_count) || (program->weight_count && !program->weights)) {
        return false;
    }
    bool good = true;
    for (int64_t cols : program->cols) good &= is_size_or_zero(cols);
    for (int64_t i = 0; i < program->weight_count; ++i) good &= valid_weight(program->weights[i]);
    for (int64_t i = 0; good && i < program->op_count; ++i) good = OpCheck(*program, program->ops[i]).passes();
    return good;
}

bool has_layout(const tt_cache& cache, int64_t dtype, int64_t width) {
    bool good = cache.format == dtype || cache.format == TT_FP16 || cache.format == TT_INT8 || cache.format == TT_Q4;
    good &= width <= TT_MOST_HEAD_WIDTH && cache.exact_count >= 0 && cache.exact_count <= width;
    good &= cache.exact || !cache.exact_count;
    for (int64_t i = 0; good && i < cache.exact_count; ++i) good = cache.exact[i] >= 0 && cache.exact[i] < width;
    return good;
}

// Whether the cache has the tokens from `begin` to `end`, in memory or within reach of `reading`.
bool has_tokens(const Segment& segment, const tt_op& op, int64_t begin, int64_t end, const tt_reading* reading) {
    const tt_cache& cache = segment.cache;
    const int64_t heads = op.code == TT_STORE ? op.in.groups : op.code == TT_INDEX ? 1 : op.count, width = op.in.cols;
    const bool is_latent = op.code == TT_STORE ? op.other.cols != width : !is_absent(op.other);
    if (is_latent && (!cache.pages || cache.exact_count || op.other.cols > TT_MOST_HEAD_WIDTH)) return false;
    const int64_t rows = product(segment.batch, heads);
    if (begin < 0 || begin >= end || product(product(rows, width + kKvBlock), cache.capacity) <= 0) return false;
    if (!cache.pages) return cache.keys && cache.values && end <= cache.capacity && !cache.first && !cache.spilled;
    if (!has_layout(cache, segment.dtype, width) || cache.capacity % TT_TILE_KEYS ||
        (end - 1) / cache.capacity >= cache.page_count) {
        return false;
    }
    const int64_t nbytes = product(rows * (cache.capacity / kPanel), kv_layout(cache, segment.dtype, op).panel_bytes);
    const tt_chunk* chunk = cache.spilled;
    for (int64_t page = begin / cache.capacity; page <= (end - 1) / cache.capacity; ++page) {
        if (cache.pages[page]) continue;
        if (!reading || !chunk || chunk->nbytes != nbytes || chunk->buffer || nbytes > reading->slot_bytes - TT_SLACK_BYTES) {
            return false;
        }
        ++chunk;
    }
    return true;
}

bool has_mask(const Segment& segment, int64_t heads) {
    const tt_mask& mask = segment.mask;
    if (mask.kind == TT_SEE_EARLIER) return is_position(mask.window) && is_position(mask.chunk) && is_position(mask.origin);
    if (segment.parents || segment.advanced) return false;
    if (mask.kind == TT_SEE_ALL) return true;
    return (mask.kind == TT_SEE_WHERE_TRUE || mask.kind == TT_ADD_TO_SCORES) && mask.data &&
           product(segment.batch, mask.batch_stride) >= 0 && product(heads, mask.head_stride) >= 0 &&
           product(segment.tokens, mask.token_stride) >= 0;
}

// Sparse attention counts positions from the cache's first token, and in 32 bits.
bool has_all_tokens(const Segment& segment) {
    const tt_mask& mask = segment.mask;
    const tt_cache& cache = segment.cache;
    return mask.kind == TT_SEE_EARLIER && !mask.window && !mask.chunk && cache.pages && !cache.first && cache.length < INT32_MAX;
}

bool has_picks(const Segment& segment) {
    return has_all_tokens(segment) && segment.index.picks && segment.index.pick_rows >= segment.batch * segment.tokens;
}

bool has_index_keys(const Segment& segment, const tt_op& op, const tt_reading* reading, bool only_accepts) {
    const Segment keys = index_keys_of(segment, op);
    const tt_cache& cache = keys.cache;
    return has_picks(segment) && cache.format == segment.dtype && !cache.first &&
           (cache.past == cache.length || has_tokens(keys, op, cache.past, cache.length, nullptr)) &&
           (only_accepts || !has_to_score(segment, op) || has_tokens(keys, op, 0, cache.length, reading));
}

// Whether a matrix is whole, or its chunks cover it and can be read. None may span two `slices`.
bool has_matrix(const tt_program& program, int64_t weight, int64_t slices, const tt_reading* reading) {
    const tt_matrix& matrix = program.weights[weight];
    const tt_chunks* table = chunks_of(program, weight);
    if (matrix.data) return true;
    const int64_t granule = granule_bytes(matrix), slice_bytes = matrix.nbytes / slices;
    if (!table || !table->chunks || !is_size(table->count)) return false;
    if (matrix.nbytes != divide_up(matrix.rows, granule_rows(matrix)) * granule) return false;
    int64_t start = 0, slice_end = slice_bytes;
    for (const tt_chunk& chunk : ChunkRange(*table)) {
        if (chunk.start != start || chunk.nbytes <= 0 || chunk.nbytes > slice_end - start || chunk.nbytes % granule) return false;
        if (chunk.buffer && (slices == 1 || chunk.nbytes > chunk.buffer_bytes)) return false;
        // A chunk that has a buffer may lose it to another, and then be wanted again.
        bool may_be_read = !chunk.data || chunk.buffer;
        if (may_be_read && (!reading || chunk.nbytes + TT_SLACK_BYTES > reading->slot_bytes)) return false;
        if ((start += chunk.nbytes) == slice_end) slice_end += slice_bytes;
    }
    return start == matrix.nbytes;
}

// Whether a pass brings what an op needs of it, whatever its sequences.
bool serves(const tt_pass& pass, const tt_op& op, int64_t tokens, const tt_reading* reading) {
    // Only a scale does without its extra input.
    for (const tt_span* span : {&op.in, &op.other, &op.third}) {
        bool is_optional = op.code == TT_SCALE && span == &op.other;
        if (span->buffer == TT_EXTRA && !pass.extra.data && !is_optional) return false;
    }
    switch (op.code) {
        case TT_ABSORB:
        case TT_EXPAND:
        case TT_PRODUCT: return has_matrix(*pass.program, op.weight, 1, reading);
        case TT_EXPERTS:
            return has_matrix(*pass.program, op.weight, op.count, reading) &&
                   has_matrix(*pass.program, op.weight + 1, op.count, reading);
        case TT_GATHER: {
            const tt_matrix* table = op.weight == TT_NONE ? nullptr : &pass.program->weights[op.weight];
            const int64_t rows = table ? table->rows * bool(table->data) : pass.x_rows;
            return pass.picks && std::all_of(pass.picks, pass.picks + tokens, [&](int64_t pick) { return pick >= 0 && pick < rows; });
        }
    }
    return true;
}

// Whether a sequence brings what an op needs of it.
bool serves(const Segment& segment, const tt_op& op, const tt_reading* reading, bool only_accepts) {
    const tt_cache& cache = segment.cache;
    const tt_angles& angles = segment.angles;
    const tt_recurrence& recurrence = segment.recurrence;
    const int64_t tokens = segment.known + segment.tokens;
    const bool can_note = recurrence.noted_rows >= tokens;
    switch (op.code) {
        case TT_POOL:
            return has_all_tokens(segment) && segment.index.tail &&
                   (!segment.parents || (segment.index.noted && segment.index.noted_rows >= tokens));
        case TT_INDEX: return has_index_keys(segment, op, reading, only_accepts);
        case TT_ANGLES:
        case TT_ROTATE:
            return angles.cos && angles.sin && is_float(angles.dtype) && product(segment.batch, angles.batch_stride) >= 0 &&
                   angles.positions >= segment.advanced + tokens;
        case TT_SCALE_BY_POSITION:
            return segment.scales.data && product(segment.batch, segment.scales.batch_stride) >= 0 &&
                   segment.scales.positions >= segment.advanced + tokens;
        case TT_STORE:
            return (cache.pages || !segment.parents) &&
                   has_tokens(segment, op, cache.past, cache.past + tokens, nullptr);
        case TT_ATTEND:
            if (only_accepts) return true;
            return is_position(cache.length) && has_mask(segment, op.in.groups) && (op.form != TT_PICKED || has_picks(segment)) &&
                   has_tokens(segment, op, cache.first, cache.length, reading) &&
                   (!segment.parents || (cache.pages && has_tokens(segment, op, cache.past, cache.length, nullptr)));
        case TT_CONVOLVE: return recurrence.window && (!segment.parents || (can_note && recurrence.noted_inputs));
        case TT_SCAN:
        case TT_DELTA_RULE: return recurrence.memory && (!segment.parents || (can_note && recurrence.noted_changes));
    }
    return true;
}

bool valid_sequence(const tt_sequence& sequence, int64_t layer) {
    if (!is_size(sequence.batch) || !is_size(sequence.tokens) || !is_size_or_zero(sequence.advanced)) return false;
    if (layer != TT_NONE && (!sequence.contexts || layer < 0 || layer >= sequence.context_count ||
                             !is_position(sequence.contexts[layer].cache.past))) {
        return false;
    }
    if (!sequence.parents || !is_size_or_zero(sequence.known)) return !sequence.known;
    const int64_t rows = sequence.known + sequence.tokens;
    bool good = sequence.batch == 1 && rows <= TT_MOST_TREE_ROWS;
    for (int64_t i = 0; good && i < rows; ++i) good = sequence.parents[i] >= -1 && sequence.parents[i] < i;
    return good && sequence.accepted >= 0 && sequence.accepted < rows;
}

// The rows of a pass; negative if it, or a sequence, is not valid.
int64_t count_rows(const tt_pass& pass) {
    if (!pass.batch || !pass.batch->sequences || !is_size(pass.batch->sequence_count)) return -1;
    int64_t rows = 0;
    for (int64_t i = 0; i < pass.batch->sequence_count; ++i) {
        const tt_sequence& sequence = pass.batch->sequences[i];
        if (!valid_sequence(sequence, pass.layer) || !is_size(rows += sequence.batch * sequence.tokens)) return -1;
    }
    return rows;
}

// To accept rows reads no weight and attends to nothing.
bool valid_pass(const tt_pass& pass, const tt_reading* reading, bool only_accepts) {
    const int64_t tokens = count_rows(pass);
    if (tokens < 0) return false;
    const tt_batch& batch = *pass.batch;
    const int64_t nbytes = tt_workspace_bytes(pass.program, batch.dtype, tokens);
    if (nbytes < 0 || batch.workspace_bytes < nbytes || !batch.workspace || !pass.x || !pass.out ||
        (pass.extra.data && (!is_float(pass.extra.dtype) || pass.extra.col_stride != 1 || product(tokens, pass.extra.row_stride) < 0))) {
        return false;
    }
    const tt_op *ops = pass.program->ops, *end = ops + pass.program->op_count;
    bool good = only_accepts || std::all_of(ops, end, [&](const tt_op& op) { return serves(pass, op, tokens, reading); });
    for (int64_t i = 0; good && i < batch.sequence_count; ++i) {
        const Segment segment = segment_of(pass, batch.sequences[i], 0);
        good = std::all_of(ops, end, [&](const tt_op& op) { return serves(segment, op, reading, only_accepts); });
    }
    return good;
}

}  // namespace

int64_t tt_workspace_bytes(const tt_program* program, int64_t dtype, int64_t tokens) {
    bool good = valid_program(program) && is_float(dtype) && is_size(tokens);
    return good ? workspace_bytes(*program, dtype, tokens) : -1;
}

int32_t tt_run(const tt_pass* passes, int64_t count, tt_reading* reading, tt_observer observer) {
    if (reading && !(reading->reader && reading->slots && reading->slot_count >= 2 && reading->fetch)) return TT_BAD_CALL;
    for (int64_t i = 0; i < count; ++i) {
        if (!valid_pass(passes[i], reading, false)) return TT_BAD_CALL;
    }
    return run_passes(passes, count, reading, observer);
}

int32_t tt_accept(const tt_pass* passes, int64_t count) {
    for (int64_t i = 0; i < count; ++i) {
        if (!valid_pass(passes[i], nullptr, true)) return TT_BAD_CALL;
    }
    for (int64_t i = 0; i < count; ++i) accept_trees(passes[i]);
    return TT_OK;
}

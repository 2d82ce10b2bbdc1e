// Runs the library where Python cannot: under sanitizers, and under emulation.
//
//     driver          prints the kernel sets
//     driver NUMBER   reads cases from standard input, and writes that set's results
//     driver NUMBER programs    the same for decoder programs
//
// test_kernel_builds.py is the other side. Each buffer has an odd address and ends where its
// allocation does, so that the sanitizers see any assumption about alignment or padding.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <thread>
#include <vector>

#include "program/abi.h"
#include "ragged_passes.h"
#include "streamed_program.h"

namespace {

struct Case {
    int64_t format, rows, cols, nbytes, dtype, tokens, codebook_bytes, trial_count, reach;
    double emphasis;
};

class Buffer {
public:
    explicit Buffer(int64_t size) : bytes(size_t(size) + 1) {}
    uint8_t* data() { return bytes.data() + 1; }
    void read() {
        if (std::fread(data(), 1, bytes.size() - 1, stdin) != bytes.size() - 1) std::exit(2);
    }
    void write() { std::fwrite(data(), 1, bytes.size() - 1, stdout); }
    bool operator==(const Buffer& other) const { return bytes == other.bytes; }

private:
    std::vector<uint8_t> bytes;
};

void expect(int32_t status, int32_t expected = TT_OK) {
    if (status == expected) return;
    std::fprintf(stderr, "status %d, not %d\n", status, expected);
    std::exit(1);
}

int32_t parallel_for(int64_t begin, int64_t end, int64_t, tt_range_function work, void* context) {
    std::vector<std::thread> threads;
    for (int64_t i = begin; i < end; ++i) threads.emplace_back(work, i, i + 1, context);
    for (std::thread& thread : threads) thread.join();
    return 0;
}

int32_t thread_count(uint32_t* count) {
    *count = 3;
    return 0;
}

void pack_and_unpack(int64_t kernel, const Case& c, const tt_matrix& matrix, int64_t width) {
    Buffer weight(c.rows * c.cols * width), packed(c.nbytes), row(c.cols * width);
    Buffer trials(c.trial_count * int64_t(sizeof(tt_trial)));
    trials.read();
    weight.read();
    tt_floats values{weight.data(), c.dtype, c.cols, 1};
    double sums[2];
    tt_quantize_call pack{kernel,        matrix,        values,  nullptr,
                          trials.data(), c.trial_count, c.reach, c.emphasis};
    expect(tt_quantize(&pack, sums));
    pack.matrix.data = packed.data();
    expect(tt_quantize(&pack, sums));

    tt_unpack_call unpack{kernel, matrix, values, nullptr, c.rows};
    expect(tt_unpack(&unpack));
    weight.write();
    packed.write();

    int64_t index = c.rows;
    auto* indices = reinterpret_cast<const uint8_t*>(&index);
    tt_unpack_call gather{kernel, matrix, {row.data(), c.dtype, c.cols, 1}, indices, 1};
    expect(tt_unpack(&gather), TT_BAD_INDEX);
    index = c.rows - 1;
    expect(tt_unpack(&gather));
    row.write();
}

void run(int64_t kernel, const Case& c) {
    int64_t width = c.dtype == TT_FP32 ? 4 : 2;
    Buffer data(c.nbytes), x(c.tokens * c.cols * width), bias(c.rows * width);
    Buffer out(c.tokens * c.rows * width);
    tt_matrix matrix{data.data(), c.nbytes, c.format, c.rows, c.cols};
    if (c.format > TT_MXFP4) {
        Buffer codebook(c.codebook_bytes), values(c.rows * c.cols * width);
        codebook.read();
        data.read();
        tt_unpack_call unpack{kernel, matrix, {values.data(), c.dtype, c.cols, 1}, nullptr, c.rows};
        if (c.codebook_bytes) expect(tt_set_codebook(c.format, codebook.data(), c.codebook_bytes));
        expect(tt_unpack(&unpack));
        values.write();
    } else if (c.format >= TT_INT8) {
        pack_and_unpack(kernel, c, matrix, width);
    } else {
        data.read();
    }
    x.read();
    bias.read();
    tt_floats inputs{x.data(), c.dtype, c.cols, 1}, outputs{out.data(), c.dtype, c.rows, 1};
    tt_linear_call call{kernel, matrix, c.tokens, inputs, outputs, bias.data(), c.dtype};
    expect(tt_linear(&call));
    out.write();
    if (c.format < TT_INT8) return;

    Buffer back(c.tokens * c.cols * 4);
    tt_floats sums{back.data(), TT_FP32, c.cols, 1};
    tt_transposed_call transposed{kernel, matrix, c.tokens, outputs, sums};
    expect(tt_add_transposed(&transposed));
    back.write();
}

template <class T>
void read_into(T* values, size_t count = 1) {
    if (std::fread(values, sizeof(T), count, stdin) != count) std::exit(2);
}

// A program arrives as its structs, with each buffer's size in place of its address.
bool run_program(int64_t kernel) {
    tt_program program{};
    tt_pass pass;
    tt_batch batch;
    tt_sequence sequence;
    tt_context context;
    if (std::fread(&program.op_count, 8, 1, stdin) != 1) return false;
    read_into(&program.weight_count);
    read_into(program.cols, TT_BUFFERS);
    read_into(&pass), read_into(&batch), read_into(&sequence), read_into(&context);
    std::vector<tt_matrix> weights(size_t(program.weight_count));
    std::vector<tt_op> ops(size_t(program.op_count));
    read_into(weights.data(), weights.size());
    read_into(ops.data(), ops.size());
    program.kernel = kernel, program.ops = ops.data(), program.weights = weights.data();
    pass.program = &program, pass.batch = &batch, batch.sequences = &sequence, sequence.contexts = &context;

    std::deque<Buffer> buffers;
    auto fill = [&](auto&... addresses) {
        auto one = [&](auto& address) {
            if (!address) return;
            buffers.emplace_back(reinterpret_cast<int64_t>(address)).read();
            address = buffers.back().data();
        };
        (one(addresses), ...);
    };
    for (tt_matrix& weight : weights) fill(weight.data);
    fill(pass.x, pass.out);
    Buffer& out = buffers.back();
    fill(pass.extra.data, context.angles.cos, context.angles.sin, context.mask.data, context.cache.keys,
         context.cache.values, context.recurrence.window, context.recurrence.memory);
    batch.workspace_bytes = tt_workspace_bytes(&program, batch.dtype, sequence.batch * sequence.tokens);
    Buffer workspace(batch.workspace_bytes);
    batch.workspace = workspace.data();

    for (int64_t* size : {&batch.workspace_bytes, &context.cache.capacity, &context.angles.positions}) {
        if (!*size) continue;
        --*size;
        expect(tt_run(&pass, 1, nullptr, nullptr), TT_BAD_CALL);
        ++*size;
    }
    expect(!trees_are_chains(pass));
    const std::deque<Buffer> before = buffers;
    expect(tt_run(&pass, 1, nullptr, nullptr));
    out.write();

    const Buffer expected = out;
    Streamed streamed(program);
    for (int round = 0; round < 3; ++round) {
        std::copy(before.begin(), before.end(), buffers.begin());
        pass.program = &streamed.program;
        expect(tt_run(&pass, 1, &streamed.reading, nullptr));
        expect(!(out == expected));
    }
    streamed.lose_file();
    expect(tt_run(&pass, 1, &streamed.reading, nullptr), TT_BAD_READ);
    return true;
}

}  // namespace

int main(int count, char** arguments) {
    if (count == 1) {
        for (int64_t i = 0; tt_kernel_name(i); ++i) std::puts(tt_kernel_name(i));
        return 0;
    }
    tt_use_threads(parallel_for, thread_count);
    if (count == 3) {
        while (run_program(std::atoi(arguments[1]))) continue;
        return 0;
    }
    for (Case c; std::fread(&c, sizeof c, 1, stdin) == 1;) run(std::atoi(arguments[1]), c);
}

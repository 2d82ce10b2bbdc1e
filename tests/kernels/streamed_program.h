// A program's matrices in a file, a granule to a chunk, with every third chunk in memory.
#pragma once

#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <deque>
#include <vector>

#include "program/pieces.h"

class Streamed {
public:
    tt_program program;
    tt_reading reading;

    explicit Streamed(const tt_program& whole)
        : program(whole), weights(whole.weights, whole.weights + whole.weight_count), tables(weights.size()) {
        for (const tt_op* op = whole.ops; op < whole.ops + whole.op_count; ++op) {
            if (op->code == TT_PRODUCT || op->code == TT_EXPERTS) cut(op->weight, op->code == TT_EXPERTS);
            if (op->code == TT_EXPERTS) cut(op->weight + 1, true);
        }
        std::fflush(file);
        for (uint8_t*& slot : slots) slot = new_buffer();
        program.weights = weights.data(), program.chunks = tables.data();
        reading = {tt_open_reader(), slots, 3, kBufferBytes, [](tt_chunk*, uint8_t*) -> uint8_t* { return nullptr; }, 0, 0};
    }
    ~Streamed() { tt_close_reader(reading.reader), std::fclose(file); }

    void lose_file() { (void)!ftruncate(fileno(file), 0); }

private:
    static constexpr int64_t kBufferBytes = 1 << 15;
    std::FILE* file = std::tmpfile();
    std::vector<tt_matrix> weights;
    std::vector<tt_chunks*> tables;
    std::deque<tt_chunks> headers;
    std::deque<std::vector<tt_chunk>> lists;
    std::deque<std::vector<uint8_t>> buffers;
    uint8_t* slots[3];

    uint8_t* new_buffer() { return buffers.emplace_back(size_t(kBufferBytes)).data(); }

    void cut(int64_t number, bool is_stack) {
        tt_matrix& matrix = weights[size_t(number)];
        std::vector<tt_chunk>& chunks = lists.emplace_back();
        for (int64_t start = 0, nbytes = tt::granule_bytes(matrix); start < matrix.nbytes; start += nbytes) {
            tt_chunk chunk{number, start, nbytes, nullptr, nullptr, kBufferBytes, {fileno(file), std::ftell(file), 0}, 0};
            std::fwrite(matrix.data + start, 1, size_t(nbytes), file);
            if (chunks.size() % 3 == 1) {
                chunk.data = matrix.data + start;
                if (is_stack) chunk.data = chunk.buffer = static_cast<uint8_t*>(std::memcpy(new_buffer(), chunk.data, size_t(nbytes)));
            }
            chunks.push_back(chunk);
        }
        tables[size_t(number)] = &headers.emplace_back(tt_chunks{chunks.data(), int64_t(chunks.size()), 0, 0});
        matrix.data = nullptr;
    }
};

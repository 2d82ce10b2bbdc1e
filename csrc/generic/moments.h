// An optimizer's moments in a byte each. torch_tiers/kernels/moments.py describes the grid.
#pragma once

namespace tt {
namespace {

constexpr int kMomentVectors = kMomentBlock / kLanes;
constexpr int32_t kFinestShift = 17, kLargestMoment = 0x7F700000, kMagnitudeBits = 0x7FFFFFFF;

TT_INLINE Ints larger(Ints a, Ints b) { return a > b ? a : b; }

template <bool Signed>
TT_INLINE uint16_t pack_moment_block(const uint8_t* values, uint8_t* codes, Unsigneds noise,
                                     uint32_t stride) {
    constexpr int32_t levels = Signed ? 127 : 255;
    Ints sizes[kMomentVectors], high = {}, below = {};
    TT_UNROLL for (int i = 0; i < kMomentVectors; ++i) {
        Ints size = magnitude_bits(load<Floats>(values + i * sizeof(Floats)));
        sizes[i] = size = size < kLargestMoment ? size : splat(kLargestMoment);
        high = larger(high, size);
        below = larger(below, size == 0 ? Ints{} : kMagnitudeBits - size);
    }
    int32_t greatest = greatest_lane(high), smallest = kMagnitudeBits - greatest_lane(below);
    auto top_at = [&](int shift) { return (greatest + (1 << shift) - 1) >> shift; };
    int shift = kFinestShift;
    TT_UNROLL for (int tried = kFinestShift; tried < kFinestShift + 3; ++tried) {
        shift += top_at(tried) - (smallest >> tried) >= levels;
    }
    int32_t top = top_at(shift);
    TT_UNROLL for (int i = 0; i < kMomentVectors; ++i) {
        Ints level = ((sizes[i] + Ints(noise >> (32 - shift))) >> shift) + (levels - top);
        level = sizes[i] == 0 ? Ints{} : larger(level, splat(Signed ? 0 : 1));
        Ints sign = load<Ints>(values + i * sizeof(Floats));
        store_int8(codes + i * kLanes, Signed ? (sign < 0 ? -level : level) : level - 128);
        noise += stride * kLanes;
    }
    return uint16_t(top << (shift - kFinestShift + 2) | (shift - kFinestShift));
}

template <bool Signed>
TT_INLINE void unpack_moment_block(uint16_t header, const uint8_t* codes, uint8_t* values) {
    int coarseness = header & 3;
    int32_t base = (header >> (2 + coarseness)) - (Signed ? 127 : 255);
    TT_UNROLL for (int i = 0; i < kMomentVectors; ++i) {
        Ints code = load_int8(codes + i * kLanes);
        Ints level = Signed ? (code < 0 ? -code : code) : code + 128;
        Unsigneds value = Unsigneds(level + base) << (kFinestShift + coarseness);
        if (Signed) value |= Unsigneds(code) & 0x80000000u;
        store(values + i * sizeof(Floats), level == 0 ? Unsigneds{} : value);
    }
}

// A last block that is short goes through buffers of a whole one.
template <bool Signed>
void convert_moment_row(const tt_moments_call& call, int64_t row) {
    int64_t blocks = divide_up(call.cols, kMomentBlock);
    uint8_t* headers = call.data + row * (call.cols + 2 * blocks);
    uint8_t* codes = headers + 2 * blocks;
    uint8_t* values = call.values + row * call.cols * 4;
    uint32_t stride = uint32_t(call.stride);
    Unsigneds noise;
    for (int i = 0; i < kLanes; ++i) {
        noise[i] = uint32_t(call.phase) + uint32_t(row * call.cols + i) * stride;
    }
    auto convert = [&](uint8_t* header, uint8_t* bytes, uint8_t* floats) TT_INLINE_LAMBDA {
        if (call.packs) {
            store(header, pack_moment_block<Signed>(floats, bytes, noise, stride));
        } else {
            unpack_moment_block<Signed>(load<uint16_t>(header), bytes, floats);
        }
    };
    size_t rest = size_t(call.cols);
    for (; rest >= kMomentBlock; rest -= kMomentBlock) {
        convert(headers, codes, values);
        headers += 2, codes += kMomentBlock, values += kMomentBlock * 4;
        noise += stride * kMomentBlock;
    }
    if (rest == 0) return;
    uint8_t bytes[kMomentBlock] = {}, floats[kMomentBlock * 4] = {};
    call.packs ? std::memcpy(floats, values, rest * 4) : std::memcpy(bytes, codes, rest);
    convert(headers, bytes, floats);
    call.packs ? std::memcpy(codes, bytes, rest) : std::memcpy(values, floats, rest * 4);
}

void convert_moments(const tt_moments_call& call, int64_t row) {
    call.is_signed ? convert_moment_row<true>(call, row) : convert_moment_row<false>(call, row);
}

}  // namespace
}  // namespace tt

// Vector arithmetic, and moving floats of any type in and out of fp32.
#pragma once

namespace tt {
namespace {

constexpr int kInputVectors = kInputBlock / kLanes;

template <class To, class From>
TT_INLINE To bits(From value) {
    static_assert(sizeof(To) == sizeof(From));
    return load<To>(&value);
}

// Subtracting zero changes no value, not even -0, so the compiler drops it.
TT_INLINE Floats splat(float value) { return value - Floats{}; }
TT_INLINE Ints splat(int32_t value) { return value - Ints{}; }

TT_INLINE Ints magnitude_bits(Floats x) { return bits<Ints>(x) & 0x7FFFFFFF; }
TT_INLINE Floats magnitude(Floats x) { return bits<Floats>(magnitude_bits(x)); }
TT_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
TT_INLINE Floats clamp(Floats x, float low, float high) {
    return lesser(greater(x, splat(low)), splat(high));
}

// To the nearest integer, ties to even, for magnitudes below 2^22.
TT_INLINE Floats nearest(Floats x) { return (x + kFloatOriginValue) - kFloatOriginValue; }
TT_INLINE Ints nearest_ints(Floats x) {
    return Ints(bits<Unsigneds>(x + kFloatOriginValue) - kFloatOrigin);
}

// Combines the lanes of a vector, half against half.
template <class T, int Lanes, class Combine>
TT_INLINE T fold(Vector<T, Lanes> x, Combine combine) {
    if constexpr (Lanes == 4) {
        x = combine(x, Vector<T, 4>{x[2], x[3], x[0], x[1]});
        return combine(x, Vector<T, 4>{x[1], x[0], x[3], x[2]})[0];
    } else {
        union {
            Vector<T, Lanes> whole;
            Vector<T, Lanes / 2> halves[2];
        } parts = {x};
        return fold<T, Lanes / 2>(combine(parts.halves[0], parts.halves[1]), combine);
    }
}

template <class T>
TT_INLINE T sum_lanes(Vector<T, kLanes> x) {
    return fold<T, kLanes>(x, [](auto a, auto b) { return a + b; });
}

TT_INLINE int32_t greatest_lane(Ints x) {
    return fold<int32_t, kLanes>(x, [](auto a, auto b) { return a > b ? a : b; });
}

using Quad = Vector<uint32_t, 4>;

TT_INLINE void transpose(Quad (&q)[4]) {
    Quad a = {q[0][0], q[1][0], q[0][1], q[1][1]}, b = {q[0][2], q[1][2], q[0][3], q[1][3]};
    Quad c = {q[2][0], q[3][0], q[2][1], q[3][1]}, d = {q[2][2], q[3][2], q[2][3], q[3][3]};
    q[0] = Quad{a[0], a[1], c[0], c[1]};
    q[1] = Quad{a[2], a[3], c[2], c[3]};
    q[2] = Quad{b[0], b[1], d[0], d[1]};
    q[3] = Quad{b[2], b[3], d[2], d[3]};
}

TT_INLINE Floats load_floats(const uint8_t* from, int64_t dtype) {
    if (dtype == TT_FP32) return load<Floats>(from);
    return dtype == TT_FP16 ? load_fp16(from) : bits<Floats>(load_uint16(from) << 16);
}

TT_INLINE void store_floats(uint8_t* to, int64_t dtype, Floats x) {
    if (dtype == TT_FP32) return store(to, x);
    if (dtype == TT_FP16) return store_fp16(to, x);
    Unsigneds whole = bits<Unsigneds>(x);
    Unsigneds rounded = (whole + 0x7FFF + (whole >> 16 & 1)) >> 16;
    store_uint16(to, x == x ? rounded : Unsigneds(splat(0x7FC0)));
}

[[gnu::noinline]] Floats load_scattered(const uint8_t* from, int64_t dtype, int64_t stride,
                                        int64_t count) {
    uint8_t copy[sizeof(Floats)] = {};
    for (int64_t i = 0; i < least(count, kLanes); ++i) {
        if (dtype == TT_FP32) {
            std::memcpy(copy + i * 4, from + i * stride * 4, 4);
        } else {
            std::memcpy(copy + i * 2, from + i * stride * 2, 2);
        }
    }
    return load_floats(copy, dtype);
}

// The floats at `at` and after in a row of `count`, with zeros beyond its end.
TT_INLINE Floats load_part(const uint8_t* row, int64_t dtype, int64_t stride, int64_t at,
                           int64_t count) {
    if (at >= count) return Floats{};
    const uint8_t* from = row + at * stride * element_bytes(dtype);
    if (stride == 1 && count - at >= kLanes) return load_floats(from, dtype);
    return load_scattered(from, dtype, stride, count - at);
}

// Writes no further than the end of a contiguous row of `count`.
TT_INLINE void store_part(uint8_t* row, int64_t dtype, int64_t at, int64_t count, Floats x) {
    if (at >= count) return;
    uint8_t* to = row + at * element_bytes(dtype);
    if (count - at >= kLanes) return store_floats(to, dtype, x);
    uint8_t copy[sizeof(Floats)];
    store_floats(copy, dtype, x);
    std::memcpy(to, copy, size_t((count - at) * element_bytes(dtype)));
}

// Adds the bias to one token's sums for the rows from `row` on, and stores those below `rows`.
TT_INLINE void emit(const Output& output, int64_t token, int64_t row, int64_t rows, Floats sums) {
    if (output.bias) sums += load_part(output.bias, output.bias_dtype, 1, row, rows);
    store_part(element(output.out, token, 0), output.out.dtype, row, rows, sums);
}

constexpr int kNoCache = 4;  // As a level to prefetch into.

// The address may lie beyond the data: a prefetch never faults.
template <int Level>
TT_INLINE void prefetch(const void* base, int64_t offset) {
    uintptr_t address = reinterpret_cast<uintptr_t>(base) + uintptr_t(offset);
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 4 - Level);
}

template <int N>
struct Count {
    static constexpr int value = N;
};

// Turns a count from 1 to Most into a constant.
template <int Most, class Visit>
TT_INLINE void with_count(int64_t count, Visit visit) {
    if constexpr (Most > 1) {
        if (count < Most) return with_count<Most - 1>(count, visit);
    }
    visit(Count<Most>{});
}

}  // namespace
}  // namespace tt

// No intrinsics: runs on any CPU, with whatever vector instructions its baseline has.
#include "../generic/vectors.h"

namespace tt {
namespace {

constexpr int kLanes = 4, kRegisters = 16;
constexpr int kDirectTokens = 0, kDirectPasses = 1, kTileTokens = 2, kTilePanels = 1;
constexpr bool kFusedMultiplyAdd = false, kUnsignedInt8 = false, kNarrowSums = false;
constexpr bool kLooksUpBytes = false;

using Floats = Vector<float, kLanes>;
using Ints = Vector<int32_t, kLanes>;
using Unsigneds = Vector<uint32_t, kLanes>;

TT_INLINE Floats lesser(Floats a, Floats b) { return a < b ? a : b; }
TT_INLINE Floats greater(Floats a, Floats b) { return a > b ? a : b; }
TT_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

TT_INLINE Unsigneds load_uint16(const void* from) {
    return __builtin_convertvector(load<Vector<uint16_t, kLanes>>(from), Unsigneds);
}
TT_INLINE Ints load_int8(const void* from) {
    return __builtin_convertvector(load<Vector<int8_t, kLanes>>(from), Ints);
}
TT_INLINE void store_uint16(void* to, Unsigneds x) {
    store(to, __builtin_convertvector(x, Vector<uint16_t, kLanes>));
}
TT_INLINE void store_int8(void* to, Ints x) {
    store(to, __builtin_convertvector(x, Vector<int8_t, kLanes>));
}

// fp32 has 13 more bits of fraction than fp16, and its exponent's bias is greater by 112.
constexpr int32_t kBiasGap = 112 << 23;

[[gnu::noinline]] Floats load_fp16(const void* from) {
    Unsigneds half = load_uint16(from);
    Ints size = Ints(half & 0x7FFF);
    Ints normal = (size << 13) + kBiasGap;
    Ints subnormal = Ints(__builtin_convertvector(size, Floats) * 0x1p-24f);
    Ints wide = size < 0x400 ? subnormal : size < 0x7C00 ? normal : normal + kBiasGap;
    return Floats(Unsigneds(wide) | (half & 0x8000) << 16);
}

[[gnu::noinline]] void store_fp16(void* to, Floats x) {
    Ints size = Ints(x) & 0x7FFFFFFF;
    Ints normal = (size - kBiasGap + 0xFFF + (size >> 13 & 1)) >> 13;
    // Floats from 0.5 to 1 are 2^-24 apart, as fp16's subnormals are, so this sum rounds.
    Ints subnormal = Ints(Floats(size) + 0.5f) - 0x3F000000;
    Ints beyond = 0x7C00 | ((size > 0x7F800000) & 0x200);
    Ints half = Floats(size) < 0x1p-14f ? subnormal : Floats(size) < 65536.0f ? normal : beyond;
    store_uint16(to, Unsigneds(half) | (Unsigneds(x) >> 16 & 0x8000));
}

// Out of line, since its many copies would take most of the build's time.
[[gnu::noinline]] Ints look_up(const void* sixteen, Ints at) {
    uint8_t bytes[sizeof at];
    store(bytes, at);
    for (uint8_t& byte : bytes) byte = static_cast<const uint8_t*>(sixteen)[byte];
    return load<Ints>(bytes);
}

template <int Entries>
[[gnu::noinline]] Ints look_up_shorts(const uint16_t* table, Ints at) {
    return load_each(table, at);
}

struct ByteProducts : WideSums {
    using Shorts = Vector<int16_t, 2 * kLanes>;
    using UnsignedShorts = Vector<uint16_t, 2 * kLanes>;

    static TT_INLINE Shorts even(Ints bytes) { return Shorts(UnsignedShorts(bytes) << 8) >> 8; }
    static TT_INLINE Shorts odd(Ints bytes) { return Shorts(bytes) >> 8; }

    // Two products fit in 16 bits: 2 * 128 * 127 < 2^15.
    static TT_INLINE Ints add(Ints sums, Ints codes, Ints inputs) {
        Ints pairs = Ints(even(codes) * even(inputs) + odd(codes) * odd(inputs));
        return sums + (Ints(Unsigneds(pairs) << 16) >> 16) + (pairs >> 16);
    }
};

template <int Bits>
using DotProduct = ByteProducts;

}  // namespace
}  // namespace tt

#include "../generic/kernel_set.h"

namespace tt {
extern const KernelSet kScalar = kernel_set("scalar");
}

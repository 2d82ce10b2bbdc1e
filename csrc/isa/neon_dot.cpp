// Arm NEON with the dot product extension: Cortex-A76, Graviton 2, Apple M1 and later.
#include <arm_neon.h>

#include "../generic/vectors.h"

namespace tt {
namespace {

constexpr int kLanes = 4, kRegisters = 32;
constexpr int kDirectTokens = 4, kDirectPasses = 2, kTileTokens = 4, kTilePanels = 1;
constexpr bool kFusedMultiplyAdd = true, kUnsignedInt8 = false, kNarrowSums = false;
constexpr bool kLooksUpBytes = false;

using Floats = Vector<float, kLanes>;
using Ints = Vector<int32_t, kLanes>;
using Unsigneds = Vector<uint32_t, kLanes>;

TT_INLINE Floats lesser(Floats a, Floats b) { return vminq_f32(a, b); }
TT_INLINE Floats greater(Floats a, Floats b) { return vmaxq_f32(a, b); }
TT_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

TT_INLINE Floats load_fp16(const void* from) { return vcvt_f32_f16(load<float16x4_t>(from)); }
TT_INLINE Unsigneds load_uint16(const void* from) { return vmovl_u16(load<uint16x4_t>(from)); }
TT_INLINE Ints load_int8(const void* from) {
    return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(from)))));
}

TT_INLINE void store_fp16(void* to, Floats x) { store(to, vcvt_f16_f32(x)); }
TT_INLINE void store_uint16(void* to, Unsigneds x) { store(to, vmovn_u32(x)); }
TT_INLINE void store_int8(void* to, Ints x) {
    int16x4_t shorts = vmovn_s32(x);
    store(to, vget_lane_s32(vreinterpret_s32_s8(vmovn_s16(vcombine_s16(shorts, shorts))), 0));
}

TT_INLINE Ints look_up(const void* sixteen, Ints at) {
    return vreinterpretq_s32_u8(vqtbl1q_u8(load<uint8x16_t>(sixteen), vreinterpretq_u8_s32(at)));
}

template <int Entries>
TT_INLINE Ints look_up_shorts(const uint16_t* table, Ints at) {
    return load_each(table, at);
}

struct ByteProducts : WideSums {
    static TT_INLINE Ints add(Ints sums, Ints codes, Ints inputs) {
        return vdotq_s32(sums, vreinterpretq_s8_s32(codes), vreinterpretq_s8_s32(inputs));
    }
};

template <int Bits>
using DotProduct = ByteProducts;

}  // namespace
}  // namespace tt

#include "../generic/kernel_set.h"

namespace tt {
extern const KernelSet kNeonDot = kernel_set("neon_dot");
}

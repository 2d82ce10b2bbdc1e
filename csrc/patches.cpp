// Copies between an image and the rows of a matrix, each of which is one window over all channels.
// A convolution is a product of those rows. torch_tiers/kernels/patches.py is the other side.
#include <cstring>
#include <vector>

#include "checks.h"
#include "threads.h"

// Space has three dimensions, of which an image leaves the first at 1. Strides count elements.
struct tt_patches_call {
    uint8_t* image;
    int64_t element_bytes, samples, sample_stride, channels, channel_stride;
    struct Axis {
        int64_t size, stride, window, step, padding, dilation, positions;
    } axes[3];
    uint8_t* rows;
    int64_t row_stride;
    int64_t first, count;  // Of the windows, which go by sample and then by position.
    int64_t fills_image;   // Otherwise it fills the rows.
};

namespace {

// So many neighbouring windows go together, so that both sides use whole cache lines.
constexpr int64_t kGroup = 16;
constexpr int64_t kStepElements = 1 << 14;

// Where each element of a group's windows lies in the first channel. Padding has a mask of 0.
template <class Element>
struct Places {
    int64_t offsets[kGroup];
    Element masks[kGroup];
};

int64_t window_size(const tt_patches_call& call) {
    return tt::product(tt::product(call.axes[0].window, call.axes[1].window), call.axes[2].window);
}

template <class Element>
void locate(const tt_patches_call& call, int64_t number, int64_t lane, Places<Element>* places) {
    int64_t starts[3];
    for (int i = 2; i >= 0; number /= call.axes[i--].positions) {
        starts[i] = number % call.axes[i].positions * call.axes[i].step - call.axes[i].padding;
    }
    const auto& [depth, height, width] = call.axes;
    for (int64_t a = 0, z = starts[0]; a < depth.window; ++a, z += depth.dilation) {
        for (int64_t b = 0, y = starts[1]; b < height.window; ++b, y += height.dilation) {
            for (int64_t c = 0, x = starts[2]; c < width.window; ++c, x += width.dilation, ++places) {
                const bool is_inside = z >= 0 && z < depth.size && y >= 0 && y < height.size && x >= 0 && x < width.size;
                const int64_t offset = z * depth.stride + y * height.stride + x * width.stride;
                places->offsets[lane] = is_inside ? number * call.sample_stride + offset : 0;
                places->masks[lane] = is_inside ? Element(~0u) : 0;
            }
        }
    }
}

template <class Element>
void copy_windows(const tt_patches_call& call, int64_t begin, int64_t end) {
    std::vector<Places<Element>> window(size_t(window_size(call)));
    const int64_t row_stride = call.row_stride;
    for (; begin < end; begin += kGroup) {
        const int64_t lanes = tt::least(kGroup, end - begin);
        for (int64_t lane = 0; lane < lanes; ++lane) locate(call, call.first + begin + lane, lane, window.data());
        Element* __restrict column = reinterpret_cast<Element*>(call.rows) + begin * row_stride;
        for (int64_t channel = 0; channel < call.channels; ++channel) {
            Element* __restrict plane = reinterpret_cast<Element*>(call.image) + channel * call.channel_stride;
            for (const auto& [offsets, masks] : window) {
                if (call.fills_image) {
                    for (int64_t i = 0; i < lanes; ++i) plane[offsets[i]] = column[i * row_stride];
                } else {
                    for (int64_t i = 0; i < lanes; ++i) column[i * row_stride] = plane[offsets[i]] & masks[i];
                }
                ++column;
            }
        }
    }
}

bool is_valid(const tt_patches_call& call) {
    int64_t windows = call.samples;
    for (const auto& axis : call.axes) {
        if (axis.size < 1 || axis.window < 1 || axis.step < 1 || axis.dilation < 1 || axis.padding < 0) return false;
        if (call.fills_image && (axis.window > 1 || axis.padding || axis.step > 1 || axis.positions > axis.size)) return false;
        windows = tt::product(windows, axis.positions);
    }
    const int64_t cols = tt::product(call.channels, window_size(call));
    return call.image && call.rows && (call.element_bytes == 2 || call.element_bytes == 4) && cols > 0 &&
           call.row_stride >= cols && call.first >= 0 && call.count >= 0 && call.count <= windows - call.first;
}

}  // namespace

extern "C" TT_EXPORT int32_t tt_copy_patches(const tt_patches_call* call) {
    if (!is_valid(*call)) return TT_BAD_CALL;
    const int64_t step = tt::divide_up(kStepElements / kGroup, call->channels * window_size(*call)) * kGroup;
    tt::share(call->count, step, [&](int64_t begin, int64_t end) {
        (call->element_bytes == 4 ? copy_windows<uint32_t> : copy_windows<uint16_t>)(*call, begin, end);
    });
    return TT_OK;
}

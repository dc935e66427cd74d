// A matrix in UB, and DMA between it and strided global memory.
#pragma once

#include "base.h"

namespace npo {

// Each row starts on a DataBlock. What lies between `cols` and `pitch` is never computed on.
template <typename T>
struct Rows {
    LocalTensor<T> data;
    uint32_t rows;
    uint32_t cols;
    uint32_t pitch;  // in elements; 0 repeats one row

    __aicore__ inline Rows Slice(uint32_t first, uint32_t count) const {
        return {data[first * pitch], count, cols, pitch};
    }

    __aicore__ inline Rows Columns(uint32_t first, uint32_t count) const { return {data[first], rows, count, pitch}; }

    __aicore__ inline Rows Repeated(uint32_t row, uint32_t count) const { return {data[row * pitch], count, cols, 0}; }

    // The same shape in another buffer.
    template <typename U>
    __aicore__ inline Rows<U> In(const LocalTensor<U>& other) const {
        return {other, rows, cols, pitch};
    }

    template <typename U>
    __aicore__ inline Rows<U> Bits() const {
        static_assert(sizeof(U) == sizeof(T));
        return {data.template ReinterpretCast<U>(), rows, cols, pitch};
    }

    __aicore__ inline bool Dense() const { return rows == 1 || cols == pitch; }
};

template <typename T>
__aicore__ inline Rows<T> Vector(const LocalTensor<T>& data, uint32_t count) {
    return {data, 1, count, count};
}

// The pitch that suits a row in each of the types that it is cast to.
template <typename T>
__aicore__ inline uint32_t PitchOf(uint32_t cols) {
    return PadTo(cols, sizeof(T) == 1 ? 32 : 16);
}

enum class Way { kIn, kOut };

template <Way way, typename T>
__aicore__ inline void MoveRows(const Rows<T>& local, const GlobalTensor<T>& global, int64_t offset, int64_t stride) {
    constexpr uint32_t kMaxBursts = 4095;
    constexpr int64_t kMaxGap = 0xFFFFFFFF;
    const bool oneBurst = local.rows == 1 || (stride == local.cols && local.pitch == local.cols);
    const uint32_t bursts = oneBurst ? 1 : local.rows;
    const uint32_t bytes = (oneBurst ? local.rows : 1) * local.cols * sizeof(T);
    const int64_t gap = (stride - local.cols) * static_cast<int64_t>(sizeof(T));
    const uint32_t most = !oneBurst && gap >= 0 && gap <= kMaxGap ? kMaxBursts : 1;  // a gap is 32 bits, unsigned
    const uint32_t globalGap = most == 1 ? 0 : gap;
    const uint32_t localGap = most == 1 ? 0 : (local.pitch - local.cols) * sizeof(T) / kDataBlockBytes;

    AscendC::DataCopyExtParams params;
    params.blockLen = bytes;
    params.srcStride = way == Way::kIn ? globalGap : localGap;
    params.dstStride = way == Way::kIn ? localGap : globalGap;
    for (uint32_t row = 0; row < bursts; row += most) {
        params.blockCount = Least(most, bursts - row);
        if constexpr (way == Way::kIn) {
            AscendC::DataCopyPad(local.data[row * local.pitch], global[offset + row * stride], params,
                                 AscendC::DataCopyPadExtParams<T>());
        } else {
            AscendC::DataCopyPad(global[offset + row * stride], local.data[row * local.pitch], params);
        }
    }
}

// Where some heads of consecutive tokens are in global memory, in elements.
struct Place {
    int64_t offset;
    int64_t tokenStride;
    int64_t headStride;
};

// In a [T, H, D] tensor.
__aicore__ inline Place PlaceOf(const NpoTensor& x, int64_t token, int64_t head, int64_t col = 0) {
    return {token * x.stride[0] + head * x.stride[1] + col, x.stride[0], x.stride[1]};
}

// In one page of an [N, P, Hk, D] cache.
__aicore__ inline Place PlaceInPage(const NpoTensor& x, int64_t block, int64_t row, int64_t head, int64_t col = 0) {
    return {block * x.stride[0] + row * x.stride[1] + head * x.stride[2] + col, x.stride[1], x.stride[2]};
}

// `local` has `heads` rows for each token. Takes as few instructions as the strides allow.
template <Way way, typename T>
__aicore__ inline void MoveTokens(const Rows<T>& local, uint32_t heads, const GlobalTensor<T>& global,
                                  const Place& place) {
    const uint32_t tokens = local.rows / heads;
    if (heads == 1) {
        MoveRows<way>(local, global, place.offset, place.tokenStride);
    } else if (tokens == 1 || place.tokenStride == heads * place.headStride) {
        MoveRows<way>(local, global, place.offset, place.headStride);
    } else if (place.headStride == local.cols && local.pitch == local.cols) {
        const uint32_t cols = heads * local.cols;
        MoveRows<way>(Rows<T>{local.data, tokens, cols, cols}, global, place.offset, place.tokenStride);
    } else if (tokens <= heads) {
        for (uint32_t t = 0; t < tokens; ++t) {
            MoveRows<way>(local.Slice(t * heads, heads), global, place.offset + t * place.tokenStride,
                          place.headStride);
        }
    } else {
        for (uint32_t h = 0; h < heads; ++h) {
            const Rows<T> head{local.data[h * local.pitch], tokens, local.cols, heads * local.pitch};
            MoveRows<way>(head, global, place.offset + h * place.headStride, place.tokenStride);
        }
    }
}

}  // namespace npo

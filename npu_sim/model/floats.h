// The 16-bit floating types, as bits. Narrowing rounds to the nearest, ties to even.
#pragma once

#include <cstdint>
#include <cstring>

namespace npu_sim {

template <typename To, typename From>
inline To BitCast(From from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    std::memcpy(&to, &from, sizeof(to));
    return to;
}

inline float FromBFloat16(uint16_t bits) {
    return BitCast<float>(uint32_t{bits} << 16);
}

inline uint16_t ToBFloat16(float x) {
    const uint32_t bits = BitCast<uint32_t>(x);
    return x != x ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

inline float FromHalf(uint16_t bits) {
    const uint32_t magnitude = (bits & 0x7FFFu) << 13;
    const uint32_t scaled = BitCast<uint32_t>(BitCast<float>(magnitude) * 0x1p112f);  // right for subnormals too
    const uint32_t special = (bits & 0x7C00) == 0x7C00 ? 0x7F800000 : 0;
    return BitCast<float>(scaled | special | (bits & 0x8000u) << 16);
}

inline uint16_t ToHalf(float x) {
    const uint32_t sign = BitCast<uint32_t>(x) >> 16 & 0x8000;
    const uint32_t magnitude = BitCast<uint32_t>(x) & 0x7FFFFFFF;
    if (magnitude >= BitCast<uint32_t>(65520.0f)) {
        return sign | (x != x ? 0x7E00 : 0x7C00);
    }
    if (magnitude < BitCast<uint32_t>(0x1p-14f)) {  // adding a half leaves multiples of 2^-24, rounded
        return sign | (BitCast<uint32_t>(BitCast<float>(magnitude) + 0.5f) & 0x7FF);
    }
    return sign | (magnitude - (112u << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
}

}  // namespace npu_sim

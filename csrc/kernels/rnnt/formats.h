// Reads and writes runs of numbers in any Format.
#pragma once

#include <algorithm>

#include "kernel.h"
#include "kernels/simd.h"

namespace batchrules::rnnt::formats {

namespace detail {

using Floats = simd::Vec<float>;
using Words = simd::UnsignedBits<Floats>;
using Shorts = simd::Vec<uint16_t, simd::kLanes<Floats>>;

inline constexpr uint32_t kInfinity = 0x7f800000;
inline constexpr uint32_t kRebias = (127 - 15) << 23;  // from a half's exponent to a float's

BATCHRULES_INLINE Floats widen(Words x, Format format) {
  if (format == Format::kBFloat16) return Floats(x << 16);
  const Words size = x & 0x7fff;
  const Floats subnormal = __builtin_convertvector(simd::Bits<Floats>(size), Floats) * 0x1p-24f;
  const Words normal = size >= 0x7c00 ? (size << 13) | kInfinity : (size << 13) + kRebias;
  return Floats((size < 0x400 ? Words(subnormal) : normal) | (x & 0x8000) << 16);
}

// Drops the low bits, rounding to the nearest and ties to even.
BATCHRULES_INLINE Words round_off(Words x, int bits) {
  return (x + ((1u << (bits - 1)) - 1) + (x >> bits & 1)) >> bits;
}

BATCHRULES_INLINE Words narrow(Floats value, Format format) {
  const Words x = Words(value), size = x & 0x7fffffff;
  if (format == Format::kBFloat16) return size > kInfinity ? 0x7fc0 : round_off(x, 16);
  // Floats just above 0.5 lie as far apart as subnormal halves, so this addition rounds to one.
  const Words subnormal = Words(Floats(size) + 0.5f) - std::bit_cast<uint32_t>(0.5f);
  const Words finite = Floats(size) < 0x1p-14f ? subnormal : round_off(size - kRebias, 13);
  const Words half = size > kInfinity ? 0x7e00 : Floats(size) >= 0x1p16f ? 0x7c00 : finite;
  return half | (x >> 16 & 0x8000);
}

// As simd::load and simd::store, which take part of a vector of 16-bit numbers lane by lane.
BATCHRULES_INLINE Words load_shorts(const uint16_t* from, int64_t count) {
#if defined(__AVX512BW__)
  if (count < 16)
    return __builtin_convertvector(Shorts(_mm256_maskz_loadu_epi16((1 << count) - 1, from)), Words);
#endif
  return simd::load<Words>(from, count);
}

BATCHRULES_INLINE void store_shorts(uint16_t* to, Words x, int64_t count) {
  const Shorts shorts = __builtin_convertvector(x, Shorts);
#if defined(__AVX512BW__)
  if (count < 16) return _mm256_mask_storeu_epi16(to, (1 << count) - 1, __m256i(shorts));
#endif
  simd::store(to, shorts, count);
}

}  // namespace detail

// Up to a vector of numbers that lie side by side, in a 16-bit format.
BATCHRULES_INLINE detail::Floats load(const void* data, Format format, int64_t start,
                                      int64_t count) {
  return detail::widen(detail::load_shorts(static_cast<const uint16_t*>(data) + start, count),
                       format);
}

BATCHRULES_INLINE void store(void* data, Format format, int64_t start, detail::Floats x,
                             int64_t count) {
  detail::store_shorts(static_cast<uint16_t*>(data) + start, detail::narrow(x, format), count);
}

// Copies data[start + i * stride] to out[i].
template <class T>
void read(const void* data, Format format, int64_t start, int64_t stride, int64_t count, T* out) {
  using namespace detail;
  if (format == Format::kNative) {
    for (int64_t i = 0; i < count; ++i) out[i] = static_cast<const T*>(data)[start + i * stride];
  } else if constexpr (std::is_same_v<T, float>) {
    const uint16_t* const from = static_cast<const uint16_t*>(data) + start;
    for (int64_t i = 0; stride == 1 && i < count; i += simd::kLanes<Words>) {
      simd::store(out + i, load(from, format, i, count - i), count - i);
    }
    for (int64_t i = 0; stride != 1 && i < count; i += simd::kLanes<Words>) {
      Words x{};
      for (int j = 0; j < simd::kLanes<Words> && i + j < count; ++j) x[j] = from[(i + j) * stride];
      simd::store(out + i, widen(x, format), count - i);
    }
  }
}

// Copies values[i] to data[start + i].
template <class T>
void write(const T* values, int64_t count, void* data, Format format, int64_t start) {
  using namespace detail;
  if (format == Format::kNative) {
    std::copy_n(values, count, static_cast<T*>(data) + start);
  } else if constexpr (std::is_same_v<T, float>) {
    for (int64_t i = 0; i < count; i += simd::kLanes<Words>) {
      store(data, format, start + i, simd::load<Floats>(values + i, count - i), count - i);
    }
  }
}

}  // namespace batchrules::rnnt::formats

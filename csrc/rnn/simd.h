// Vectors as wide as the compiler's target, and the activations on them.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <limits>
#include <numbers>
#include <type_traits>

#ifdef __AVX512F__
#include <immintrin.h>
#endif

namespace batchrules::rnn::simd {

#if defined(__AVX512F__)
constexpr int kBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kBytes = 16, kRegisters = 32;
#else
constexpr int kBytes = 16, kRegisters = 16;
#endif

template <class T>
struct VectorOf {
  typedef T type __attribute__((vector_size(kBytes)));
};

template <class T>
using Vector = typename VectorOf<T>::type;

template <class T>
constexpr int kLanes = kBytes / sizeof(T);

// One vector's worth of a row, or less at the row's end.
template <class T>
struct Piece {
  int64_t start, count;

  Vector<T> load(const T* row) const {
    Vector<T> v{};
#ifdef __AVX512F__
    v = Vector<T>(_mm512_maskz_loadu_epi32(words(), row + start));
#else
    if (count == kLanes<T>) {
      std::memcpy(&v, row + start, kBytes);
    } else {
      v = load_tail(row + start, count);
    }
#endif
    return v;
  }

  void store(T* row, Vector<T> v) const {
#ifdef __AVX512F__
    _mm512_mask_storeu_epi32(row + start, words(), __m512i(v));
#else
    if (count == kLanes<T>) {
      std::memcpy(row + start, &v, kBytes);
    } else {
      for (int i = 0; i < count; ++i) row[start + i] = v[i];
    }
#endif
  }

 private:
  uint16_t words() const { return (1u << (count * sizeof(T) / 4)) - 1; }

  static Vector<T> load_tail(const T* from, int64_t count) {
    Vector<T> v{};
    for (int i = 0; i < count; ++i) v[i] = from[i];
    return v;
  }
};

template <class T, class F>
void for_each_piece(int64_t size, F f) {
  for (int64_t start = 0; start < size; start += kLanes<T>) {
    f(Piece<T>{start, std::min<int64_t>(kLanes<T>, size - start)});
  }
}

template <class T>
struct Math {
  using V = Vector<T>;

  static V sigmoid(V x) {
    // At the upper end the scale is infinite, which makes the result exactly 0.
    const auto [scale, rest] = exp(clamp(-x, -kSaturated, (kBias + 1) * kLn2));
    return 1 / (scale * (1 + rest) + 1);
  }

  // Through exp(2x) - 1, which keeps its relative accuracy near 0.
  static V tanh(V x) {
    const auto [scale, rest] = exp(clamp(x + x, -kSaturated, kSaturated));
    const V minus_one = scale * rest + (scale - 1);
    return minus_one / (minus_one + 2);
  }

 private:
  static constexpr bool kSingle = sizeof(T) == 4;
  static constexpr int kMantissa = std::numeric_limits<T>::digits - 1;
  static constexpr int kBias = std::numeric_limits<T>::max_exponent - 1;
  static constexpr T kLn2 = std::numbers::ln2_v<T>, kSaturated = 40;
  static constexpr int kDegree = kSingle ? 7 : 13;
  static constexpr auto kTaylor = [] {
    std::array<T, kDegree + 1> terms{1};
    double factorial = 1;
    for (int k = 1; k <= kDegree; ++k) terms[k] = 1 / (factorial *= k);
    return terms;
  }();

  // NaN passes through.
  static V clamp(V x, T low, T high) {
    x = x < low ? V{} + low : x;
    return x > high ? V{} + high : x;
  }

  // exp(x) = scale * (1 + rest), where scale is a power of two.
  static std::array<V, 2> exp(V x) {
    using Bits = Vector<std::conditional_t<kSingle, uint32_t, uint64_t>>;
    // Adding this rounds to an integer, and leaves the scale's exponent field in the low bits.
    constexpr T kRound = T(3 * (int64_t{1} << (kMantissa - 1)) + kBias);
    constexpr T kLn2High = 0.693145751953125, kLn2Low = 1.42860682030941723212e-6;
    const V rounded = x * std::numbers::log2e_v<T> + kRound;
    const V n = rounded - kRound;
    const V r = x - n * kLn2High - n * kLn2Low;
    V sum = V{} + kTaylor[kDegree];
    for (int k = kDegree - 1; k > 0; --k) sum = sum * r + kTaylor[k];
    return {V(Bits(rounded) << kMantissa), sum * r};
  }
};

}  // namespace batchrules::rnn::simd

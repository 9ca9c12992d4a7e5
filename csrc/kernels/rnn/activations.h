// Sigmoid and tanh on vectors, to a few units in the last place.
#pragma once

#include <array>
#include <numbers>

#include "kernels/simd.h"

namespace batchrules::rnn {

template <class T>
struct Activations {
  using V = simd::Vec<T>;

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
  static constexpr int kMantissa = simd::kMantissaBits<V>;
  static constexpr int kBias = simd::kExponentBias<V>;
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
    return simd::min(simd::splat<V>(high), simd::max(simd::splat<V>(low), x));
  }

  // exp(x) = scale * (1 + rest), where scale is a power of two. simd::exp would round the 1 in.
  static std::array<V, 2> exp(V x) {
    // Adding this rounds to an integer, and leaves the scale's exponent field in the low bits.
    constexpr T kRound = T(3 * (int64_t{1} << (kMantissa - 1)) + kBias);
    constexpr T kLn2High = 0.693145751953125, kLn2Low = 1.42860682030941723212e-6;
    const V rounded = x * std::numbers::log2e_v<T> + kRound;
    const V n = rounded - kRound;
    const V r = x - n * kLn2High - n * kLn2Low;
    V sum = simd::splat<V>(kTaylor[kDegree]);
    for (int k = kDegree - 1; k > 0; --k) sum = sum * r + kTaylor[k];
    return {V(simd::UnsignedBits<V>(rounded) << kMantissa), sum * r};
  }
};

}  // namespace batchrules::rnn

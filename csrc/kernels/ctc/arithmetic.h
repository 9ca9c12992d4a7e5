// Two ways to hold the weight of a set of alignments, which is far outside the range of a float.
//
// Each gives `emit`, `times` and `merge`. Besides the sum of two weights, merge returns their
// share: the fraction of the sum that is the first's, or minus the second's if that is smaller.
// Holding the smaller one keeps its relative accuracy.
#pragma once

#include <algorithm>
#include <cmath>
#include <optional>

#include "kernels/simd.h"

namespace batchrules::ctc {

// A mantissa and a whole exponent for each lane, so the recursion takes no log. One scale for a
// whole frame would underflow on confident models. T is the input's type and R the arithmetic's.
template <class T, class R>
class Scaled {
 public:
  using V = simd::Vec<R>;
  using Weight = simd::Split<V>;

  // A mantissa changes by a factor between 0.7 and 4.3 in a frame, so it need not be kept in
  // [1, 2) all the time.
  static constexpr int kFramesPerNormalisation = 16;

  static Weight zero() { return {simd::splat<V>(1), simd::splat<V>(-1e30)}; }
  static Weight one() { return {simd::splat<V>(1), V{}}; }

  BATCHRULES_INLINE Weight emit(V score) {
    constexpr R limit = 2 * kExactRange;
    score = simd::max(simd::min(score, simd::splat<V>(limit)), simd::splat<V>(-limit));
    highest_ = simd::max(score, highest_);  // a NaN has become the limit
    return simd::split_exp<T>(score);
  }

  BATCHRULES_INLINE static Weight times(Weight a, Weight b) {
    return {a.mantissa * b.mantissa, a.exponent + b.exponent};
  }

  BATCHRULES_INLINE static Weight merge(Weight a, Weight b, V& share) {
    const V exponent = simd::max(a.exponent, b.exponent);
    const V x = simd::scale(a.mantissa, a.exponent - exponent);
    const V y = simd::scale(b.mantissa, b.exponent - exponent);
    const V fraction = simd::divide<T>(simd::min(x, y), x + y);
    share = x < y ? fraction : -fraction;
    return {x + y, exponent};
  }

  BATCHRULES_INLINE static Weight normalised(Weight a) {
    const Weight parts = simd::frexp(a.mantissa);
    return {parts.mantissa, a.exponent + parts.exponent};
  }

  // For when all lanes have read the scores of one utterance.
  void pool_lanes() {
    for (int i = 1; i < simd::kLanes<V>; ++i)
      highest_[0] = std::max(R(highest_[0]), R(highest_[i]));
    highest_ = simd::splat<V>(highest_[0]);
  }

  // Empty if a clamped score or a rounded exponent could have mattered. Otherwise every alignment
  // that met one is lighter than the total by a factor of about exp(kExactRange).
  std::optional<double> log(Weight total, int lane, int64_t frames) const {
    total = normalised(total);
    const double result =
        std::log(double(total.mantissa[lane])) + total.exponent[lane] * simd::kLn2;
    if (std::abs(result) + (highest_[lane] + 1.0) * frames < kExactRange) return result;
    return std::nullopt;
  }

 private:
  static constexpr R kExactRange = int64_t{1} << (simd::kMantissaBits<V> - 4);
  V highest_{};
};

// Logs, one at a time: slow, but right for any input. Huge scores are summed apart from the
// others, which they would swallow, so an alignment forced through a mask keeps its gradient.
struct Logarithmic {
  using V = simd::Vec<double, 1>;
  struct Weight {
    V huge, rest;
  };

  static constexpr int kFramesPerNormalisation = 16;
  static constexpr double kInfinity = std::numeric_limits<double>::infinity();

  static Weight zero() { return {V{-kInfinity}, V{}}; }
  static Weight one() { return {V{}, V{}}; }

  static Weight emit(V score) {
    if (score[0] == kInfinity) return {V{}, V{std::numeric_limits<double>::quiet_NaN()}};
    return std::abs(score[0]) > 0x1p40 ? Weight{score, V{}} : Weight{V{}, score};
  }

  static Weight times(Weight a, Weight b) { return {a.huge + b.huge, a.rest + b.rest}; }

  // Zero absorbs a NaN, so only one on an alignment reaches the loss. For the same reason no mass
  // arrives at a NaN if the loss is finite, and any finite share will do there.
  static Weight merge(Weight a, Weight b, V& share) {
    share = V{0.0};
    if (a.huge[0] == -kInfinity) return b;
    share = V{-0.0};
    if (b.huge[0] == -kInfinity) return a;
    const double gap = (a.huge[0] - b.huge[0]) + (a.rest[0] - b.rest[0]);
    if (std::isnan(gap)) return {V{}, V{gap}};
    const double ratio = std::exp(-std::abs(gap));
    share = V{(gap < 0 ? ratio : -ratio) / (1 + ratio)};
    const Weight& larger = gap < 0 ? b : a;
    return {larger.huge, larger.rest + std::log1p(ratio)};
  }

  static Weight normalised(Weight a) { return a; }
  static void pool_lanes() {}

  static std::optional<double> log(Weight total, int /*lane*/, int64_t /*frames*/) {
    return total.huge[0] == -kInfinity ? -kInfinity : total.huge[0] + total.rest[0];
  }
};

}  // namespace batchrules::ctc

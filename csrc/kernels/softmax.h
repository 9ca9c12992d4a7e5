// The two passes that a loss makes over rows of logits: one finds each row's log-sum-exp, and one
// writes its gradient. T is float or double. Run them under simd::FlushDenormals, which makes the
// probability of a logit of -inf exactly 0.
#pragma once

#include <algorithm>

#include "kernels/simd.h"

namespace batchrules::softmax {

// Calls f(c, count) for each vector of a row. Only the last call's count is not a constant.
template <class V, class F>
BATCHRULES_INLINE void for_each_vector(int64_t classes, F f) {
  int64_t c = 0;
  for (; c + simd::kLanes<V> <= classes; c += simd::kLanes<V>) f(c, simd::kLanes<V>);
  if (c < classes) f(c, classes - c);
}

namespace detail {

// As simd::load, with -inf in the lanes past `count`.
template <class V>
BATCHRULES_INLINE V load_logits(const simd::Lane<V>* from, int64_t count) {
  if (count >= simd::kLanes<V>) return simd::load<V>(from);
  const V lane = []<int... i>(std::integer_sequence<int, i...>) {
    return V{i...};
  }(std::make_integer_sequence<int, simd::kLanes<V>>());
  const V nothing = simd::splat<V>(-std::numeric_limits<simd::Lane<V>>::infinity());
  return lane < simd::Lane<V>(count) ? simd::load<V>(from, count) : nothing;
}

// The highest lane, in every lane.
template <class V, int distance = simd::kLanes<V> / 2>
BATCHRULES_INLINE V highest(V x) {
  x = simd::max(x, simd::window<distance>(x, x));
  if constexpr (distance > 1) return highest<V, distance / 2>(x);
  return x;
}

// Of a positive, finite x, or of NaN.
template <class V>
BATCHRULES_INLINE V log(V x) {
  using T = simd::Lane<V>;
  constexpr T sqrt2 = 1.4142135623730951;
  const V power = simd::frexp(x * sqrt2).exponent;
  const V mantissa = simd::scale(x, -power);  // between 1 / sqrt2 and sqrt2
  // log(mantissa) = 2 (z + z^3 / 3 + z^5 / 5 + ...)
  const V z = (mantissa - 1) / (mantissa + 1);
  V series{};
#pragma GCC unroll 11
  for (int n = sizeof(T) == 4 ? 9 : 21; n > 0; n -= 2) {
    series = simd::multiply_add(series, z * z, simd::splat<V>(T(2) / n));
  }
  return simd::multiply_add(power, simd::splat<V>(simd::kLn2), series * z);
}

template <class T>
BATCHRULES_INLINE simd::Vec<T> peak_of(const T* row, int64_t classes) {
  using V = simd::Vec<T>;
  constexpr int lanes = simd::kLanes<V>;
  V peak = load_logits<V>(row, classes);
  int64_t c = lanes;
  for (; c + 2 * lanes <= classes; c += 2 * lanes) {
    peak = simd::max(peak, simd::max(simd::load<V>(row + c), simd::load<V>(row + c + lanes)));
  }
  // The last vector overlaps the one before.
  for (; c < classes; c += lanes) {
    peak = simd::max(peak, simd::load<V>(row + std::min(c, classes - lanes)));
  }
  return highest(peak);
}

}  // namespace detail

// For `rows` rows that lie `stride` apart. A row's log-sum-exp is peak + log_sum, and the two stay
// apart because their sum would lose the digits of log_sum where logits are large. A log-softmax is
// (logit - peak) - log_sum. log_sum is NaN if the row holds NaN or +inf, or nothing but -inf.
template <class T>
void log_sum_exp(const T* logits, int64_t stride, int64_t rows, int64_t classes, T* peak,
                 T* log_sum) {
  using V = simd::Vec<T>;
  // A long row is summed in runs, so that its roundings do not add up.
  constexpr int64_t run = 64 * simd::kLanes<V>;
  // While one row is summed, memory this far ahead is fetched for the search for a later peak.
  constexpr size_t kBytesAhead = 2048;
  const uintptr_t ahead = (kBytesAhead / (classes * sizeof(T)) + 1) * stride * sizeof(T);
  for (int64_t r = 0; r < rows; ++r) {
    const T* const row = logits + r * stride;
    const V top = detail::peak_of(row, classes);
    V total{};
    for (int64_t first = 0; first < classes; first += run) {
      V part{};
      for_each_vector<V>(std::min(run, classes - first),
                         [&](int64_t c, int64_t count) __attribute__((always_inline)) {
                           const T* const at = row + first + c;
                           __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(at) + ahead));
                           part += simd::exp(detail::load_logits<V>(at, count) - top);
                         });
      total += part;
    }
    peak[r] = top[0];
    log_sum[r] = simd::sum(total);
  }
  for (int64_t r = 0; r < rows; r += simd::kLanes<V>) {
    simd::store(log_sum + r, detail::log(simd::load<V>(log_sum + r, rows - r)), rows - r);
  }
}

// Writes weight * softmax(row), the gradient of weight times the row's log-sum-exp. The caller then
// subtracts each emitted class's part. A weight of 0 gives zeros, whatever the row holds.
template <class T>
BATCHRULES_INLINE void gradient(const T* row, int64_t classes, T peak, T log_sum, T weight,
                                T* out) {
  using V = simd::Vec<T>;
  if (weight == 0) return void(std::fill_n(out, classes, 0));
  for_each_vector<V>(classes, [&](int64_t c, int64_t count) __attribute__((always_inline)) {
    const V log_prob = (detail::load_logits<V>(row + c, count) - peak) - log_sum;
    simd::store(out + c, simd::exp(log_prob) * weight, count);
  });
}

// The sum of weights times values. A value with no weight may be anything, even NaN.
template <class T>
double weighted_sum(const T* weights, const T* values, int64_t size) {
  using V = simd::Vec<T>;
  V total{};
  for_each_vector<V>(size, [&](int64_t c, int64_t count) __attribute__((always_inline)) {
    const V weight = simd::load<V>(weights + c, count);
    total += weight == 0 ? V{} : weight * simd::load<V>(values + c, count);
  });
  return simd::sum(total);
}

}  // namespace batchrules::softmax

// The two passes that a loss makes over rows of logits: one finds each row's log-sum-exp, and one
// writes its gradient. T is float or double. Run them under simd::FlushDenormals, which makes the
// probability of a logit of -inf exactly 0.
#pragma once

#include <algorithm>
#include <functional>

#include "kernels/simd.h"

namespace batchrules::softmax {

// Calls f(c, count) for each vector of a row. Only the last call's count is not a constant.
template <class V, class F>
BATCHRULES_INLINE void for_each_vector(int64_t classes, F f) {
  int64_t c = 0;
  for (; c + simd::kLanes<V> <= classes; c += simd::kLanes<V>) f(c, simd::kLanes<V>);
  if (c < classes) f(c, classes - c);
}

// The number of classes in a row, which is known to take this many vectors unless that is 0. Loops
// over a short row would cost more than its arithmetic.
template <class V, int vectors>
struct Width {
  static constexpr bool kShort = vectors > 0;
  int64_t classes;

  // As for_each_vector.
  template <class F>
  BATCHRULES_INLINE void for_each(F f) const {
    if constexpr (!kShort) return for_each_vector<V>(classes, f);
    constexpr int64_t last = (vectors - 1) * simd::kLanes<V>;
    for (int64_t c = 0; c < last; c += simd::kLanes<V>) f(c, simd::kLanes<V>);
    f(last, classes - last);
  }
};

// Calls f with a Width.
template <class T, class F>
BATCHRULES_INLINE void with_width(int64_t classes, F f) {
  using V = simd::Vec<T>;
  if (classes <= simd::kLanes<V>) return f(Width<V, 1>{classes});
  if constexpr (std::is_same_v<T, float>) {
    if (classes <= 2 * simd::kLanes<V>) return f(Width<V, 2>{classes});
  }
  f(Width<V, 0>{classes});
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

// x must be positive and finite, or NaN.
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

// A vector whose highest lane is the row's peak.
template <class T, class V, int vectors>
BATCHRULES_INLINE V peaks_of(const T* row, Width<V, vectors> width) {
  constexpr int lanes = simd::kLanes<V>;
  const int64_t classes = width.classes;
  if constexpr (vectors == 2)
    return simd::max(simd::load<V>(row), simd::load<V>(row + classes - lanes));
  V peak = load_logits<V>(row, classes);
  if constexpr (vectors == 1) return peak;
  int64_t c = lanes;
  for (; c + 2 * lanes <= classes; c += 2 * lanes) {
    peak = simd::max(peak, simd::max(simd::load<V>(row + c), simd::load<V>(row + c + lanes)));
  }
  // The last vector overlaps the one before.
  for (; c < classes; c += lanes) {
    peak = simd::max(peak, simd::load<V>(row + std::min(c, classes - lanes)));
  }
  return peak;
}

}  // namespace detail

// Lanes start, start + 2, ... of a followed by b.
template <int start, class V>
BATCHRULES_INLINE V every_other(V a, V b) {
  return [&]<int... i>(std::integer_sequence<int, i...>) {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, (start + 2 * i)...);
#else
    return __builtin_shuffle(a, b, simd::Bits<V>{(start + 2 * i)...});
#endif
  }(std::make_integer_sequence<int, simd::kLanes<V>>());
}

namespace detail {

template <int count, class V, class Combine>
BATCHRULES_INLINE V fold(const V* parts, Combine combine) {
  if constexpr (count == 1) {
    return *parts;
  } else {
    const V a = fold<count / 2>(parts, combine), b = fold<count / 2>(parts + count / 2, combine);
    return combine(every_other<0>(a, b), every_other<1>(a, b));
  }
}

}  // namespace detail

// Lane r of the result combines the lanes of vector_of(r), for r < count. For short rows that is
// several times quicker than reducing each vector alone.
template <class V, class F, class Combine>
BATCHRULES_INLINE V reduce_each(int64_t count, F vector_of, Combine combine) {
  V parts[simd::kLanes<V>];
  for (int64_t r = 0; r < count; ++r) parts[r] = vector_of(r);
  for (int64_t r = count; r < simd::kLanes<V>; ++r) parts[r] = parts[0];
  return detail::fold<simd::kLanes<V>>(parts, combine);
}

// For `rows` rows that lie `stride` apart, finds each one's peak and its sum of exp(logit - peak).
// The sum is NaN if the row holds NaN or +inf, or nothing but -inf. keep(row, class, vector) sees
// each vector of the terms.
template <class T, class V, int vectors, class Keep>
BATCHRULES_INLINE void sum_exp(const T* logits, int64_t stride, int64_t rows,
                               Width<V, vectors> width, T* peak, T* sum, Keep keep) {
  // A long row is summed in runs, so that its roundings do not add up.
  constexpr int64_t run = 64 * simd::kLanes<V>;
  for (int64_t top = 0; top < rows; top += simd::kLanes<V>) {
    const int64_t together = std::min<int64_t>(rows - top, simd::kLanes<V>);
    const auto peaks = [&](int64_t r) __attribute__((always_inline)) {
      return detail::peaks_of(logits + (top + r) * stride, width);
    };
    // While these rows are summed, the next are fetched for the search for their peaks.
    const uintptr_t ahead = together * stride * sizeof(T);
    const auto sums = [&](int64_t r) __attribute__((always_inline)) {
      const T* const row = logits + (top + r) * stride;
      const T shift = peak[top + r];
      V total{}, part{};
      width.for_each([&](int64_t c, int64_t count) __attribute__((always_inline)) {
        __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(row + c) + ahead));
        const V term = simd::exp(detail::load_logits<V>(row + c, count) - shift);
        keep(top + r, c, term);
        if (!width.kShort && c % run == 0) [[unlikely]] {
          total += std::exchange(part, V{});
        }
        part += term;
      });
      return width.kShort ? part : total + part;
    };
    const auto higher = [](V a, V b) { return simd::max(a, b); };
    simd::store(peak + top, reduce_each<V>(together, peaks, higher), together);
    simd::store(sum + top, reduce_each<V>(together, sums, std::plus()), together);
  }
}

// Replaces sums from sum_exp by their logs.
template <class T>
BATCHRULES_INLINE void take_logs(T* sums, int64_t rows) {
  using V = simd::Vec<T>;
  for (int64_t r = 0; r < rows; r += simd::kLanes<V>) {
    simd::store(sums + r, detail::log(simd::load<V>(sums + r, rows - r)), rows - r);
  }
}

// A row's log-sum-exp is peak + log_sum, and the two stay apart because their sum would lose the
// digits of log_sum where logits are large. A log-softmax is (logit - peak) - log_sum.
template <class T>
void log_sum_exp(const T* logits, int64_t stride, int64_t rows, int64_t classes, T* peak,
                 T* log_sum) {
  using V = simd::Vec<T>;
  with_width<T>(classes, [&](auto width) {
    sum_exp(logits, stride, rows, width, peak, log_sum, [](int64_t, int64_t, V) {});
  });
  take_logs(log_sum, rows);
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

}  // namespace batchrules::softmax

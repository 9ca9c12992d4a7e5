#include "kernel.h"

#include "arithmetic.h"
#include "recursion.h"
#include "simd.h"

namespace batchrules::ctc {
namespace {

// A float drops any term under 3e-8 of its sum. On a confident model that can happen in every
// frame, always in one direction, so longer utterances are summed in doubles.
constexpr int64_t kMostFramesInFloat = 1024;

bool alignable(const Utterance& u) {
  int64_t needed = u.length;
  for (int64_t i = 1; i < u.length; ++i) needed += u.labels[i] == u.labels[i - 1];
  return needed <= u.frames;
}

// The log-likelihood, from the quickest arithmetic that is exact on these scores.
template <bool dual, class T>
double recur(const Utterance& u, Rows<const T> log_probs, Direction<T> direction, Rows<T> out,
             Workspace& workspace) {
  if (!alignable(u)) return -Logarithmic::kInfinity;
  if (u.frames == 0) return 0;
  std::optional<double> result;
  if constexpr (std::is_same_v<T, float>) {
    if (u.frames <= kMostFramesInFloat) {
      result = Recursion<T, Scaled<T, float>, dual>(u, log_probs, direction, workspace).run(out);
    }
  }
  if (!result) {
    result = Recursion<T, Scaled<T, double>, dual>(u, log_probs, direction, workspace).run(out);
  }
  if (!result) {
    result = Recursion<T, Logarithmic, dual>(u, log_probs, direction, workspace).run(out);
  }
  return *result;
}

// The mean of one frame's values by class, weighted by its occupancy.
template <class T>
T expectation(const Utterance& u, const T* occupancy, const T* values) {
  using V = simd::Vec<T>;
  if (u.slot_per_class()) {
    V total{};
    for (int64_t c = 0; c < u.classes; c += simd::kLanes<V>) {
      const V weight = simd::load<V>(occupancy + c, u.classes - c);
      total += weight == 0 ? V{} : weight * simd::load<V>(values + c, u.classes - c);
    }
    return simd::sum(total);
  }
  const auto term = [&](int64_t slot, int64_t c) {
    return occupancy[slot] == 0 ? 0 : occupancy[slot] * values[c];
  };
  T total = term(u.slots - 1, u.blank);
  for (int64_t i = 0; i < u.length; ++i) total += term(i, u.labels[i]);
  return total;
}

// Calls f(c, count) for each vector of a row. Only the last call's count is not a constant.
template <class V, class F>
BATCHRULES_INLINE void for_each_vector(int64_t classes, F f) {
  int64_t c = 0;
  for (; c + simd::kLanes<V> <= classes; c += simd::kLanes<V>) f(c, simd::kLanes<V>);
  if (c < classes) f(c, classes - c);
}

}  // namespace

template <class T>
double Kernels<T>::align(const Utterance& u, Rows<const T> log_probs, Rows<T> occupancy,
                         Workspace& workspace) {
  [[maybe_unused]] const simd::FlushDenormals flush;
  return 0.0 - recur<false>(u, log_probs, {}, occupancy, workspace);
}

template <class T>
void Kernels<T>::differentiate(const Utterance& u, Rows<const T> log_probs, Rows<const T> occupancy,
                               Rows<const T> direction, Rows<T> tangent, Workspace& workspace) {
  [[maybe_unused]] const simd::FlushDenormals flush;
  // Adding a constant to a frame's scores leaves the occupancy as it is. Taking out the mean keeps
  // the slopes, which are sums over all earlier frames, from growing until they lose their digits.
  std::vector<T> centre(u.frames);
  for (int64_t t = 0; t < u.frames; ++t) centre[t] = expectation(u, occupancy[t], direction[t]);
  recur<true>(u, log_probs, {direction, centre.data()}, tangent, workspace);
}

template <class T>
void Kernels<T>::spread(const Utterance& utterance, Rows<const T> log_probs, Rows<const T> factor,
                        Rows<const T> occupancy, T weight, Rows<T> out, bool add) {
  using V = simd::Vec<T>;
  [[maybe_unused]] const simd::FlushDenormals flush;
  const Utterance u = utterance;  // a copy that the stores below cannot alias
  for (int64_t t = 0; t < u.frames; ++t) {
    T* const row = out[t];
    for_each_vector<V>(u.classes, [&](int64_t c, int64_t count) __attribute__((always_inline)) {
      V x = log_probs.data ? simd::exp(simd::load<V>(log_probs[t] + c, count)) : V{};
      if (factor.data) x *= simd::load<V>(factor[t] + c, count);
      if (u.slot_per_class()) x -= simd::load<V>(occupancy[t] + c, count);
      simd::store(row + c, add ? simd::load<V>(row + c, count) + x * weight : x * weight, count);
    });
    if (u.slot_per_class()) continue;
    for (int64_t i = 0; i < u.length; ++i) row[u.labels[i]] -= weight * occupancy[t][i];
    row[u.blank] -= weight * occupancy[t][u.slots - 1];
  }
}

template <class T>
double Kernels<T>::contract(const Utterance& u, Rows<const T> log_probs, Rows<const T> occupancy,
                            Rows<const T> direction) {
  using V = simd::Vec<T>;
  [[maybe_unused]] const simd::FlushDenormals flush;
  double total = 0;
  for (int64_t t = 0; t < u.frames; ++t) {
    total -= expectation(u, occupancy[t], direction[t]);
    if (!log_probs.data) continue;
    V row{};
    for_each_vector<V>(u.classes, [&](int64_t c, int64_t count) __attribute__((always_inline)) {
      const V p = simd::exp(simd::load<V>(log_probs[t] + c, count));
      row += p == 0 ? V{} : p * simd::load<V>(direction[t] + c, count);
    });
    total += simd::sum(row);
  }
  return total;
}

template struct Kernels<float>;
template struct Kernels<double>;

}  // namespace batchrules::ctc

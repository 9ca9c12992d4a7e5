#include "kernel.h"

#include "across.h"
#include "along.h"
#include "arithmetic.h"
#include "simd.h"

namespace batchrules::ctc {
namespace {

// Longer utterances go straight to doubles, shorter ones only if their floats drift (see step.h).
constexpr int64_t kMostFramesInFloat = 1024;

bool alignable(const Utterance& u) {
  int64_t needed = u.length;
  for (int64_t i = 1; i < u.length; ++i) needed += u.labels[i] == u.labels[i - 1];
  return needed <= u.frames;
}

template <class T>
bool fits_in(const Utterance& u) {
  return std::is_same_v<T, double> || u.frames <= kMostFramesInFloat;
}

// Takes back what a run that gave no result has added to the output.
template <class T>
void discard(const Job<T>& job) {
  for (int64_t t = 0; job.out.data && t < job.utterance->frames; ++t) {
    std::fill_n(job.out[t], job.utterance->slots, 0);
  }
}

// The log-likelihood, from the quickest arithmetic that is exact on these scores.
template <bool dual, class T>
double run_alone(const Job<T>& job, Workspace& workspace, bool try_floats) {
  const Utterance& u = *job.utterance;
  if (!alignable(u)) return -Logarithmic::kInfinity;
  if (u.frames == 0) return 0;
  std::optional<double> result;
  if constexpr (std::is_same_v<T, float>) {
    if (try_floats && fits_in<T>(u)) {
      result = AlongTarget<T, Scaled<T, float>, dual>(job, workspace).run();
      if (!result) discard(job);
    }
  }
  if (!result) result = AlongTarget<T, Scaled<T, double>, dual>(job, workspace).run();
  if (!result) result = AlongTarget<T, Logarithmic, dual>(job, workspace).run();
  return *result;
}

template <bool dual, class T>
void run(std::span<Job<T>> jobs, Workspace& workspace) {
  using Across = AcrossUtterances<T, Scaled<T, T>, dual>;
  typename Across::Results results;
  const bool together = jobs.size() > 1 && Across::reachable(jobs);
  if (together) results = Across(jobs, workspace).run();
  for (size_t i = 0; i < jobs.size(); ++i) {
    if (together && !results[i]) discard(jobs[i]);
    if (!results[i]) results[i] = run_alone<dual>(jobs[i], workspace, /*try_floats=*/!together);
    jobs[i].loss = 0.0 - *results[i];
  }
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
size_t Kernels<T>::group_size(std::span<const Utterance* const> list) {
  constexpr size_t lanes = simd::kLanes<simd::Vec<T>>;
  constexpr int64_t most_steps = 1 << 14;                  // their shares must fit in the cache
  if (2 * list[0]->length > 3 * int64_t{lanes}) return 1;  // it fills vectors well by itself
  // Both costs count steps on a vector. Alone, each frame and each utterance add a few.
  int64_t frames = 0, alone = 0;
  size_t count = 0;
  for (; count < std::min(lanes, list.size()) && fits_in<T>(*list[count]); ++count) {
    frames = std::max(frames, list[count]->frames);
    alone += list[count]->frames * (list[count]->length / lanes + 2) + 8;
  }
  const int64_t together = frames * (list[0]->length + 2);
  return frames > 0 && together < std::min(alone, most_steps) ? count : 1;
}

template <class T>
void Kernels<T>::align(std::span<Job<T>> jobs, Workspace& workspace) {
  [[maybe_unused]] const simd::FlushDenormals flush;
  jobs[0].direction.data ? run<true>(jobs, workspace) : run<false>(jobs, workspace);
}

template <class T>
T Kernels<T>::expectation(const Utterance& u, const T* occupancy, const T* values) {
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

template <class T>
void Kernels<T>::spread(const Utterance& utterance, Rows<const T> log_probs, Rows<const T> factor,
                        Rows<const T> occupancy, T weight, Rows<T> out, bool add) {
  using V = simd::Vec<T>;
  [[maybe_unused]] const simd::FlushDenormals flush;
  const Utterance u = utterance;  // a copy that the stores below cannot alias
  // Rows that follow one another are taken as one, as far as the cache will keep them.
  const auto adjacent = [&](auto rows) { return !rows.data || rows.stride == u.classes; };
  const bool dense = adjacent(out) && adjacent(log_probs) && adjacent(factor) &&
                     (!u.slot_per_class() || adjacent(occupancy));
  const int64_t block = dense ? std::max<int64_t>(2048 / u.classes, 1) : 1;

  for (int64_t t = 0; t < u.frames; t += block) {
    const int64_t end = std::min(t + block, u.frames);
    T* const row = out[t];
    for_each_vector<V>((end - t) * u.classes, [&](int64_t c,
                                                  int64_t count) __attribute__((always_inline)) {
      V x = log_probs.data ? simd::exp(simd::load<V>(log_probs[t] + c, count)) : V{};
      if (factor.data) x *= simd::load<V>(factor[t] + c, count);
      if (u.slot_per_class()) x -= simd::load<V>(occupancy[t] + c, count);
      simd::store(row + c, add ? simd::load<V>(row + c, count) + x * weight : x * weight, count);
    });
    if (u.slot_per_class()) continue;
    for (int64_t i = 0; i <= u.length; ++i) {
      const int64_t c = i < u.length ? u.labels[i] : u.blank, slot = i < u.length ? i : u.slots - 1;
      for (int64_t k = t; k < end; ++k) out[k][c] -= weight * occupancy[k][slot];
    }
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

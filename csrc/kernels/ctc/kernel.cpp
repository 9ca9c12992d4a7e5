#include "kernel.h"

#include "across.h"
#include "along.h"
#include "arithmetic.h"
#include "kernels/softmax.h"

namespace batchrules::ctc {
namespace {

// Longer utterances go straight to doubles, shorter ones only if their floats drift (see step.h).
constexpr int64_t kMostFramesInFloat = 1024;

// The costs that quicker_together compares, counted in steps on one vector. An utterance that runs
// alone pays the first for each frame and the second once. All of these are timed by
// `benchmarks/ctc.py odd`.
constexpr int64_t kExtraStepsPerFrame = 2, kExtraStepsPerUtterance = 8;
constexpr int64_t kMostStepsTogether = 1 << 15;  // so that their shares fit in the cache
constexpr double kMostLabelsPerLane = 1.5;       // longer targets fill the lanes well alone

// How many scores of adjacent frames write_gradient takes at once, so that they stay in the cache.
// Timed by `benchmarks/ctc.py speed`.
constexpr int64_t kScoresPerBlock = 2048;

bool alignable(const Utterance& u) {
  int64_t needed = u.length;
  for (int64_t i = 1; i < u.length; ++i) needed += u.labels[i] == u.labels[i - 1];
  return needed <= u.frames;
}

// Takes back what a run that gave no result has added to the output.
template <class T>
void discard(const Job<T>& job) {
  for (int64_t t = 0; job.out.data && t < job.utterance->frames; ++t) {
    std::fill_n(job.out[t], job.utterance->slots, 0);
  }
}

// Whether running these side by side, in vectors of this many lanes, beats running each alone.
bool quicker_together(std::span<const Utterance* const> list, int64_t lanes) {
  int64_t frames = 0, alone = 0;
  for (const Utterance* u : list) {
    frames = std::max(frames, u->frames);
    alone += u->frames * (u->length / lanes + kExtraStepsPerFrame) + kExtraStepsPerUtterance;
  }
  const int64_t length = list[0]->length, together = frames * (length + 2);
  return list.size() > 1 && frames > 0 && length <= kMostLabelsPerLane * lanes &&
         together < std::min(alone, kMostStepsTogether);
}

// Runs the `open` jobs in one arithmetic. Those on which it was not exact remain in `open`.
template <class Arithmetic, bool dual, class T>
void attempt(std::span<Job<T>*>& open, Workspace& workspace) {
  constexpr size_t lanes = simd::kLanes<typename Arithmetic::V>;
  size_t left = 0;
  for (size_t first = 0; first < open.size(); first += lanes) {
    const size_t count = std::min(lanes, open.size() - first);
    std::array<std::optional<double>, lanes> results;
    bool together = false;
    if constexpr (lanes > 1) {
      using Across = AcrossUtterances<T, Arithmetic, dual>;
      std::array<Job<T>, lanes> jobs;
      std::array<const Utterance*, lanes> list;
      for (size_t i = 0; i < count; ++i) list[i] = (jobs[i] = *open[first + i]).utterance;
      together =
          quicker_together({list.data(), count}, lanes) && Across::reachable({jobs.data(), count});
      if (together) results = Across({jobs.data(), count}, workspace).run();
    }
    for (size_t i = 0; i < count; ++i) {
      Job<T>& job = *open[first + i];
      if (!together) results[i] = AlongTarget<T, Arithmetic, dual>(job, workspace).run();
      if (results[i]) {
        job.loss = 0.0 - *results[i];
      } else {
        discard(job);
        open[left++] = &job;
      }
    }
  }
  open = open.first(left);
}

// Each loss comes from the quickest arithmetic that is exact on its scores.
template <bool dual, class T>
void run(std::span<Job<T>> jobs, Workspace& workspace) {
  std::array<Job<T>*, simd::kLanes<simd::Vec<T>>> pointers;
  size_t count = 0;
  int64_t frames = 0;
  for (Job<T>& job : jobs) {
    const bool possible = alignable(*job.utterance);
    job.loss = possible ? 0 : Logarithmic::kInfinity;
    if (possible && job.utterance->frames > 0) pointers[count++] = &job;
    frames = std::max(frames, job.utterance->frames);
  }
  std::span<Job<T>*> open(pointers.data(), count);
  if constexpr (std::is_same_v<T, float>) {
    if (frames <= kMostFramesInFloat) attempt<Scaled<T, float>, dual>(open, workspace);
  }
  attempt<Scaled<T, double>, dual>(open, workspace);
  attempt<Logarithmic, dual>(open, workspace);
}

using softmax::for_each_vector;

}  // namespace

template <class T>
size_t Kernels<T>::group_size(std::span<const Utterance* const> list) {
  constexpr size_t lanes = simd::kLanes<simd::Vec<T>>;
  list = list.first(std::min(lanes, list.size()));
  return quicker_together(list, lanes) ? list.size() : 1;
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
void Kernels<T>::write_gradient(const Utterance& utterance, Rows<const T> log_probs,
                                Rows<const T> factor, Rows<const T> occupancy, T weight,
                                Rows<T> out, bool add) {
  using V = simd::Vec<T>;
  [[maybe_unused]] const simd::FlushDenormals flush;
  const Utterance u = utterance;  // a copy that the stores below cannot alias
  // Rows that are adjacent in memory are processed in blocks, as one long row.
  const auto adjacent = [&](auto rows) { return !rows.data || rows.stride == u.classes; };
  const bool dense = adjacent(out) && adjacent(log_probs) && adjacent(factor) &&
                     (!u.slot_per_class() || adjacent(occupancy));
  const int64_t block = dense ? std::max<int64_t>(kScoresPerBlock / u.classes, 1) : 1;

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
double Kernels<T>::directional_derivative(const Utterance& u, Rows<const T> log_probs,
                                          Rows<const T> occupancy, Rows<const T> direction) {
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

// The recursion on one utterance, with consecutive target positions in the lanes of a vector.
#pragma once

#include <algorithm>
#include <cmath>
#include <optional>

#include "kernel.h"
#include "step.h"

namespace batchrules::ctc {

template <class T, class Arithmetic, bool dual>
class AlongTarget {
  using Step = ctc::Step<Arithmetic, dual>;
  using V = typename Step::V;
  using State = typename Step::State;
  using Plain = typename Step::Plain;
  using R = simd::Lane<V>;
  static constexpr int64_t W = simd::kLanes<V>;

  // Shares beyond this many bytes are recomputed from checkpoints, one segment of frames at a time.
  // Timed by `benchmarks/ctc.py long`.
  static constexpr int64_t kShareBytes = 3 << 20;

  // The positions from which [low, high] can be reached by frame `end`, and that are reachable.
  struct Band {
    int64_t low, high, end;

    int64_t first(int64_t t) const { return uint64_t(std::max<int64_t>(low - (end - t), 0)) / W; }
    int64_t last(int64_t t) const { return uint64_t(std::min(high, t)) / W; }
  };

 public:
  AlongTarget(const Job<T>& job, Workspace& workspace)
      : job_(job), u_(*job.utterance), workspace_(workspace), vectors_(u_.length / W + 1) {
    workspace_.reset();
    read_labels();
    read_blanks();
  }

  // The log-likelihood, or nothing if this arithmetic cannot give it.
  std::optional<double> run() {
    const int64_t end = u_.frames + 1;
    Band band{u_.length, u_.length, u_.frames};
    states_ = workspace_.take<Position<State>>(vectors_);
    std::fill_n(states_, vectors_, Position<State>{Step::zero(), Step::zero()});
    for (int k = 0; k < 2; ++k) states_[0].blank[k][0] = Step::one()[k][0];

    if (!job_.out.data) {
      advance<false>(0, end, band);
      return log_likelihood();
    }

    const int64_t fitting = kShareBytes / (vectors_ * sizeof(Position<Plain>));
    const int64_t span = std::min(end, std::max(fitting, int64_t(std::sqrt(2.0 * end))));
    const int64_t earlier = (end - 1) / span;  // segments before the last
    const auto start_of = [&](int64_t back) { return std::max<int64_t>(end - back * span, 0); };
    shares_ = workspace_.take<Position<Plain>>(span * vectors_);
    auto* checkpoints = workspace_.take<Position<State>>(earlier * vectors_);

    for (int64_t k = earlier; k > 0; --k) {
      std::copy_n(states_, vectors_, checkpoints + (k - 1) * vectors_);
      advance<false>(start_of(k + 1), start_of(k), band);
    }
    advance<true>(start_of(1), end, band);
    const std::optional<double> result = log_likelihood();
    if (!result || !std::isfinite(*result)) return result;

    masses_ = workspace_.take<Position<Plain>>(vectors_);
    std::fill_n(masses_, vectors_, Position<Plain>{});
    masses_[u_.length / W].blank[0][u_.length % W] = 1;
    retreat(start_of(1), end, band);
    for (int64_t k = 1; k <= earlier; ++k) {
      // By now the band is only as wide as the mass, so this costs less than the first pass.
      std::copy_n(checkpoints + (k - 1) * vectors_, vectors_, states_);
      advance<true>(start_of(k + 1), start_of(k), band);
      retreat(start_of(k + 1), start_of(k), band);
    }
    return drift_.excessive(0) ? std::nullopt : result;
  }

 private:
  void read_labels() {
    labels_ = workspace_.take<int32_t>(vectors_ * W);
    repeats_ = workspace_.take<typename Step::Mask>(vectors_);
    for (int64_t i = 0; i < vectors_ * W; ++i) {
      labels_[i] = i < u_.length ? u_.labels[i] : u_.blank;
      repeats_[i / W][i % W] = i > 0 && labels_[i] == labels_[i - 1] ? -1 : 0;
    }
  }

  // Every position shares the blank's emission, so a vector here holds consecutive frames.
  void read_blanks() {
    const int64_t count = u_.frames / W + 1;
    blanks_ = workspace_.take<State>(count);
    std::fill_n(blanks_, count, State{});
    for (uint64_t t = 0; t < uint64_t(u_.frames); ++t) {
      blanks_[t / W][0][t % W] = job_.log_probs[t][u_.blank];
      if constexpr (dual)
        blanks_[t / W][2][t % W] = R(job_.direction[t][u_.blank]) - job_.centre[t];
    }
    for (State* b = blanks_; b < blanks_ + count; ++b) {
      *b = Step::state(arithmetic_.emit((*b)[0]), Step::slope(*b));
    }
  }

  // Takes the states through frames [begin, end).
  template <bool record>
  void advance(int64_t begin, int64_t end, Band band) {
    if constexpr (simd::kHasLookup<V>) {
      // With few classes, find each one's emission once and pick from those, which is quicker.
      const int64_t needed = (u_.classes + W - 1) / W;
      if (needed <= std::min<int64_t>(vectors_, 2)) return sweep<record, 2>(begin, end, band);
      if (needed <= std::min<int64_t>(vectors_, 4)) return sweep<record, 4>(begin, end, band);
    }
    sweep<record, 0>(begin, end, band);
  }

  template <bool record, int table_size>
  void sweep(int64_t begin, int64_t end, const Band band) {
    // Locals, as the stores below could alias any member.
    Arithmetic arithmetic = arithmetic_;
    Position<State>* const states = states_;
    const int32_t* const labels = labels_;
    const typename Step::Mask* const repeats = repeats_;

    for (int64_t t = begin; t < end; ++t) {
      const int64_t frame = std::min(t, u_.frames - 1);  // the extra frame's labels go unused
      const T* const scores = job_.log_probs[frame];
      const T* const direction = dual ? job_.direction[frame] : nullptr;
      const R centre = dual ? job_.centre[frame] : 0;
      const auto emit = [&](auto read) __attribute__((always_inline)) {
        return Step::state(arithmetic.emit(read(scores)), dual ? read(direction) - centre : V{});
      };

      [[maybe_unused]] std::array<std::array<V, table_size>, 2 + dual> table;
#pragma GCC unroll 4
      for (int64_t j = 0; j < table_size; ++j) {
        const int64_t c = std::min(j * W, u_.classes);
        const State s = emit([&](const T* row) { return simd::load<V>(row + c, u_.classes - c); });
        for (size_t k = 0; k < s.size(); ++k) table[k][j] = s[k];
      }

      Position<State> emission;
      emission.blank = each<State>(
          [&](int k) { return simd::splat<V>(blanks_[uint64_t(t) / W][k][uint64_t(t) % W]); });
      Position<Plain>* const shares = record ? shares_ + (t - begin) * vectors_ : nullptr;
      const int64_t first = band.first(t), last = band.last(t);
      State below = first > 0 ? states[first - 1].label : Step::zero();
      for (int64_t v = first; v <= last; ++v) {
        if constexpr (table_size > 0) {
          emission.label =
              each<State>([&](int k) { return simd::lookup(table[k], labels + v * W); });
        } else {
          emission.label = emit([&](const T* row) { return simd::gather<V>(row, labels + v * W); });
        }
        const Position<State> old = states[v];
        const State previous =
            each<State>([&](int k) { return simd::window<W - 1>(below[k], old.label[k]); });
        below = old.label;
        Position<Plain> share;
        states[v] = Step::forward(old, previous, repeats[v], emission, share);
        if constexpr (record) shares[v] = share;
      }
      Step::normalise(t, states + first, states + last + 1);
    }
    arithmetic_ = arithmetic;
  }

  std::optional<double> log_likelihood() {
    arithmetic_.pool_lanes();
    return arithmetic_.log(Step::weight(states_[u_.length / W].blank), u_.length % W, u_.frames);
  }

  // Takes the masses from frame end - 1 back to frame begin - 1, collecting them on the way.
  void retreat(int64_t begin, int64_t end, Band& band) {
    Position<Plain>* const masses = masses_;
    const typename Step::Mask* const repeats = repeats_;
    const auto total = [](V lanes) { return simd::splat<V>(simd::sum(lanes)); };

    for (int64_t t = end - 1; t >= begin; --t) {
      const int64_t first = band.first(t), last = band.last(t);
      if (t < u_.frames) collect(first, last, job_.out[t]);

      const Position<Plain>* const shares = shares_ + (t - begin) * vectors_;
      if (Step::Drift::due(t, u_.frames) && t > begin) {
        drift_.observe(masses + first, shares + first, shares + first - vectors_,
                       band.last(t - 1) - first + 1, total);
      }
      Plain above{};  // what the vector above has handed to the labels before its own
      for (int64_t v = last; v >= first; --v) {
        Position<Plain> mass = masses[v];
        const Plain handed = Step::backward(mass, shares[v], repeats[v]);
        masses[v] = {mass.blank, each<Plain>([&](int k) {
                       return mass.label[k] + simd::window<1>(handed[k], above[k]);
                     })};
        above = handed;
      }
      if (first > 0) {
        masses[first - 1].label =
            each<Plain>([&](int k) { return simd::window<1>(V{}, above[k]); });
      }
      if (t % Step::kFramesPerRebalance == 0 && t > 0) {
        if (last - first > 1) band = trimmed(band, t - 1);
        Step::rebalance(masses + band.first(t - 1), masses + band.last(t - 1) + 1, total);
      }
    }
  }

  // The band of frame t without the vectors at either edge whose mass is too small for a T.
  Band trimmed(Band band, int64_t t) {
    const auto drop = [&](Position<Plain>& mass) {
      if (simd::sum(mass.blank[0] + mass.label[0]) >= std::numeric_limits<T>::min()) return false;
      mass = {};
      return true;
    };
    int64_t first = band.first(t), last = band.last(t);
    while (first < last && drop(masses_[first])) ++first;
    while (first < last && drop(masses_[last])) --last;
    return {std::max(band.low - (band.end - t), first * W), std::min(band.high, last * W + W - 1),
            t};
  }

  // Adds one frame's masses, or their slopes, to its row of slots.
  BATCHRULES_INLINE void collect(int64_t first, int64_t last, T* row) const {
    V blanks{};
    for (int64_t v = first; v <= last; ++v) {
      blanks += masses_[v].blank.back();
      const V& mass = masses_[v].label.back();
      if (u_.slot_per_class()) {
        const int32_t* const labels = labels_ + v * W;
        if (v < u_.length / W) {
          for (int64_t i = 0; i < W; ++i) row[labels[i]] += T(mass[i]);
        } else {
          for (int64_t i = 0; i < u_.length % W; ++i) row[labels[i]] += T(mass[i]);
        }
      } else {
        simd::store(row + v * W, mass, u_.length - v * W);
      }
    }
    if (u_.slot_per_class()) {
      row[u_.blank] += T(simd::sum(blanks));
    } else {
      row[u_.slots - 1] = T(simd::sum(blanks));
    }
  }

  Arithmetic arithmetic_;
  typename Step::Drift drift_;
  const Job<T> job_;
  const Utterance u_;
  Workspace& workspace_;
  const int64_t vectors_;  // that hold the S + 1 positions

  int32_t* labels_ = nullptr;               // (vectors * W), padded with blanks
  typename Step::Mask* repeats_ = nullptr;  // (vectors)
  State* blanks_ = nullptr;                 // (frames / W + 1)
  Position<State>* states_ = nullptr;       // (vectors)
  Position<Plain>* shares_ = nullptr;       // (frames of a segment, vectors)
  Position<Plain>* masses_ = nullptr;       // (vectors)
};

}  // namespace batchrules::ctc

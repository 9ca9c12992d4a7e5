// The CTC recursion.
//
// Position i of the target has two states, the blank before label i and label i itself, and a
// vector holds consecutive positions. Position S has only the last blank. One frame is two merges:
//
//   into_blank[i] = label[i - 1] + blank[i]
//   into_label[i] = label[i] + (label i repeats label i - 1 ? blank[i] : into_blank[i])
//
// and then each state's emission. The forward pass records the share of each merge. The backward
// pass starts with a mass of 1 at the end and splits it by those shares, which gives the occupancy
// directly: plain floats in [0, 1], with no second table and no second look at the scores.
//
// With `dual`, every quantity also carries its derivative along a direction, called its slope.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>

#include "kernel.h"
#include "simd.h"

namespace batchrules::ctc {

// The direction of a derivative, with a number to subtract from each frame's entries.
template <class T>
struct Direction {
  Rows<const T> rows;
  const T* centre = nullptr;
};

template <class T, class Arithmetic, bool dual>
class Recursion {
  using V = typename Arithmetic::V;
  using R = simd::Lane<V>;
  using Weight = typename Arithmetic::Weight;
  static constexpr int64_t W = simd::kLanes<V>;
  static constexpr int kSlope = dual;  // the index of the slope, where there is one

  // Shares beyond this many bytes are recomputed from checkpoints, one segment of frames at a time.
  static constexpr int64_t kShareBytes = 16 << 20;
  static constexpr int64_t kFramesPerTrim = 16;

  using State = std::array<V, 2 + dual>;  // a Weight, and the slope of its log
  using Plain = std::array<V, 1 + dual>;  // a share or a mass, and its slope

  template <class X>
  struct Position {
    X blank, label;
  };

  // The positions from which [low, high] can be reached by frame `end`, and that are reachable.
  struct Band {
    int64_t low, high, end;

    int64_t first(int64_t t) const { return uint64_t(std::max<int64_t>(low - (end - t), 0)) / W; }
    int64_t last(int64_t t) const { return uint64_t(std::min(high, t)) / W; }
  };

 public:
  Recursion(const Utterance& utterance, Rows<const T> log_probs, Direction<T> direction,
            Workspace& workspace)
      : u_(utterance),
        log_probs_(log_probs),
        direction_(direction),
        workspace_(workspace),
        vectors_(u_.length / W + 1) {
    workspace_.reset();
    read_labels();
    read_blanks();
  }

  // The log-likelihood, or nothing if this arithmetic cannot give it. If it is finite, also adds
  // the occupancy (or its slope) to `out`, unless that is null.
  std::optional<double> run(Rows<T> out) {
    // One more frame, which emits nothing, merges the two final states into the last blank.
    const int64_t end = u_.frames + 1;
    Band band{u_.length, u_.length, u_.frames};
    states_ = workspace_.take<Position<State>>(vectors_);
    std::fill_n(states_, vectors_, Position<State>{zero(), zero()});
    const State start = state(Arithmetic::one(), V{});
    for (size_t k = 0; k < start.size(); ++k) states_[0].blank[k][0] = start[k][0];

    if (!out.data) {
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
    retreat(start_of(1), end, band, out);
    for (int64_t k = 1; k <= earlier; ++k) {
      // By now the band is only as wide as the mass, so this costs less than the first pass.
      std::copy_n(checkpoints + (k - 1) * vectors_, vectors_, states_);
      advance<true>(start_of(k + 1), start_of(k), band);
      retreat(start_of(k + 1), start_of(k), band, out);
    }
    return result;
  }

 private:
  BATCHRULES_INLINE static State state(Weight weight, [[maybe_unused]] V slope) {
    const auto [first, second] = weight;
    if constexpr (dual) return {first, second, slope};
    if constexpr (!dual) return {first, second};
  }
  BATCHRULES_INLINE static Weight weight(const State& s) { return {s[0], s[1]}; }
  BATCHRULES_INLINE static V slope(const State& s) { return dual ? s.back() : V{}; }
  static State zero() { return state(Arithmetic::zero(), V{}); }

  // An array of f(0), f(1), ...
  template <class Array, class F>
  BATCHRULES_INLINE static Array each(F f) {
    return [&]<size_t... k>(std::index_sequence<k...>) __attribute__((always_inline)) {
      return Array{f(k)...};
    }(std::make_index_sequence<std::tuple_size_v<Array>>());
  }

  BATCHRULES_INLINE static State merge(const State& a, const State& b, Plain& share) {
    const Weight sum = Arithmetic::merge(weight(a), weight(b), share[0]);
    if constexpr (!dual) return state(sum, V{});
    const auto a_larger = simd::sign_bit(share[0]);
    const V shift = share[0] * (slope(a) - slope(b));
    share[kSlope] = shift - shift * (a_larger ? -share[0] : share[0]);
    share[kSlope] = a_larger ? -share[kSlope] : share[kSlope];  // now that of a's fraction
    return state(sum, (a_larger ? slope(a) : slope(b)) + shift);
  }

  // Undoes a merge: the parts of a mass that came from its first and its second argument.
  BATCHRULES_INLINE static std::array<Plain, 2> split(const Plain& mass, const Plain& share) {
    const auto a_larger = simd::sign_bit(share[0]);
    const Plain part = each<Plain>([&](int k) { return mass[k] * share[0]; });
    Plain a = each<Plain>([&](int k) { return a_larger ? mass[k] + part[k] : part[k]; });
    Plain b = each<Plain>([&](int k) { return (a_larger ? V{} : mass[k]) - part[k]; });
    if constexpr (dual) {
      a[kSlope] += mass[0] * share[kSlope];
      b[kSlope] -= mass[0] * share[kSlope];
    }
    return {a, b};
  }

  void read_labels() {
    labels_ = workspace_.take<int32_t>(vectors_ * W);
    repeats_ = workspace_.take<simd::Bits<V>>(vectors_);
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
    for (int64_t t = 0; t < u_.frames; ++t) {
      blanks_[t / W][0][t % W] = log_probs_[t][u_.blank];
      if constexpr (dual) {
        blanks_[t / W].back()[t % W] = R(direction_.rows[t][u_.blank]) - direction_.centre[t];
      }
    }
    for (State* b = blanks_; b < blanks_ + count; ++b) {
      *b = state(arithmetic_.emit((*b)[0]), slope(*b));
    }
  }

  // Takes the states through frames [begin, end).
  template <bool record>
  void advance(int64_t begin, int64_t end, const Band band) {
    // Locals, as the stores below could alias any member.
    Arithmetic arithmetic = arithmetic_;
    Position<State>* const states = states_;
    const int32_t* const labels = labels_;
    const simd::Bits<V>* const repeats = repeats_;

    for (int64_t t = begin; t < end; ++t) {
      const int64_t frame = std::min(t, u_.frames - 1);  // the extra frame's labels go unused
      const T* const scores = log_probs_[frame];
      const T* const direction = dual ? direction_.rows[frame] : nullptr;
      const R centre = dual ? direction_.centre[frame] : 0;
      const State blank = each<State>(
          [&](int k) { return simd::splat<V>(blanks_[uint64_t(t) / W][k][uint64_t(t) % W]); });
      Position<Plain>* const shares = record ? shares_ + (t - begin) * vectors_ : nullptr;
      const int64_t first = band.first(t), last = band.last(t);

      State below = first > 0 ? states[first - 1].label : zero();
      for (int64_t v = first; v <= last; ++v) {
        const Position<State> old = states[v];
        const State previous =
            each<State>([&](int k) { return simd::window<W - 1>(below[k], old.label[k]); });
        below = old.label;

        Position<Plain> share;
        const State into_blank = merge(previous, old.blank, share.blank);
        const State entering =
            each<State>([&](int k) { return repeats[v] ? old.blank[k] : into_blank[k]; });
        const State into_label = merge(old.label, entering, share.label);
        if constexpr (record) shares[v] = share;

        const Weight label = arithmetic.emit(simd::gather<V>(scores, labels + v * W));
        V label_slope{};
        if constexpr (dual) label_slope = simd::gather<V>(direction, labels + v * W) - centre;
        states[v] = {
            state(Arithmetic::times(weight(into_blank), weight(blank)),
                  slope(into_blank) + slope(blank)),
            state(Arithmetic::times(weight(into_label), label), slope(into_label) + label_slope)};
      }

      if ((t + 1) % Arithmetic::kFramesPerNormalisation == 0) {
        for (int64_t v = first; v <= last; ++v) {
          for (State* s : {&states[v].blank, &states[v].label}) {
            *s = state(Arithmetic::normalised(weight(*s)), slope(*s));
          }
        }
      }
    }
    arithmetic_ = arithmetic;
  }

  std::optional<double> log_likelihood() const {
    return arithmetic_.log(weight(states_[u_.length / W].blank), u_.length % W, u_.frames);
  }

  // Takes the masses from frame end - 1 back to frame begin - 1, collecting them on the way.
  void retreat(int64_t begin, int64_t end, Band& band, Rows<T> out) {
    Position<Plain>* const masses = masses_;
    const simd::Bits<V>* const repeats = repeats_;

    for (int64_t t = end - 1; t >= begin; --t) {
      const int64_t first = band.first(t), last = band.last(t);
      if (t < u_.frames) collect(first, last, out[t]);

      const Position<Plain>* const shares = shares_ + (t - begin) * vectors_;
      Plain above{};  // the mass that the next vector hands down to the label before it
      for (int64_t v = last; v >= first; --v) {
        const auto [stayed, entered] = split(masses[v].label, shares[v].label);
        const Plain into_blank = each<Plain>([&](int k) {
          return repeats[v] ? masses[v].blank[k] : masses[v].blank[k] + entered[k];
        });
        const auto [handed, kept] = split(into_blank, shares[v].blank);
        masses[v] = {
            each<Plain>([&](int k) { return repeats[v] ? kept[k] + entered[k] : kept[k]; }),
            each<Plain>([&](int k) { return stayed[k] + simd::window<1>(handed[k], above[k]); })};
        above = handed;
      }
      if (first > 0) {
        masses[first - 1].label =
            each<Plain>([&](int k) { return simd::window<1>(V{}, above[k]); });
      }
      if (t % kFramesPerTrim == 0 && t > 0 && last - first > 1) band = trimmed(band, t - 1);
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
      blanks += masses_[v].blank[kSlope];
      const V& mass = masses_[v].label[kSlope];
      const int64_t count = std::min(W, u_.length - v * W);
      if (u_.slot_per_class()) {
        for (int64_t i = 0; i < count; ++i) row[labels_[v * W + i]] += T(mass[i]);
      } else {
        simd::store(row + v * W, mass, count);
      }
    }
    if (u_.slot_per_class()) {
      row[u_.blank] += T(simd::sum(blanks));
    } else {
      row[u_.slots - 1] = T(simd::sum(blanks));
    }
  }

  Arithmetic arithmetic_;
  const Utterance u_;
  const Rows<const T> log_probs_;
  const Direction<T> direction_;
  Workspace& workspace_;
  const int64_t vectors_;  // that hold the S + 1 positions

  int32_t* labels_ = nullptr;          // (vectors * W), padded with blanks
  simd::Bits<V>* repeats_ = nullptr;   // (vectors)
  State* blanks_ = nullptr;            // (frames / W + 1)
  Position<State>* states_ = nullptr;  // (vectors)
  Position<Plain>* shares_ = nullptr;  // (frames of a segment, vectors)
  Position<Plain>* masses_ = nullptr;  // (vectors)
};

}  // namespace batchrules::ctc

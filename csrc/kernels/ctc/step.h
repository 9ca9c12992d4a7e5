// One step of the CTC recursion, for a vector of target positions.
//
// Position i of the target has two states, the blank before label i and label i itself. Position S
// has only the last blank. One frame is two merges:
//
//   into_blank[i] = label[i - 1] + blank[i]
//   into_label[i] = label[i] + (label i repeats label i - 1 ? blank[i] : into_blank[i])
//
// and then each state's emission. One more frame at the end, which emits nothing, merges the two
// final states into the last blank.
//
// The forward pass records the share of each merge. The backward pass starts with a mass of 1 at
// the end and splits it by those shares, which gives the occupancy directly: plain floats in
// [0, 1], with no second table and no second look at the scores.
//
// With `dual`, every quantity also carries its derivative along a direction, called its slope.
#pragma once

#include <array>

#include "kernels/simd.h"

namespace batchrules::ctc {

template <class X>
struct Position {
  X blank, label;
};

// The array of f(0), f(1), ...
template <class Array, class F>
BATCHRULES_INLINE Array each(F f) {
  return [&]<size_t... k>(std::index_sequence<k...>) __attribute__((always_inline)) {
    return Array{f(k)...};
  }(std::make_index_sequence<std::tuple_size_v<Array>>());
}

template <class Arithmetic, bool dual>
class Step {
 public:
  using V = typename Arithmetic::V;
  using Mask = simd::Bits<V>;
  using Weight = typename Arithmetic::Weight;
  using State = std::array<V, 2 + dual>;  // a Weight, and the slope of its log
  using Plain = std::array<V, 1 + dual>;  // a share or a mass, and its slope

  static constexpr int64_t kFramesPerRebalance = 16;

  BATCHRULES_INLINE static State state(Weight weight, [[maybe_unused]] V slope = V{}) {
    const auto [first, second] = weight;
    if constexpr (dual) return {first, second, slope};
    if constexpr (!dual) return {first, second};
  }
  BATCHRULES_INLINE static Weight weight(const State& s) { return {s[0], s[1]}; }
  BATCHRULES_INLINE static V slope(const State& s) { return dual ? s.back() : V{}; }
  static State zero() { return state(Arithmetic::zero()); }
  static State one() { return state(Arithmetic::one()); }

  // `previous` holds label[i - 1].
  BATCHRULES_INLINE static Position<State> forward(const Position<State>& old,
                                                   const State& previous, Mask repeats,
                                                   const Position<State>& emission,
                                                   Position<Plain>& share) {
    const State into_blank = merge(previous, old.blank, share.blank);
    const State entering =
        each<State>([&](int k) { return repeats ? old.blank[k] : into_blank[k]; });
    const State into_label = merge(old.label, entering, share.label);
    return {times(into_blank, emission.blank), times(into_label, emission.label)};
  }

  // Takes `mass` one frame back, all but the part for label[i - 1], which it returns.
  BATCHRULES_INLINE static Plain backward(Position<Plain>& mass, const Position<Plain>& share,
                                          Mask repeats) {
    Plain entered, handed, kept;
    split(mass.label, share.label, mass.label, entered);
    split(each<Plain>([&](int k) { return repeats ? mass.blank[k] : mass.blank[k] + entered[k]; }),
          share.blank, handed, kept);
    mass.blank = each<Plain>([&](int k) { return repeats ? kept[k] + entered[k] : kept[k]; });
    return handed;
  }

  // Rounding can leave a mass as it was while a tiny part of it flows away, frame after frame. So
  // every so often the masses are scaled back to their known total. `total` sums over the lanes
  // if they hold one utterance, and is the identity if each lane holds its own.
  template <class Total>
  BATCHRULES_INLINE static void rebalance(Position<Plain>* begin, Position<Plain>* end,
                                          Total total) {
    V sum{};
    for (Position<Plain>* p = begin; p < end; ++p) sum += p->blank[0] + p->label[0];
    sum = total(sum);
    const V factor = sum > 0 ? 1 / sum : V{};
    for (Position<Plain>* p = begin; p < end; ++p) {
      for (Plain* mass : {&p->blank, &p->label})
        *mass = each<Plain>([&](int k) { return (*mass)[k] * factor; });
    }
  }

  // Roundings mostly cancel, and those that all alignments have in common do no harm. But where
  // shares stay as they are, as in a confident model's silence, each frame rounds the same way, and
  // rival alignments drift apart for as long as they run side by side. This counts such frames.
  class Drift {
   public:
    static bool due(int64_t t, int64_t frames) {
      return sizeof(simd::Lane<V>) == 4 && t % kFramesPerRebalance == 0 && frames > 2 * kMostFrames;
    }

    // Takes a frame's masses and shares, and the shares of the frame before.
    template <class Total>
    void observe(const Position<Plain>* masses, const Position<Plain>* shares,
                 const Position<Plain>* before, int64_t count, Total total) {
      V rivalry{}, steady{};
      for (int64_t i = 0; i < count; ++i) {
        for (const auto state : {&Position<Plain>::blank, &Position<Plain>::label}) {
          const V mass = (masses[i].*state)[0], variance = mass - mass * mass;
          const V change = (shares[i].*state)[0] - (before[i].*state)[0];
          rivalry += variance;
          steady += change * change < kSteadySquaredChange ? variance : V{};
        }
      }
      frames_ = total(rivalry) > kLeastRivalry
                    ? frames_ + total(steady) * float{kFramesPerRebalance}
                    : V{};
      most_ = simd::max(frames_, most_);
    }

    bool excessive(int lane) const { return most_[lane] > kMostFrames; }

   private:
    static constexpr int kMostFrames = 64;  // each can cost the occupancy about 6e-8
    // A share that changes by less than 2^-14 in a frame counts as steady.
    static constexpr float kSteadySquaredChange = 0x1p-28f;
    // Below this total variance of the masses, one alignment has nearly all, and the count
    // restarts.
    static constexpr float kLeastRivalry = 0.01f;
    V frames_{}, most_{};
  };

  // Call this after every frame, on the states that the frame has changed.
  BATCHRULES_INLINE static void normalise(int64_t frame, Position<State>* begin,
                                          Position<State>* end) {
    if ((frame + 1) % Arithmetic::kFramesPerNormalisation) return;
    for (Position<State>* p = begin; p < end; ++p) {
      for (State* s : {&p->blank, &p->label}) {
        *s = state(Arithmetic::normalised(weight(*s)), slope(*s));
      }
    }
  }

 private:
  BATCHRULES_INLINE static State times(const State& a, const State& b) {
    return state(Arithmetic::times(weight(a), weight(b)), slope(a) + slope(b));
  }

  // A share's slope is that of the first argument's fraction.
  BATCHRULES_INLINE static State merge(const State& a, const State& b, Plain& share) {
    const Weight sum = Arithmetic::merge(weight(a), weight(b), share[0]);
    if constexpr (!dual) return state(sum);
    const auto a_larger = simd::sign_bit(share[0]);
    const V shift = share[0] * (slope(a) - slope(b));
    share.back() = (a_larger ? -shift : shift) - shift * share[0];
    return state(sum, (a_larger ? slope(a) : slope(b)) + shift);
  }

  // Undoes a merge: the parts of a mass that came from its first and its second argument.
  BATCHRULES_INLINE static void split(Plain mass, const Plain& share, Plain& a, Plain& b) {
    const auto a_larger = simd::sign_bit(share[0]);
    a = each<Plain>([&](int k) { return (a_larger ? mass[k] : V{}) + mass[k] * share[0]; });
    b = each<Plain>([&](int k) { return (a_larger ? V{} : mass[k]) - mass[k] * share[0]; });
    if constexpr (dual) {
      a.back() += mass[0] * share.back();
      b.back() -= mass[0] * share.back();
    }
  }
};

}  // namespace batchrules::ctc

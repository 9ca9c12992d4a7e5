// The recursions over one utterance's lattice, in doubles whatever T is.
#pragma once

#include <vector>

#include "kernel.h"
#include "kernels/ctc/arithmetic.h"

namespace batchrules::rnnt {

// The nodes with t + u = d do not depend on one another, so vectors run along these diagonals. As
// in CTC, the forward pass records what share of each node's weight came by which step, and the
// backward pass sends a mass of 1 back along those shares.
//
// A lane keeps its u from one diagonal to the next, so a diagonal is padded to whole vectors. No
// lane needs a mask: nodes before frame 0 have no weight, and none past the end leads back in.
template <class T>
class Diagonals {
 public:
  Diagonals(const Utterance& u, T* lattice)
      : u_(u), lattice_(lattice), count_(u.frames + u.length), origin_(count_) {
    int64_t size = 0;
    for (int64_t d = 0; d < count_; ++d) {
      origin_[d] = size - begin(d);
      size += end(d) - begin(d);
    }
    blank_.resize(size);
    label_.resize(size);
    share_.resize(size);
  }

  // Replaces the lattice's logits by their occupancy, and returns the loss.
  double align() {
    for_each_node([&](const Nodes<T>& nodes, int64_t u, int64_t k) {
      const double peak = nodes.peak[u], log_sum = nodes.log_sum[u];
      blank_[k] = nodes.blank[u] - peak - log_sum;
      label_[k] = u < u_.length ? nodes.label[u] - peak - log_sum : 0;
    });
    std::optional<double> total = forward<ctc::Scaled<T, double>>();
    if (!total) total = forward<ctc::Logarithmic>();
    if (std::isfinite(*total)) {
      backward();
    } else {
      std::ranges::fill(blank_, NAN);
      std::ranges::fill(label_, NAN);
    }
    for_each_node([&](const Nodes<T>& nodes, int64_t u, int64_t k) {
      nodes.blank[u] = blank_[k];
      nodes.label[u] = u < u_.length ? label_[k] : 0;
    });
    return 0.0 - *total;
  }

 private:
  static constexpr int64_t kWidth = simd::kLanes<simd::Vec<double>>;

  // A diagonal's range of u, with its padding.
  int64_t begin(int64_t d) const { return std::max<int64_t>(d - u_.frames + 1, 0) & -kWidth; }
  int64_t end(int64_t d) const { return (std::min(d, u_.length) + kWidth) & -kWidth; }

  // f also gets the node's index in our arrays.
  template <class F>
  void for_each_node(F f) const {
    for (int64_t t = 0; t < u_.frames; ++t) {
      const Nodes<T> nodes(lattice_, u_, t);
      for (int64_t u = 0; u <= u_.length; ++u) f(nodes, u, origin_[t + u] + u);
    }
  }

  // The log of the weight of all paths, if this arithmetic is exact on these scores.
  template <class Arithmetic>
  std::optional<double> forward() {
    using V = typename Arithmetic::V;
    using Weight = typename Arithmetic::Weight;
    constexpr int lanes = simd::kLanes<V>;
    // The last lane of `before`, then all but the last of x.
    const auto shifted = [](Weight before, Weight x) __attribute__((always_inline)) {
      const auto [before0, before1] = before;
      const auto [x0, x1] = x;
      return Weight{simd::window<lanes - 1>(before0, x0), simd::window<lanes - 1>(before1, x1)};
    };

    // What left the last diagonal's nodes. by_label starts one vector before u = 0.
    std::vector<Weight> by_blank(end(count_ - 1) / lanes, Arithmetic::zero());
    std::vector<Weight> by_label(by_blank.size() + 1, Arithmetic::zero());
    by_blank[0] = shifted(Arithmetic::one(), Arithmetic::zero());
    Arithmetic arithmetic;
    for (int64_t d = 0; d < count_; ++d) {
      const bool normalise = d % Arithmetic::kFramesPerNormalisation == 0;
      const int64_t first = begin(d) / lanes, last = end(d) / lanes;
      Weight before = by_label[first];
      for (int64_t i = first, k = origin_[d] + begin(d); i < last; ++i, k += lanes) {
        V share;
        Weight node = Arithmetic::merge(by_blank[i], shifted(before, by_label[i + 1]), share);
        if (normalise) node = Arithmetic::normalised(node);
        simd::store(&share_[k], share);
        before = by_label[i + 1];
        by_blank[i] = Arithmetic::times(node, arithmetic.emit(simd::load<V>(&blank_[k])));
        by_label[i + 1] = Arithmetic::times(node, arithmetic.emit(simd::load<V>(&label_[k])));
      }
    }
    arithmetic.pool_lanes();
    return arithmetic.log(by_blank[u_.length / lanes], u_.length % lanes, count_);
  }

  // Overwrites the scores with their occupancy.
  void backward() {
    using V = simd::Vec<double>;
    // The mass that came into the next diagonal's nodes.
    std::vector<V> by_blank(end(count_ - 1) / kWidth), by_label(by_blank.size() + 1);
    by_blank[u_.length / kWidth][u_.length % kWidth] = 1;
    for (int64_t d = count_ - 1; d >= 0; --d) {
      const int64_t first = begin(d) / kWidth, last = end(d) / kWidth;
      for (int64_t i = first, k = origin_[d] + begin(d); i < last; ++i, k += kWidth) {
        const V blank = by_blank[i], label = simd::window<1>(by_label[i], by_label[i + 1]);
        simd::store(&blank_[k], blank);
        simd::store(&label_[k], label);
        const V mass = blank + label, share = simd::load<V>(&share_[k]), part = mass * share;
        by_blank[i] = simd::sign_bit(share) ? mass + part : part;
        by_label[i] = simd::sign_bit(share) ? -part : mass - part;
      }
    }
  }

  const Utterance u_;
  T* const lattice_;
  const int64_t count_;
  std::vector<int64_t> origin_;  // for each diagonal, the index that u = 0 would have
  std::vector<double> blank_, label_, share_;
};

// In `tangent`, replaces the tangent of each step's score by that of its occupancy. That is the
// occupancy times how far the mean tangent of the paths through the step lies above that of all
// paths. The occupancy weighs these means, so no score is needed.
template <class T>
void occupancy_tangent(const Utterance& utterance, const T* lattice, T* tangent) {
  const int64_t frames = utterance.frames, width = utterance.length + 1;
  // A step that no path takes may have any tangent, even NaN.
  const auto mean = [](double a, double a_weight, double b, double b_weight) {
    if (a_weight == 0) return b_weight == 0 ? 0 : b;
    return b_weight == 0 ? a : a + (b - a) * (b_weight / (a_weight + b_weight));
  };

  // The mean sum of the tangents from each node to the end. The last row and column are past it.
  std::vector<double> sums((frames + 1) * (width + 1));
  const auto after = [&](int64_t t, int64_t u) -> double& { return sums[t * (width + 1) + u]; };
  for (int64_t t = frames - 1; t >= 0; --t) {
    const Nodes<const T> occupancy(lattice, utterance, t), step(tangent, utterance, t);
    for (int64_t u = width - 1; u >= 0; --u) {
      after(t, u) = mean(step.blank[u] + after(t + 1, u), occupancy.blank[u],
                         step.label[u] + after(t, u + 1), occupancy.label[u]);
    }
  }

  // The mean sum from the start to the end of a step, less that of whole paths.
  struct Arrival {
    double sum = 0, weight = 0;
  };
  std::vector<Arrival> by_blank(width);
  by_blank[0] = {-after(0, 0), 1};
  for (int64_t t = 0; t < frames; ++t) {
    const Nodes<const T> occupancy(lattice, utterance, t);
    const Nodes<T> step(tangent, utterance, t);
    Arrival by_label;
    for (int64_t u = 0; u < width; ++u) {
      const double before =
          mean(by_blank[u].sum, by_blank[u].weight, by_label.sum, by_label.weight);
      by_blank[u] = {before + step.blank[u], occupancy.blank[u]};
      by_label = {before + step.label[u], occupancy.label[u]};
      const auto through = [](Arrival a, double rest) {
        return a.weight == 0 ? 0 : a.weight * (a.sum + rest);
      };
      step.blank[u] = through(by_blank[u], after(t + 1, u));
      step.label[u] = through(by_label, after(t, u + 1));
    }
  }
}

}  // namespace batchrules::rnnt

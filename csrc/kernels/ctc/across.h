// The recursion on several utterances at once, one in each lane. Short targets would leave most
// lanes of AlongTarget empty.
//
// An utterance that has ended goes on emitting blanks with probability 1, and no labels.
#pragma once

#include <algorithm>
#include <optional>
#include <span>

#include "kernel.h"
#include "kernels/interrupt.h"
#include "step.h"

namespace batchrules::ctc {

template <class T, class Arithmetic, bool dual>
class AcrossUtterances {
  using Step = ctc::Step<Arithmetic, dual>;
  using V = typename Step::V;
  using State = typename Step::State;
  using Plain = typename Step::Plain;
  using R = simd::Lane<V>;
  static constexpr int W = simd::kLanes<V>;
  using Offsets = std::array<int32_t, W>;  // from the first utterance's row

  // What a frame reads and writes for one state of each utterance.
  struct Places {
    Offsets score, direction, out;
  };

 public:
  using Results = std::array<std::optional<double>, W>;

  // Whether 32 bits reach from the first job's rows to the others'.
  static bool reachable(std::span<const Job<T>> jobs) {
    const auto near = [&](const T* a, const T* b) {
      return std::abs(a - b) + jobs[0].utterance->classes < INT32_MAX;
    };
    return std::ranges::all_of(jobs, [&](const Job<T>& job) {
      return near(job.log_probs.data, jobs[0].log_probs.data) &&
             near(job.direction.data, jobs[0].direction.data) &&
             near(job.out.data, jobs[0].out.data);
    });
  }

  AcrossUtterances(std::span<const Job<T>> jobs, Workspace& workspace)
      : jobs_(jobs), workspace_(workspace) {
    for (size_t lane = 0; lane < jobs.size(); ++lane) {
      const Utterance& u = *jobs[lane].utterance;
      ends_[lane] = u.frames;
      frames_ = std::max(frames_, u.frames);
      length_ = std::max(length_, u.length);
      slack_ = std::max(slack_, u.frames - u.length);
    }
    workspace_.reset();
    read_labels();
  }

  // Each log-likelihood, or nothing where this arithmetic cannot give it.
  Results run() {
    const bool record = jobs_[0].out.data;
    states_ = workspace_.take<Position<State>>(length_ + 1);
    std::fill_n(states_, length_ + 1, Position<State>{Step::zero(), Step::zero()});
    states_[0].blank = Step::one();
    shares_ = workspace_.take<Position<Plain>>(record ? (frames_ + 1) * (length_ + 1) : 0);
    masses_ = workspace_.take<Position<Plain>>(length_ + 1);
    std::fill_n(masses_, length_ + 1, Position<Plain>{});
    record ? advance<true>() : advance<false>();

    Results results;
    for (size_t lane = 0; lane < jobs_.size(); ++lane) {
      const Utterance& u = *jobs_[lane].utterance;
      results[lane] = arithmetic_.log(Step::weight(states_[u.length].blank), lane, u.frames);
      masses_[u.length].blank[0][lane] = results[lane].has_value();
    }
    if (record) retreat();
    for (int lane = 0; lane < W; ++lane) {
      if (drift_.excessive(lane)) results[lane].reset();
    }
    return results;
  }

 private:
  void read_labels() {
    labels_ = workspace_.take<Places>(length_ + 1);
    repeats_ = workspace_.take<typename Step::Mask>(length_ + 1);
    std::fill_n(labels_, length_ + 1, Places{});
    std::fill_n(repeats_, length_ + 1, typename Step::Mask{});
    for (size_t lane = 0; lane < jobs_.size(); ++lane) {
      const Job<T>& job = jobs_[lane];
      const Utterance& u = *job.utterance;
      const auto place = [&](Places& places, int64_t label, int64_t slot) {
        places.score[lane] = job.log_probs.data - jobs_[0].log_probs.data + label;
        if (dual) places.direction[lane] = job.direction.data - jobs_[0].direction.data + label;
        places.out[lane] = job.out.data - jobs_[0].out.data + (u.slot_per_class() ? label : slot);
      };
      place(blank_, u.blank, u.slots - 1);
      for (int64_t i = 0; i <= length_; ++i) {
        place(labels_[i], i < u.length ? u.labels[i] : u.blank, i);
        if (0 < i && i < u.length && u.labels[i] == u.labels[i - 1]) repeats_[i][lane] = -1;
      }
    }
  }

  // The positions that some utterance can visit in frame t. One that has ended needs its last two.
  int64_t first(int64_t t) const {
    return std::max<int64_t>(std::min(t - slack_, jobs_.back().utterance->length - 1), 0);
  }
  int64_t last(int64_t t) const { return std::min(t, length_); }

  template <bool record>
  void advance() {
    // Locals, as the stores below could alias any member.
    Arithmetic arithmetic = arithmetic_;
    Position<State>* const states = states_;
    const Places* const labels = labels_;
    const typename Step::Mask* const repeats = repeats_;
    const int64_t length = length_;

    for (int64_t t = 0; t <= frames_; ++t) {
      check_for_interrupt_at(t);
      const int64_t frame = std::min(t, frames_ - 1);
      const T* const scores = jobs_[0].log_probs[frame];
      const T* const direction = dual ? jobs_[0].direction[frame] : nullptr;
      const auto running = ends_ > R(t);
      V centre{};
      for (size_t lane = 0; dual && lane < jobs_.size(); ++lane) {
        if (running[lane]) centre[lane] = jobs_[lane].centre[t];
      }
      const auto emit = [&](const Places& at, R after_end) __attribute__((always_inline)) {
        const V score =
            running ? simd::gather<V>(scores, at.score.data()) : simd::splat<V>(after_end);
        V slope{};
        if (dual) slope = running ? simd::gather<V>(direction, at.direction.data()) - centre : V{};
        return Step::state(arithmetic.emit(score), slope);
      };

      Position<State> emission{emit(blank_, 0), Step::zero()};
      Position<Plain>* const shares = record ? shares_ + t * (length + 1) : nullptr;
      const int64_t low = first(t), high = last(t);
      State previous = low > 0 ? states[low - 1].label : Step::zero();
      for (int64_t i = low; i <= high; ++i) {
        if (i < length) emission.label = emit(labels[i], -std::numeric_limits<R>::infinity());
        const Position<State> old = states[i];
        Position<Plain> share;
        states[i] = Step::forward(old, previous, repeats[i], emission, share);
        if constexpr (record) shares[i] = share;
        previous = old.label;
      }
      Step::normalise(t, states + low, states + high + 1);
    }
    arithmetic_ = arithmetic;
  }

  void retreat() {
    Position<Plain>* const masses = masses_;
    const typename Step::Mask* const repeats = repeats_;
    const auto total = [](V lanes) { return lanes; };

    for (int64_t t = frames_; t >= 0; --t) {
      check_for_interrupt_at(t);
      const int64_t low = first(t), high = last(t);
      if (t < frames_) collect(low, high, ends_ > R(t), jobs_[0].out[t]);
      const Position<Plain>* const shares = shares_ + t * (length_ + 1);
      if (Step::Drift::due(t, frames_) && t > 0) {
        drift_.observe(masses + low, shares + low, shares + low - (length_ + 1),
                       last(t - 1) - low + 1, total);
      }
      Plain above{};
      for (int64_t i = high; i >= low; --i) {
        Position<Plain> mass = masses[i];
        const Plain handed = Step::backward(mass, shares[i], repeats[i]);
        masses[i] = {mass.blank, each<Plain>([&](int k) { return mass.label[k] + above[k]; })};
        above = handed;
      }
      if (low > 0) masses[low - 1].label = above;
      if (t % Step::kFramesPerRebalance == 0 && t > 0) {
        Step::rebalance(masses, masses + high + 1, total);
      }
    }
  }

  // Adds one frame's masses, or their slopes, to each utterance's row of slots.
  BATCHRULES_INLINE void collect(int64_t low, int64_t high, typename Step::Mask running,
                                 T* rows) const {
    const size_t lanes = jobs_.size();
    const bool shared_slots = jobs_[0].utterance->slot_per_class();
    const auto add = [&](const Places& at, V mass) __attribute__((always_inline)) {
      mass = running ? mass : V{};
      if (shared_slots) {
        for (size_t lane = 0; lane < lanes; ++lane) rows[at.out[lane]] += mass[lane];
      } else {
        for (size_t lane = 0; lane < lanes; ++lane) rows[at.out[lane]] = mass[lane];
      }
    };
    V blanks{};
    for (int64_t i = low; i <= high; ++i) {
      blanks += masses_[i].blank.back();
      if (i < length_) add(labels_[i], masses_[i].label.back());
    }
    add(blank_, blanks);
  }

  Arithmetic arithmetic_;
  typename Step::Drift drift_;
  const std::span<const Job<T>> jobs_;  // longest target first
  Workspace& workspace_;
  V ends_{};
  int64_t frames_ = 0, length_ = 0, slack_ = 0;  // the most of any utterance

  Places blank_{};
  Places* labels_ = nullptr;                // (length + 1)
  typename Step::Mask* repeats_ = nullptr;  // (length + 1)
  Position<State>* states_ = nullptr;       // (length + 1)
  Position<Plain>* shares_ = nullptr;       // (frames + 1, length + 1)
  Position<Plain>* masses_ = nullptr;       // (length + 1)
};

}  // namespace batchrules::ctc

// Position i has two states: the blank before labels[i], and that label. A row holds the score of
// the best path into each state. Sums are in float64, whose digits last for any length.
//
// The path is read backwards from the rows. A long utterance has too many to keep, so the forward
// pass keeps one for each block of frames. The way back computes each block's rows again, but only
// near the path, which moves by at most one position in a frame.
#include "kernel.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "kernels/interrupt.h"
#include "kernels/rnnt/formats.h"
#include "kernels/simd.h"

namespace batchrules::alignment {
namespace {

using V = simd::Vec<double>;
constexpr int64_t kLanes = simd::kLanes<V>;
constexpr double kNever = -INFINITY;

// All rows are kept if they fit in this, as they then stay in the cache.
constexpr double kMostTableBytes = 1 << 20;
constexpr int64_t kWorkBetweenChecks = 1 << 16;

// The states of kLanes positions.
struct Group {
  V blank, label;
};

// Groups [first, first + count) of a row.
struct Window {
  int64_t first, count;
};

template <class T>
class Viterbi {
 public:
  Viterbi(const ctc::Utterance& u, const Scores& scores, ctc::Workspace& workspace)
      : u_(u),
        scores_(scores),
        groups_(u.length / kLanes + 1),
        classes_(workspace.take<int32_t>(groups_ * kLanes)),
        skips_(workspace.take<double>(groups_ * kLanes)),
        copy_(scores.format == Format::kNative && scores.class_stride == 1
                  ? nullptr
                  : workspace.take<T>(u.classes)),
        workspace_(workspace) {
    for (int64_t i = 0; i < groups_ * kLanes; ++i) {
      classes_[i] = i < u.length ? u.labels[i] : u.blank;
      skips_[i] = i > 0 && classes_[i] != classes_[i - 1] ? 0 : kNever;
    }
  }

  Outcome run(int64_t* path) {
    if (u_.frames == 0) return {u_.length == 0 ? Outcome::kAligned : Outcome::kNoPath};
    // With few frames to spare, most of a whole row is out of reach, and blocks leave that out.
    const bool fits = double(u_.frames) * groups_ * sizeof(Group) <= kMostTableBytes &&
                      u_.length < 2 * (u_.frames - u_.length) + 64;
    // This length takes the least memory, kept rows and one block's rows together.
    const int64_t block = fits ? u_.frames : std::cbrt(u_.frames * (u_.length + 1.0) / 2) + 1;
    const int64_t blocks = (u_.frames + block - 1) / block;
    const int64_t widest = fits ? groups_ : std::min(groups_, block / kLanes + 2);
    Group* const kept = workspace_.take<Group>((blocks + 1) * groups_);
    Group* const rows = workspace_.take<Group>((block + 1) * widest);
    const auto end_of = [&](int64_t b) { return std::min((b + 1) * block, u_.frames); };

    // Before the first frame, a path is in the first blank.
    Group* const start = fits ? rows : kept;
    std::fill_n(start, groups_, Group{simd::splat<V>(kNever), simd::splat<V>(kNever)});
    start->blank[0] = 0;
    const Window all{0, groups_};
    if (fits) advance(0, u_.frames, all, rows, groups_);
    for (int64_t b = 0; !fits && b < blocks && !bad_score_; ++b) {
      const Window live = positions(u_.length - 1 - (u_.frames - b * block), end_of(b));
      Group* const row = kept + (b + 1) * groups_;
      std::copy_n(row - groups_, groups_, row);
      advance(b * block, end_of(b), live, row + live.first, /*stride=*/0);
    }
    if (bad_score_) return *bad_score_;
    checked_ = true;

    const Group* const last = start + (fits ? u_.frames : blocks) * groups_;
    int64_t state = 2 * u_.length;
    if (state > 0 && value(last, state - 1) > value(last, state)) --state;
    if (value(last, state) == kNever) return {Outcome::kNoPath};

    for (int64_t b = blocks - 1; b >= 0; --b) {
      const Window near = fits ? all : positions(state / 2 - block, state / 2);
      if (!fits) {
        std::copy_n(kept + b * groups_ + near.first, near.count, rows);
        advance(b * block, end_of(b), near, rows, near.count);
      }
      state = walk_back(b * block, end_of(b), near, rows, state, path);
    }
    return {Outcome::kAligned};
  }

 private:
  // State 2i is the blank of position i, and state 2i + 1 its label.
  static double value(const Group* row, uint64_t state) {
    const uint64_t position = state / 2;
    return reinterpret_cast<const double*>(
        row + position / kLanes)[state % 2 * kLanes + position % kLanes];
  }

  // The groups that hold positions [first, last], as far as those exist.
  Window positions(int64_t first, int64_t last) const {
    const int64_t group = std::max<int64_t>(first, 0) / kLanes;
    return {group, std::min(last, u_.length) / kLanes + 1 - group};
  }

  // Whether a pass over all classes, `at_once` at a time, is quicker than one over the target.
  bool has_few_classes(int64_t at_once) const {
    return u_.classes <= at_once * (u_.length + 1) + 4 * kLanes;
  }

  // The scores by class. Only the blank's and those of the target's labels need be valid.
  BATCHRULES_INLINE const T* read_frame(int64_t t) const {
    const auto& [data, format, frame_stride, stride] = scores_;
    if (!copy_) return static_cast<const T*>(data) + t * frame_stride;
    if (has_few_classes(stride == 1 ? 4 * kLanes : 1)) {
      rnnt::formats::read(data, format, t * frame_stride, stride, u_.classes, copy_);
      return copy_;
    }
    for (const int32_t c : std::span(classes_, u_.length + 1)) {
      rnnt::formats::read(data, format, t * frame_stride + c * stride, 0, 1, copy_ + c);
    }
    return copy_;
  }

  BATCHRULES_INLINE void check(int64_t t, const T* frame) {
    if (has_few_classes(copy_ ? 1 : kLanes)) {
      using Row = simd::Vec<T>;
      simd::Bits<Row> usable = ~simd::Bits<Row>{};
      for (int64_t c = 0; c < u_.classes; c += simd::kLanes<Row>) {
        usable &= simd::load<Row>(frame + c, u_.classes - c) <= T(kLargestScore);
      }
      if (simd::sum(usable) == -simd::kLanes<Row>) return;
    }
    for (const int32_t c : std::span(classes_, u_.length + 1)) {
      if (frame[c] <= T(kLargestScore) || bad_score_) continue;
      bad_score_ = {Outcome::kBadScore, t, c, frame[c]};
    }
  }

  // From the row before frame `begin`, writes each later row `stride` groups after the one before.
  void advance(int64_t begin, int64_t end, Window window, Group* row, int64_t stride) {
    if constexpr (simd::kHasLookup<V>) {
      if (u_.classes <= 4 * kLanes) return advance_by<true>(begin, end, window, row, stride);
    }
    advance_by<false>(begin, end, window, row, stride);
  }

  template <bool lookup>
  void advance_by(int64_t begin, int64_t end, Window window, Group* row, int64_t stride) {
    const int32_t* const classes = classes_ + window.first * kLanes;
    const double* const skips = skips_ + window.first * kLanes;
    const int64_t size = u_.classes, blank_class = u_.blank;
    for (int64_t t = begin; t < end; ++t, row += stride) {
      const T* const frame = read_frame(t);
      if (!checked_) check(t, frame);
      std::array<V, 4> table{};
      if constexpr (lookup) {
        for (int64_t i = 0; i < 4; ++i) {
          if (i * kLanes < size) table[i] = simd::load<V>(frame + i * kLanes, size - i * kLanes);
        }
      }
      const V blank = simd::splat<V>(frame[blank_class]);
      V earlier = simd::splat<V>(kNever);
      for (int64_t g = 0; g < window.count; ++g) {
        V label;
        if constexpr (lookup) {
          label = simd::lookup(table, classes + g * kLanes);
        } else {
          using Read = simd::Vec<T, kLanes>;
          label = __builtin_convertvector(simd::gather<Read>(frame, classes + g * kLanes), V);
        }
        const Group from = row[g];
        const V previous = simd::window<kLanes - 1>(earlier, from.label);
        const V skipped = previous + simd::load<V>(skips + g * kLanes);
        row[g + stride] = {simd::max(from.blank, previous) + blank,
                           simd::max(simd::max(from.label, from.blank), skipped) + label};
        earlier = from.label;
      }
      if ((work_ += groups_) > kWorkBetweenChecks) [[unlikely]] {
        work_ = 0;
        check_for_interrupt();
      }
    }
  }

  // From the path's state at frame end - 1, returns its state before frame `begin`.
  int64_t walk_back(int64_t begin, int64_t end, Window window, const Group* rows, int64_t state,
                    int64_t* path) const {
    const int64_t offset = 2 * kLanes * window.first, blank = u_.blank;
    for (int64_t t = end - 1; t >= begin; --t) {
      const Group* const row = rows + (t - begin) * window.count;
      const int64_t here = state - offset, label = classes_[state / 2];
      const bool is_label = state % 2;
      path[t] = is_label ? label : blank;
      const double stay = value(row, here), step = value(row, std::max<int64_t>(here - 1, 0));
      const double skip = value(row, std::max<int64_t>(here - 2, 0)) + skips_[state / 2];
      const bool skips = is_label & (skip > std::max(stay, step));
      state -= std::max(2 * skips, int(step > stay));
    }
    return state;
  }

  const ctc::Utterance& u_;
  const Scores& scores_;
  const int64_t groups_;
  int32_t* const classes_;  // of each position's label; past the last, the blank
  double* const skips_;     // 0 where a label may follow the one before with no blank, else kNever
  T* const copy_;           // of one frame, if the scores cannot be read where they lie
  ctc::Workspace& workspace_;
  std::optional<Outcome> bad_score_;
  bool checked_ = false;  // every frame has been looked at for a bad score
  int64_t work_ = 0;
};

}  // namespace

template <class T>
Outcome best_path(const ctc::Utterance& u, const Scores& scores, int64_t* path,
                  ctc::Workspace& workspace) {
  workspace.reset();
  return Viterbi<T>(u, scores, workspace).run(path);
}

template Outcome best_path<float>(const ctc::Utterance&, const Scores&, int64_t*, ctc::Workspace&);
template Outcome best_path<double>(const ctc::Utterance&, const Scores&, int64_t*, ctc::Workspace&);

}  // namespace batchrules::alignment

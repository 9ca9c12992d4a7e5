// The best CTC path on the CPU, by Viterbi's recursion. Nothing here knows torch.
#pragma once

#include <cstdint>
#include <limits>

#include "kernels/ctc/kernel.h"
#include "kernels/rnnt/kernel.h"

namespace batchrules::alignment {

using rnnt::Format;

// No sum of scores up to this can overflow.
inline constexpr double kLargestScore = std::numeric_limits<float>::max();

// A score for each frame and class, in any format and with any strides.
struct Scores {
  const void* data;
  Format format;
  int64_t frame_stride, class_stride;
};

struct Outcome {
  enum { kAligned, kNoPath, kBadScore } kind;

  // The first score of the blank or of a label of the target that is NaN or above kLargestScore.
  int64_t frame = 0, label = 0;
  double score = 0;
};

// Writes the label of each of the utterance's frames to `path`. T is float or double. No label of
// the target may be the blank. Of paths that tie, it takes the one that reaches each label first.
template <class T>
Outcome best_path(const ctc::Utterance&, const Scores&, int64_t* path, ctc::Workspace&);

}  // namespace batchrules::alignment

// The largest calls that CTC, the transducer and alignment accept. An expanded tensor can describe
// a call that would fill the memory or never end, so these checks come before any copy is made.
#pragma once

#include <ATen/core/Tensor.h>

#include "tensors.h"

namespace batchrules::sequence {

// These two limits apply to one utterance. A cell is one frame at one position in the target, which
// the transducer calls a node.
constexpr double kMostCellsEach = 2e10;  // about a minute
constexpr double kMostNodesEach = 2e8;   // 8 GB

// The other limits apply to a whole call. Times are those of one core.
constexpr double kMostEntries = 1e9;  // utterances, labels or aligned frames: 8 GB as int64
constexpr double kMostCells = 1e12;   // ten minutes with long targets
constexpr double kMostFrames = 5e10;  // a quarter of an hour, however short the targets are
constexpr double kMostNodes = 1e10;   // five minutes and 160 GB
constexpr double kMostLogits = 1e11;  // a minute to read

inline void check_limit(const char* op, const char* name, double count, const char* unit,
                        double limit, const char* advice = "Split the batch.") {
  TORCH_CHECK(count <= limit, op, ": ", name, " has ", count, " ", unit, ", past the limit of ",
              limit, ". ", advice);
}

inline void check_entries(const char* op, double utterances, const at::Tensor& targets) {
  check_limit(op, "the call", utterances, "utterances", kMostEntries);
  check_limit(op, "targets", targets.numel(), "labels", kMostEntries);
}

// Limits the work of CTC's recursion, which alignment runs too. The first `shared_dims` dims of the
// two lengths broadcast, and the rest hold one value for each utterance. The values are not checked
// yet, but should be at most `padded` and `width`.
inline void check_cells(const char* op, double utterances, int64_t shared_dims,
                        const at::Tensor& input_lengths, int64_t padded,
                        const at::Tensor& target_lengths, int64_t width) {
  const double most_frames = utterances * (padded + 1.0);
  if (most_frames <= kMostFrames && most_frames * (width + 1.0) <= kMostCells) return;
  const auto distinct = [&](const at::Tensor& lengths, int64_t most) {
    return unexpanded(lengths.unsqueeze(-1).flatten(shared_dims)).to(at::kDouble).clamp(0, most);
  };
  const at::Tensor frames = distinct(input_lengths, padded),
                   lengths = distinct(target_lengths, width);
  // If a target is longer than its input, its labels are only read once, to check them.
  const at::Tensor rows = frames.where(lengths.le(frames), 1);
  const auto total = [&](const at::Tensor& each) {
    return each.sum().item<double>() * (utterances / each.numel());
  };
  check_limit(op, "the call", total(rows.mul(lengths.add(1))),
              "cells (input_lengths times target_lengths)", kMostCells,
              "Split the recording or the batch.");
  check_limit(op, "the call", total(rows.mul(lengths.gt(0))), "frames within input_lengths",
              kMostFrames);
}

}  // namespace batchrules::sequence

// Checks the values of labels and lengths. Shapes, in ops.h, checks what needs no values.
#pragma once

#include <string>
#include <vector>

#include "kernels/ctc/kernel.h"
#include "ops.h"
#include "ops/sequence_losses.h"

namespace batchrules::ctc {

// Utterance i is number i % N of vmap's call number i / N. `width` is the last size of targets.
class ValueChecks {
 public:
  // Time and memory grow with input length times target length. This much takes about a minute.
  static constexpr double kMostCells = 2e10;

  explicit ValueChecks(const Shapes& shapes)
      : ValueChecks("ctc_loss", C10_AS_INTARRAYREF_SLOW(shapes.vmap), shapes.frames.expect_int(),
                    shapes.utterances.expect_int()) {}

  // Errors start with `op`.
  ValueChecks(const char* op, c10::IntArrayRef vmap, int64_t frames, int64_t per_call)
      : op_(op), vmap_(vmap), frames_(frames), per_call_(per_call) {}

  void check_lengths(int64_t i, int64_t frames, int64_t length, int64_t width) const {
    TORCH_CHECK(0 <= frames && frames <= frames_, op_, ": input_lengths", of_example(i), " is ",
                frames, ", but must be in [0, ", frames_, "], as log_probs has that many frames.");
    TORCH_CHECK(0 <= length && length <= width, op_, ": target_lengths", of_example(i), " is ",
                length, ", but must be in [0, ", width, "], as targets has that many labels.");
    TORCH_CHECK(length > frames || double(frames) * length <= kMostCells, op_, ": input_lengths (",
                frames, ") times target_lengths (", length, ")", of_example(i),
                " is past the limit of ", kMostCells, ". Split the recording.");
  }

  void check_labels(int64_t i, const Utterance& u) const {
    for (int64_t s = 0; s < u.length; ++s) {
      const int64_t label = u.labels[s];
      TORCH_CHECK(0 <= label && label < u.classes, op_, ": targets[", s, "]", of_example(i), " is ",
                  label, ", but labels must be in [0, ", u.classes, ").\nIf ", label,
                  " is padding, target_lengths (", u.length, ") counts too many labels.");
    }
  }

  void check_concatenated(int64_t call, int64_t total, int64_t width) const {
    TORCH_CHECK(total == width, op_, ": 1-D targets are concatenated, but target_lengths",
                of_call(call), " add up to ", total, " and there are ", width,
                " targets.\nPass padded targets with shape (N, S).");
  }

  std::string of_example(int64_t i) const {
    std::vector<int64_t> sizes(vmap_.begin(), vmap_.end());
    sizes.push_back(per_call_);
    return of_utterance(i, sizes);
  }

 private:
  std::string of_call(int64_t call) const { return batchrules::of_example(call, vmap_); }

  const char* const op_;
  const c10::DimVector vmap_;
  const int64_t frames_, per_call_;
};

}  // namespace batchrules::ctc

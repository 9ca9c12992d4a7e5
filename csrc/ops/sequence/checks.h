// The checks of shapes, labels and lengths that CTC, the transducer and alignment share. Each error
// starts with `op`, the name of the public function.
#pragma once

#include <ATen/core/Tensor.h>

#include <string>

#include "size_limits.h"

namespace batchrules::sequence {

// Checks a tensor that a derivative op takes, unless it is undefined.
inline void check_operand(const char* op, const char* name, const at::Tensor& tensor,
                          c10::SymIntArrayRef sizes, c10::ScalarType dtype) {
  TORCH_CHECK(!tensor.defined() || (tensor.sym_sizes() == sizes && tensor.scalar_type() == dtype),
              op, ": ", name, " must be ", dtype, " of shape ", sizes, ", but is ",
              tensor.scalar_type(), " of shape ", tensor.sym_sizes());
}

// Checks padded labels and lengths against the scores, whose first `batch_dims` dims they share.
struct PaddedShapes {
  const char *op, *scores_name;
  const at::Tensor& scores;
  int64_t batch_dims;

  void check_targets(const at::Tensor& targets) const {
    check("targets", targets, batch_dims + 1, "one padded row");
  }

  void check_lengths(const char* name, const at::Tensor& lengths) const {
    check(name, lengths, batch_dims, "one value");
  }

 private:
  void check(const char* name, const at::Tensor& tensor, int64_t dims, const char* part) const {
    TORCH_CHECK(tensor.defined() && tensor.device() == scores.device(), op, ": ", name,
                " must be a tensor on ", scores.device(), ", as ", scores_name, " is");
    TORCH_CHECK(c10::isIntegralType(tensor.scalar_type(), /*includeBool=*/false), op, ": ", name,
                " must hold integers, but is ", tensor.scalar_type());
    const c10::SymIntArrayRef given = tensor.sym_sizes(), sizes = scores.sym_sizes();
    TORCH_CHECK(tensor.dim() == dims && given.slice(0, batch_dims) == sizes.slice(0, batch_dims),
                op, ": ", name, " must have ", part, " for each utterance, but has shape ", given,
                " where ", scores_name, " has shape ", sizes);
  }
};

// Names element i of a batch of these sizes: " of example 2", or " of example (1, 2)".
inline std::string of_element(int64_t i, c10::IntArrayRef sizes) {
  std::string list;
  for (int64_t d = std::ssize(sizes) - 1; d >= 0; i /= sizes[d--]) {
    list = std::to_string(i % sizes[d]) + (list.empty() ? "" : ", ") + list;
  }
  if (sizes.empty()) return "";
  return " of example " + (sizes.size() == 1 ? list : "(" + list + ")");
}

// Checks the values of utterance i's labels and lengths. `width` is the last size of targets.
struct ValueChecks {
  const char* op;
  c10::DimVector sizes;  // vmap's, from the outermost in, and then N

  // Names utterance i in an error. Inside a vmap, an N of 1 is left out.
  std::string of_example(int64_t i) const {
    return of_element(i, {sizes.data(), sizes.size() - (sizes.size() > 1 && sizes.back() == 1)});
  }

  void check_target_length(int64_t i, int64_t length, int64_t width) const {
    TORCH_CHECK(0 <= length && length <= width, op, ": target_lengths", of_example(i), " is ",
                length, ", but must be in [0, ", width, "], as targets has that many labels.");
  }

  // CTC and alignment check both lengths this way. `padded` is the T of log_probs.
  void check_lengths(int64_t i, int64_t frames, int64_t padded, int64_t length,
                     int64_t width) const {
    TORCH_CHECK(0 <= frames && frames <= padded, op, ": input_lengths", of_example(i), " is ",
                frames, ", but must be in [0, ", padded, "], as log_probs has that many frames.");
    check_target_length(i, length, width);
    TORCH_CHECK(length > frames || double(frames) * length <= kMostCellsEach, op,
                ": input_lengths (", frames, ") times target_lengths (", length, ")", of_example(i),
                " is past the limit of ", kMostCellsEach, ". Split the recording.");
  }

  void check_labels(int64_t i, const int64_t* labels, int64_t length, int64_t classes) const {
    for (int64_t s = 0; s < length; ++s) {
      TORCH_CHECK(0 <= labels[s] && labels[s] < classes, op, ": targets[", s, "]", of_example(i),
                  " is ", labels[s], ", but labels must be in [0, ", classes, ").\nIf ", labels[s],
                  " is padding, target_lengths (", length, ") counts too many labels.");
    }
  }
};

}  // namespace batchrules::sequence

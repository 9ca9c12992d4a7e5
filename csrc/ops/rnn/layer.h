// The two ops, which run one direction of one recurrent layer, and their arguments.
//
// Batch rules add leading dims. The weights' are `groups`; the sequences have those and `examples`:
//   input    (*groups, *examples, steps, batch, features)
//   h0, c0   (*groups, *examples, batch, size)
//   weights  (*groups, rows, columns)
// Backward sums each weight's gradient over all but the first `split_dims` dims of `examples`.
#pragma once

#include <array>
#include <vector>

#include "core/op_call.h"
#include "kernels/rnn/kernel.h"

namespace batchrules::rnn {

// Positions of the arguments. Both ops start with the operands, and backward returns their
// gradients.
enum Argument : size_t {
  kInput,
  kH0,
  kC0,
  kWih,
  kWhh,
  kBih,
  kBhh,
  kWhr,
  kOperands,
  kCell = kOperands,
  kReverse,
  kForwardArguments,
  kGradOutput = kForwardArguments,
  kGradC,
  kReserve,
  kSplitDims,
  kOutputMask,
  kBackwardArguments,
};

constexpr bool is_weight(size_t argument) { return kWih <= argument && argument <= kWhr; }

// The private form of the backward op has one more result: each step's gradients of the gates,
// which are one factor of each weight's gradient. See Layout for their order.
constexpr size_t kDeltas = kOperands;

using Mask = std::array<bool, kOperands>;

// The arguments of either op, checked.
struct Layer {
  explicit Layer(c10::ArrayRef<c10::IValue> args);

  // Returns an undefined tensor for an optional one that was not given.
  const Tensor& operator[](size_t argument) const { return tensors[argument]; }

  bool is_backward() const { return tensors[kReserve].defined(); }

  c10::SymDimVector sequence_shape(int64_t width) const;
  c10::SymDimVector state_shape(int64_t width) const;
  c10::SymDimVector gradient_shape(size_t operand) const;  // (0) unless the mask asks for it

  std::array<Tensor, kSplitDims> tensors;
  Layout layout;
  bool reverse;
  int64_t group_dims;
  int64_t split_dims = 0;
  Mask mask{};
};

inline c10::IValue optional(Tensor tensor) {
  return tensor.defined() ? c10::IValue(std::move(tensor)) : c10::IValue();
}

// Calls the backward op. `args` are those of the forward op.
std::vector<Tensor> call_backward(Stack args, Tensor grad_output, Tensor grad_c, Tensor reserve,
                                  const Mask& mask, bool with_deltas = false);

// The kernels of either op. The second uses plain tensor operations. Backward gives the deltas too.
std::vector<Tensor> on_cpu(const Layer& layer);
std::vector<Tensor> on_any_device(const Layer& layer);

}  // namespace batchrules::rnn

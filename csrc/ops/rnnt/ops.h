// The batchrules::rnnt_* ops. Each takes a Problem's fields, in order, after its own arguments.
//
//   rnnt_loss()                                           each utterance's loss, and its lattice
//   rnnt_loss_backward(grad, lattice)                     grad times the gradient
//   rnnt_loss_jvp(direction, lattice)                     the sum of the gradient times direction
//   rnnt_loss_hvp(grad, direction, lattice, transposed)   grad times J direction, or J^T direction
//
// The gradient is each utterance's own, after clamping, and J is its Jacobian: the Hessian, with
// zeros in the rows of clamped entries. grad is shaped as the loss, and direction as logits. The
// lattice (see kernel.h) only saves work: all derivatives go to logits. Shapes depend on the
// arguments' shapes alone.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

namespace batchrules::rnnt {

using at::Tensor;

// All tensors start with the same batch dims, of which there may be any number: vmap's, then N.
struct Problem {
  Tensor logits;                         // (batch..., T, U + 1, V)
  Tensor targets;                        // (batch..., S)
  Tensor logit_lengths, target_lengths;  // (batch...)
  int64_t blank;                         // counts from the end if negative
  double clamp;                          // applies if positive
  bool fused_log_softmax;

  static constexpr size_t kFields = 7;

  // Reads the fields from the end of an op's arguments.
  static Problem from(c10::ArrayRef<c10::IValue> args) {
    const c10::IValue* a = args.end() - kFields;
    return {a[0].toTensor(), a[1].toTensor(), a[2].toTensor(), a[3].toTensor(),
            a[4].toInt(),    a[5].toDouble(), a[6].toBool()};
  }
};

// A call of any of the ops, checked as far as shapes and dtypes allow. The tensors that the op does
// not take are undefined.
struct Arguments : Problem {
  // Takes the op's arguments off the stack.
  Arguments(const c10::FunctionSchema&, std::vector<c10::IValue>& stack);

  Tensor grad, direction, lattice;
  bool transposed = false;

  c10::SymDimVector loss_sizes;     // (batch...)
  c10::SymDimVector lattice_sizes;  // (batch..., T, 4, U + 1)
  c10::ScalarType loss_dtype;       // also the lattice's; float32 unless logits are float64
};

}  // namespace batchrules::rnnt

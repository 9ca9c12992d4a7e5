// The batchrules::ctc_* ops. Each takes a Problem's fields, in order, after any tensors of its own.
//
//   ctc_loss()                                 the loss
//   ctc_loss_occupancy()                       the recursion's results, from which these follow:
//   ctc_loss_forward(occupancy)                the loss
//   ctc_loss_backward(grad, occupancy)         grad times the Jacobian of the loss
//   ctc_loss_jvp(direction, occupancy)         the Jacobian times direction
//   ctc_loss_hvp(grad, direction, occupancy)   grad times the Hessian times direction
//
// grad is shaped as the loss, and direction as log_probs. The occupancy has a row for each frame
// (see kernels/ctc/kernel.h) and then one that starts with the utterance's loss. It only saves
// work: all derivatives go to log_probs. Shapes depend on the arguments' shapes alone.
//
// Each op has a twin, ctc_logits_loss and so on, which takes logits in place of log_probs and has
// no stock_gradient. Logits may also be in half precision. Their direction and their gradient then
// are too, and the other tensors are float32.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <c10/util/FunctionRef.h>

namespace batchrules::ctc {

using at::Tensor;

// The arguments of F.ctc_loss. Every tensor has `vmap_dims` more dims in front, which broadcast.
// A result shaped as log_probs is summed over those that log_probs broadcasts.
struct Problem {
  Tensor log_probs, targets, input_lengths, target_lengths;
  int64_t blank;
  int64_t reduction;
  bool zero_infinity;
  bool stock_gradient;  // the true one plus exp(log_probs)
  int64_t vmap_dims;
  bool fused_log_softmax = false;  // log_probs holds logits

  size_t fields() const { return fused_log_softmax ? 8 : 9; }

  // Reads the fields from the end of an op's arguments.
  static Problem from(c10::ArrayRef<c10::IValue> args) {
    const bool fused = args.end()[-3].isInt();  // reduction, where the others have zero_infinity
    const c10::IValue* a = args.end() - (fused ? 8 : 9);
    return {a[0].toTensor(),     a[1].toTensor(),
            a[2].toTensor(),     a[3].toTensor(),
            a[4].toInt(),        a[5].toInt(),
            a[6].toBool(),       !fused && a[7].toBool(),
            args.back().toInt(), fused};
  }
};

// The tensors that an op takes before the Problem. Those that it does not take are undefined.
struct Operands {
  Tensor grad, direction, occupancy;

  static Operands from(const c10::FunctionSchema&, c10::ArrayRef<c10::IValue> args);
};

// Calls the op whose name ends with `part`, such as "_backward". `operands` are its own tensors.
Tensor run(const char* part, std::vector<c10::IValue> operands, const Problem&);

// The ops' names are a family and then a part.
inline constexpr const char* kFamilies[] = {"ctc_loss", "ctc_logits_loss"};

// Makes the uninitialised result of ctc_loss_backward or ctc_loss_hvp, by calling `empty` for a
// contiguous tensor. Logits that are batch-first in memory get a gradient that is too.
Tensor empty_gradient(const Problem&, c10::function_ref<Tensor(c10::SymIntArrayRef)> empty);

// The sizes of a call, checked as far as shapes and dtypes allow.
struct Shapes {
  explicit Shapes(const Problem&, const Operands& = {});

  c10::SymDimVector loss() const;       // (vmap..., N) or, if reduced or unbatched, (vmap...)
  c10::SymDimVector occupancy() const;  // (vmap..., N, T + 1, slots)

  c10::SymDimVector vmap;
  c10::SymInt frames, utterances, classes, slots;
  bool batched;       // log_probs has an N dim
  bool concatenated;  // targets has none
  bool reduced;
  c10::ScalarType dtype;  // of the loss and the occupancy
};

}  // namespace batchrules::ctc

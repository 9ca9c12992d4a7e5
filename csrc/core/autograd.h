// Autograd kernels for our ops, built from two formulas. Unlike torch::autograd::Function they
// compose with every torch.func transform, and autograd's slow headers are compiled only once.
#pragma once

#include <torch/library.h>

#include <vector>

namespace batchrules {

// One call of an op, as its derivative formulas see it.
struct Call {
  std::vector<c10::IValue> args;
  std::vector<at::Tensor> outputs;
  int64_t node = -1;  // for vjp: the sequence number of the op's autograd node

  // Undefined for an optional tensor that was not given.
  at::Tensor tensor(size_t i) const {
    return args[i].isTensor() ? args[i].toTensor() : at::Tensor();
  }
};

// Formulas call differentiable ops, which gives the higher orders. In the lists that they take and
// return, an undefined tensor stands for zero, and a returned list may stop early.
struct Derivatives {
  const char* node_name;
  std::vector<size_t> differentiable_outputs;
  std::vector<size_t> saved_outputs;  // what vjp reads; it gets every argument

  // From a gradient per output to one per argument. Only those that are `needed` count.
  std::vector<at::Tensor> (*vjp)(const Call&, at::TensorList grads,
                                 const std::vector<bool>& needed);

  // From a tangent per argument to one per output.
  std::vector<at::Tensor> (*jvp)(const Call&, at::TensorList tangents);
};

// For an op that returns tensors and takes no list of tensors. Register it on the Autograd key.
torch::CppFunction autograd_kernel(Derivatives derivatives);

// Attaches a backward node to outputs that were computed outside the dispatcher, if an argument
// requires grad. Only for linear maps: `vjp` gets no outputs and no floating-point arguments.
void record(Derivatives derivatives, const Call& call);

}  // namespace batchrules

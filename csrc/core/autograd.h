// Autograd kernels for our ops, built from two formulas. Unlike torch::autograd::Function they
// compose with every torch.func transform, and autograd's slow headers are compiled only once.
#pragma once

#include <torch/library.h>

#include <vector>

namespace batchrules {

// The values at which an op's derivative is taken: the arguments and outputs of one call.
struct Primals {
  std::vector<c10::IValue> args;
  std::vector<at::Tensor> outputs;
  int64_t node = -1;  // in vjp, the sequence number of the op's autograd node

  // Returns an undefined tensor for an optional one that was not given.
  at::Tensor tensor(size_t i) const {
    return args[i].isTensor() ? args[i].toTensor() : at::Tensor();
  }
};

// Formulas call differentiable ops, which gives the higher orders. In the lists that they take and
// return, an undefined tensor stands for zero, and a returned list may stop early.
struct Derivatives {
  const char* node_name;
  std::vector<size_t> differentiable_outputs;
  std::vector<size_t> saved_outputs;  // the outputs that vjp reads; it gets every argument

  // Maps a gradient for each output to one for each argument. Only the `needed` ones are read.
  std::vector<at::Tensor> (*vjp)(const Primals&, at::TensorList grads,
                                 const std::vector<bool>& needed);

  // Maps a tangent for each argument to one for each output.
  std::vector<at::Tensor> (*jvp)(const Primals&, at::TensorList tangents);
};

// Register the result on the Autograd key. The op must return tensors and take no list of them.
torch::CppFunction autograd_kernel(Derivatives derivatives);

// Attaches a backward node to outputs that were computed outside the dispatcher, if an argument
// requires grad. The map must be linear, as `vjp` gets no outputs and no floating-point arguments.
void record(Derivatives derivatives, const Primals& primals);

}  // namespace batchrules

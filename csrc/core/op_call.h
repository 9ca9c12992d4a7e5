// Calls an op by its name, and answers questions about a call whose arguments are on the stack.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <string_view>

#include "transforms.h"

namespace batchrules {

using Stack = torch::jit::Stack;

// A name reads "aten::add.Tensor". This throws if there is no such op.
c10::OperatorHandle find_op(std::string_view name);

// Calls an op that returns tensors. Boxed calls compile much sooner than typed ones.
std::vector<Tensor> dispatch(std::string_view name, Stack args);

// Calls the CPU kernel that Python has given to an op, and returns its result, or None. No
// transform sees the call, and torch brings an exception back.
c10::IValue call_python(std::string_view name, Stack args = {});

// An optional tensor that was left out may come as None or as an undefined tensor.
inline bool is_tensor(const c10::IValue& arg) { return arg.isTensor() && arg.toTensor().defined(); }

// Tries `test` on a value that is a tensor, or on each tensor in a list, until it holds.
template <class Test>
bool any_tensor(const c10::IValue& value, const Test& test) {
  const auto passes = [&](const c10::IValue& x) { return is_tensor(x) && test(x.toTensor()); };
  return value.isList() ? std::ranges::any_of(value.toListRef(), passes) : passes(value);
}

// The derivatives that may be taken of a call. batchrules/_core/plumbing.py describes them.
enum Taken : int64_t {
  kForward = 1,
  kOverForward = 2,
  kOverReverse = 4,
  kAutogradOverReverse = 8,
  kThirdOrder = 16,
};

struct OpCall {
  OpCall(const c10::OperatorHandle& op, const Stack& stack)
      : op(op), args(torch::jit::last(stack, op.schema().arguments().size())) {}

  // Returns None if the op has no argument of this name.
  const c10::IValue& operator[](std::string_view name) const;

  bool any_tensor(c10::function_ref<bool(const Tensor&)> test) const;

  // These two ask about plain autograd, outside all transforms.
  bool is_recorded() const;
  bool has_plain_tangent() const;

  bool is_half_precision() const;

  // Returns Taken flags. Ask it in the autograd kernel of the innermost transform. If none is
  // active, only forward mode that is being traced counts, which is how torch.func.linearize works.
  int64_t derivatives_taken() const;

  const c10::OperatorHandle& op;
  const c10::ArrayRef<c10::IValue> args;  // valid until the op runs
};

}  // namespace batchrules

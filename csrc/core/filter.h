// Spares a call the fixed cost of a Python rule, which is tens of microseconds or more.
// `only_if` in batchrules/_core/plumbing.py describes the conditions.
#pragma once

#include <algorithm>
#include <string_view>

#include "levels.h"
#include "registry.h"

namespace batchrules {

// The tensor inside the wrappers of vmap, grad and jvp.
inline Tensor plain_tensor(const Tensor& x) {
  using Pointer = c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
  return Tensor(Pointer::reclaim_copy(Unwrapped(x).plain));
}

// A call of an op that is about to meet a Python rule.
struct OpCall {
  OpCall(const c10::OperatorHandle& op, const Stack& stack)
      : op(op), args(torch::jit::last(stack, op.schema().arguments().size())) {}

  // None if the op has no such argument.
  const c10::IValue& operator[](std::string_view name) const;

  // Whether `test` holds for a tensor among the arguments, or in a list among them.
  bool any_tensor(c10::function_ref<bool(const Tensor&)> test) const;

  // The number of examples, counting those of every vmap. Empty if it is symbolic.
  static std::optional<int64_t> examples();

  // Whether every active transform is a vmap. In a batch rule, those inside it do not count.
  static bool has_only_vmaps();

  // Whether plain autograd records the call, and whether an argument has a plain tangent.
  bool is_recorded() const;
  bool has_tangent() const;

  // In half precision a rule and torch's kernel round differently enough for a clipped sum to show
  // it. So there the number of examples must not choose between them.
  bool is_half_precision() const;

  // Whether it draws random numbers.
  bool draws() const;

  const c10::OperatorHandle& op;
  const c10::ArrayRef<c10::IValue> args;
};

using CallTest = bool (*)(const OpCall&);

// Throws if there is none of that name. In rules/call_tests.cpp.
CallTest find_call_test(std::string_view name);

// Mirrored in batchrules/_core/native.py.
struct Filter {
  uint64_t any_of;  // a bit for each argument
  int64_t min_elements;
  bool vmapped;
  bool skips_plain_calls;   // for an intercept: those that no transform would change
  const char* stock_fails;  // the name of a test, or empty
};

// A Filter, ready to judge calls.
class Condition {
 public:
  explicit Condition(const Filter& filter);

  // If not, the call goes to the rest of the chain.
  bool holds(const OpCall& call) const;

 private:
  const uint64_t any_of_;
  const int64_t min_elements_;
  const bool vmapped_, skips_plain_calls_;
  const CallTest stock_fails_;
};

}  // namespace batchrules

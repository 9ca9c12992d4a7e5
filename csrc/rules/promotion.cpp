// A tensor with no dims counts for less in type promotion. A batch of them has a dim, which stock's
// rules for two operands allow for, but those for three do not.
#include <ATen/native/TypeProperties.h>

#include "core/plumbing.h"

namespace batchrules {
namespace {

// Casts the operands to the dtype of one example's result, and passes the call on.
void promote(std::initializer_list<c10::IValue*> operands) {
  at::native::ResultTypeState state;
  bool has_scalar = false;
  for (const c10::IValue* operand : operands) {
    if (!is_tensor(*operand)) continue;
    has_scalar = has_scalar || operand->toTensor().dim() == 0;
    state = at::native::update_result_type_state(operand->toTensor(), state);
  }
  if (!has_scalar) return;
  const at::ScalarType dtype = at::native::result_type(state);
  for (c10::IValue* operand : operands) {
    if (!is_tensor(*operand)) continue;
    if (operand->toTensor().scalar_type() != dtype) *operand = operand->toTensor().to(dtype);
  }
}

bool promote_three(const c10::OperatorHandle& op, Stack& stack) {
  c10::IValue* args = arguments(op, stack);
  promote({args, args + 1, args + 2});
  return false;
}

bool promote_choices(const c10::OperatorHandle& op, Stack& stack) {
  c10::IValue* args = arguments(op, stack);  // the condition comes first
  promote({args + 1, args + 2});
  return false;
}

// Only a weight with no dims may have another dtype.
bool promote_weight(const c10::OperatorHandle& op, Stack& stack) {
  const c10::IValue* args = arguments(op, stack);
  const bool is_valid = args[0].toTensor().dtype() == args[1].toTensor().dtype();
  return is_valid && args[2].toTensor().dim() == 0 && promote_three(op, stack);
}

const Family family("promotion", {
                                     decompose<promote_three>("addcdiv addcmul clamp.Tensor"),
                                     decompose<promote_choices>("where.self"),
                                     decompose<promote_weight>("lerp.Tensor"),
                                 });

}  // namespace
}  // namespace batchrules

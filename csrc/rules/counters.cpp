// `count.add_(1)` on a tensor from outside `grad` or `jvp`, as BatchNorm counts its batches.
#include "core/plumbing.h"

namespace batchrules {
namespace {

// Stock refuses any write to such a tensor, since its derivative would be lost. An integer that
// grows by a Python number has none.
bool count(const c10::OperatorHandle& op, Stack& stack) {
  const c10::IValue* args = arguments(op, stack);
  const Tensor &self = args[0].toTensor(), &step = args[1].toTensor();
  const bool is_counter = self.scalar_type() == at::kLong && self.dim() == 0;
  if (!is_counter || !step.unsafeGetTensorImpl()->is_wrapped_number() || !is_captured(self)) {
    return false;
  }
  const auto outside = outside_innermost_transform();
  op.callBoxed(stack);
  return true;
}

const Family family("counters", {intercept<count>("add_.Tensor")});

}  // namespace
}  // namespace batchrules

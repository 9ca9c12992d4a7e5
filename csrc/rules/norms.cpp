// Group and batch norm on strided input. The other rules for norms are in
// batchrules/fallbacks/norms.py.
#include "core/plumbing.h"

namespace batchrules {
namespace {

// Torch's definition asks whether a strided input is channels-last, a question that vmap refuses.
bool contiguous_input(const c10::OperatorHandle& op, Stack& stack) {
  c10::IValue& input = arguments(op, stack)[0];
  if (input.toTensor().suggest_memory_format() == at::MemoryFormat::Contiguous) return false;
  const Tensor dense = input.toTensor().contiguous();
  if (dense.suggest_memory_format() != at::MemoryFormat::Contiguous) return false;
  input = dense;
  op.callBoxed(stack);
  return true;
}

// Batch norm asks it only on its way to cuDNN.
bool contiguous_input_off_the_cpu(const c10::OperatorHandle& op, Stack& stack) {
  return !arguments(op, stack)[0].toTensor().is_cpu() && contiguous_input(op, stack);
}

const Family family("norms", {
                                 decompose<contiguous_input>("group_norm"),
                                 decompose<contiguous_input_off_the_cpu>("batch_norm"),
                             });

}  // namespace
}  // namespace batchrules

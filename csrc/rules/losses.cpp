// The losses that stock's rules get wrong only in a nested vmap. The other rules for losses
// are in batchrules/fallbacks/losses.py.
#include "core/broadcasting.h"
#include "core/plumbing.h"

namespace batchrules {
namespace {

// Stock's rules flatten each argument alone, so they cannot broadcast. They need to when an inner
// vmap batches only one of the two.
bool broadcast_first(const c10::OperatorHandle& op, Stack& stack) {
  c10::IValue* args = arguments(op, stack);
  const Tensor input = args[0].toTensor(), target = args[1].toTensor();
  if (input.sym_sizes() == target.sym_sizes()) return false;
  const auto sizes = at::infer_size_symdimvector(input.sym_sizes(), target.sym_sizes());
  args[0] = input.expand_symint(sizes);
  args[1] = target.expand_symint(sizes);
  op.callBoxed(stack);
  return true;
}

const Family family("losses", {decompose<broadcast_first>("huber_loss mse_loss smooth_l1_loss")});

}  // namespace
}  // namespace batchrules

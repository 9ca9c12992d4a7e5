// Views that the vmap behind is_grads_batched has no rule for. Its fallback refuses any view.
#include "core/plumbing.h"

namespace batchrules {
namespace {

// This serves any op that keeps every dim in its place.
bool same_dims(const c10::OperatorHandle& op, Stack& stack) {
  c10::IValue& self = arguments(op, stack)[0];
  const OlderVmap level({op, stack});
  const Batched batch = level.unwrap(self.toTensor());
  self = batch.value;
  op.callBoxed(stack);
  stack.back() = level.wrap({stack.back().toTensor(), batch.bdim});
  return true;
}

const Family family("views", {decompose<same_dims>("alias detach _neg_view", {Stage::kOlderVmap})});

}  // namespace
}  // namespace batchrules

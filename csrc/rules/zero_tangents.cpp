// A tangent that torch knows to be zero has no memory, so an in-place op cannot write to it. That
// of `x.sgn()` is one, and so is the tangent of the tangent of `x * c`.
#include <ATen/core/LegacyTypeDispatch.h>

#include "core/plumbing.h"

namespace batchrules {
namespace {

// Torch asks this before it attaches a tangent, and attaches a copy if the answer is no, as it is
// for such a zero in the loop. Stock's rule always says yes. That is kept for a primal without
// memory, which nothing can write to either.
std::optional<bool> has_same_storage_numel(const Tensor& tangent, const Tensor& primal) {
  const auto is_zero = [](const Tensor& x) { return Unwrapped(x).plain->_is_zerotensor(); };
  if (is_zero(tangent) && !is_zero(primal)) return false;
  return std::nullopt;
}

// Torch makes a view of such a zero without asking its subclass. Under torch.compile the view of a
// fake tensor is then a plain one on the meta device, and the next op raises.
bool view_by_subclass(const c10::OperatorHandle& op, Stack& stack) {
  using c10::DispatchKey;
  if (!arguments(op, stack)->toTensor().key_set().has(DispatchKey::Python) ||
      c10::impl::tls_is_dispatch_key_excluded(DispatchKey::Python)) {
    return false;
  }
  const c10::impl::ExcludeDispatchKeyGuard past(DispatchKey::ZeroTensor);
  const at::AutoDispatchBelowADInplaceOrView below;
  op.callBoxed(stack);
  return true;
}

const Family family("zero_tangents",
                    {
                        decompose<has_same_storage_numel>("_has_same_storage_numel"),
                        intercept<view_by_subclass>("view as_strided _reshape_alias",
                                                    {Stage::kZeroTangent}),
                    });

}  // namespace
}  // namespace batchrules

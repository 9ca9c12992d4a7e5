// Forward mode outside any transform, as torch.func.linearize and forward_ad.dual_level use it.
// No intercept sees such a call, so its rule is installed where every eager call passes. This test
// picks out the calls in forward mode; the others skip the rule.
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "core/registry.h"

namespace batchrules {
namespace {

bool has_tangent(const c10::IValue& arg) {
  if (arg.isTensorList()) return std::ranges::any_of(arg.toListRef(), has_tangent);
  return arg.isTensor() && arg.toTensor().defined() &&
         arg.toTensor()._fw_grad(/*level=*/0).defined();
}

}  // namespace

bool is_forward_mode(const c10::OperatorHandle& op, const Stack& stack, bool only_if_traced) {
  using c10::impl::TorchDispatchModeKey, c10::impl::TorchDispatchModeTLS;
  if (only_if_traced && !TorchDispatchModeTLS::get_mode(TorchDispatchModeKey::PROXY)) return false;
  return std::ranges::any_of(torch::jit::last(stack, op.schema().arguments().size()), has_tangent);
}

}  // namespace batchrules

#include "op_call.h"

namespace batchrules {

c10::OperatorHandle find_op(std::string_view name) {
  const size_t dot = name.find('.');
  const auto op = c10::Dispatcher::singleton().findSchema(
      {std::string(name.substr(0, dot)),
       std::string(dot == name.npos ? "" : name.substr(dot + 1))});
  TORCH_CHECK(op, "There is no op named ", name);
  return *op;
}

std::vector<Tensor> dispatch(std::string_view name, Stack args) {
  find_op(name).callBoxed(args);
  std::vector<Tensor> results;
  for (c10::IValue& result : args) results.push_back(std::move(result).toTensor());
  return results;
}

c10::IValue call_python(std::string_view name, Stack args) {
  find_op(name).callBoxedForDispatchKey(c10::DispatchKey::CPU, args);
  return args.empty() ? c10::IValue() : std::move(args[0]);
}

const c10::IValue& OpCall::operator[](std::string_view name) const {
  static const c10::IValue none;
  const auto& declared = op.schema().arguments();
  const auto found = std::ranges::find(declared, name, &c10::Argument::name);
  return found == declared.end() ? none : args[found - declared.begin()];
}

bool OpCall::any_tensor(c10::function_ref<bool(const Tensor&)> test) const {
  return std::ranges::any_of(args, [&](const auto& x) { return batchrules::any_tensor(x, test); });
}

bool OpCall::is_recorded() const {
  return any_tensor([](const Tensor& x) { return needs_gradient(plain_tensor(x)); });
}

bool OpCall::has_plain_tangent() const {
  return any_tensor([](const Tensor& x) { return has_tangent(plain_tensor(x)); });
}

bool OpCall::is_half_precision() const {
  return any_tensor([](const Tensor& x) { return c10::isReducedFloatingType(x.scalar_type()); });
}

int64_t OpCall::derivatives_taken() const {
  if (current_level() ? !detail::innermost_differentiates() : !is_traced()) return 0;
  const bool forward = any_tensor(has_tangent), reverse = any_tensor(needs_gradient);
  const bool by_autograd = is_recorded();
  if (!current_level()) return forward ? kForward + kOverForward * by_autograd : 0;
  // A tangent beside a gradient comes from forward_ad.dual_level inside grad.
  const int64_t outer = count_transforms(Transform::Grad) + count_transforms(Transform::Jvp) - 1 +
                        (has_plain_tangent() || (forward && reverse));
  return kForward * forward + kOverForward * (forward && (outer || by_autograd)) +
         kOverReverse * (reverse && outer) + kAutogradOverReverse * (reverse && by_autograd) +
         kThirdOrder * ((forward || reverse) && outer > 1);
}

}  // namespace batchrules

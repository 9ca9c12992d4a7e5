#include "filter.h"

#include <c10/core/GradMode.h>

namespace batchrules {
namespace {

// In half precision an example's size alone chooses the route, as if there were so many examples.
constexpr int64_t kUsualExamples = 32;

bool is_vmap(const at::functorch::DynamicLayer& layer) {
  return layer.key() == at::functorch::TransformType::Vmap;
}

bool is_set(const c10::IValue& arg) {
  if (arg.isTensor()) return arg.toTensor().defined() && is_batched(arg.toTensor());
  return arg.isDouble() ? arg.toDouble() != 0 : arg.isBool() ? arg.toBool() : !arg.isNone();
}

}  // namespace

const c10::IValue& OpCall::operator[](std::string_view name) const {
  static const c10::IValue none;
  const auto& declared = op.schema().arguments();
  const auto found = std::ranges::find(declared, name, &c10::Argument::name);
  return found == declared.end() ? none : args[found - declared.begin()];
}

bool OpCall::any_tensor(c10::function_ref<bool(const Tensor&)> test) const {
  const auto passes = [&](const c10::IValue& arg) {
    return arg.isTensor() && arg.toTensor().defined() && test(arg.toTensor());
  };
  return std::ranges::any_of(args, [&](const c10::IValue& arg) {
    return arg.isList() ? std::ranges::any_of(arg.toListRef(), passes) : passes(arg);
  });
}

std::optional<int64_t> OpCall::examples() {
  int64_t count = 1;
  for (const auto& layer : detail::layers()) {
    const auto size = is_vmap(layer) ? layer.batchSize().maybe_as_int() : 1;
    if (!size || __builtin_mul_overflow(count, *size, &count)) return std::nullopt;
  }
  return count;
}

bool OpCall::has_only_vmaps() { return std::ranges::all_of(detail::layers(), is_vmap); }

bool OpCall::is_recorded() const {
  return c10::GradMode::is_enabled() &&
         any_tensor([](const Tensor& x) { return Unwrapped(x).plain->requires_grad(); });
}

bool OpCall::has_tangent() const {
  return any_tensor(
      [](const Tensor& x) { return plain_tensor(x)._fw_grad(/*level=*/0).defined(); });
}

bool OpCall::is_half_precision() const {
  return any_tensor([](const Tensor& x) { return c10::isReducedFloatingType(x.scalar_type()); });
}

bool OpCall::draws() const {
  if (!op.hasTag(at::Tag::nondeterministic_seeded)) return false;
  const auto is_off = [&](const char* name) {
    return (*this)[name].isDouble() && (*this)[name].toDouble() == 0;
  };
  return !is_off("dropout") && !is_off("dropout_p");
}

Condition::Condition(const Filter& filter)
    : any_of_(filter.any_of),
      min_elements_(filter.min_elements),
      vmapped_(filter.vmapped),
      skips_plain_calls_(filter.skips_plain_calls),
      stock_fails_(*filter.stock_fails ? find_call_test(filter.stock_fails) : nullptr) {}

bool Condition::holds(const OpCall& call) const {
  if (vmapped_ && std::ranges::none_of(detail::layers(), is_vmap)) return false;
  if (skips_plain_calls_ && OpCall::has_only_vmaps() && !call.any_tensor(is_batched) &&
      !call.has_tangent() && !call.draws()) {
    return false;
  }
  bool chosen = !any_of_;
  for (size_t i = 0; i < call.args.size(); ++i) {
    chosen = chosen || (any_of_ >> i & 1 && is_set(call.args[i]));
  }
  if (!chosen || (!min_elements_ && !stock_fails_)) return chosen;
  const auto is_large = [&](const Tensor& x) {
    const auto count = x.sym_numel().maybe_as_int();
    const auto examples = call.is_half_precision() ? kUsualExamples : OpCall::examples();
    return !count || !examples || double(*count) * double(*examples) >= double(min_elements_);
  };
  return (min_elements_ && call.any_tensor(is_large)) || (stock_fails_ && stock_fails_(call));
}

}  // namespace batchrules

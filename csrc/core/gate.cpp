#include "gate.h"

#include <map>

namespace batchrules {
namespace {

// In half precision a rule and torch's kernel round differently enough for a clipped sum to show
// it, so the number of examples must not choose between them. This number stands in for it.
constexpr int64_t kUsualExamples = 32;

std::map<std::string_view, CallTest>& named_tests() {
  static std::map<std::string_view, CallTest> tests;
  return tests;
}

// `looped_example` in batchrules/_core/chains.py excludes this key, which serves only as a flag.
bool is_looped_example() {
  return c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::Metal) && current_level() == 0;
}

bool draws(const OpCall& call) {
  const auto is_off = [](const c10::IValue& arg) { return arg.isDouble() && arg.toDouble() == 0; };
  return call.op.hasTag(at::Tag::nondeterministic_seeded) && !is_off(call["dropout"]) &&
         !is_off(call["dropout_p"]);
}

// No active transform would change a plain call.
bool is_plain_call(const OpCall& call) {
  return count_transforms(Transform::Vmap) == current_level() && !call.any_tensor(is_batched) &&
         !call.has_plain_tangent() && !draws(call);
}

bool is_any_set(const OpCall& call, uint64_t positions) {
  for (size_t i = 0; i < call.args.size(); ++i) {
    if (!(positions >> i & 1)) continue;
    const c10::IValue& arg = call.args[i];
    if (arg.isTensor()   ? is_tensor(arg) && is_batched(arg.toTensor())
        : arg.isDouble() ? arg.toDouble() != 0
        : arg.isBool()   ? arg.toBool()
                         : !arg.isNone()) {
      return true;
    }
  }
  return false;
}

// A symbolic size counts as large.
bool has_large_tensor(const OpCall& call, int64_t elements) {
  double examples = 1;
  for (const auto& layer : detail::layers()) {
    if (layer.key() != Transform::Vmap) continue;
    examples *= layer.batchSize().maybe_as_int().value_or(elements);
  }
  if (call.is_half_precision()) examples = kUsualExamples;
  return call.any_tensor([&](const Tensor& x) {
    return x.sym_numel().maybe_as_int().value_or(elements) * examples >= elements;
  });
}

}  // namespace

CallTests::CallTests(std::initializer_list<std::pair<const std::string_view, CallTest>> tests) {
  named_tests().insert(tests);
}

CallTest CallTests::find(std::string_view name) {
  if (name.empty()) return nullptr;
  TORCH_CHECK(named_tests().contains(name), "csrc/rules/call_tests.cpp has no test named ", name);
  return named_tests()[name];
}

bool Gate::admits(const OpCall& call, CallTest test) const {
  if (looped && !is_looped_example()) return false;
  if (traced && !is_traced()) return false;
  if (forward_mode && !call.any_tensor(has_tangent)) return false;
  if (taken && !(taken & call.derivatives_taken())) return false;
  if (vmapped && !count_transforms(Transform::Vmap)) return false;
  if (any_of && !is_any_set(call, any_of)) return false;
  if (skips_plain_calls && is_plain_call(call)) return false;
  if (min_elements && !has_large_tensor(call, min_elements)) return false;
  return !test || test(call);
}

}  // namespace batchrules

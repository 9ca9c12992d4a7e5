// Where stock vmap loops, a few small examples take less time one by one than a Python rule takes
// to start. This loop serves those calls. Unlike stock's it keeps each result's layout, gives no
// warning, and hands the call to the rule if anything goes wrong.
#include <ATen/ops/stack.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include <numeric>

#include "derivatives.h"
#include "filter.h"

// From ATen/functorch/BatchedFallback.h, which declares every op and takes seconds to compile.
namespace at::functorch {
TORCH_API bool isVmapFallbackEnabled();
}

namespace batchrules {
namespace {

using c10::DispatchKey;
using c10::IValue;

// The largest tensor of a small call. Past this, stacking the results costs as much as Python.
constexpr int64_t kMostElements = 1 << 18;
// With more examples than this, dropping the first one's result costs less than copying them all.
constexpr int64_t kFewExamples = 4;

// A graph must hold the rule's ops, whatever the batch size that it was traced at.
bool is_observed() {
  return c10::impl::TorchDispatchModeTLS::any_modes_set() ||
         c10::impl::tls_local_dispatch_key_set().included_.has_any(c10::DispatchKeySet(
             {DispatchKey::PreDispatch, DispatchKey::Tracer, DispatchKey::Functionalize}));
}

// It would cast the results as they are stacked.
bool is_autocast_on() { return !c10::impl::tls_is_dispatch_key_excluded(DispatchKey::AutocastCPU); }

bool is_dense_cpu(const c10::TensorImpl& x) {
  return x.is_cpu() && x.layout() == at::kStrided && !x.is_nested() && !x.is_quantized() &&
         !x.is_python_dispatch() && !x.key_set().has(DispatchKey::Functionalize);
}

bool is_small(const OpCall& call, int64_t most_examples) {
  if (!OpCall::has_only_vmaps() || OpCall::examples().value_or(0) == 0) return false;
  if (OpCall::examples() > most_examples || call.is_half_precision()) return false;
  // An op with an index may touch little of the tensor that it indexes.
  const bool indexes = call["index"].isTensor() || call["indices"].isTensor();
  const Tensor* indexed = indexes ? &call.args[0].toTensor() : nullptr;
  return !call.any_tensor([&](const Tensor& x) {
    const Unwrapped inner(x);
    if (x.is_sparse() && x.is_cpu() && !inner.levels) return inner.plain->is_python_dispatch();
    return !is_dense_cpu(*inner.plain) || has_escaped(inner) ||
           (&x != indexed && inner.plain->numel() > kMostElements);
  });
}

// A loop has only the derivatives that torch gives the op, and many backward ops have none. In
// place, each example's write would also spoil what autograd saved of the one before.
bool needs_the_rules_derivative(const OpCall& call) {
  const auto& schema = call.op.schema();
  const bool lacks = schema.is_mutable() || schema.name().find("backward") != std::string::npos;
  return call.has_tangent() || (lacks && call.is_recorded());
}

// Whether all examples can write to the first argument: every vmap that batches another batches it.
bool is_writable(const OpCall& call) {
  const uint64_t levels = Unwrapped(call.args[0].toTensor()).levels;
  return !call.any_tensor([&](const Tensor& x) { return Unwrapped(x).levels & ~levels; });
}

// An argument for each example, or just one if they share it.
std::vector<IValue> split(const IValue& arg, int64_t level, int64_t count) {
  if (arg.isTensorList()) {
    std::vector<std::vector<Tensor>> lists(count);
    for (const IValue& item : arg.toListRef()) {
      const auto parts = split(item, level, count);
      for (int64_t i = 0; i < count; ++i) lists[i].push_back(parts[i % parts.size()].toTensor());
    }
    return {lists.begin(), lists.end()};
  }
  if (!arg.isTensor() || !arg.toTensor().defined()) return {arg};
  const auto [value, bdim] = at::functorch::unwrapTensorAtLevel(arg.toTensor(), level);
  if (!bdim) return {arg};
  const auto examples = value.unbind(*bdim);
  return {examples.begin(), examples.end()};
}

// As at::stack, but each example keeps the order that its dims have in memory.
Tensor stack_alike(std::vector<Tensor>& parts) {
  const Tensor first = parts[0];
  if (first.is_contiguous()) return at::stack(parts);
  at::DimVector order(first.dim()), back(first.dim() + 1, 0);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int64_t d) { return first.stride(d); });
  for (int64_t d = 0; d < first.dim(); ++d) back[order[d] + 1] = d + 1;
  for (Tensor& part : parts) part = part.permute(order);
  return at::stack(parts).permute(back);
}

// Each result, with the examples along dim 0, or nothing in place. Empty to leave it to the rule.
std::optional<Stack> run_each(const OpCall& call, int64_t level, int64_t count) {
  std::vector<std::vector<IValue>> args;
  for (const IValue& arg : call.args) args.push_back(split(arg, level, count));
  const bool in_place = call.op.schema().is_mutable();
  std::vector<std::vector<Tensor>> columns(in_place ? 0 : call.op.schema().returns().size());
  for (int64_t i = 0; i < count; ++i) {
    Stack stack;
    for (const auto& each : args) stack.push_back(each[i % each.size()]);
    try {
      call.op.callBoxed(stack);
    } catch (const c10::Error&) {
      if (in_place && i > 0) throw;  // the rule would write to the earlier examples again
      return std::nullopt;           // it may have an answer, or a clearer error
    }
    for (size_t r = 0; r < columns.size(); ++r) {
      const Tensor& result = columns[r].emplace_back(std::move(stack[r]).toTensor());
      const Tensor& first = columns[r][0];
      if (result.defined() != first.defined()) return std::nullopt;
      if (!result.defined()) continue;
      const c10::TensorImpl& plain = *Unwrapped(result).plain;
      if (!is_dense_cpu(plain) || result.sizes() != first.sizes()) return std::nullopt;
      if (count > kFewExamples && plain.numel() * count > kMostElements) return std::nullopt;
    }
  }
  Stack results;
  for (auto& parts : columns)
    results.emplace_back(parts[0].defined() ? stack_alike(parts) : Tensor());
  return results;
}

}  // namespace

bool Condition::ran_as_loop(const c10::OperatorHandle& op, Stack& stack) const {
  const OpCall call(op, stack);
  const auto* layer = detail::innermost_layer();
  if (any_size || !layer || !is_small(call, loops_up_to_) || is_observed() || is_autocast_on())
    return false;
  const int64_t level = layer->layerId(), count = layer->batchSize().expect_int();
  const bool in_place = op.schema().is_mutable();
  if (!call.any_tensor([&](const Tensor& x) { return Unwrapped(x).batched_at(level); }) ||
      !at::functorch::isVmapFallbackEnabled() || call.draws() || needs_the_rules_derivative(call) ||
      (in_place && !is_writable(call)) || (loop_fails_ && loop_fails_(call))) {
    return false;
  }
  std::optional<Stack> results;
  if (before_transforms_) {
    const auto outside = outside_innermost_transform();
    results = run_each(call, level, count);
  } else {
    const c10::impl::ExcludeDispatchKeyGuard outside(DispatchKey::FuncTorchBatched);
    results = run_each(call, level, count);
  }
  if (!results) return false;
  torch::jit::drop(stack, call.args.size() - in_place);
  for (const IValue& result : *results) {
    const Tensor& value = result.toTensor();
    stack.emplace_back(value.defined() ? at::functorch::makeBatched(value, 0, level) : value);
  }
  return true;
}

}  // namespace batchrules

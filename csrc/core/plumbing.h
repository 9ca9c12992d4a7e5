// Unwrap, call the rule, wrap: what turns a plain function into a link of an op's chain.
#pragma once

#include <ATen/FunctionalTensorWrapper.h>
#include <ATen/functorch/PlumbingHelper.h>
#include <ATen/functorch/TensorWrapper.h>

// Second: its names would make calls in the header above ambiguous.
#include <ATen/LegacyBatchedTensorImpl.h>

#include <optional>
#include <tuple>
#include <utility>
#include <vector>

#include "registry.h"

namespace batchrules {

using at::Tensor;
using c10::SymDimVector;
using c10::SymInt;
using c10::SymIntArrayRef;

// A rule's view of a tensor argument or result. Without a bdim, the examples share the value.
struct Batched {
  Tensor value;
  std::optional<int64_t> bdim;
  SymInt size = 0;  // of the batch; a result need not say

  const SymInt& batch_size() const { return size; }

  // The rank of one example.
  int64_t rank() const { return value.dim() - bdim.has_value(); }

  // The batch dim first, of size 1 if the value is shared, then size-1 dims up to an example of
  // this rank: ready to broadcast.
  Tensor aligned(int64_t to_rank = 0) const {
    Tensor result = !bdim ? value.unsqueeze(0) : *bdim == 0 ? value : value.movedim(*bdim, 0);
    for (int64_t r = rank(); r < to_rank; ++r) result = result.unsqueeze(1);
    return result;
  }

  // As aligned, with a shared value expanded to the batch size.
  Tensor front(int64_t to_rank = 0) const {
    Tensor result = aligned(to_rank);
    if (bdim) return result;
    SymDimVector sizes(result.sym_sizes());
    sizes[0] = size;
    return result.expand_symint(sizes);
  }
};

// For a Handler: the op's first argument, which the others follow.
inline c10::IValue* arguments(const c10::OperatorHandle& op, Stack& stack) {
  return &stack[stack.size() - op.schema().arguments().size()];
}

inline Batched at_front(Tensor value) { return {std::move(value), 0}; }

inline SymDimVector prepend(const SymInt& size, SymIntArrayRef sizes) {
  SymDimVector result{size};
  result.append(sizes.begin(), sizes.end());
  return result;
}

// Where an example's dim lies once the batch dim is first.
inline int64_t shifted(int64_t dim, int64_t rank) { return c10::maybe_wrap_dim(dim, rank) + 1; }

// The batch size of each vmap that batches a tensor, whatever other transforms wrap it.
inline SymDimVector batch_sizes(Tensor tensor) {
  SymDimVector sizes;
  while (true) {
    if (const auto* batched = at::functorch::maybeGetBatchedImpl(tensor)) {
      sizes.push_back(batched->value().sym_size(batched->bdim()));
      tensor = batched->value();
    } else if (const auto* tracked = at::functorch::maybeGetTensorWrapper(tensor)) {
      tensor = tracked->value();
    } else if (at::functionalization::impl::isFunctionalTensor(tensor)) {
      tensor = at::functionalization::impl::unsafeGetFunctionalWrapper(tensor)->value();
    } else {
      return sizes;
    }
  }
}

inline bool is_batched(const Tensor& tensor) { return !batch_sizes(tensor).empty(); }

namespace detail {

// The innermost vmap of torch.func.
class Level {
 public:
  Level(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> /*args*/) {
    const auto& layers = at::functorch::getDynamicLayerStack();
    TORCH_CHECK(!layers.empty(), op.operator_name(), ": a tensor has escaped from inside a vmap. ",
                "Return it from the mapped function instead of storing it.");
    id_ = layers.back().layerId();
    size_ = layers.back().batchSize();
  }

  Batched unwrap(const Tensor& tensor) const {
    auto [value, bdim] = at::functorch::unwrapTensorAtLevel(tensor, id_);
    return {std::move(value), bdim, size_};
  }

  Tensor wrap(Batched result) const {
    return at::functorch::makeBatched(std::move(result.value), result.bdim, id_);
  }

 private:
  int64_t id_;
  SymInt size_;
  c10::impl::ExcludeDispatchKeyGuard below_{c10::DispatchKey::FuncTorchBatched};
};

// The innermost level of the older vmap, behind is_grads_batched and jacobian(vectorize=True).
// There one wrapper holds all levels, sorted, so unwrapping peels off its last.
class LegacyLevel {
 public:
  LegacyLevel(const c10::OperatorHandle& /*op*/, c10::ArrayRef<c10::IValue> args) {
    for (const auto& arg : args) {
      const auto* impl = arg.isTensor() ? at::maybeGetBatchedImpl(arg.toTensor()) : nullptr;
      if (impl && impl->bdims().back().level() > id_) {
        id_ = impl->bdims().back().level();
        size_ = impl->value().sym_size(impl->bdims().back().dim());
      }
    }
  }

  Batched unwrap(const Tensor& tensor) const {
    const auto* impl = at::maybeGetBatchedImpl(tensor);
    if (!impl || impl->bdims().back().level() != id_) return {tensor, std::nullopt, size_};
    at::BatchDims outer;
    for (size_t i = 0; i + 1 < impl->bdims().size(); ++i) outer.push_back(impl->bdims()[i]);
    const int64_t dim = impl->bdims().back().dim();
    const auto hidden = std::ranges::count_if(outer, [&](auto d) { return d.dim() < dim; });
    return {outer.empty() ? impl->value() : at::makeBatched(impl->value(), outer), dim - hidden,
            size_};
  }

  Tensor wrap(Batched result) const {
    return result.bdim ? at::addBatchDim(result.value, id_, *result.bdim) : result.value;
  }

 private:
  int64_t id_ = -1;
  SymInt size_;
};

struct NoLevel {};

template <class T, class L>
decltype(auto) argument(const L& level, c10::IValue& arg) {
  if constexpr (std::is_same_v<T, Batched>) {
    return level.unwrap(arg.toTensor());
  } else if constexpr (std::is_same_v<T, std::optional<Batched>>) {
    return arg.isTensor() && arg.toTensor().defined() ? T(level.unwrap(arg.toTensor())) : T();
  } else {
    // From a copy, because a declined call must find its arguments intact.
    c10::IValue copy = arg;
    auto converted = c10::impl::ivalue_to_arg<T, true>::call(copy);
    return converted;
  }
}

template <class T, class L>
void push(const L& level, T result, Stack& stack) {
  if constexpr (std::is_same_v<T, Batched>) {
    stack.emplace_back(result.value.defined() ? level.wrap(std::move(result)) : Tensor());
  } else if constexpr (c10::guts::is_instantiation_of<std::tuple, T>::value) {
    std::apply([&](auto&... each) { (push(level, std::move(each), stack), ...); }, result);
  } else {
    stack.emplace_back(std::move(result));
  }
}

// Calls fn on the arguments at the top of the stack. An empty optional result declines.
template <class L, class R, class... Args>
bool call(R (*fn)(Args...), const L& level, Stack& stack) {
  c10::IValue* args = stack.data() + stack.size() - sizeof...(Args);
  R result = [&]<size_t... i>(std::index_sequence<i...>) {
    return fn(argument<std::decay_t<Args>>(level, args[i])...);
  }(std::index_sequence_for<Args...>());
  if constexpr (c10::guts::is_instantiation_of<std::optional, R>::value) {
    if (!result) return false;
    torch::jit::drop(stack, sizeof...(Args));
    push(level, std::move(*result), stack);
  } else {
    torch::jit::drop(stack, sizeof...(Args));
    push(level, std::move(result), stack);
  }
  return true;
}

template <auto rule, class L>
bool plumb(const c10::OperatorHandle& op, Stack& stack) {
  const auto args = torch::jit::last(stack, op.schema().arguments().size());
  const L level(op, args);
  const auto batched = [&](const c10::IValue& arg) {
    return arg.isTensor() && arg.toTensor().defined() && level.unwrap(arg.toTensor()).bdim;
  };
  if (std::ranges::any_of(args, batched)) return call(rule, level, stack);
  op.callBoxed(stack);  // only an outer vmap batches these
  return true;
}

template <auto fn>
constexpr bool kIsBoxed = std::is_same_v<decltype(fn), Handler>;

template <auto fn>
bool forward(const c10::OperatorHandle& op, Stack& stack) {
  if constexpr (kIsBoxed<fn>) {
    return fn(op, stack);
  } else {
    return call(fn, NoLevel(), stack);
  }
}

template <auto fn>
Links forwarding(std::string_view ops, std::initializer_list<Stage> stages) {
  Links links;
  for (const Stage stage : stages) links.push_back({ops, stage, forward<fn>});
  return links;
}

}  // namespace detail

// The three ways to declare a rule, as in Python. A rule is a function with the op's arguments and
// result. To be able to decline, it returns an optional result. `ops` may name several ops.

// `rule` takes Batched for Tensor and optional<Batched> for Tensor?, and returns Batched or a tuple
// of them. Add Stage::kOlderVmap to serve is_grads_batched too.
template <auto rule>
Links batch_rule(std::string_view ops, std::initializer_list<Stage> stages = {Stage::kBatch}) {
  Links links;
  for (const Stage stage : stages) {
    const bool older = stage == Stage::kOlderVmap;
    links.push_back(
        {ops, stage,
         older ? detail::plumb<rule, detail::LegacyLevel> : detail::plumb<rule, detail::Level>});
  }
  return links;
}

// `fn` takes the arguments as one example sees them, and vmap batches the ops that it calls. To
// serve ops with unlike arguments, it may be a Handler.
template <auto fn>
Links decompose(std::string_view ops, std::initializer_list<Stage> stages = {Stage::kDecompose}) {
  return detail::forwarding<fn>(ops, stages);
}

// As decompose, but under every transform and before any has seen the call. This is how to replace
// a composite op: grad takes it apart before a batch rule could fire. Stage::kForwardMode and
// Stage::kEager reach calls outside transforms.
template <auto fn>
Links intercept(std::string_view ops, std::initializer_list<Stage> stages = {Stage::kIntercept}) {
  return detail::forwarding<fn>(ops, stages);
}

}  // namespace batchrules

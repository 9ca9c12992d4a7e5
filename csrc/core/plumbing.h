// Turns a plain function into a link of an op's chain: unwraps, calls the function and wraps.
#pragma once

#include <optional>
#include <tuple>
#include <utility>

#include "batched.h"
#include "registry.h"

namespace batchrules {

// Returns the op's arguments as an array, in which a Handler may replace them.
inline c10::IValue* arguments(const c10::OperatorHandle& op, Stack& stack) {
  return &stack[stack.size() - op.schema().arguments().size()];
}

inline Batched at_front(Tensor value) { return {std::move(value), 0}; }

inline SymDimVector prepend(const SymInt& size, SymIntArrayRef sizes) {
  SymDimVector result{size};
  result.append(sizes.begin(), sizes.end());
  return result;
}

// Returns where an example's dim lies once the batch dim is first.
inline int64_t shifted(int64_t dim, int64_t rank) { return c10::maybe_wrap_dim(dim, rank) + 1; }

// If this is false, only an outer vmap batches the call, and a rule need only call the op again.
bool batches_any(const auto& level, const OpCall& call) {
  return call.any_tensor([&](const Tensor& x) { return level.unwrap(x).bdim.has_value(); });
}

namespace detail {

struct NoLevel {};

struct BatchOfOne {
  Batched unwrap(const Tensor& tensor) const { return {tensor, std::nullopt, 1}; }
  Tensor wrap(Batched x) const { return x.bdim ? x.value.squeeze(*x.bdim) : x.value; }
};

template <class T, class L>
decltype(auto) argument(const L& level, c10::IValue& arg) {
  if constexpr (std::is_same_v<T, Batched>) {
    return level.unwrap(arg.toTensor());
  } else if constexpr (std::is_same_v<T, std::optional<Batched>>) {
    return is_tensor(arg) ? T(level.unwrap(arg.toTensor())) : T();
  } else {
    // This converts a copy, because a declined call must find its arguments intact.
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
  const L level({op, stack});
  if (batches_any(level, {op, stack})) return call(rule, level, stack);
  op.callBoxed(stack);
  return true;
}

template <auto fn>
bool handler(const c10::OperatorHandle& op, Stack& stack) {
  if constexpr (std::is_same_v<decltype(fn), Handler>) {
    return fn(op, stack);
  } else {
    return call(fn, NoLevel(), stack);
  }
}

}  // namespace detail

// A Handler at Stage::kLooped may answer with this, which runs a batch rule on a batch of one.
// Plain autograd records the ops that the rule calls.
template <auto rule>
bool as_batch_of_one(Stack& stack) {
  return detail::call(rule, detail::BatchOfOne(), stack);
}

// There are three ways to declare a rule, as in Python. A rule is a function with the op's
// arguments and result. To be able to decline, it returns an optional result. `ops` may name
// several ops.

// `rule` takes Batched for Tensor and optional<Batched> for Tensor?, and returns Batched or a tuple
// of them. Add Stage::kOlderVmap to serve is_grads_batched too.
template <auto rule>
Links batch_rule(std::string_view ops, std::initializer_list<Stage> stages = {Stage::kBatch}) {
  return {ops, stages, detail::plumb<rule, Vmap>, detail::plumb<rule, OlderVmap>};
}

// `fn` takes the arguments as one example sees them, and vmap batches the ops that it calls. To
// serve ops with unlike arguments, it may be a Handler.
template <auto fn>
Links decompose(std::string_view ops, std::initializer_list<Stage> stages = {Stage::kDecompose}) {
  return {ops, stages, detail::handler<fn>};
}

// An intercept takes the same `fn`, but runs under every transform, before any has seen the call.
// This is how to replace a composite op, which grad takes apart before a batch rule could run.
// Stage::kEager, kForwardMode and kLooped reach calls outside transforms.
template <auto fn>
Links intercept(std::string_view ops, std::initializer_list<Stage> stages = {Stage::kIntercept}) {
  return {ops, stages, detail::handler<fn>};
}

}  // namespace batchrules

// Unwrap, call the rule, wrap: what turns a plain function into a link of an op's chain.
#pragma once

#include <optional>
#include <tuple>
#include <utility>
#include <vector>

#include "levels.h"
#include "registry.h"

namespace batchrules {

// For a Handler: the op's arguments, as an array on the stack.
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

namespace detail {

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
        {ops, stage, older ? detail::plumb<rule, OlderVmap> : detail::plumb<rule, Vmap>});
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

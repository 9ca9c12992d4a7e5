// Tensors with tangents, computed by plain ops. A formula written on these also gives its own
// directional derivative, wherever it runs and with no autograd engine or transform of its own.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/threshold_backward.h>
#include <ATen/ops/zeros_like.h>

#include <algorithm>
#include <vector>

namespace batchrules::rnn {

struct Dual {
  at::Tensor value;
  at::Tensor tangent{};  // undefined for zero

  explicit operator bool() const { return value.defined(); }

  template <class F>
  Dual map(F linear) const {
    return {linear(value), tangent.defined() ? linear(tangent) : at::Tensor()};
  }

  // Applies the chain rule to an elementwise function's result. `slope` takes that result.
  template <class F>
  Dual chain(const at::Tensor& result, F slope) const {
    return {result, tangent.defined() ? tangent.mul(slope(result)) : at::Tensor()};
  }

  Dual columns(int64_t start, int64_t count) const {
    return map([=](const at::Tensor& t) { return t.slice(-1, start, start + count); });
  }

  std::vector<Dual> unbind(int64_t dim) const {
    const auto values = value.unbind(dim);
    const auto tangents = tangent.defined() ? tangent.unbind(dim) : decltype(values)(values.size());
    std::vector<Dual> result;
    for (size_t i = 0; i < values.size(); ++i) result.push_back({values[i], tangents[i]});
    return result;
  }
};

inline at::Tensor sum_defined(const at::Tensor& a, const at::Tensor& b) {
  return !a.defined() ? b : !b.defined() ? a : a.add(b);
}

template <class F>
Dual product(F f, const Dual& a, const Dual& b) {
  return {f(a.value, b.value),
          sum_defined(a.tangent.defined() ? f(a.tangent, b.value) : at::Tensor(),
                      b.tangent.defined() ? f(a.value, b.tangent) : at::Tensor())};
}

inline Dual operator*(const Dual& a, const Dual& b) {
  return product([](const at::Tensor& x, const at::Tensor& y) { return x.mul(y); }, a, b);
}

// b may broadcast.
inline Dual operator+(const Dual& a, const Dual& b) {
  const bool expand = !a.tangent.defined() && b.tangent.defined();
  return {a.value.add(b.value),
          expand ? b.tangent.expand_as(a.value) : sum_defined(a.tangent, b.tangent)};
}

inline Dual operator-(const Dual& a, const Dual& b) {
  return a + b.map([](const at::Tensor& t) { return t.neg(); });
}

inline Dual one_minus(const Dual& a) {
  const Dual negated = a.map([](const at::Tensor& t) { return t.neg(); });
  return {negated.value.add(1), negated.tangent};
}

inline Dual sigmoid(const Dual& a) {
  return a.chain(a.value.sigmoid(), [](const at::Tensor& y) { return y.sub(y.mul(y)); });
}

inline Dual tanh(const Dual& a) {
  return a.chain(a.value.tanh(), [](const at::Tensor& y) { return y.mul(y).neg().add(1); });
}

inline Dual where_positive(const Dual& a, const at::Tensor& condition) {
  return a.map([&](const at::Tensor& t) { return at::threshold_backward(t, condition, 0); });
}

inline Dual cat(const std::vector<Dual>& parts, int64_t dim) {
  const bool moving = std::ranges::any_of(parts, [](auto& p) { return p.tangent.defined(); });
  std::vector<at::Tensor> values, tangents;
  for (const auto& [value, tangent] : parts) {
    values.push_back(value);
    if (moving) tangents.push_back(tangent.defined() ? tangent : at::zeros_like(value));
  }
  return {at::cat(values, dim), moving ? at::cat(tangents, dim) : at::Tensor()};
}

inline Dual stack(std::vector<Dual> parts, int64_t dim) {
  for (Dual& part : parts) part = part.map([=](const at::Tensor& t) { return t.unsqueeze(dim); });
  return cat(parts, dim);
}

}  // namespace batchrules::rnn

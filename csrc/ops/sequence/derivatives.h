// The derivatives of a loss's three derivative ops, in terms of one another. CTC and the transducer
// share them. There is no third derivative.
//
// J is the Jacobian of the loss's gradient. It is the Hessian, and so symmetric, unless the
// gradient is clamped. `table` is what the forward pass saved. It only saves work: all derivatives
// go to the scores.
//
//   backward(grad, table, scores, ...)             grad times the gradient
//   jvp(direction, table, scores, ...)             the sum of the gradient times direction
//   hvp(grad, direction, table, ..., scores, ...)  grad times J direction, or J^T direction
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "core/autograd.h"

namespace batchrules::sequence {

using at::Tensor;
using Tensors = std::vector<Tensor>;
using Needed = const std::vector<bool>&;

// A tangent, unlike a gradient, need not have its primal's dtype.
inline Tensor cast(const Tensor& tensor, const Tensor& like) {
  return tensor.scalar_type() == like.scalar_type() ? tensor : tensor.to(like.scalar_type());
}

// Sums u times `product` in the dtype of `table`. Where `product` is zero, as it is in the padding,
// u may hold anything, even NaN.
inline Tensor dot(const Tensor& u, const Tensor& product, const Tensor& table,
                  c10::IntArrayRef dims) {
  const Tensor finite = u.where(u.isfinite().logical_or(product.ne(0)), 0);
  return cast(product, table).mul(cast(finite, table)).sum(dims);
}

// A Point calls a loss's ops at fixed scores, and casts their operands. It has these members:
//
//   Point::at(table, args)               makes one from the arguments of any of the ops
//   backward(grad), jvp(direction), hvp(grad, direction, transposed)
//   curvature(u, direction, transposed)  the sum of u times hvp(1, direction, transposed)
//   Point::is_transposed(args)           reads that option from the arguments of hvp
//   Point::kScoresInHvp                  the index of the scores among them
//   Point::kName                         the loss's name in errors
template <class Point>
class Formulas {
 public:
  // Each of these returns an op's Autograd kernel, given the name of its node.
  static torch::CppFunction of_backward(const char* node) {
    return autograd_kernel({node, {0}, {}, backward_vjp, backward_jvp});
  }
  static torch::CppFunction of_jvp(const char* node) {
    return autograd_kernel({node, {0}, {}, jvp_vjp, jvp_jvp});
  }
  static torch::CppFunction of_hvp(const char* node) {
    return autograd_kernel({node, {0}, {}, hvp_vjp, hvp_jvp});
  }

 private:
  static Tensors backward_vjp(const Primals& primals, at::TensorList grads, Needed needed) {
    const Point point = Point::at(primals.tensor(1), primals.args);
    Tensors result(3);
    if (needed[0]) result[0] = point.jvp(grads[0]);
    if (needed[2]) result[2] = point.hvp(primals.tensor(0), grads[0], /*transposed=*/true);
    return result;
  }

  static Tensors backward_jvp(const Primals& primals, at::TensorList tangents) {
    const Point point = Point::at(primals.tensor(1), primals.args);
    Tensor result;
    if (tangents[0].defined()) result = point.backward(tangents[0]);
    if (tangents[2].defined()) {
      result = plus(result, point.hvp(primals.tensor(0), tangents[2], /*transposed=*/false));
    }
    return {result};
  }

  static Tensors jvp_vjp(const Primals& primals, at::TensorList grads, Needed needed) {
    const Point point = Point::at(primals.tensor(1), primals.args);
    Tensors result(3);
    if (needed[0]) result[0] = point.backward(grads[0]);
    if (needed[2]) result[2] = point.hvp(grads[0], primals.tensor(0), /*transposed=*/true);
    return result;
  }

  static Tensors jvp_jvp(const Primals& primals, at::TensorList tangents) {
    const Point point = Point::at(primals.tensor(1), primals.args);
    Tensor result;
    if (tangents[0].defined()) result = point.jvp(tangents[0]);
    if (tangents[2].defined()) {
      result = plus(result, point.curvature(tangents[2], primals.tensor(0), /*transposed=*/true));
    }
    return {result};
  }

  static Tensors hvp_vjp(const Primals& primals, at::TensorList grads, Needed needed) {
    refuse_third_derivative(needed[Point::kScoresInHvp]);
    const Point point = Point::at(primals.tensor(2), primals.args);
    const bool transposed = Point::is_transposed(primals.args);
    Tensors result(2);
    if (needed[0]) result[0] = point.curvature(grads[0], primals.tensor(1), transposed);
    if (needed[1]) result[1] = point.hvp(primals.tensor(0), grads[0], !transposed);
    return result;
  }

  static Tensors hvp_jvp(const Primals& primals, at::TensorList tangents) {
    refuse_third_derivative(tangents[Point::kScoresInHvp].defined());
    const Point point = Point::at(primals.tensor(2), primals.args);
    const bool transposed = Point::is_transposed(primals.args);
    Tensor result;
    if (tangents[0].defined()) result = point.hvp(tangents[0], primals.tensor(1), transposed);
    if (tangents[1].defined()) {
      result = plus(result, point.hvp(primals.tensor(0), tangents[1], transposed));
    }
    return {result};
  }

  static Tensor plus(const Tensor& a, const Tensor& b) { return a.defined() ? a.add(b) : b; }

  static void refuse_third_derivative(bool asked) {
    TORCH_CHECK_NOT_IMPLEMENTED(
        !asked, Point::kName,
        ": the third derivative is not implemented.\nIf none is wanted, "
        "detach what requires grad: torch.compile prepares a backward pass for it.");
  }
};

}  // namespace batchrules::sequence

// The derivatives of attention that the fused kernel lacks, in plain differentiable ops.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/_safe_softmax.h>

#include <limits>
#include <vector>

namespace batchrules::attention {

using at::Tensor;

// The differentiable arguments, or a tangent or a gradient for each. Undefined stands for zero.
struct Operands {
  Tensor query, key, value, mask;
};

// Attention at one point, with its weights written out: out = weights @ value, where
// weights = softmax(scores) and scores = scale * query @ key^T + mask.
class UnfusedAttention {
 public:
  UnfusedAttention(const Operands& at, bool is_causal, double scale)
      : dtype_(at.query.scalar_type()),
        groups_(at.key.sym_size(1)),
        group_size_(at.query.sym_size(1) / groups_),
        scale_(scale),
        at_(widen(at)) {
    Tensor s = plus(times(at_.query.mul(scale_), transposed(at_.key)), at_.mask);
    if (is_causal) {
      const Tensor all = s.new_ones_symint({s.sym_size(2), s.sym_size(3)}, at::kBool);
      s = s.masked_fill(all.triu(1), -std::numeric_limits<double>::infinity());
    }
    weights_ = at::_safe_softmax(s, -1);  // a fully masked row has no weight at all
  }

  Tensor output_tangent(const Operands& tangents) const {
    const Operands t = widen(tangents);
    return narrow(plus(times(weights_tangent(t), at_.value), times(weights_, t.value)));
  }

  // The mask's gradient has the scores' shape; autograd sums it to the mask's.
  Operands gradients(const Tensor& grad_out) const {
    const Tensor grad = widen(grad_out);
    const Tensor scores = through_softmax(times(grad, transposed(at_.value)));
    return finish({times(scores, at_.key), times(transposed(scores), at_.query),
                   times(transposed(weights_), grad), scores});
  }

  // Returns how gradients(grad_out) moves as the operands and grad_out do.
  Operands gradients_tangent(const Tensor& grad_out, const Operands& tangents,
                             const Tensor& grad_out_tangent) const {
    const Operands t = widen(tangents);
    const Tensor grad = widen(grad_out), grad_t = widen(grad_out_tangent);
    const Tensor weights_t = weights_tangent(t);

    Tensor centred = times(grad, transposed(at_.value));
    centred = centred.sub(weights_.mul(centred).sum(-1, true));
    const Tensor scores = weights_.mul(centred);  // the gradient of the scores
    Tensor scores_t = through_softmax(
        plus(times(grad_t, transposed(at_.value)), times(grad, transposed(t.value))));
    if (weights_t.defined())
      scores_t = plus(scores_t, minus_weighted_row_sum(weights_t.mul(centred)));

    return finish({plus(times(scores_t, at_.key), times(scores, t.key)),
                   plus(times(transposed(scores_t), at_.query), times(transposed(scores), t.query)),
                   plus(times(transposed(weights_t), grad), times(transposed(weights_), grad_t)),
                   scores_t});
  }

 private:
  static Tensor plus(const Tensor& a, const Tensor& b) {
    return !a.defined() ? b : !b.defined() ? a : a.add(b);
  }
  static Tensor times(const Tensor& a, const Tensor& b) {
    return a.defined() && b.defined() ? a.matmul(b) : Tensor();
  }
  static Tensor transposed(const Tensor& x) { return x.defined() ? x.transpose(-1, -2) : x; }

  // Takes each row's sum off it, in proportion to the weights.
  Tensor minus_weighted_row_sum(const Tensor& x) const {
    return x.sub(weights_.mul(x.sum(-1, true)));
  }

  // Softmax's Jacobian is symmetric, so this serves both modes.
  Tensor through_softmax(const Tensor& x) const {
    return x.defined() ? minus_weighted_row_sum(weights_.mul(x)) : x;
  }

  Tensor weights_tangent(const Operands& t) const {
    const Tensor products =
        plus(times(t.query, transposed(at_.key)), times(at_.query, transposed(t.key)));
    return through_softmax(plus(products.defined() ? products.mul(scale_) : products, t.mask));
  }

  // Half precision is computed in float32, as the fused kernel does.
  Tensor widen(const Tensor& x) const {
    return x.defined() ? x.to(dtype_ == at::kDouble ? at::kDouble : at::kFloat) : x;
  }
  Tensor narrow(const Tensor& x) const { return x.defined() ? x.to(dtype_) : x; }

  // Widens the operands, and gives each query head its own copy of its group's key and value.
  Operands widen(const Operands& x) const {
    const auto repeat_heads = [&](const Tensor& y) {
      return y.defined() && group_size_ != 1 ? y.repeat_interleave_symint(group_size_, 1) : y;
    };
    return {widen(x.query), repeat_heads(widen(x.key)), repeat_heads(widen(x.value)),
            widen(x.mask)};
  }

  // Applies the scale that gradients of query and key still lack, and undoes widen.
  Operands finish(const Operands& x) const {
    const auto scaled = [&](const Tensor& y) { return y.defined() ? y.mul(scale_) : y; };
    const auto sum_heads = [&](const Tensor& y) {
      return y.defined() && group_size_ != 1 ? y.unflatten_symint(1, {groups_, group_size_}).sum(2)
                                             : y;
    };
    return {narrow(scaled(x.query)), narrow(scaled(sum_heads(x.key))), narrow(sum_heads(x.value)),
            x.mask};
  }

  c10::impl::ExcludeDispatchKeyGuard no_autocast_{c10::autocast_dispatch_keyset};
  at::ScalarType dtype_;
  c10::SymInt groups_, group_size_;
  double scale_;
  Operands at_;
  Tensor weights_;
};

}  // namespace batchrules::attention

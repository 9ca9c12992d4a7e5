// The ops' derivatives. First-order reverse mode stays in the fused kernel; the rest goes to
// formulas.h.
#include "core/autograd.h"
#include "formulas.h"
#include "ops.h"

namespace batchrules::attention {
namespace {

// The ops share their first six arguments. The backward op takes `out` and `logsumexp` only
// to avoid recomputing them, so no derivative flows through those two.

constexpr size_t kMask = 3, kIsCausal = 4, kScale = 5, kGrad = 8;

UnfusedAttention unfused(const Primals& primals) {
  const Tensor query = primals.tensor(0);
  const double scale = scale_or_default(primals.args[kScale].toOptional<double>(), query);
  return {{query, primals.tensor(1), primals.tensor(2), primals.tensor(kMask)},
          primals.args[kIsCausal].toBool(),
          scale};
}

std::vector<Tensor> as_list(const Operands& x) { return {x.query, x.key, x.value, x.mask}; }

std::vector<Tensor> forward_vjp(const Primals& primals, at::TensorList grads,
                                const std::vector<bool>& needed) {
  if (needed[kMask]) return as_list(unfused(primals).gradients(grads[0]));
  Stack arguments = primals.args;
  arguments.insert(arguments.end(), {primals.outputs[0].detach(), primals.outputs[1], grads[0]});
  return dispatch(kBackward, std::move(arguments));
}

std::vector<Tensor> forward_jvp(const Primals& primals, at::TensorList t) {
  return {unfused(primals).output_tangent({t[0], t[1], t[2], t[kMask]})};
}

// A Hessian is symmetric, so pulling gradients back through it is pushing them forward.
std::vector<Tensor> backward_vjp(const Primals& primals, at::TensorList grads,
                                 const std::vector<bool>& needed) {
  const UnfusedAttention attention = unfused(primals);
  const Operands direction{grads[0], grads[1], grads[2], Tensor()};
  std::vector<Tensor> result;
  if (needed[0] || needed[1] || needed[2] || needed[kMask]) {
    result = as_list(attention.gradients_tangent(primals.tensor(kGrad), direction, Tensor()));
  }
  result.resize(kGrad + 1);
  if (needed[kGrad]) result[kGrad] = attention.output_tangent(direction);
  return result;
}

std::vector<Tensor> backward_jvp(const Primals& primals, at::TensorList t) {
  const Operands result = unfused(primals).gradients_tangent(
      primals.tensor(kGrad), {t[0], t[1], t[2], t[kMask]}, t[kGrad]);
  return {result.query, result.key, result.value};
}

TORCH_LIBRARY_IMPL(batchrules, Autograd, m) {
  m.impl("attention",
         autograd_kernel({"AttentionBackward", {0}, {0, 1}, forward_vjp, forward_jvp}));
  m.impl("attention_backward",
         autograd_kernel({"AttentionBackwardBackward", {0, 1, 2}, {}, backward_vjp, backward_jvp}));
}

}  // namespace
}  // namespace batchrules::attention

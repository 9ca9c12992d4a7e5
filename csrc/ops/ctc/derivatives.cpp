// The ops' derivatives, in terms of one another. There is no third derivative.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "core/autograd.h"
#include "core/unwrapped.h"
#include "ops.h"
#include "ops/sequence_losses.h"

namespace batchrules::ctc {
namespace {

using at::TensorList;
using Tensors = std::vector<Tensor>;
using Needed = const std::vector<bool>&;

Tensor plus(const Tensor& a, const Tensor& b) {
  return !a.defined() ? b : !b.defined() ? a : a.add(b);
}

// A tangent, unlike a gradient, need not have its primal's dtype.
Tensor cast(const Tensor& tangent, const Tensor& primal) {
  return tangent.to(primal.scalar_type());
}

// u times the Hessian times v, for each entry of the loss.
Tensor curvature(const Tensor& u, const Tensor& v, const Tensor& occupancy, Problem p) {
  const Shapes shapes(p, {.grad = {}, .direction = {}, .occupancy = occupancy});
  // Expanded, so that utterances which share their scores are not summed.
  c10::SymDimVector sizes = shapes.vmap;
  sizes.append(p.log_probs.sym_sizes().begin() + p.vmap_dims, p.log_probs.sym_sizes().end());
  p.log_probs = p.log_probs.expand_symint(sizes);
  const Tensor product =
      hvp(occupancy.new_ones_symint(shapes.loss()), v.expand_symint(sizes), occupancy, p);

  // u may hold anything, even NaN, in padded frames.
  const Tensor finite = u.where(u.isfinite().logical_or(product.ne(0)), 0);
  std::vector<int64_t> dims{p.vmap_dims, -1};
  if (shapes.batched && shapes.reduced) dims.push_back(-2);
  return cast(product, occupancy).mul(finite).sum(dims);
}

// ctc_loss_forward(occupancy, log_probs, ...)

Tensors forward_vjp(const Call& call, TensorList grads, Needed needed) {
  if (!needed[1]) return {};
  return {Tensor(), backward(grads[0], call.tensor(0), Problem::from(call.args))};
}

Tensors forward_jvp(const Call& call, TensorList tangents) {
  const Problem p = Problem::from(call.args);
  if (!tangents[1].defined()) return {};
  return {jvp(cast(tangents[1], p.log_probs), call.tensor(0), p)};
}

// ctc_loss_backward(grad, occupancy, log_probs, ...)

Tensors backward_vjp(const Call& call, TensorList grads, Needed needed) {
  const Problem p = Problem::from(call.args);
  const Tensor grad = call.tensor(0), occupancy = call.tensor(1);
  Tensors result(3);
  if (needed[0]) result[0] = jvp(grads[0], occupancy, p);
  if (needed[2]) result[2] = hvp(grad, grads[0], occupancy, p);
  return result;
}

Tensors backward_jvp(const Call& call, TensorList tangents) {
  const Problem p = Problem::from(call.args);
  const Tensor grad = call.tensor(0), occupancy = call.tensor(1);
  Tensor result;
  if (tangents[0].defined()) result = backward(cast(tangents[0], grad), occupancy, p);
  if (tangents[2].defined())
    result = plus(result, hvp(grad, cast(tangents[2], p.log_probs), occupancy, p));
  return {result};
}

// ctc_loss_jvp(direction, occupancy, log_probs, ...)

Tensors jvp_vjp(const Call& call, TensorList grads, Needed needed) {
  const Problem p = Problem::from(call.args);
  const Tensor direction = call.tensor(0), occupancy = call.tensor(1);
  Tensors result(3);
  if (needed[0]) result[0] = backward(grads[0], occupancy, p);
  if (needed[2]) result[2] = hvp(grads[0], direction, occupancy, p);
  return result;
}

Tensors jvp_jvp(const Call& call, TensorList tangents) {
  const Problem p = Problem::from(call.args);
  const Tensor direction = call.tensor(0), occupancy = call.tensor(1);
  Tensor result;
  if (tangents[0].defined()) result = jvp(cast(tangents[0], p.log_probs), occupancy, p);
  if (tangents[2].defined()) {
    result = plus(result, curvature(cast(tangents[2], p.log_probs), direction, occupancy, p));
  }
  return {result};
}

// ctc_loss_hvp(grad, direction, occupancy, log_probs, ...)

Tensors hvp_vjp(const Call& call, TensorList grads, Needed needed) {
  refuse_third_derivative("ctc_loss", needed[3]);
  const Problem p = Problem::from(call.args);
  const Tensor grad = call.tensor(0), direction = call.tensor(1), occupancy = call.tensor(2);
  Tensors result(2);
  if (needed[0]) result[0] = curvature(grads[0], direction, occupancy, p);
  if (needed[1]) result[1] = hvp(grad, grads[0], occupancy, p);
  return result;
}

Tensors hvp_jvp(const Call& call, TensorList tangents) {
  refuse_third_derivative("ctc_loss", tangents[3].defined());
  const Problem p = Problem::from(call.args);
  const Tensor grad = call.tensor(0), direction = call.tensor(1), occupancy = call.tensor(2);
  Tensor result;
  if (tangents[0].defined()) result = hvp(cast(tangents[0], grad), direction, occupancy, p);
  if (tangents[1].defined())
    result = plus(result, hvp(grad, cast(tangents[1], p.log_probs), occupancy, p));
  return {result};
}

void skip_autograd(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                   torch::jit::Stack* stack) {
  const at::AutoDispatchBelowADInplaceOrView below;
  op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
}

// ctc_loss pays for the occupancy, and so for the backward recursion, only if a derivative may be
// taken. Each level of nested transforms decides for itself.
void loss_autograd(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                   torch::jit::Stack* stack) {
  Problem p = Problem::from(*stack);
  const bool reverse = c10::GradMode::is_enabled() && p.log_probs.requires_grad();
  if (!reverse && !p.log_probs._fw_grad(/*level=*/0).defined())
    return skip_autograd(op, keys, stack);
  torch::jit::drop(*stack, p.fields());
  // Outside torch.func.grad stock saves copies of these, so we do too. The caller may edit them
  // before the backward pass, or may have made them in inference mode.
  if (reverse && !has_grad_wrapper(p.log_probs)) {
    p.input_lengths = p.input_lengths.clone();
    p.target_lengths = p.target_lengths.clone();
  }
  // Stock converts other targets to int64 under any transform, which copies them.
  if (reverse && p.targets.scalar_type() != at::kLong) p.targets = p.targets.clone();
  stack->emplace_back(forward(occupancy(p), p));
}

TORCH_LIBRARY_IMPL(batchrules, Autograd, m) {
  for (const std::string family : kFamilies) {
    const auto implement = [&](const char* part, torch::CppFunction kernel) {
      m.impl((family + part).c_str(), std::move(kernel));
    };
    implement("", torch::CppFunction::makeFromBoxedFunction<loss_autograd>());
    implement("_occupancy", torch::CppFunction::makeFromBoxedFunction<skip_autograd>());
    implement("_forward", autograd_kernel({"CtcLossBackward", {0}, {}, forward_vjp, forward_jvp}));
    implement("_backward",
              autograd_kernel({"CtcLossBackwardBackward", {0}, {}, backward_vjp, backward_jvp}));
    implement("_jvp", autograd_kernel({"CtcLossJvpBackward", {0}, {}, jvp_vjp, jvp_jvp}));
    implement("_hvp", autograd_kernel({"CtcLossHvpBackward", {0}, {}, hvp_vjp, hvp_jvp}));
  }
}

}  // namespace
}  // namespace batchrules::ctc

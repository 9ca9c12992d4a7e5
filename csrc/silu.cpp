// SiLU with a backward that stays fused. torch.func.grad records a graph of its backward pass, and
// then torch's own SiLU spells its derivative out in six ops, each with a result to keep.
#include <ATen/ops/silu.h>
#include <ATen/ops/silu_backward.h>

#include "autograd.h"
#include "define.h"
#include "plumbing.h"

namespace batchrules {
namespace {

constexpr const char* kForward = "batchrules::silu";
constexpr const char* kBackward = "batchrules::silu_backward";

Tensor forward_kernel(const Tensor& x) { return at::silu(x); }
Tensor backward_kernel(const Tensor& grad, const Tensor& x) { return at::silu_backward(grad, x); }

Tensor fused_silu(const Tensor& x) {
  static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(kForward, "");
  return op.typed<decltype(forward_kernel)>().call(x);
}

// grad * silu'(x)
Tensor times_slope(const Tensor& grad, const Tensor& x) {
  static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(kBackward, "");
  return op.typed<decltype(backward_kernel)>().call(grad, x);
}

// silu''(x) = s (1 - s) (2 + x (1 - 2 s)), where s is the sigmoid of x.
Tensor curvature(const Tensor& x) {
  const Tensor s = x.sigmoid(), rest = x.neg().sigmoid();
  return s.mul(rest).mul(x.mul(rest.sub(s)).add(2));
}

std::vector<Tensor> forward_jvp(const Call& call, at::TensorList tangents) {
  return {times_slope(tangents[0], call.tensor(0))};
}

std::vector<Tensor> forward_vjp(const Call& call, at::TensorList grads, const std::vector<bool>&) {
  return forward_jvp(call, grads);
}

std::vector<Tensor> backward_jvp(const Call& call, at::TensorList tangents) {
  const Tensor grad = call.tensor(0), x = call.tensor(1);
  if (!tangents[1].defined()) return {times_slope(tangents[0], x)};
  const Tensor through_x = tangents[1].mul(grad).mul(curvature(x));
  return {tangents[0].defined() ? through_x.add(times_slope(tangents[0], x)) : through_x};
}

std::vector<Tensor> backward_vjp(const Call& call, at::TensorList grads,
                                 const std::vector<bool>& needed) {
  const Tensor grad = call.tensor(0), x = call.tensor(1);
  return {needed[0] ? times_slope(grads[0], x) : Tensor(),
          needed[1] ? grads[0].mul(grad).mul(curvature(x)) : Tensor()};
}

Batched forward_rule(Batched x) { return {fused_silu(x.value), x.bdim}; }

Batched backward_rule(Batched grad, Batched x) {
  const int64_t rank = std::max(grad.rank(), x.rank());
  return at_front(times_slope(grad.aligned(rank), x.aligned(rank)));
}

std::optional<Tensor> silu_intercept(const Tensor& x) {
  const bool recorded = x.requires_grad() && c10::GradMode::is_enabled();
  // A compiler fuses the six ops itself, and an exported graph is better off with torch's own.
  const bool traced = c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Python);
  if (!recorded || traced || !x.is_floating_point() || x.is_nested() ||
      x.layout() != at::kStrided) {
    return std::nullopt;
  }
  return fused_silu(x);
}

TORCH_LIBRARY_FRAGMENT(batchrules, m) {
  define_with_out(m, "silu", "Tensor self", 1);
  define_with_out(m, "silu_backward", "Tensor grad, Tensor self", 1);
}

TORCH_LIBRARY_IMPL(batchrules, CompositeExplicitAutograd, m) {
  m.impl("silu", forward_kernel);
  m.impl("silu_backward", backward_kernel);
}

TORCH_LIBRARY_IMPL(batchrules, Autograd, m) {
  m.impl("silu", autograd_kernel({"SiluBackward", {0}, {}, forward_vjp, forward_jvp}));
  m.impl("silu_backward",
         autograd_kernel({"SiluBackwardBackward", {0}, {}, backward_vjp, backward_jvp}));
}

const Family activations("activations", {
                                            intercept<silu_intercept>("aten::silu"),
                                            batch_rule<forward_rule>(kForward),
                                            batch_rule<backward_rule>(kBackward),
                                            legacy_batch_rule<backward_rule>(kBackward),
                                        });

}  // namespace
}  // namespace batchrules

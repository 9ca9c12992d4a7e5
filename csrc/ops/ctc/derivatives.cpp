// The ops' Autograd kernels. ops/sequence/derivatives.h has the formulas of the second order.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "core/autograd.h"
#include "core/unwrapped.h"
#include "ops.h"
#include "ops/sequence/derivatives.h"

namespace batchrules::ctc {
namespace {

using sequence::cast;
using sequence::Needed;
using sequence::Tensors;

// Calls the derivative ops at fixed scores. The Hessian is symmetric, so `transposed` is ignored.
struct Point {
  static constexpr const char* kName = "ctc_loss";
  static constexpr size_t kScoresInHvp = 3;

  Tensor occupancy;
  Problem p;

  static Point at(const Tensor& occupancy, c10::ArrayRef<c10::IValue> args) {
    return {occupancy, Problem::from(args)};
  }

  static bool is_transposed(c10::ArrayRef<c10::IValue> /*args*/) { return false; }

  Tensor backward(const Tensor& grad) const {
    return run("_backward", {cast(grad, occupancy), occupancy}, p);
  }

  Tensor jvp(const Tensor& direction) const {
    return run("_jvp", {cast(direction, p.log_probs), occupancy}, p);
  }

  Tensor hvp(const Tensor& grad, const Tensor& direction, bool /*transposed*/) const {
    return run("_hvp", {cast(grad, occupancy), cast(direction, p.log_probs), occupancy}, p);
  }

  Tensor curvature(const Tensor& u, const Tensor& direction, bool /*transposed*/) const {
    const Shapes shapes(p, {.grad = {}, .direction = {}, .occupancy = occupancy});
    // The scores are expanded, so that utterances which share them are not summed.
    c10::SymDimVector sizes = shapes.vmap;
    sizes.append(p.log_probs.sym_sizes().begin() + p.vmap_dims, p.log_probs.sym_sizes().end());
    Problem expanded = p;
    expanded.log_probs = p.log_probs.expand_symint(sizes);
    const Tensor product =
        run("_hvp",
            {occupancy.new_ones_symint(shapes.loss()), direction.expand_symint(sizes), occupancy},
            expanded);
    std::vector<int64_t> dims{p.vmap_dims, -1};
    if (shapes.batched && shapes.reduced) dims.push_back(-2);
    return sequence::dot(cast(u, p.log_probs), product, occupancy, dims);
  }
};

// The next two differentiate ctc_loss_forward(occupancy, log_probs, ...).

Tensors forward_vjp(const Primals& primals, at::TensorList grads, Needed needed) {
  if (!needed[1]) return {};
  return {Tensor(), Point::at(primals.tensor(0), primals.args).backward(grads[0])};
}

Tensors forward_jvp(const Primals& primals, at::TensorList tangents) {
  if (!tangents[1].defined()) return {};
  return {Point::at(primals.tensor(0), primals.args).jvp(tangents[1])};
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
  const bool reverse = needs_gradient(p.log_probs);
  if (!reverse && !has_tangent(p.log_probs)) return skip_autograd(op, keys, stack);
  torch::jit::drop(*stack, p.fields());
  // Outside torch.func.grad stock saves copies of these, so we do too. The caller may edit them
  // before the backward pass, or may have made them in inference mode.
  if (reverse && !is_grad_wrapper(p.log_probs)) {
    p.input_lengths = p.input_lengths.clone();
    p.target_lengths = p.target_lengths.clone();
  }
  // Stock converts other targets to int64 under any transform, which copies them.
  if (reverse && p.targets.scalar_type() != at::kLong) p.targets = p.targets.clone();
  stack->emplace_back(run("_forward", {run("_occupancy", {}, p)}, p));
}

TORCH_LIBRARY_IMPL(batchrules, Autograd, m) {
  using Formulas = sequence::Formulas<Point>;
  for (const std::string family : kFamilies) {
    const auto implement = [&](const char* part, torch::CppFunction kernel) {
      m.impl((family + part).c_str(), std::move(kernel));
    };
    implement("", torch::CppFunction::makeFromBoxedFunction<loss_autograd>());
    implement("_occupancy", torch::CppFunction::makeFromBoxedFunction<skip_autograd>());
    implement("_forward", autograd_kernel({"CtcLossBackward", {0}, {}, forward_vjp, forward_jvp}));
    implement("_backward", Formulas::of_backward("CtcLossBackwardBackward"));
    implement("_jvp", Formulas::of_jvp("CtcLossJvpBackward"));
    implement("_hvp", Formulas::of_hvp("CtcLossHvpBackward"));
  }
}

}  // namespace
}  // namespace batchrules::ctc

// The backward of activations whose derivative is costly. Torch's CPU kernel uses vectors only if
// the gradient and the input are laid out alike, and is several times slower if a transpose follows
// the activation. One copy of the input costs less. The result keeps the gradient's layout.
#include <ATen/ops/_prelu_kernel_backward.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/silu_backward.h>

#include "core/plumbing.h"

namespace batchrules {
namespace {

constexpr int64_t kFewestElements = 4096;  // timed by "gelu, transposed" in benchmarks/rules.py

// Returns the dim along which elements are adjacent, or -1.
int64_t inner_dim(const Tensor& tensor) {
  for (int64_t d = tensor.dim() - 1; d >= 0; --d) {
    if (tensor.stride(d) == 1 && tensor.size(d) > 1) return d;
  }
  return -1;
}

// Copies the input to the layout of the gradient, if that pays. Both then have the batch dim first.
std::optional<Tensor> laid_out_alike(const Batched& grad, const Batched& input) {
  const Tensor &g = grad.value, &x = input.value;
  if (grad.bdim != 0 || input.bdim != 0 || !x.is_cpu() || is_batched(g) || is_batched(x)) return {};
  for (const Tensor& each : {g, x}) {
    if (each.layout() != at::kStrided || is_symbolic(each)) return {};
  }
  if (x.numel() < kFewestElements || g.sizes() != x.sizes() || g.dtype() != x.dtype()) return {};
  if (inner_dim(g) == inner_dim(x) || !g.is_non_overlapping_and_dense()) return {};
  return at::empty_like(g).copy_(x);
}

std::optional<Batched> gelu_backward_rule(Batched grad, Batched input, std::string_view form) {
  // The exact form gains nothing from vectors in float64, and oneDNN takes a contiguous input.
  const bool gains = input.value.dtype() == at::kFloat && !input.value.is_contiguous_or_false();
  if (form == "none" && !gains) return std::nullopt;
  const auto x = laid_out_alike(grad, input);
  return x ? std::optional(at_front(at::gelu_backward(grad.value, *x, form))) : std::nullopt;
}

std::optional<Batched> silu_backward_rule(Batched grad, Batched input) {
  const auto x = laid_out_alike(grad, input);
  return x ? std::optional(at_front(at::silu_backward(grad.value, *x))) : std::nullopt;
}

// Stock's rule fails in a nested vmap, and if the weight is one number for each example.
std::tuple<Batched, Batched> prelu_backward_rule(Batched grad, Batched input, Batched weight) {
  const int64_t rank = std::max({grad.rank(), input.rank(), weight.rank()});
  const auto [of_input, of_weight] =
      at::_prelu_kernel_backward(grad.aligned(rank), input.aligned(rank), weight.aligned(rank));
  return {at_front(of_input), at_front(of_weight)};
}

const Family family("activations", {
                                       batch_rule<gelu_backward_rule>("gelu_backward"),
                                       batch_rule<prelu_backward_rule>("_prelu_kernel_backward"),
                                       batch_rule<silu_backward_rule>("silu_backward"),
                                   });

}  // namespace
}  // namespace batchrules

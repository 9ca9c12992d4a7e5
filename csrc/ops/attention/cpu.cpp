// The ops' kernels, which call torch's fused ones for the CPU.
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward.h>
#include <torch/library.h>

#include "formulas.h"
#include "ops.h"

namespace batchrules::attention {
namespace {

// Torch's kernel takes for granted that each row is contiguous and that rows do not overlap. Only
// whole matrices may be expanded.
Tensor dense_rows(const Tensor& x) {
  bool dense = x.sym_stride(3) == 1 && x.sym_stride(2) >= x.sym_size(3);
  for (int64_t d = 0; dense && d < 2; ++d) {
    dense = x.sym_stride(d) == 0 || x.sym_stride(d) >= x.sym_size(3);
  }
  return dense ? x : x.clone(at::MemoryFormat::Contiguous);
}

Mask kernel_mask(const Mask& mask, const Tensor& query) {
  if (!mask || !mask->defined()) return std::nullopt;
  const bool mixed_half = mask->scalar_type() == at::kFloat && query.element_size() == 2;
  const Tensor result = mixed_half ? *mask : mask->to(query.scalar_type());
  return result.sym_stride(3) == 1 ? result : result.contiguous();
}

Outputs forward_kernel(const Tensor& query, const Tensor& key, const Tensor& value,
                       const Mask& mask, bool is_causal, Scale scale) {
  check_operands(query, key, value, mask);
  const auto wide = query.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
  if (query.sym_numel() == 0 || key.sym_numel() == 0) {
    return {query.new_zeros_symint(query.sym_sizes()),
            query.new_zeros_symint(query.sym_sizes().slice(0, 3), wide)};
  }
  const auto [out, logsumexp] = at::_scaled_dot_product_flash_attention_for_cpu(
      dense_rows(query), dense_rows(key), dense_rows(value), 0, is_causal, kernel_mask(mask, query),
      scale);
  // Older versions of torch give a fake logsumexp in float32 even where the real one is float64.
  return {out, logsumexp.scalar_type() == wide ? logsumexp : logsumexp.to(wide)};
}

Gradients backward_kernel(const Tensor& query, const Tensor& key, const Tensor& value,
                          const Mask& mask, bool is_causal, Scale scale, const Tensor& out,
                          const Tensor& logsumexp, const Tensor& grad) {
  check_operands(query, key, value, mask);
  check_backward_operands(query, out, logsumexp, grad);
  if (query.sym_numel() == 0 || key.sym_numel() == 0) {
    const auto zeros = [](const Tensor& x) { return x.new_zeros_symint(x.sym_sizes()); };
    return {zeros(query), zeros(key), zeros(value)};
  }
  return at::_scaled_dot_product_flash_attention_for_cpu_backward(
      grad, dense_rows(query), dense_rows(key), dense_rows(value), dense_rows(out), logsumexp, 0,
      is_causal, kernel_mask(mask, query), scale);
}

// Rounding a logsumexp of this size changes the weights by about 1e-9 in float64, 1e-4 in float32.
constexpr double kHugeDouble = 1e7, kHugeFloat = 1e3;

// The fused backward recovers each weight as exp(score - logsumexp). In a row that a huge finite
// number masks throughout, logsumexp has lost its digits, and the weights no longer add up to 1.
Gradients cpu_backward_kernel(const Tensor& query, const Tensor& key, const Tensor& value,
                              const Mask& mask, bool is_causal, Scale scale, const Tensor& out,
                              const Tensor& logsumexp, const Tensor& grad) {
  const Gradients fused =
      backward_kernel(query, key, value, mask, is_causal, scale, out, logsumexp, grad);
  const double huge = logsumexp.scalar_type() == at::kDouble ? kHugeDouble : kHugeFloat;
  if (!mask || !mask->defined() || !logsumexp.lt(-huge).any().item<bool>()) return fused;
  const Operands exact =
      UnfusedAttention({query, key, value, *mask}, is_causal, scale_or_default(scale, query))
          .gradients(grad);
  // Copied, to keep the strides that fake tensors predict.
  return {std::get<0>(fused).copy_(exact.query), std::get<1>(fused).copy_(exact.key),
          std::get<2>(fused).copy_(exact.value)};
}

// The kernels call only torch's ops, so they serve fake tensors too.
TORCH_LIBRARY_IMPL(batchrules, CompositeExplicitAutograd, m) {
  m.impl("attention", forward_kernel);
  m.impl("attention_backward", backward_kernel);
}

TORCH_LIBRARY_IMPL(batchrules, CPU, m) { m.impl("attention_backward", cpu_backward_kernel); }

}  // namespace
}  // namespace batchrules::attention

// Sends torch's attention ops to a kernel that the active transforms can take.
#include <ATen/Context.h>
#include <ATen/ops/_scaled_dot_product_attention_math.h>
#include <ATen/ops/full.h>
#include <ATen/ops/where.h>

#include "core/plumbing.h"
#include "ops.h"

namespace batchrules::attention {
namespace {

Mask with_four_dims(Mask mask) {
  while (mask && mask->defined() && mask->dim() < 4) mask = mask->unsqueeze(0);
  return mask;
}

// The next two stand in for torch's fused ops. Those are met in a direct call, in an example that
// runs alone, and in a batched backward pass after an eager forward one.

std::optional<Outputs> fused(const Tensor& query, const Tensor& key, const Tensor& value,
                             double dropout_p, bool is_causal, Mask mask, Scale scale) {
  if (dropout_p != 0) return std::nullopt;
  if (is_causal && scale && *scale <= 0) {  // the kernel would scale -inf to NaN
    return fused(query.mul(*scale), key, value, dropout_p, is_causal, mask, 1.0);
  }
  const auto results =
      dispatch(kForward, {query, key, value, with_four_dims(mask), is_causal, scale});
  return Outputs{results[0], results[1]};
}

// This is an intercept, so that a transform can differentiate the backward as well as batch it.
Gradients fused_backward(const Tensor& grad, const Tensor& query, const Tensor& key,
                         const Tensor& value, const Tensor& out, const Tensor& logsumexp,
                         double /*dropout_p*/, bool is_causal, Mask mask, Scale scale) {
  const auto results = dispatch(
      kBackward, {query, key, value, with_four_dims(mask), is_causal, scale, out, logsumexp, grad});
  return {results[0], results[1], results[2]};
}

bool is_well_typed(const Tensor& query, const Tensor& key, const Tensor& value, const Mask& mask) {
  const at::ScalarType dtype = query.scalar_type();
  const auto fits = [&](const Tensor& x) {
    return x.dtype() == dtype && x.device() == query.device() && !x.is_nested() && x.dim() >= 2;
  };
  const bool mask_fits =
      !mask ||
      (mask->device() == query.device() &&
       (mask->dtype() == at::kBool || mask->dtype() == at::kFloat || mask->dtype() == dtype));
  return mask_fits && query.is_floating_point() && query.element_size() > 1 && fits(query) &&
         fits(key) && fits(value);
}

// Only Python knows whether a trace is for export: see batchrules/_ops/attention/__init__.py.
bool is_exporting() {
  return c10::impl::TorchDispatchModeTLS::any_modes_set() &&
         call_python("_batchrules::is_exporting").toBool();
}

// We fuse just where stock does, because the fused kernel differs from the math kernel on NaN, on
// large scores, in what it saves for backward and in the layout of its results.
bool fuses_on_cpu(const Tensor& query, const Tensor& key, const Tensor& value, const Mask& mask,
                  bool gqa) {
  const SymIntArrayRef q = query.sym_sizes(), k = key.sym_sizes();
  if (q.size() != 4 || k.size() != 4 || k != value.sym_sizes() || q[0] != k[0] || q[3] != k[3])
    return false;
  if (query.sym_numel() == 0 || key.sym_numel() == 0 || (gqa ? q[1] % k[1] != 0 : q[1] != k[1]))
    return false;
  if (query.sym_stride(3) != 1 || key.sym_stride(3) != 1 || value.sym_stride(3) != 1) return false;
  if (mask && ((mask->dim() != 2 && mask->dim() != 4) || mask->requires_grad() ||
               !broadcasts_to_scores(*mask, query, key))) {
    return false;
  }
  // An exported program is for other runtimes, which know only torch's own ops.
  return at::globalContext().userEnabledFlashSDP() && !is_exporting();
}

// A GPU's kernels have no forward mode or second order, and their dropout ignores `randomness`.
bool fuses_on_gpu(const Mask& mask, double dropout_p) {
  // Stock would pick cuDNN, which has no gradient for a mask, as vmap hides that one is needed.
  if (mask && !mask->requires_grad() && may_need_gradient(*mask)) return false;
  return !count_transforms(Transform::Jvp) && count_transforms(Transform::Grad) < 2 &&
         !(dropout_p > 0 && count_transforms(Transform::Vmap));
}

// Stock keeps the calls that it always gives to its math kernel, the bad ones, the nested ones, and
// those for which it may pick a GPU's kernel. batchrules/_ops/attention/cuda.py batches those.
std::optional<Tensor> scaled_dot_product_attention(const Tensor& query, const Tensor& key,
                                                   const Tensor& value, Mask mask, double dropout_p,
                                                   bool is_causal, Scale scale, bool gqa) {
  if (mask && !mask->defined()) mask.reset();
  if ((!mask && query.dim() != 4) || !is_well_typed(query, key, value, mask)) return std::nullopt;
  if (!query.is_cpu() && fuses_on_gpu(mask, dropout_p)) return std::nullopt;
  const bool fuses = query.is_cpu() && dropout_p == 0 && fuses_on_cpu(query, key, value, mask, gqa);
  if (!fuses && !at::globalContext().userEnabledMathSDP()) return std::nullopt;
  if (mask && mask->dtype() == at::kBool) {
    mask = at::where(*mask, 0.0,
                     at::full({}, -INFINITY, at::device(query.device()).dtype(query.dtype())));
  }
  if (fuses) return std::get<0>(*fused(query, key, value, dropout_p, is_causal, mask, scale));
  // The tangent of a row that is masked throughout has NaN for its own derivative. So unmask such a
  // row, and zero its result instead.
  const bool unmasks = mask && count_transforms(Transform::Jvp);
  const Tensor attends = unmasks ? mask->ne(-INFINITY).any(-1, /*keepdim=*/true) : Tensor();
  if (unmasks) mask = mask->where(attends, 0);
  const Tensor out = std::get<0>(at::_scaled_dot_product_attention_math(
      query, key, value, mask, dropout_p, is_causal, std::nullopt, scale, gqa));
  return unmasks ? out.mul(attends) : out;
}

const Family family(
    "attention",
    {
        intercept<scaled_dot_product_attention>("scaled_dot_product_attention"),
        intercept<fused>("_scaled_dot_product_flash_attention_for_cpu",
                         {Stage::kDecompose, Stage::kForwardMode, Stage::kLooped}),
        intercept<fused_backward>("_scaled_dot_product_flash_attention_for_cpu_backward",
                                  {Stage::kIntercept, Stage::kOlderVmap}),
    });

}  // namespace
}  // namespace batchrules::attention

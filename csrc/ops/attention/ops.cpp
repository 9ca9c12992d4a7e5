// Torch's fused CPU attention as ops that every transform can take. First-order reverse mode
// stays in the fused kernel; the rest goes to formulas.h.
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward.h>

#include <cmath>

#include "core/autograd.h"
#include "core/define.h"
#include "core/plumbing.h"
#include "formulas.h"

namespace batchrules::attention {
namespace {

// Shapes: query (N, H, L, E); key and value (N, G, S, E), where G divides H; logsumexp (N, H, L).
// The mask is additive, and broadcasts to (N, H, L, S).
using Mask = std::optional<Tensor>;
using Scale = std::optional<double>;
using Outputs = std::tuple<Tensor, Tensor>;
using Gradients = std::tuple<Tensor, Tensor, Tensor>;

// Kernels.

// Torch's kernel checks few shapes, and reads out of bounds for others.
void check(const Tensor& query, const Tensor& key, const Tensor& value, const Mask& mask) {
  TORCH_CHECK(query.dim() == 4 && key.dim() == 4 && key.sym_sizes() == value.sym_sizes() &&
                  key.sym_size(0) == query.sym_size(0) && key.sym_size(3) == query.sym_size(3) &&
                  key.sym_size(1) > 0 && query.sym_size(1) % key.sym_size(1) == 0,
              "attention: query must be (N, H, L, E), and key and value (N, G, S, E) with G ",
              "dividing H, but they are ", query.sym_sizes(), ", ", key.sym_sizes(), " and ",
              value.sym_sizes());
  if (!mask || !mask->defined()) return;
  const SymDimVector scores{query.sym_size(0), query.sym_size(1), query.sym_size(2),
                            key.sym_size(2)};
  bool fits = mask->dim() == 4 && mask->is_floating_point();
  for (int64_t d = 0; fits && d < 4; ++d) {
    fits = mask->sym_size(d) == scores[d] || mask->sym_size(d) == 1;
  }
  TORCH_CHECK(fits, "attention: mask must be floating point, 4-D and broadcast to ",
              SymIntArrayRef(scores), ", but is ", mask->dtype(), " of shape ", mask->sym_sizes());
}

// It also takes for granted that rows are dense and apart. Only whole matrices may be shared.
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
  check(query, key, value, mask);
  if (query.sym_numel() == 0 || key.sym_numel() == 0) {
    const auto wide = query.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
    return {query.new_zeros_symint(query.sym_sizes()),
            query.new_zeros_symint(query.sym_sizes().slice(0, 3), wide)};
  }
  return at::_scaled_dot_product_flash_attention_for_cpu(dense_rows(query), dense_rows(key),
                                                         dense_rows(value), 0, is_causal,
                                                         kernel_mask(mask, query), scale);
}

Gradients backward_kernel(const Tensor& query, const Tensor& key, const Tensor& value,
                          const Mask& mask, bool is_causal, Scale scale, const Tensor& out,
                          const Tensor& logsumexp, const Tensor& grad) {
  check(query, key, value, mask);
  TORCH_CHECK(out.sym_sizes() == query.sym_sizes() && grad.sym_sizes() == query.sym_sizes() &&
                  logsumexp.sym_sizes() == query.sym_sizes().slice(0, 3),
              "attention_backward: out, logsumexp and grad are ", out.sym_sizes(), ", ",
              logsumexp.sym_sizes(), " and ", grad.sym_sizes(), ", which do not fit a query of ",
              query.sym_sizes());
  if (query.sym_numel() == 0 || key.sym_numel() == 0) {
    const auto zeros = [](const Tensor& x) { return x.new_zeros_symint(x.sym_sizes()); };
    return {zeros(query), zeros(key), zeros(value)};
  }
  return at::_scaled_dot_product_flash_attention_for_cpu_backward(
      grad, dense_rows(query), dense_rows(key), dense_rows(value), dense_rows(out), logsumexp, 0,
      is_causal, kernel_mask(mask, query), scale);
}

double scale_or_default(Scale scale, const Tensor& query) {
  return scale ? *scale : 1 / std::sqrt(query.sym_size(3).guard_int(__FILE__, __LINE__));
}

// The fused backward recovers each weight as exp(score - logsumexp). In a row that a huge finite
// number masks throughout, logsumexp has lost its digits, and the weights no longer add up to 1.
Gradients cpu_backward_kernel(const Tensor& query, const Tensor& key, const Tensor& value,
                              const Mask& mask, bool is_causal, Scale scale, const Tensor& out,
                              const Tensor& logsumexp, const Tensor& grad) {
  const Gradients fused =
      backward_kernel(query, key, value, mask, is_causal, scale, out, logsumexp, grad);
  const double huge = logsumexp.scalar_type() == at::kDouble ? 1e7 : 1e3;
  if (!mask || !mask->defined() || !logsumexp.lt(-huge).any().item<bool>()) return fused;
  const Operands exact =
      Expansion({query, key, value, *mask}, is_causal, scale_or_default(scale, query))
          .gradients(grad);
  // Copied, to keep the strides that fake tensors predict.
  return {std::get<0>(fused).copy_(exact.query), std::get<1>(fused).copy_(exact.key),
          std::get<2>(fused).copy_(exact.value)};
}

// Both ops, through the dispatcher. Boxed calls compile much sooner than typed ones.

Stack dispatch(const char* op, Stack arguments) {
  c10::Dispatcher::singleton().findSchemaOrThrow(op, "").callBoxed(arguments);
  return arguments;
}

constexpr const char* kForward = "batchrules::attention";
constexpr const char* kBackward = "batchrules::attention_backward";

// Derivatives. The ops share their first six arguments. The backward op's `out` and `logsumexp`
// only save recomputing, so its derivatives reach the operands directly and not through those.

constexpr size_t kMask = 3, kIsCausal = 4, kScale = 5, kGrad = 8;

Expansion expand(const Call& call) {
  const Tensor query = call.tensor(0);
  const double scale = scale_or_default(call.args[kScale].toOptional<double>(), query);
  return {{query, call.tensor(1), call.tensor(2), call.tensor(kMask)},
          call.args[kIsCausal].toBool(),
          scale};
}

std::vector<Tensor> as_list(const Operands& x) { return {x.query, x.key, x.value, x.mask}; }

std::vector<Tensor> forward_vjp(const Call& call, at::TensorList grads,
                                const std::vector<bool>& needed) {
  if (needed[kMask]) return as_list(expand(call).gradients(grads[0]));
  Stack arguments = call.args;
  arguments.insert(arguments.end(), {call.outputs[0].detach(), call.outputs[1], grads[0]});
  const Stack results = dispatch(kBackward, std::move(arguments));
  return {results[0].toTensor(), results[1].toTensor(), results[2].toTensor()};
}

std::vector<Tensor> forward_jvp(const Call& call, at::TensorList t) {
  return {expand(call).output_tangent({t[0], t[1], t[2], t[kMask]})};
}

// A Hessian is symmetric, so pulling gradients back through it is pushing them forward.
std::vector<Tensor> backward_vjp(const Call& call, at::TensorList grads,
                                 const std::vector<bool>& needed) {
  const Expansion expansion = expand(call);
  const Operands direction{grads[0], grads[1], grads[2], Tensor()};
  std::vector<Tensor> result;
  if (needed[0] || needed[1] || needed[2] || needed[kMask]) {
    result = as_list(expansion.gradients_tangent(call.tensor(kGrad), direction, Tensor()));
  }
  result.resize(kGrad + 1);
  if (needed[kGrad]) result[kGrad] = expansion.output_tangent(direction);
  return result;
}

std::vector<Tensor> backward_jvp(const Call& call, at::TensorList t) {
  const Operands result =
      expand(call).gradients_tangent(call.tensor(kGrad), {t[0], t[1], t[2], t[kMask]}, t[kGrad]);
  return {result.query, result.key, result.value};
}

// Batch rules: the batch folds into N.

// A copy keeps heads inside steps if they lay so. The result is laid out as the query is, and
// callers view it as (N, L, H * E).
Tensor fold(const Batched& x) {
  const Tensor all = x.front();
  const bool heads_inside =
      all.dim() == 5 && all.sym_stride(2) > 0 && all.sym_stride(2) < all.sym_stride(3);
  return heads_inside ? all.transpose(2, 3).flatten(0, 1).transpose(1, 2) : all.flatten(0, 1);
}

Mask fold_mask(const std::optional<Batched>& mask, const Batched& query) {
  if (!mask) return std::nullopt;
  const Tensor aligned = mask->aligned(4);
  if (!mask->bdim && aligned.sym_size(1) == 1) return aligned.select(0, 0);
  SymDimVector sizes(aligned.sym_sizes());
  sizes[0] = query.batch_size();
  sizes[1] = query.aligned().sym_size(1);
  return aligned.expand_symint(sizes).flatten(0, 1);
}

Batched unfold(const c10::IValue& result, const Batched& query) {
  SymDimVector sizes = prepend(query.batch_size(), result.toTensor().sym_sizes());
  sizes[1] = query.aligned().sym_size(1);
  return at_front(result.toTensor().view_symint(sizes));
}

using BatchedOutputs = std::tuple<Batched, Batched>;
using BatchedGradients = std::tuple<Batched, Batched, Batched>;

BatchedOutputs forward_rule(Batched query, Batched key, Batched value, std::optional<Batched> mask,
                            bool is_causal, Scale scale) {
  const Stack results = dispatch(
      kForward, {fold(query), fold(key), fold(value), fold_mask(mask, query), is_causal, scale});
  return {unfold(results[0], query), unfold(results[1], query)};
}

BatchedGradients backward_rule(Batched query, Batched key, Batched value,
                               std::optional<Batched> mask, bool is_causal, Scale scale,
                               Batched out, Batched logsumexp, Batched grad) {
  const Stack results =
      dispatch(kBackward, {fold(query), fold(key), fold(value), fold_mask(mask, query), is_causal,
                           scale, fold(out), fold(logsumexp), fold(grad)});
  return {unfold(results[0], query), unfold(results[1], query), unfold(results[2], query)};
}

// Torch's own ops get here by a direct call, or by a batched backward after an eager forward.

BatchedOutputs stock_forward_rule(Batched query, Batched key, Batched value, double dropout_p,
                                  bool is_causal, std::optional<Batched> mask, Scale scale) {
  TORCH_CHECK(dropout_p == 0, "fused attention on the CPU has no dropout, but dropout_p is ",
              dropout_p);
  return forward_rule(query, key, value, mask, is_causal, scale);
}

BatchedGradients stock_backward_rule(Batched grad, Batched query, Batched key, Batched value,
                                     Batched out, Batched logsumexp, double /*dropout_p*/,
                                     bool is_causal, std::optional<Batched> mask, Scale scale) {
  return backward_rule(query, key, value, mask, is_causal, scale, out, logsumexp, grad);
}

Mask with_four_dims(Mask mask) {
  while (mask && mask->defined() && mask->dim() < 4) mask = mask->unsqueeze(0);
  return mask;
}

std::optional<Outputs> stock_forward(const Tensor& query, const Tensor& key, const Tensor& value,
                                     double dropout_p, bool is_causal, Mask mask, Scale scale) {
  if (dropout_p != 0) return std::nullopt;
  const Stack results =
      dispatch(kForward, {query, key, value, with_four_dims(mask), is_causal, scale});
  return Outputs{results[0].toTensor(), results[1].toTensor()};
}

// An intercept, so that a transform can differentiate that backward as well as batch it.
Gradients stock_backward(const Tensor& grad, const Tensor& query, const Tensor& key,
                         const Tensor& value, const Tensor& out, const Tensor& logsumexp,
                         double /*dropout_p*/, bool is_causal, Mask mask, Scale scale) {
  const Stack results = dispatch(
      kBackward, {query, key, value, with_four_dims(mask), is_causal, scale, out, logsumexp, grad});
  return {results[0].toTensor(), results[1].toTensor(), results[2].toTensor()};
}

TORCH_LIBRARY_FRAGMENT(batchrules, m) {
  const std::string operands =
      "Tensor query, Tensor key, Tensor value, Tensor? mask, bool is_causal, float? scale";
  define_with_out(m, "attention", operands, 2);
  define_with_out(m, "attention_backward", operands + ", Tensor out, Tensor logsumexp, Tensor grad",
                  3);
}

// The kernels call only torch's ops, so they serve fake tensors too.
TORCH_LIBRARY_IMPL(batchrules, CompositeExplicitAutograd, m) {
  m.impl("attention", forward_kernel);
  m.impl("attention_backward", backward_kernel);
}

TORCH_LIBRARY_IMPL(batchrules, CPU, m) { m.impl("attention_backward", cpu_backward_kernel); }

TORCH_LIBRARY_IMPL(batchrules, Autograd, m) {
  m.impl("attention",
         autograd_kernel({"AttentionBackward", {0}, {0, 1}, forward_vjp, forward_jvp}));
  m.impl("attention_backward",
         autograd_kernel({"AttentionBackwardBackward", {0, 1, 2}, {}, backward_vjp, backward_jvp}));
}

constexpr const char* kStockForward = "aten::_scaled_dot_product_flash_attention_for_cpu";
constexpr const char* kStockBackward = "aten::_scaled_dot_product_flash_attention_for_cpu_backward";

const Family family("attention",
                    {
                        batch_rule<forward_rule>(kForward),
                        batch_rule<backward_rule>(kBackward, {Stage::kBatch, Stage::kOlderVmap}),
                        batch_rule<stock_forward_rule>(kStockForward),
                        intercept<stock_forward>(kStockForward, {Stage::kForwardMode}),
                        intercept<stock_backward>(kStockBackward),
                        batch_rule<stock_backward_rule>(kStockBackward, {Stage::kOlderVmap}),
                    });

}  // namespace
}  // namespace batchrules::attention

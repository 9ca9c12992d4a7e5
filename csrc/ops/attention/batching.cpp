// Batch rules, which fold the batch into N, for our ops and for torch's fused ones.
#include "core/plumbing.h"
#include "ops.h"

namespace batchrules::attention {
namespace {

// Folds (batch, N, H, L, E) into (batch * N, H, L, E). A copy keeps memory that is in (L, H, E)
// order so: the result is laid out as the query is, and callers view it as (N, L, H * E).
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
  sizes[0] = query.batch_size;
  sizes[1] = query.size(0);
  return aligned.expand_symint(sizes).flatten(0, 1);
}

Batched unfold(const c10::IValue& result, const Batched& query) {
  SymDimVector sizes = prepend(query.batch_size, result.toTensor().sym_sizes());
  sizes[1] = query.size(0);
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

const Family family("attention",
                    {
                        batch_rule<forward_rule>(kForward),
                        batch_rule<backward_rule>(kBackward, {Stage::kBatch, Stage::kOlderVmap}),
                        batch_rule<stock_forward_rule>(kStockForward),
                        batch_rule<stock_backward_rule>(kStockBackward, {Stage::kOlderVmap}),
                    });

}  // namespace
}  // namespace batchrules::attention

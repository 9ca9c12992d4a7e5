// The ops' batch rules, which fold the batch into N.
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

Batched unfold(const Tensor& result, const Batched& query) {
  SymDimVector sizes = prepend(query.batch_size, result.sym_sizes());
  sizes[1] = query.size(0);
  return at_front(result.view_symint(sizes));
}

std::tuple<Batched, Batched> forward_rule(Batched query, Batched key, Batched value,
                                          std::optional<Batched> mask, bool is_causal,
                                          Scale scale) {
  const auto results = dispatch(
      kForward, {fold(query), fold(key), fold(value), fold_mask(mask, query), is_causal, scale});
  return {unfold(results[0], query), unfold(results[1], query)};
}

std::tuple<Batched, Batched, Batched> backward_rule(Batched query, Batched key, Batched value,
                                                    std::optional<Batched> mask, bool is_causal,
                                                    Scale scale, Batched out, Batched logsumexp,
                                                    Batched grad) {
  const auto results =
      dispatch(kBackward, {fold(query), fold(key), fold(value), fold_mask(mask, query), is_causal,
                           scale, fold(out), fold(logsumexp), fold(grad)});
  return {unfold(results[0], query), unfold(results[1], query), unfold(results[2], query)};
}

const Family family("attention",
                    {
                        batch_rule<forward_rule>(kForward),
                        batch_rule<backward_rule>(kBackward, {Stage::kBatch, Stage::kOlderVmap}),
                    });

}  // namespace
}  // namespace batchrules::attention

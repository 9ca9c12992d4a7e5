// The losses that most models end in. The others are in batchrules/fallbacks/losses.py.
#include <ATen/core/Reduction.h>
#include <ATen/ops/nll_loss_backward.h>
#include <ATen/ops/nll_loss_forward.h>
#include <ATen/ops/nll_loss_nd.h>

#include "core/broadcasting.h"
#include "core/plumbing.h"

namespace batchrules {
namespace {

// Stock's rules flatten each argument alone, so they cannot broadcast. They need to when an inner
// vmap batches only one of the two.
bool broadcast_first(const c10::OperatorHandle& op, Stack& stack) {
  c10::IValue* args = arguments(op, stack);
  const Tensor input = args[0].toTensor(), target = args[1].toTensor();
  if (input.sym_sizes() == target.sym_sizes()) return false;
  const auto sizes = at::infer_size_symdimvector(input.sym_sizes(), target.sym_sizes());
  args[0] = input.expand_symint(sizes);
  args[1] = target.expand_symint(sizes);
  op.callBoxed(stack);
  return true;
}

// Stock writes nll_loss in other ops, in Python, with several passes over all classes in backward.
// These two rules make one call of the kernel, without a reduction, on the rows of all examples.

using Weight = std::optional<Batched>;

// Returns the number of rows in one example, or 0 for a call that is left to stock, such as a bad
// one.
int64_t rows_of(const Batched& scores, const Batched& target, const Weight& weight) {
  for (const Tensor& each : {scores.value, target.value}) {
    if (is_symbolic(each) || each.numel() == 0) return 0;
  }
  if ((weight && weight->bdim) || scores.batch_size.maybe_as_int().value_or(0) == 0) return 0;
  if (scores.rank() != target.rank() + 1 || target.rank() > 1) return 0;
  const int64_t rows = scores.aligned(2).size(1);
  return target.aligned(1).size(1) == rows ? rows : 0;
}

std::optional<Tensor> shared(const Weight& weight) {
  return weight ? std::optional(weight->value) : std::nullopt;
}

// Returns what each label adds to the divisor of a mean.
Tensor weights_of(const Tensor& labels, const Tensor& counted,
                  const std::optional<Tensor>& weight) {
  return weight ? weight->take(labels.to(at::kLong).mul(counted)).where(counted, 0) : counted;
}

std::optional<std::tuple<Batched, Batched>> nll_loss_rule(Batched scores, Batched target,
                                                          Weight weight, int64_t reduction,
                                                          SymInt ignored) {
  const int64_t rows = rows_of(scores, target, weight);
  if (!rows || !scores.bdim) return std::nullopt;
  const Tensor labels = target.front(1);
  const auto [each, zero] =
      at::nll_loss_forward_symint(scores.front(2).flatten(0, 1), labels.flatten().contiguous(),
                                  shared(weight), at::Reduction::None, ignored);
  const Tensor losses = each.view({-1, rows});
  if (reduction == at::Reduction::None && scores.rank() == 2) {
    return std::tuple(at_front(losses), Batched{zero, std::nullopt});
  }
  const Tensor counted = labels.to(at::kLong).ne(ignored);
  const Tensor total = weights_of(labels, counted, shared(weight)).sum(1).to(each.scalar_type());
  const Tensor sums = losses.sum(1);
  return std::tuple(at_front(reduction == at::Reduction::Mean ? sums.div(total) : sums),
                    at_front(total));
}

std::optional<Batched> nll_loss_backward_rule(Batched grad, Batched scores, Batched target,
                                              Weight weight, int64_t reduction, SymInt ignored,
                                              Batched total) {
  const int64_t rows = rows_of(scores, target, weight);
  const bool each_row = reduction == at::Reduction::None && scores.rank() == 2;
  if (!rows || grad.rank() != each_row || total.rank() != 0) return std::nullopt;
  const int64_t batch = scores.batch_size.expect_int(), classes = scores.aligned().size(-1);
  Tensor grads = grad.front(1);
  // Where no row counts, the kernel writes zeros whatever it is given.
  if (reduction == at::Reduction::Mean) grads = grads.div(total.aligned(1));
  const Tensor unread = grads.new_zeros({});
  const Tensor result = at::nll_loss_backward_symint(
      grads.expand({batch, rows}).flatten().contiguous(), unread.expand({batch * rows, classes}),
      target.front(1).flatten().contiguous(), shared(weight), at::Reduction::None, ignored, unread);
  return at_front(scores.rank() == 2 ? result.view({batch, rows, classes}) : result);
}

// With label smoothing stock masks the scores in place, which fails if only the labels are batched.
// For a weighted mean it selects the weights of the labels that count, whose number varies.
std::optional<Tensor> smoothed_cross_entropy(const Tensor& scores, const Tensor& target,
                                             std::optional<Tensor> weight, int64_t reduction,
                                             SymInt ignored, double smoothing) {
  if (!(0 < smoothing && smoothing <= 1) || target.sym_sizes() == scores.sym_sizes()) return {};
  const bool weighted = weight && weight->defined(), mean = reduction == at::Reduction::Mean;
  const bool stock_fails = weighted && mean ? is_batched(target) || target.dtype() == at::kByte
                                            : batch_levels(target) & ~batch_levels(scores);
  if (!stock_fails) return std::nullopt;
  const int64_t dim = std::min<int64_t>(scores.dim() - 1, 1);
  Tensor log_probs = scores.log_softmax(dim);
  const Tensor labelled = at::nll_loss_nd_symint(log_probs, target, weight, reduction, ignored);

  const Tensor counted = target.ne(ignored);
  if (weighted) log_probs = log_probs.movedim(dim, -1).mul(*weight).movedim(-1, dim);
  Tensor uniform = log_probs.mean(dim).where(counted, 0);
  if (reduction != at::Reduction::None) uniform = uniform.sum();
  if (mean)
    uniform = uniform.div(weights_of(target, counted, weighted ? weight : std::nullopt).sum());
  return labelled.mul(1 - smoothing).sub(uniform.mul(smoothing));
}

const Family family("losses", {
                                  decompose<broadcast_first>("huber_loss mse_loss smooth_l1_loss"),
                                  batch_rule<nll_loss_rule>("nll_loss_forward"),
                                  batch_rule<nll_loss_backward_rule>("nll_loss_backward"),
                                  intercept<smoothed_cross_entropy>("cross_entropy_loss"),
                              });

}  // namespace
}  // namespace batchrules

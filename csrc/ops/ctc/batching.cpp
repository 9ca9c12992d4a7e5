// Batch rules for our ops. Each moves the batch dim to the front and counts it in vmap_dims, so
// nothing is copied and what the examples share is computed once.
#include "core/plumbing.h"
#include "ops.h"

namespace batchrules::ctc {
namespace {

// The Problem of the whole batch. What the examples share gets a dim of size 1.
Problem batched_problem(Tensor log_probs, const Batched& targets, const Batched& input_lengths,
                        const Batched& target_lengths, int64_t blank, int64_t reduction,
                        bool zero_infinity, bool stock_gradient, int64_t vmap_dims) {
  return {std::move(log_probs),
          targets.aligned(),
          input_lengths.aligned(),
          target_lengths.aligned(),
          blank,
          reduction,
          zero_infinity,
          stock_gradient,
          vmap_dims + 1};
}

// The batch rule of each op. `Rest` stands for the fields of a Problem after log_probs.
template <class... Rest>
struct BatchRules {
  static Batched loss(Batched log_probs, Rest... rest) {
    return at_front(ctc::loss(batched_problem(log_probs.aligned(), rest...)));
  }

  static Batched occupancy(Batched log_probs, Rest... rest) {
    return at_front(ctc::occupancy(batched_problem(log_probs.aligned(), rest...)));
  }

  static Batched forward(Batched occupancy, Batched log_probs, Rest... rest) {
    return at_front(
        ctc::forward(occupancy.aligned(), batched_problem(log_probs.aligned(), rest...)));
  }

  // Below, log_probs is expanded: each example has a derivative of its own.

  static Batched backward(Batched grad, Batched occupancy, Batched log_probs, Rest... rest) {
    return at_front(ctc::backward(grad.front(), occupancy.aligned(),
                                  batched_problem(log_probs.front(), rest...)));
  }

  static Batched jvp(Batched direction, Batched occupancy, Batched log_probs, Rest... rest) {
    return at_front(ctc::jvp(direction.front(), occupancy.aligned(),
                             batched_problem(log_probs.front(), rest...)));
  }

  static Batched hvp(Batched grad, Batched direction, Batched occupancy, Batched log_probs,
                     Rest... rest) {
    return at_front(ctc::hvp(grad.front(), direction.front(), occupancy.aligned(),
                             batched_problem(log_probs.front(), rest...)));
  }
};

using Rules = BatchRules<Batched, Batched, Batched, int64_t, int64_t, bool, bool, int64_t>;

constexpr auto kBothVmaps = {Stage::kBatch, Stage::kOlderVmap};

const Family family("ctc",
                    {
                        batch_rule<Rules::loss>("batchrules::ctc_loss", kBothVmaps),
                        batch_rule<Rules::occupancy>("batchrules::ctc_loss_occupancy", kBothVmaps),
                        batch_rule<Rules::forward>("batchrules::ctc_loss_forward", kBothVmaps),
                        batch_rule<Rules::backward>("batchrules::ctc_loss_backward", kBothVmaps),
                        batch_rule<Rules::jvp>("batchrules::ctc_loss_jvp", kBothVmaps),
                        batch_rule<Rules::hvp>("batchrules::ctc_loss_hvp", kBothVmaps),
                    });

}  // namespace
}  // namespace batchrules::ctc

// Sends torch's own CTC ops to ours. Lengths is Tensor or IntArrayRef, as each has both overloads.
#include <ATen/EmptyTensor.h>
#include <ATen/core/Reduction.h>
#include <ATen/ops/_ctc_loss.h>
#include <ATen/ops/lift_fresh.h>

#include "core/plumbing.h"
#include "ops.h"

namespace batchrules::ctc {
namespace {

using c10::IntArrayRef;

Tensor as_tensor(const Tensor& lengths) { return lengths; }

// The tensor is filled without calling an op. lift_fresh then tells tracers that it is a constant.
Tensor as_tensor(IntArrayRef lengths) {
  const Tensor result = at::detail::empty_cpu({std::ssize(lengths)}, at::kLong);
  std::ranges::copy(lengths, result.mutable_data_ptr<int64_t>());
  return at::lift_fresh(result);
}

Problem problem(const Tensor& log_probs, const Tensor& targets, const Tensor& input_lengths,
                const Tensor& target_lengths, int64_t blank, int64_t reduction,
                bool zero_infinity) {
  const auto on_same_device = [&](const Tensor& tensor) {
    if (tensor.device() == log_probs.device()) return tensor;
    if (!tensor.is_cpu() || !log_probs.is_cuda()) return tensor.to(log_probs.device());
    // Does not wait for the GPU. A clone is not pinned, so CUDA has read it when the call returns.
    return tensor.clone().to(log_probs.device(), tensor.scalar_type(), /*non_blocking=*/true);
  };
  const bool half = c10::isReducedFloatingType(log_probs.scalar_type());
  return {half ? log_probs.to(at::kFloat) : log_probs,
          on_same_device(targets),
          on_same_device(input_lengths),
          on_same_device(target_lengths),
          blank,
          reduction,
          zero_infinity,
          /*stock_gradient=*/true,
          /*vmap_dims=*/0};
}

template <class Lengths>
Tensor ctc_loss(const Tensor& log_probs, const Tensor& targets, Lengths input_lengths,
                Lengths target_lengths, int64_t blank, int64_t reduction, bool zero_infinity) {
  return run("", {},
             problem(log_probs, targets, as_tensor(input_lengths), as_tensor(target_lengths), blank,
                     reduction, zero_infinity));
}

// This runs when stock ran the forward pass, outside any transform. Stock's log_alpha is ignored:
// our whole recursion is quicker than the half of stock's that remains, and serves all the
// gradients.
template <class Lengths>
Tensor native_backward(const Tensor& grad, const Tensor& log_probs, const Tensor& targets,
                       Lengths input_lengths, Lengths target_lengths, const Tensor& /*loss*/,
                       const Tensor& /*log_alpha*/, int64_t blank, bool zero_infinity) {
  const Problem p = problem(log_probs, targets, as_tensor(input_lengths), as_tensor(target_lengths),
                            blank, at::Reduction::None, zero_infinity);
  return run("_backward", {grad, run("_occupancy", {}, p)}, p);
}

// `folded` gives the lengths for stock's kernel, with the batch folded into N. `front` gives them
// for our op, with the batch dim first.
Tensor folded(const Batched& lengths, int64_t /*batch*/) { return lengths.front().flatten(); }
Tensor front(const Batched& lengths) { return lengths.aligned(); }
Tensor front(IntArrayRef lengths) { return as_tensor(lengths).unsqueeze(0); }
std::vector<int64_t> folded(IntArrayRef lengths, int64_t batch) {
  std::vector<int64_t> result;
  for (int64_t b = 0; b < batch; ++b) result.insert(result.end(), lengths.begin(), lengths.end());
  return result;
}

// Only stock's kernel makes stock's table, so the batch is folded into its N. With ragged lengths
// the table is as wide as the longest target of any example.
template <class Lengths>
std::tuple<Batched, Batched> native_forward_rule(Batched log_probs, Batched targets,
                                                 Lengths input_lengths, Lengths target_lengths,
                                                 int64_t blank, bool zero_infinity) {
  TORCH_CHECK(log_probs.rank() == 3, "_ctc_loss: log_probs must have shape (T, N, C)");
  const Tensor scores = log_probs.front();  // (B, T, N, C)
  const int64_t batch = scores.size(0), frames = scores.size(1), utterances = scores.size(2);
  // Our op runs only to check the labels: stock would read a bad one's score from another example.
  Problem checked = problem(scores.detach(), targets.aligned(), front(input_lengths),
                            front(target_lengths), blank, at::Reduction::None, zero_infinity);
  checked.vmap_dims = 1;
  const Tensor losses = run("", {}, checked);
  // The empty-batch stage cannot do this, as its dummy lengths would not fit concatenated targets.
  if (batch == 0) {
    int64_t longest = targets.front().size(-1);
    if constexpr (std::is_same_v<Lengths, IntArrayRef>) {
      longest = 0;
      for (const int64_t length : target_lengths) longest = std::max(longest, length);
    }
    return {at_front(losses), at_front(scores.new_empty({0, utterances, frames, 2 * longest + 1}))};
  }
  const auto [nll, log_alpha] = at::_ctc_loss(
      scores.transpose(0, 1).flatten(1, 2), targets.front().flatten(0, 1).contiguous(),
      folded(input_lengths, batch), folded(target_lengths, batch), blank, zero_infinity);
  return {at_front(nll.unflatten(0, {batch, utterances})),
          at_front(log_alpha.unflatten(0, {batch, utterances}))};
}

constexpr auto kEverywhere = {Stage::kIntercept, Stage::kEager, Stage::kForwardMode,
                              Stage::kLooped};
constexpr auto kBothVmaps = {Stage::kDecompose, Stage::kOlderVmap};

const Family family("ctc",
                    {
                        intercept<ctc_loss<Tensor>>("ctc_loss.Tensor", kEverywhere),
                        intercept<ctc_loss<IntArrayRef>>("ctc_loss.IntList", kEverywhere),
                        batch_rule<native_forward_rule<Batched>>("_ctc_loss.Tensor"),
                        batch_rule<native_forward_rule<IntArrayRef>>("_ctc_loss"),
                        decompose<native_backward<Tensor>>("_ctc_loss_backward.Tensor", kBothVmaps),
                        decompose<native_backward<IntArrayRef>>("_ctc_loss_backward", kBothVmaps),
                    });

}  // namespace
}  // namespace batchrules::ctc

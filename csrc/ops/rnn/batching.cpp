// Batch rules for the two ops, and for the backward of an LSTM that ran outside any transform.
#include <ATen/ops/arange.h>

#include "core/plumbing.h"
#include "layer.h"

namespace batchrules::rnn {
namespace {

// Both ops take this rule. With shared weights the batch is one more dim of examples, which step
// together and each get their own weight gradients. Otherwise it is one more dim of groups.
template <class Level>
bool batch_layer(const c10::OperatorHandle& op, Stack& stack) {
  const Level level({op, stack});
  if (!batches_any(level, {op, stack})) {
    op.callBoxed(stack);
    return true;
  }
  Stack args = torch::jit::pop(stack, op.schema().arguments().size());
  std::array<Batched, kSplitDims> tensors;
  bool ensemble = false;
  for (size_t i = 0; i < std::min(args.size(), tensors.size()); ++i) {
    if (is_tensor(args[i])) tensors[i] = level.unwrap(args[i].toTensor());
    ensemble |= tensors[i].bdim && is_weight(i);
  }
  const Layer layer(args);  // so that an error shows one example's shapes
  const int64_t bdim = ensemble ? 0 : layer.group_dims;
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (!layer[i].defined() || (is_weight(i) && !ensemble)) continue;
    args[i] = bdim ? tensors[i].front().movedim(0, bdim) : tensors[i].front();
  }
  if (layer.is_backward() && !ensemble) args[kSplitDims] = layer.split_dims + 1;
  const auto results = dispatch(op.schema().name(), std::move(args));
  for (size_t i = 0; i < results.size(); ++i) {
    const bool placeholder = layer.is_backward() && i != kDeltas && !layer.mask[i];
    stack.emplace_back(placeholder ? results[i] : level.wrap({results[i], bdim}));
  }
  return true;
}

// An eager LSTM has run on oneDNN, and its backward meets a batch of cotangents. oneDNN's workspace
// is opaque, so our forward runs once for all of them.
bool batch_onednn_backward(const c10::OperatorHandle& op, Stack& stack) {
  const OpCall named(op, stack);
  const auto as_float = [&](const char* name) {  // as oneDNN's gradients always are
    return is_tensor(named[name]) ? named[name].toTensor().to(at::kFloat) : Tensor();
  };
  const bool biased = named["has_biases"].toBool(), reverse = named["reverse"].toBool();
  const Stack operands{as_float("input"),
                       as_float("hx_"),
                       as_float("cx_tmp"),
                       as_float("weight1"),
                       as_float("weight2"),
                       optional(biased ? as_float("weight3") : Tensor()),
                       optional(biased ? as_float("weight4") : Tensor()),
                       c10::IValue(),
                       "lstm",
                       reverse};
  const auto results = dispatch("batchrules::rnn_layer", operands);
  Tensor grad_output = as_float("grad_output");
  if (const Tensor grad_h = as_float("grad_hy"); grad_h.defined()) {
    const Tensor steps = at::arange(results[0].sym_size(0)).view({-1, 1, 1});
    const Tensor at_last_step =
        grad_h.where(steps.eq(reverse ? SymInt(0) : steps.sym_size(0) - 1), 0);
    grad_output = grad_output.defined() ? grad_output.add(at_last_step) : at_last_step;
  }
  const Mask mask{true, true, true, true, true, biased, biased, false};
  const auto grads = call_backward(operands, grad_output, as_float("grad_cy"), results[2], mask);
  torch::jit::drop(stack, named.args.size());
  for (const size_t i : {kInput, kWih, kWhh, kBih, kBhh, kH0, kC0}) {
    stack.emplace_back(mask[i] ? grads[i] : Tensor());
  }
  return true;
}

constexpr const char* kOps =
    "batchrules::rnn_layer batchrules::rnn_layer_backward "
    "_batchrules::rnn_layer_backward_with_deltas";

const Family family(
    "recurrent",
    {
        {kOps, {Stage::kBatch, Stage::kOlderVmap}, batch_layer<Vmap>, batch_layer<OlderVmap>},
        decompose<batch_onednn_backward>("mkldnn_rnn_layer_backward",
                                         {Stage::kDecompose, Stage::kOlderVmap}),
    });

}  // namespace
}  // namespace batchrules::rnn

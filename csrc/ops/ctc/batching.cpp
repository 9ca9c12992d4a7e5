// The batch rule of our ops. It moves the batch dim to the front and counts it in vmap_dims, so
// nothing is copied and what the examples share is computed once.
#include <span>

#include "core/plumbing.h"
#include "ops.h"

namespace batchrules::ctc {
namespace {

template <class Level>
bool batch(const c10::OperatorHandle& op, Stack& stack) {
  const auto& names = op.schema().arguments();
  const std::span<c10::IValue> args(arguments(op, stack), names.size());
  const Level level(op, torch::jit::last(stack, args.size()));
  const auto batched = [&](const c10::IValue& arg) {
    return arg.isTensor() && arg.toTensor().defined() && level.unwrap(arg.toTensor()).bdim;
  };
  if (std::ranges::none_of(args, batched)) {
    op.callBoxed(stack);  // only an outer vmap batches these
    return true;
  }
  // What the examples share gets a dim of size 1. But each example has a derivative of its own, so
  // there the scores are expanded, and so are the operands that are shaped as a result.
  const bool derivative = names[0].name() == "grad" || names[0].name() == "direction";
  const size_t scores = args.size() - Problem::from(stack).fields();
  for (size_t i = 0; i < args.size(); ++i) {
    if (!args[i].isTensor() || !args[i].toTensor().defined()) continue;
    const Batched arg = level.unwrap(args[i].toTensor());
    const bool expanded = derivative && i <= scores && names[i].name() != "occupancy";
    args[i] = expanded ? arg.front() : arg.aligned();
  }
  args.back() = args.back().toInt() + 1;
  op.callBoxed(stack);
  stack.back() = level.wrap(at_front(stack.back().toTensor()));
  return true;
}

constexpr std::string_view kOps =
    "batchrules::ctc_loss batchrules::ctc_loss_occupancy batchrules::ctc_loss_forward "
    "batchrules::ctc_loss_backward batchrules::ctc_loss_jvp batchrules::ctc_loss_hvp "
    "batchrules::ctc_logits_loss batchrules::ctc_logits_loss_occupancy "
    "batchrules::ctc_logits_loss_forward batchrules::ctc_logits_loss_backward "
    "batchrules::ctc_logits_loss_jvp batchrules::ctc_logits_loss_hvp";

const Family family("ctc", {Links{
                               {kOps, Stage::kBatch, batch<Vmap>},
                               {kOps, Stage::kOlderVmap, batch<OlderVmap>},
                           }});

}  // namespace
}  // namespace batchrules::ctc

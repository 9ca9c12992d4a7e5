// The batch rule of our ops. It moves the batch dim to the front and counts it in vmap_dims, so
// nothing is copied and what the examples share is computed once.
#include "ops/sequence/batching.h"

#include "ops.h"

namespace batchrules::ctc {
namespace {

// What the examples share gets a dim of size 1. But each example has a derivative of its own, so
// there the scores are expanded, and so are the operands that are shaped as a result.
struct BroadcastShared {
  static void unwrap(const auto& level, const c10::FunctionSchema& schema,
                     std::span<c10::IValue> args) {
    const auto& names = schema.arguments();
    const bool derivative = names[0].name() == "grad" || names[0].name() == "direction";
    const size_t scores =
        args.size() - Problem::from(c10::ArrayRef(args.data(), args.size())).fields();
    for (size_t i = 0; i < args.size(); ++i) {
      if (!is_tensor(args[i])) continue;
      const Batched arg = level.unwrap(args[i].toTensor());
      const bool expanded = derivative && i <= scores && names[i].name() != "occupancy";
      args[i] = expanded ? arg.front() : arg.aligned();
    }
    args.back() = args.back().toInt() + 1;
  }
};

constexpr std::string_view kOps =
    "batchrules::ctc_loss batchrules::ctc_loss_occupancy batchrules::ctc_loss_forward "
    "batchrules::ctc_loss_backward batchrules::ctc_loss_jvp batchrules::ctc_loss_hvp "
    "batchrules::ctc_logits_loss batchrules::ctc_logits_loss_occupancy "
    "batchrules::ctc_logits_loss_forward batchrules::ctc_logits_loss_backward "
    "batchrules::ctc_logits_loss_jvp batchrules::ctc_logits_loss_hvp";

const Family family("ctc", {sequence::batch_links<BroadcastShared>(kOps)});

}  // namespace
}  // namespace batchrules::ctc

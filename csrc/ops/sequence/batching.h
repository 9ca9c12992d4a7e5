// The batch rule of CTC, the transducer and alignment. Their ops take any number of batch dims, so
// vmap's dim becomes the first of them, in the arguments and in the results. Nothing is copied.
#pragma once

#include <span>

#include "core/plumbing.h"

namespace batchrules::sequence {

// Gives every tensor vmap's dim. What the examples share is expanded.
struct ExpandShared {
  static void unwrap(const auto& level, const c10::FunctionSchema& /*schema*/,
                     std::span<c10::IValue> args) {
    for (c10::IValue& arg : args) {
      if (is_tensor(arg)) arg = level.unwrap(arg.toTensor()).front();
    }
  }
};

template <class Level, class Unwrapper>
bool batch(const c10::OperatorHandle& op, Stack& stack) {
  const std::span<c10::IValue> args(arguments(op, stack), op.schema().arguments().size());
  const Level level({op, stack});
  const bool batched = batches_any(level, {op, stack});
  if (batched) Unwrapper::unwrap(level, op.schema(), args);
  op.callBoxed(stack);
  if (!batched) return true;  // only an outer vmap batches these
  for (c10::IValue& result : std::span(stack).last(op.schema().returns().size())) {
    result = level.wrap(at_front(result.toTensor()));
  }
  return true;
}

// Returns the links that give these ops the rule, in both of torch's vmaps.
template <class Unwrapper = ExpandShared>
Links batch_links(std::string_view ops) {
  return {
      ops, {Stage::kBatch, Stage::kOlderVmap}, batch<Vmap, Unwrapper>, batch<OlderVmap, Unwrapper>};
}

}  // namespace batchrules::sequence

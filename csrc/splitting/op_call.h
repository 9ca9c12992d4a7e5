// What one call of an op reads and writes.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <string_view>

#include "core/levels.h"

namespace batchrules::splitting {

using at::Tensor;
using c10::DispatchKey;
using c10::IValue;
using c10::OperatorHandle;
using Arguments = c10::ArrayRef<IValue>;

struct Ops {
  static OperatorHandle find(const char* name, const char* overload = "") {
    return c10::Dispatcher::singleton().findSchemaOrThrow(name, overload);
  }

  OperatorHandle index = find("aten::index", "Tensor"), index_put = find("aten::index_put_"),
                 item = find("aten::item"), is_nonzero = find("aten::is_nonzero"),
                 lift_fresh = find("aten::lift_fresh"), detach = find("aten::detach_"),
                 masked_select = find("aten::masked_select"),
                 set_data = find("aten::_has_compatible_shallow_copy_type"),
                 before_edit = find("_batchrules::before_edit"),
                 select_ragged = find("_batchrules::select_ragged");
};

inline const Ops& ops() {
  static const Ops found;
  return found;
}

template <class Fn>
inline void for_tensors(const IValue& value, const Fn& fn) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) fn(value.toTensor());
  } else if (value.isList()) {
    for (const IValue& item : value.toListRef()) {
      if (!item.isTensor() && !item.isNone()) return;
      for_tensors(item, fn);
    }
  }
}

// Batch and instance norm update their running statistics, though no schema says so.
inline bool updates_statistics(const c10::FunctionSchema& schema, Arguments args, size_t i) {
  if (args.size() < 7 || !schema.arguments()[i].name().starts_with("running_")) return false;
  if (schema.name().find("backward") != std::string::npos) return false;
  for (const char* name : {"training", "use_input_stats"}) {
    if (const auto flag = schema.argumentIndexWithName(name)) return args[*flag].toBool();
  }
  return false;
}

// Whether the op takes only the shape, dtype or device of its argument number `i`.
inline bool reads_no_values(const c10::FunctionSchema& schema, size_t i) {
  const std::string_view name = schema.name();
  if (!name.starts_with("aten::")) return false;
  if (i == 0) return name.ends_with("_like") || name.starts_with("aten::new_");
  return name.ends_with("_as") || name == "aten::to";
}

// Whether the op's result does not depend on what its target held.
inline bool overwrites(const c10::FunctionSchema& schema) {
  const std::string& name = schema.name();
  return name == "aten::copy_" || name == "aten::fill_" || name == "aten::zero_";
}

// One call of an op, before it runs.
struct OpCall {
  struct Input : Unwrapped {
    size_t position;
    bool lost_its_graph;  // it needs a gradient in a `grad` that has ended
  };

  OpCall(const OperatorHandle& op, Arguments args) : op(op), args(args) {
    const c10::FunctionSchema& schema = op.schema();
    for (size_t i = 0; i < args.size(); ++i) {
      has_generator |= args[i].isGenerator();
      for_tensors(args[i], [&](const Tensor& tensor) {
        const Unwrapped input(tensor);
        const bool needs_grad = tensor.requires_grad();
        levels |= input.levels;
        requires_grad |= needs_grad;
        inputs.push_back({input, i, needs_grad && at::functorch::isDeadTensorWrapper(tensor)});
        reads.push_back(input.memory());
        const c10::AliasInfo* alias = schema.arguments()[i].alias_info();
        if ((alias && alias->isWrite()) || updates_statistics(schema, args, i)) {
          writes.push_back(inputs.back());
        }
      });
    }
  }

  bool is_view() const {
    const auto& returns = op.schema().returns();
    return writes.empty() && !returns.empty() && returns[0].alias_info();
  }

  // Whether Python gets a number from the op, or a shape that depends on values.
  bool shows_values() const {
    const auto& returns = op.schema().returns();
    if (op.hasTag(at::Tag::dynamic_output_shape)) return true;
    return returns.size() == 1 && returns[0].type()->kind() != c10::TypeKind::TensorType &&
           returns[0].type()->kind() != c10::TypeKind::ListType;
  }

  const OperatorHandle& op;
  Arguments args;       // gone once the op has run
  uint64_t levels = 0;  // of the vmaps that batch any argument
  bool has_generator = false, requires_grad = false;
  c10::SmallVector<Input, 6> inputs;
  c10::SmallVector<const void*, 6> reads;
  c10::SmallVector<Input, 2> writes;
};

}  // namespace batchrules::splitting

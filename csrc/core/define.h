// Defines an op together with its out variant, which on-device lowering passes require.
#pragma once

#include <torch/library.h>

#include <string>

#include "op_call.h"

namespace batchrules {
namespace detail {

// Runs the functional op and copies its results. As a composite, it needs no other kernel.
inline void copy_into_out(const c10::OperatorHandle& op, Stack* stack) {
  const size_t count = op.schema().returns().size();
  const std::vector<c10::IValue> outs = torch::jit::pop(*stack, count);
  find_op(op.schema().name()).callBoxed(stack);
  const std::vector<c10::IValue> results = torch::jit::pop(*stack, count);
  for (size_t i = 0; i < count; ++i) {
    const auto given = outs[i].toTensor().scalar_type(), made = results[i].toTensor().scalar_type();
    TORCH_CHECK(given == made, op.operator_name(), ": an out tensor must be ", made, ", not ",
                given);
  }
  for (size_t i = 0; i < count; ++i) {
    const at::Tensor &out = outs[i].toTensor(), &result = results[i].toTensor();
    if (out.sym_sizes() != result.sym_sizes()) out.resize__symint(result.sym_sizes());
    stack->emplace_back(out.copy_(result));
  }
}

}  // namespace detail

// The op takes `arguments`, in schema syntax, and returns `results` tensors.
inline void define_with_out(torch::Library& library, const std::string& name,
                            const std::string& arguments, int results) {
  std::string plain, outs, aliases;
  for (int i = 0; i < results; ++i) {
    const std::string comma = i ? ", " : "", alias = c10::str("Tensor(", char('a' + i), "!)");
    plain += comma + "Tensor";
    aliases += comma + alias;
    outs += c10::str(", ", alias, " out", results > 1 ? std::to_string(i) : "");
  }
  const std::string out_name = name + ".out";
  library.def(c10::str(name, "(", arguments, ") -> (", plain, ")").c_str(),
              {at::Tag::pt2_compliant_tag});
  // batchrules/_core/out_variants.py gives it the tag `out`, which Inductor must not see.
  library.def(c10::str(out_name, "(", arguments, ", *", outs, ") -> (", aliases, ")").c_str());
  library.impl(out_name.c_str(), c10::DispatchKey::CompositeImplicitAutograd,
               torch::CppFunction::makeFromBoxedFunction<detail::copy_into_out>());
}

}  // namespace batchrules

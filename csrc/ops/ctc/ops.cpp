// The ops' schemas, their shapes, and a function that calls them.
#include "ops.h"

#include <ATen/core/Reduction.h>

#include "core/broadcasting.h"
#include "core/define.h"
#include "ops/sequence/checks.h"

namespace batchrules::ctc {

using c10::SymDimVector;
using c10::SymInt;
using c10::SymIntArrayRef;

Shapes::Shapes(const Problem& p, const Operands& operands) {
  TORCH_CHECK(p.vmap_dims >= 0, "ctc_loss: vmap_dims is ", p.vmap_dims, ", but cannot be negative");
  // Broadcasts a tensor's vmap dims into ours, and returns the rest of its shape.
  const auto example = [&](const char* name, const Tensor& tensor) {
    TORCH_CHECK(tensor.defined() && tensor.dim() >= p.vmap_dims, "ctc_loss: ", name,
                " must be a tensor with at least ", p.vmap_dims, " dims");
    TORCH_CHECK(tensor.device() == p.log_probs.device(), "ctc_loss: ", name, " is on ",
                tensor.device(), ", but log_probs is on ", p.log_probs.device());
    vmap = at::infer_size_symdimvector(vmap, tensor.sym_sizes().slice(0, p.vmap_dims));
    return tensor.sym_sizes().slice(p.vmap_dims);
  };

  const SymIntArrayRef scores = example("log_probs", p.log_probs);
  TORCH_CHECK(scores.size() == 2 || scores.size() == 3,
              "ctc_loss: log_probs must have shape (T, N, C) or (T, C), but has shape ", scores);
  dtype = p.log_probs.scalar_type();
  if (p.fused_log_softmax && (dtype == at::kHalf || dtype == at::kBFloat16)) dtype = at::kFloat;
  TORCH_CHECK_NOT_IMPLEMENTED(dtype == at::kFloat || dtype == at::kDouble,
                              "ctc_loss: log_probs must be float32 or float64, but is ", dtype);
  batched = scores.size() == 3;
  frames = scores.front();
  utterances = batched ? scores[1] : 1;
  classes = scores.back();
  TORCH_CHECK(0 <= p.blank && p.blank < classes, "ctc_loss: blank is ", p.blank,
              ", but must be in label range [0, ", classes, ")");
  TORCH_CHECK_VALUE(0 <= p.reduction && p.reduction < at::Reduction::END, "ctc_loss: ", p.reduction,
                    " is not a valid value for reduction");
  reduced = p.reduction != at::Reduction::None;

  const SymIntArrayRef labels = example("targets", p.targets);
  concatenated = labels.size() == 1;
  TORCH_CHECK(concatenated || (labels.size() == 2 && labels[0] == utterances),
              "ctc_loss: targets must have shape (N, S) or be 1-D, where the batch size N is ",
              utterances, ", but has shape ", labels);
  TORCH_CHECK(!p.targets.is_complex(), "ctc_loss: targets must hold integers, but is complex");
  slots = (labels.back() + 1).min(classes);

  for (const auto& [name, lengths] : {std::pair{"input_lengths", &p.input_lengths},
                                      std::pair{"target_lengths", &p.target_lengths}}) {
    SymInt count = 1;
    for (const SymInt& size : example(name, *lengths)) count *= size;
    TORCH_CHECK(c10::isIntegralType(lengths->scalar_type(), /*includeBool=*/false),
                "ctc_loss: ", name, " must be integral, but is ", lengths->scalar_type());
    TORCH_CHECK(count == utterances, "ctc_loss: ", name, " must be of size batch_size (",
                utterances, "), but has ", count, " values");
  }

  if (operands.direction.defined()) {
    example("direction", operands.direction);
    sequence::check_operand("ctc_loss", "direction", operands.direction, p.log_probs.sym_sizes(),
                            p.log_probs.scalar_type());
  }
  if (operands.grad.defined()) example("grad", operands.grad);
  if (operands.occupancy.defined()) {
    example("occupancy", operands.occupancy);
    SymDimVector sizes(operands.occupancy.sym_sizes().slice(0, p.vmap_dims));
    sizes.append({utterances, frames + 1, slots});
    sequence::check_operand("ctc_loss", "occupancy", operands.occupancy, sizes, dtype);
  }
  if (operands.grad.defined())
    sequence::check_operand("ctc_loss", "grad", operands.grad, loss(), dtype);
}

SymDimVector Shapes::loss() const {
  SymDimVector sizes = vmap;
  if (batched && !reduced) sizes.push_back(utterances);
  return sizes;
}

SymDimVector Shapes::occupancy() const {
  SymDimVector sizes = vmap;
  sizes.append({utterances, frames + 1, slots});
  return sizes;
}

Tensor run(const char* part, Stack operands, const Problem& p) {
  torch::jit::push(operands, p.log_probs, p.targets, p.input_lengths, p.target_lengths, p.blank,
                   p.reduction, p.zero_infinity);
  if (!p.fused_log_softmax) operands.emplace_back(p.stock_gradient);
  operands.emplace_back(p.vmap_dims);
  return dispatch(std::string("batchrules::") + kFamilies[p.fused_log_softmax] + part,
                  std::move(operands))[0];
}

Operands Operands::from(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> args) {
  Operands operands;
  for (size_t i = 0;; ++i) {
    const std::string& name = schema.arguments()[i].name();
    if (name == "log_probs" || name == "logits") return operands;
    TORCH_CHECK(args[i].toTensor().defined(), "ctc_loss: ", name, " must be a tensor");
    (name == "grad"        ? operands.grad
     : name == "direction" ? operands.direction
                           : operands.occupancy) = args[i].toTensor();
  }
}

Tensor empty_gradient(const Problem& p, c10::function_ref<Tensor(SymIntArrayRef)> empty) {
  SymDimVector sizes(p.log_probs.sym_sizes());
  const bool batch_first = p.fused_log_softmax && p.log_probs.dim() == p.vmap_dims + 3 &&
                           TORCH_GUARD_OR_FALSE(p.log_probs.sym_stride(-3).sym_eq(sizes.back()));
  if (!batch_first) return empty(sizes);
  std::swap(sizes.end()[-3], sizes.end()[-2]);
  return empty(sizes).transpose(-3, -2);
}

namespace {

void meta_kernel(const c10::OperatorHandle& op, Stack* stack) {
  const Stack args = torch::jit::pop(*stack, op.schema().arguments().size());
  const Problem p = Problem::from(args);
  const Operands operands = Operands::from(op.schema(), args);
  const Shapes shapes(p, operands);
  if (operands.grad.defined()) {
    const auto empty = [&](SymIntArrayRef sizes) { return p.log_probs.new_empty_symint(sizes); };
    return void(stack->emplace_back(empty_gradient(p, empty)));
  }
  const bool table = op.schema().name().ends_with("_occupancy");
  stack->emplace_back(p.log_probs.new_empty_symint(table ? shapes.occupancy() : shapes.loss(),
                                                   p.log_probs.options().dtype(shapes.dtype)));
}

TORCH_LIBRARY_FRAGMENT(batchrules, m) {
  for (const bool fused : {false, true}) {
    const std::string problem = c10::str(
        fused ? "Tensor logits, " : "Tensor log_probs, ",
        "Tensor targets, Tensor input_lengths, Tensor target_lengths, int blank, int reduction, "
        "bool zero_infinity, ",
        fused ? "int vmap_dims" : "bool stock_gradient, int vmap_dims");
    const auto define = [&](const char* part, const char* operands) {
      const std::string name = std::string(kFamilies[fused]) + part;
      define_with_out(m, name, operands + problem, /*results=*/1);
      m.impl(name.c_str(), c10::DispatchKey::Meta,
             torch::CppFunction::makeFromBoxedFunction<meta_kernel>());
    };
    define("", "");
    define("_occupancy", "");
    define("_forward", "Tensor occupancy, ");
    define("_backward", "Tensor grad, Tensor occupancy, ");
    define("_jvp", "Tensor direction, Tensor occupancy, ");
    define("_hvp", "Tensor grad, Tensor direction, Tensor occupancy, ");
  }
}

}  // namespace
}  // namespace batchrules::ctc

// The ops' schemas, their shapes, and functions that call them.
#include "ops.h"

#include <ATen/core/Reduction.h>

#include "core/broadcasting.h"
#include "core/define.h"

namespace batchrules::ctc {
namespace {

using c10::SymDimVector;
using c10::SymInt;
using c10::SymIntArrayRef;
using torch::jit::Stack;

c10::OperatorHandle find(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
}

Tensor call(const c10::OperatorHandle& op, Stack stack, const Problem& p) {
  torch::jit::push(stack, p.log_probs, p.targets, p.input_lengths, p.target_lengths, p.blank,
                   p.reduction, p.zero_infinity, p.stock_gradient, p.vmap_dims);
  op.callBoxed(stack);
  return stack[0].toTensor();
}

void check_operand(const char* name, const Tensor& tensor, SymIntArrayRef sizes,
                   c10::ScalarType dtype) {
  TORCH_CHECK(tensor.sym_sizes() == sizes && tensor.scalar_type() == dtype, "ctc_loss: ", name,
              " must be ", dtype, " of shape ", sizes, ", but is ", tensor.scalar_type(),
              " of shape ", tensor.sym_sizes());
}

}  // namespace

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
    check_operand("direction", operands.direction, p.log_probs.sym_sizes(), dtype);
  }
  if (operands.grad.defined()) example("grad", operands.grad);
  if (operands.occupancy.defined()) {
    example("occupancy", operands.occupancy);
    SymDimVector sizes(operands.occupancy.sym_sizes().slice(0, p.vmap_dims));
    sizes.append({utterances, frames + 1, slots});
    check_operand("occupancy", operands.occupancy, sizes, dtype);
  }
  if (operands.grad.defined()) check_operand("grad", operands.grad, loss(), dtype);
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

Tensor loss(const Problem& p) {
  static const auto op = find("batchrules::ctc_loss");
  return call(op, {}, p);
}

Tensor occupancy(const Problem& p) {
  static const auto op = find("batchrules::ctc_loss_occupancy");
  return call(op, {}, p);
}

Tensor forward(const Tensor& occupancy, const Problem& p) {
  static const auto op = find("batchrules::ctc_loss_forward");
  return call(op, {occupancy}, p);
}

Tensor backward(const Tensor& grad, const Tensor& occupancy, const Problem& p) {
  static const auto op = find("batchrules::ctc_loss_backward");
  return call(op, {grad, occupancy}, p);
}

Tensor jvp(const Tensor& direction, const Tensor& occupancy, const Problem& p) {
  static const auto op = find("batchrules::ctc_loss_jvp");
  return call(op, {direction, occupancy}, p);
}

Tensor hvp(const Tensor& grad, const Tensor& direction, const Tensor& occupancy, const Problem& p) {
  static const auto op = find("batchrules::ctc_loss_hvp");
  return call(op, {grad, direction, occupancy}, p);
}

Operands Operands::from(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> args) {
  Operands operands;
  for (size_t i = 0; i + Problem::kFields < args.size(); ++i) {
    const std::string& name = schema.arguments()[i].name();
    TORCH_CHECK(args[i].toTensor().defined(), "ctc_loss: ", name, " must be a tensor");
    (name == "grad"        ? operands.grad
     : name == "direction" ? operands.direction
                           : operands.occupancy) = args[i].toTensor();
  }
  return operands;
}

namespace {

void meta_kernel(const c10::OperatorHandle& op, Stack* stack) {
  const Stack args = torch::jit::pop(*stack, op.schema().arguments().size());
  const Problem p = Problem::from(args);
  const Operands operands = Operands::from(op.schema(), args);
  const Shapes shapes(p, operands);
  const bool table = op.schema().name() == "batchrules::ctc_loss_occupancy";
  stack->emplace_back(p.log_probs.new_empty_symint(operands.grad.defined() ? p.log_probs.sym_sizes()
                                                   : table                 ? shapes.occupancy()
                                                                           : shapes.loss()));
}

TORCH_LIBRARY_FRAGMENT(batchrules, m) {
  const auto define = [&](const char* name, const std::string& operands) {
    define_with_out(m, name,
                    operands +
                        "Tensor log_probs, Tensor targets, Tensor input_lengths, "
                        "Tensor target_lengths, int blank, int reduction, bool zero_infinity, "
                        "bool stock_gradient, int vmap_dims",
                    /*results=*/1);
    m.impl(name, c10::DispatchKey::Meta, torch::CppFunction::makeFromBoxedFunction<meta_kernel>());
  };
  define("ctc_loss", "");
  define("ctc_loss_occupancy", "");
  define("ctc_loss_forward", "Tensor occupancy, ");
  define("ctc_loss_backward", "Tensor grad, Tensor occupancy, ");
  define("ctc_loss_jvp", "Tensor direction, Tensor occupancy, ");
  define("ctc_loss_hvp", "Tensor grad, Tensor direction, Tensor occupancy, ");
}

}  // namespace
}  // namespace batchrules::ctc

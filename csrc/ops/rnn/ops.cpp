// The ops' schemas, argument checks and shapes.
#include "core/define.h"
#include "layer.h"

namespace batchrules::rnn {

using c10::SymDimVector;
using c10::SymIntArrayRef;

namespace {

constexpr const char* kNames[] = {"input", "h0",   "c0", "w_ih",        "w_hh",   "b_ih",   "b_hh",
                                  "w_hr",  "cell", "",   "grad_output", "grad_c", "reserve"};

Cell parse_cell(std::string_view name) {
  if (name == "lstm") return Cell::kLstm;
  if (name == "gru") return Cell::kGru;
  if (name == "rnn_tanh") return Cell::kTanh;
  TORCH_CHECK(name == "rnn_relu", "rnn_layer: cell is '", name,
              "', but must be 'lstm', 'gru', 'rnn_tanh' or 'rnn_relu'");
  return Cell::kRelu;
}

SymDimVector join(SymIntArrayRef first, SymIntArrayRef second) {
  SymDimVector result(first);
  result.append(second.begin(), second.end());
  return result;
}

void check_tensors(const Layer& layer) {
  const Tensor& input = layer[kInput];
  const auto check = [&](size_t i, SymIntArrayRef shape) {
    if (!layer[i].defined()) return;
    TORCH_CHECK(layer[i].sym_sizes() == shape, "rnn_layer: ", kNames[i], " has shape ",
                layer[i].sym_sizes(), ", but the other arguments call for ", shape);
    TORCH_CHECK(layer[i].dtype() == input.dtype() && layer[i].device() == input.device(),
                "rnn_layer: ", kNames[i], " is ", layer[i].dtype(), " on ", layer[i].device(),
                ", but input is ", input.dtype(), " on ", input.device());
  };
  const Layout& layout = layer.layout;
  const auto groups = input.sym_sizes().slice(0, layer.group_dims);
  check(kWhh, join(groups, {layout.gates(), layout.output()}));
  check(kWih, join(groups, {layout.gates(), input.sym_size(-1)}));
  check(kWhr, join(groups, {layout.output(), layout.hidden}));
  for (const size_t i : {kBih, kBhh}) check(i, join(groups, {layout.gates()}));
  check(kH0, layer.state_shape(layout.output()));
  for (const size_t i : {kC0, kGradC}) check(i, layer.state_shape(layout.cell_state()));
  check(kGradOutput, layer.sequence_shape(layout.output()));
  check(kReserve, layer.sequence_shape(layout.reserve()));
}

}  // namespace

Layer::Layer(c10::ArrayRef<c10::IValue> args) : reverse(args[kReverse].toBool()) {
  for (size_t i = 0; i < std::min(args.size(), tensors.size()); ++i) {
    if (args[i].isTensor()) tensors[i] = args[i].toTensor();
  }
  const Tensor &input = tensors[kInput], &w_hh = tensors[kWhh], &w_hr = tensors[kWhr];
  for (const size_t i : {kInput, kH0, kWih, kWhh, kReserve}) {
    TORCH_CHECK(i >= args.size() || tensors[i].defined(), "rnn_layer: ", kNames[i], " is None");
  }
  group_dims = w_hh.dim() - 2;
  TORCH_CHECK(group_dims >= 0 && input.dim() >= group_dims + 3, "rnn_layer: input has ",
              input.dim(), " dims and w_hh ", w_hh.dim(), ", but they need at least 3 and 2, and ",
              "input more than w_hh");
  TORCH_CHECK(input.is_floating_point() || input.is_complex(),
              "rnn_layer: input must be floating point or complex, not ", input.dtype());
  TORCH_CHECK(input.sym_size(-3) > 0, "rnn_layer: input has no time steps");

  const auto width = [](const Tensor& t) { return t.sym_size(-1).guard_int(__FILE__, __LINE__); };
  const bool projected = w_hr.defined();
  layout = {parse_cell(args[kCell].toStringView()), width(projected ? w_hr : w_hh),
            projected ? width(w_hh) : 0};
  TORCH_CHECK(layout.hidden > 0 && width(w_hh) > 0, "rnn_layer: the hidden state is empty");
  const bool lstm = layout.cell == Cell::kLstm;
  TORCH_CHECK(tensors[kC0].defined() == lstm && (lstm || !projected),
              "rnn_layer: an LSTM needs c0, and other cells take neither c0 nor w_hr");
  check_tensors(*this);
  if (args.size() == kForwardArguments) return;

  split_dims = args[kSplitDims].toInt();
  const int64_t example_dims = input.dim() - 3 - group_dims;
  TORCH_CHECK(0 <= split_dims && split_dims <= example_dims, "rnn_layer: split_dims is ",
              split_dims, ", but input has ", example_dims, " dims of examples");
  const auto flags = args[kOutputMask].toListRef();
  TORCH_CHECK(flags.size() == kOperands, "rnn_layer: output_mask must have 8 entries");
  for (size_t i = 0; i < kOperands; ++i) mask[i] = flags[i].toBool() && tensors[i].defined();
}

SymDimVector Layer::sequence_shape(int64_t width) const {
  SymDimVector shape(tensors[kInput].sym_sizes());
  shape.back() = width;
  return shape;
}

SymDimVector Layer::state_shape(int64_t width) const {
  SymDimVector shape = sequence_shape(width);
  shape.erase(shape.end() - 3);
  return shape;
}

SymDimVector Layer::gradient_shape(size_t operand) const {
  if (!mask[operand]) return {c10::SymInt(0)};
  const auto sizes = tensors[operand].sym_sizes();
  if (!is_weight(operand)) return SymDimVector(sizes);
  return join(tensors[kInput].sym_sizes().slice(0, group_dims + split_dims),
              sizes.slice(group_dims));
}

std::vector<Tensor> call_backward(Stack args, Tensor grad_output, Tensor grad_c, Tensor reserve,
                                  const Mask& mask, bool with_deltas) {
  args.insert(args.end(), {optional(std::move(grad_output)), optional(std::move(grad_c)),
                           std::move(reserve), /*split_dims=*/0, mask});
  return dispatch(with_deltas ? "_batchrules::rnn_layer_backward_with_deltas"
                              : "batchrules::rnn_layer_backward",
                  std::move(args));
}

namespace {

std::vector<Tensor> on_meta(const Layer& layer) {
  const auto empty = [&](SymIntArrayRef shape) { return layer[kInput].new_empty_symint(shape); };
  const Layout& layout = layer.layout;
  if (!layer.is_backward()) {
    return {empty(layer.sequence_shape(layout.output())),
            empty(layer.state_shape(layout.cell_state())),
            empty(layer.sequence_shape(layout.reserve()))};
  }
  std::vector<Tensor> grads;
  for (size_t i = 0; i < kOperands; ++i) grads.push_back(empty(layer.gradient_shape(i)));
  grads.push_back(empty(layer.sequence_shape(layout.deltas())));
  return grads;
}

template <auto compute>
void boxed(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const size_t count = op.schema().arguments().size();
  const Layer layer(torch::jit::last(*stack, count));
  torch::jit::drop(*stack, count);
  std::vector<Tensor> results = compute(layer);
  results.resize(op.schema().returns().size());
  for (Tensor& result : results) stack->emplace_back(std::move(result));
}

void define(torch::Library& m, const char* name, const std::string& arguments, int results) {
  using Key = c10::DispatchKey;
  using F = torch::CppFunction;
  define_with_out(m, name, arguments, results);
  m.impl(name, Key::CPU, F::makeFromBoxedFunction<boxed<on_cpu>>());
  m.impl(name, Key::Meta, F::makeFromBoxedFunction<boxed<on_meta>>());
  m.impl(name, Key::CompositeExplicitAutograd, F::makeFromBoxedFunction<boxed<on_any_device>>());
}

const std::string kLayer =
    "Tensor input, Tensor h0, Tensor? c0, Tensor w_ih, Tensor w_hh, Tensor? b_ih, Tensor? b_hh, "
    "Tensor? w_hr, str cell, bool reverse";
const std::string kBackward = kLayer + ", Tensor? grad_output, Tensor? grad_c, Tensor reserve, " +
                              "int split_dims, bool[] output_mask";

TORCH_LIBRARY_FRAGMENT(batchrules, m) {
  define(m, "rnn_layer", kLayer, 3);
  define(m, "rnn_layer_backward", kBackward, kOperands);
}

TORCH_LIBRARY_FRAGMENT(_batchrules, m) {
  define(m, "rnn_layer_backward_with_deltas", kBackward, kDeltas + 1);
}

}  // namespace
}  // namespace batchrules::rnn

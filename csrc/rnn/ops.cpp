// The ops' schemas, checks, kernels and batch rules.
#include <ATen/native/Resize.h>
#include <torch/library.h>

#include "fused.h"
#include "plumbing.h"

namespace batchrules::rnn {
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
  if (!mask[operand]) return {SymInt(0)};
  const auto sizes = tensors[operand].sym_sizes();
  if (!is_weight(operand)) return SymDimVector(sizes);
  return join(tensors[kInput].sym_sizes().slice(0, group_dims + split_dims),
              sizes.slice(group_dims));
}

namespace {

std::vector<Tensor> call(const c10::OperatorHandle& op, Values args) {
  op.callBoxed(args);
  std::vector<Tensor> results;
  for (auto& result : args) results.push_back(std::move(result).toTensor());
  return results;
}

c10::OperatorHandle find(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
}

c10::IValue optional(Tensor tensor) {
  return tensor.defined() ? c10::IValue(std::move(tensor)) : c10::IValue();
}

}  // namespace

std::vector<Tensor> call_forward(Values args) {
  static const auto op = find("batchrules::rnn_layer");
  return call(op, std::move(args));
}

std::vector<Tensor> call_backward(Values args, Tensor grad_output, Tensor grad_c, Tensor reserve,
                                  const Mask& mask) {
  static const auto op = find("batchrules::rnn_layer_backward");
  args.insert(args.end(), {optional(std::move(grad_output)), optional(std::move(grad_c)),
                           std::move(reserve), /*split_dims=*/0, mask});
  return call(op, std::move(args));
}

namespace {

bool is_backward(const Layer& layer) { return layer[kReserve].defined(); }

std::vector<Tensor> on_any_device(const Layer& layer) {
  return is_backward(layer) ? plain_backward(layer) : plain_forward(layer);
}

template <class T>
std::vector<Tensor> fused(const Layer& layer) {
  return is_backward(layer) ? Fused<T>(layer).backward() : Fused<T>(layer).forward();
}

std::vector<Tensor> on_cpu(const Layer& layer) {
  const auto dtype = layer[kInput].scalar_type();
  if (dtype == at::kFloat) return fused<float>(layer);
  if (dtype == at::kDouble) return fused<double>(layer);
  if (at::isComplexType(dtype)) return on_any_device(layer);
  Layer widened = layer;
  for (Tensor& tensor : widened.tensors) {
    if (tensor.defined()) tensor = tensor.to(at::kFloat);
  }
  auto results = fused<float>(widened);
  for (Tensor& result : results) result = result.to(dtype);
  return results;
}

std::vector<Tensor> on_meta(const Layer& layer) {
  const auto empty = [&](SymIntArrayRef shape) { return layer[kInput].new_empty_symint(shape); };
  const Layout& layout = layer.layout;
  if (!is_backward(layer)) {
    return {empty(layer.sequence_shape(layout.output())),
            empty(layer.state_shape(layout.cell_state())),
            empty(layer.sequence_shape(layout.reserve()))};
  }
  std::vector<Tensor> grads;
  for (size_t i = 0; i < kOperands; ++i) grads.push_back(empty(layer.gradient_shape(i)));
  return grads;
}

template <auto compute>
void boxed(const c10::OperatorHandle& op, Stack* stack) {
  const size_t count = op.schema().arguments().size();
  const Layer layer(torch::jit::last(*stack, count));
  torch::jit::drop(*stack, count);
  for (Tensor& result : compute(layer)) stack->emplace_back(std::move(result));
}

void out_variant(const c10::OperatorHandle& op, Stack* stack) {
  const size_t count = op.schema().returns().size();
  const Values outs = torch::jit::pop(*stack, count);
  find(op.schema().name().c_str()).callBoxed(stack);
  for (size_t i = 0; i < count; ++i) {
    c10::IValue& result = torch::jit::peek(*stack, i, count);
    at::native::resize_output_symint(outs[i].toTensor(), result.toTensor().sym_sizes());
    result = outs[i].toTensor().copy_(result.toTensor());
  }
}

// One rule for both ops. With shared weights the batch is one more dim of examples, which step
// together and each get their own weight gradients. Otherwise it is one more dim of groups.
template <class Level>
bool batch_layer(const c10::OperatorHandle& op, Stack& stack) {
  const size_t count = op.schema().arguments().size();
  Values args = torch::jit::pop(stack, count);
  const Level level(op, args);
  std::array<Batched, kSplitDims> tensors;
  bool batched = false, ensemble = false;
  for (size_t i = 0; i < std::min(count, tensors.size()); ++i) {
    if (!args[i].isTensor() || !args[i].toTensor().defined()) continue;
    tensors[i] = level.unwrap(args[i].toTensor());
    batched |= tensors[i].bdim.has_value();
    ensemble |= tensors[i].bdim && is_weight(i);
  }
  if (!batched) {  // only an outer vmap batches these
    for (Tensor& result : call(op, std::move(args))) stack.emplace_back(std::move(result));
    return true;
  }

  const Layer layer(args);  // so that an error shows one example's shapes
  const int64_t bdim = ensemble ? 0 : layer.group_dims;
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (!layer[i].defined() || (is_weight(i) && !ensemble)) continue;
    args[i] = bdim ? tensors[i].front().movedim(0, bdim) : tensors[i].front();
  }
  if (is_backward(layer) && !ensemble) args[kSplitDims] = layer.split_dims + 1;
  const auto results = call(op, std::move(args));
  for (size_t i = 0; i < results.size(); ++i) {
    const bool placeholder = is_backward(layer) && !layer.mask[i];
    stack.emplace_back(placeholder ? results[i] : level.wrap({results[i], bdim}));
  }
  return true;
}

// An eager LSTM has run on oneDNN, and its backward meets a batch of cotangents. oneDNN's workspace
// is opaque, so our forward runs once for all of them.
bool batch_onednn_backward(const c10::OperatorHandle& op, Stack& stack) {
  const auto args = torch::jit::last(stack, op.schema().arguments().size());
  const auto named = [&](const char* name) -> const c10::IValue& {
    return args[op.schema().argumentIndexWithName(name).value()];
  };
  const auto single = [&](const char* name) {  // as oneDNN's gradients always are
    const auto tensor = named(name).toOptional<Tensor>();
    return tensor && tensor->defined() ? tensor->to(at::kFloat) : Tensor();
  };
  const bool biased = named("has_biases").toBool(), reverse = named("reverse").toBool();
  const Values operands{single("input"),
                        single("hx_"),
                        single("cx_tmp"),
                        single("weight1"),
                        single("weight2"),
                        optional(biased ? single("weight3") : Tensor()),
                        optional(biased ? single("weight4") : Tensor()),
                        c10::IValue(),
                        "lstm",
                        reverse};
  const auto results = call_forward(operands);
  Tensor grad_output = single("grad_output");
  if (const Tensor grad_h = single("grad_hy"); grad_h.defined()) {
    const Tensor last_step = results[0].new_zeros({results[0].size(0), 1, 1});
    last_step[reverse ? 0 : -1].fill_(1);
    const Tensor spread = grad_h.where(last_step.to(at::kBool), 0);
    grad_output = grad_output.defined() ? grad_output.add(spread) : spread;
  }
  const Mask mask{true, true, true, true, true, biased, biased, false};
  const auto grads = call_backward(operands, grad_output, single("grad_cy"), results[2], mask);
  torch::jit::drop(stack, args.size());
  for (const size_t i : {kInput, kWih, kWhh, kBih, kBhh, kH0, kC0}) {
    stack.emplace_back(mask[i] ? grads[i] : Tensor());
  }
  return true;
}

void define(torch::Library& m, const std::string& name, const std::string& arguments,
            std::initializer_list<const char*> results) {
  std::string returns, outs, out_returns;
  char alias = 'a';
  for (const char* result : results) {
    const char* comma = returns.empty() ? "" : ", ";
    const std::string mutated = c10::str("Tensor(", alias++, "!)");
    returns += c10::str(comma, "Tensor ", result);
    outs += c10::str(", ", mutated, " out_", result);
    out_returns += comma + mutated;
  }
  const std::string out = name + ".out";
  m.def(c10::str(name, "(", arguments, ") -> (", returns, ")").c_str());
  m.def(c10::str(out, "(", arguments, ", *", outs, ") -> (", out_returns, ")").c_str());
  using Key = c10::DispatchKey;
  const auto on = [&](const std::string& op, Key key, torch::CppFunction kernel) {
    m.impl(op.c_str(), torch::dispatch(key, std::move(kernel)));
  };
  using F = torch::CppFunction;
  on(name, Key::CPU, F::makeFromBoxedFunction<boxed<on_cpu>>());
  on(name, Key::Meta, F::makeFromBoxedFunction<boxed<on_meta>>());
  on(name, Key::CompositeExplicitAutograd, F::makeFromBoxedFunction<boxed<on_any_device>>());
  on(out, Key::CompositeExplicitAutograd, F::makeFromBoxedFunction<out_variant>());
}

TORCH_LIBRARY_FRAGMENT(batchrules, m) {
  const std::string layer =
      "Tensor input, Tensor h0, Tensor? c0, Tensor w_ih, Tensor w_hh, Tensor? b_ih, Tensor? b_hh, "
      "Tensor? w_hr, str cell, bool reverse";
  define(m, "rnn_layer", layer, {"output", "c", "reserve"});
  define(m, "rnn_layer_backward",
         layer + ", Tensor? grad_output, Tensor? grad_c, Tensor reserve, int split_dims, " +
             "bool[] output_mask",
         {"grad_input", "grad_h0", "grad_c0", "grad_w_ih", "grad_w_hh", "grad_b_ih", "grad_b_hh",
          "grad_w_hr"});
}

constexpr auto kVmap = c10::DispatchKey::FuncTorchBatched, kOlderVmap = c10::DispatchKey::Batched;

const Family recurrent("recurrent",
                       {
                           {"batchrules::rnn_layer", kVmap, batch_layer<detail::Level>},
                           {"batchrules::rnn_layer", kOlderVmap, batch_layer<detail::LegacyLevel>},
                           {"batchrules::rnn_layer_backward", kVmap, batch_layer<detail::Level>},
                           {"batchrules::rnn_layer_backward", kOlderVmap,
                            batch_layer<detail::LegacyLevel>},
                           {"aten::mkldnn_rnn_layer_backward", kVmap, batch_onednn_backward},
                           {"aten::mkldnn_rnn_layer_backward", kOlderVmap, batch_onednn_backward},
                       });

}  // namespace
}  // namespace batchrules::rnn

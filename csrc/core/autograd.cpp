// Without this, autograd's headers would declare every op of torch, which takes seconds.
#define AT_PER_OPERATOR_HEADERS

#include "autograd.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/dynamo/compiled_autograd.h>

#include <algorithm>
#include <mutex>
#include <unordered_set>

#include "versions.h"

namespace batchrules {
namespace {

namespace compiled = torch::dynamo::autograd;
using at::Tensor;
using torch::autograd::SavedVariable;
using torch::autograd::variable_list;

constexpr uint64_t kForwardLevel = 0;  // torch has one; transforms nest by wrapping instead

variable_list pull_back(const Derivatives& derivatives, const Primals& primals,
                        const variable_list& grads, const std::vector<bool>& needed) {
  variable_list result;
  if (std::ranges::any_of(grads, &Tensor::defined))
    result = derivatives.vjp(primals, grads, needed);
  result.resize(primals.args.size());
  return result;
}

// Merges the constant arguments with the tensors, which are undefined where a constant belongs.
Primals joined(std::vector<c10::IValue> constants, const variable_list& args,
               variable_list outputs) {
  for (size_t i = 0; i < args.size(); ++i) {
    if (args[i].defined()) constants[i] = args[i];
  }
  return {std::move(constants), std::move(outputs)};
}

// The node has one edge for each argument and one input for each output, differentiable or not.
struct Backward final : torch::autograd::Node {
  Backward(std::shared_ptr<const Derivatives> formulas, const Primals& primals)
      : derivatives(std::move(formulas)), constants(primals.args) {
    for (size_t i = 0; i < primals.args.size(); ++i) {
      const Tensor arg = primals.tensor(i);
      add_next_edge(arg.defined() ? torch::autograd::impl::gradient_edge(arg)
                                  : torch::autograd::Edge());
      args.emplace_back(arg, /*is_output=*/false);
      if (arg.defined()) constants[i] = c10::IValue();
    }
  }

  std::string name() const override { return derivatives->node_name; }

  void release_variables() override {
    const std::lock_guard lock(mutex_);
    for (auto& saved : args) saved.reset_data();
    for (auto& saved : outputs) saved.reset_data();
  }

  variable_list apply(variable_list&& grads) override {
    const std::lock_guard lock(mutex_);
    Primals primals = joined(constants, unpack(args), unpack(outputs));
    primals.node = static_cast<int64_t>(sequence_nr());
    return pull_back(*derivatives, primals, grads, needed());
  }

  // Collects compiled autograd's cache key, and the tensors that become inputs of its graph.
  void compiled_args(compiled::CompiledNodeArgs& key) const override {
    key.collect(name());
    key.collect(reinterpret_cast<uint64_t>(derivatives->vjp));
    for (const auto& constant : constants) {
      key.collect(constant.tagKind());
      if (!constant.isTensor()) key.collect(constant, /*nested=*/true);  // nested: by its value
    }
    key.collect(args, /*is_output=*/false);
    key.collect(outputs, /*is_output=*/true);
  }

  // Puts a call of the formula into compiled autograd's graph.
  variable_list apply_with_saved(const variable_list& grads,
                                 compiled::SwapSavedVariables& saved) override {
    saved.before(args);
    saved.before(outputs);
    const std::vector<c10::IValue> tensors{unpack(args), unpack(outputs)};
    const auto formula = [derivatives = derivatives, constants = constants, needed = needed()](
                             const variable_list& grads, const std::vector<c10::IValue>& tensors) {
      const Primals primals =
          joined(constants, tensors[0].toTensorVector(), tensors[1].toTensorVector());
      return pull_back(*derivatives, primals, grads, needed);
    };
    const auto& compiler = compiled::getPyCompilerInterface();
    const std::string function = compiler->bind_function(
        saved.get_py_compiler(), name(), formula, {tensors[0].type(), tensors[1].type()},
        /*is_custom_function=*/true, /*is_traceable=*/true);
    using Metadata = std::vector<std::optional<torch::autograd::InputMetadata>>;
    variable_list result = compiler->call_function(
        saved.get_py_compiler(), "apply_functional", function, grads, tensors,
        compiled::IValuePacker<Metadata>::pack(compiled::get_input_metadata(next_edges())));
    saved.after(args);
    saved.after(outputs);
    return result;
  }

  variable_list unpack(const std::vector<SavedVariable>& list) {
    variable_list tensors;
    for (const auto& saved : list) tensors.push_back(saved.unpack(getptr()));
    return tensors;
  }

  std::vector<bool> needed() const {
    std::vector<bool> flags;
    for (size_t i = 0; i < args.size(); ++i) flags.push_back(task_should_compute_output(i));
    return flags;
  }

  std::shared_ptr<const Derivatives> derivatives;
  std::vector<c10::IValue> constants;  // the arguments that are not tensors
  std::vector<SavedVariable> args, outputs;
};

bool contains(const std::vector<size_t>& indices, size_t i) {
  return std::ranges::find(indices, i) != indices.end();
}

auto attach(const std::shared_ptr<const Derivatives>& derivatives, const Primals& primals) {
  auto node = make_node<Backward>(derivatives, primals);
  for (size_t i = 0; i < primals.outputs.size(); ++i) {
    const bool differentiable = contains(derivatives->differentiable_outputs, i);
    torch::autograd::set_history(differentiable ? primals.outputs[i] : Tensor(), node);
  }
  return node;
}

void set_tangents(const Derivatives& derivatives, Primals primals) {
  std::vector<Tensor> tangents(primals.args.size());
  for (size_t i = 0; i < tangents.size(); ++i) {
    if (const Tensor arg = primals.tensor(i); torch::autograd::isFwGradDefined(arg)) {
      tangents[i] = arg._fw_grad(kForwardLevel);
      primals.args[i] = arg._fw_primal(kForwardLevel);
    }
  }
  const std::vector<Tensor> results = derivatives.jvp(primals, tangents);
  for (size_t i = 0; i < results.size(); ++i) {
    if (results[i].defined()) primals.outputs[i]._set_fw_grad(results[i], kForwardLevel, false);
  }
}

struct AutogradKernel final : c10::OperatorKernel {
  explicit AutogradKernel(Derivatives formulas)
      : derivatives(std::make_shared<const Derivatives>(std::move(formulas))) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
    Primals primals{torch::jit::last(*stack, op.schema().arguments().size()).vec(), {}};
    bool reverse = false, forward = false;
    for (size_t i = 0; i < primals.args.size(); ++i) {
      const Tensor arg = primals.tensor(i);
      reverse |= torch::autograd::compute_requires_grad(arg);
      forward |= torch::autograd::isFwGradDefined(arg);
    }
    {
      const at::AutoDispatchBelowADInplaceOrView below;
      op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
    }
    if (!reverse && !forward) return;
    for (const auto& output : torch::jit::last(*stack, op.schema().returns().size())) {
      primals.outputs.push_back(output.toTensor());
    }

    // The order matters: tangents must see the outputs' history, and saved outputs their tangents.
    const auto node = reverse ? attach(derivatives, primals) : nullptr;
    if (forward) set_tangents(*derivatives, primals);
    for (size_t i = 0; node && i < primals.outputs.size(); ++i) {
      const bool saved = contains(derivatives->saved_outputs, i);
      node->outputs.emplace_back(saved ? primals.outputs[i] : Tensor(),
                                 contains(derivatives->differentiable_outputs, i));
    }
  }

  std::shared_ptr<const Derivatives> derivatives;
};

struct CopyGradients final : torch::autograd::FunctionPreHook {
  variable_list operator()(const variable_list& grads) override {
    variable_list copies;
    for (const Tensor& grad : grads) copies.push_back(grad.defined() ? grad.clone() : grad);
    return copies;
  }
};

}  // namespace

// Python calls this through ctypes, since it cannot see a node's hooks. A hook may edit its
// gradient in place, and another branch of the graph may hold the same tensor.
extern "C" C10_EXPORT void batchrules_isolate_hooks(c10::TensorImpl* root,
                                                    void (*listener)(uint64_t number)) {
  const Tensor tensor(c10::intrusive_ptr<c10::TensorImpl>::reclaim_copy(root));
  std::vector<torch::autograd::Node*> pending{tensor.grad_fn().get()};
  std::unordered_set<torch::autograd::Node*> seen{nullptr};
  while (!pending.empty()) {
    torch::autograd::Node* node = pending.back();
    pending.pop_back();
    if (!seen.insert(node).second || node->num_outputs() == 0) continue;
    for (const auto& edge : node->next_edges()) pending.push_back(edge.function.get());
    auto& first = node->tensor_pre_hooks();
    if (first.empty() && node->pre_hooks().empty() && node->post_hooks().empty()) continue;
    first.insert(first.begin(), std::make_unique<CopyGradients>());
    listener(node->sequence_nr());
  }
}

void record(Derivatives derivatives, const Primals& primals) {
  const auto asks = [](const c10::IValue& arg) {
    return arg.isTensor() && torch::autograd::compute_requires_grad(arg.toTensor());
  };
  if (std::ranges::none_of(primals.args, asks)) return;
  const auto node = attach(std::make_shared<const Derivatives>(std::move(derivatives)), primals);
  for (size_t i = 0; i < primals.args.size(); ++i) {
    const Tensor arg = primals.tensor(i);
    if (arg.defined() && torch::autograd::isDifferentiableType(arg.scalar_type()))
      node->args[i] = SavedVariable();
  }
}

torch::CppFunction autograd_kernel(Derivatives derivatives) {
  return torch::CppFunction::makeFromBoxedFunctor(
      std::make_unique<AutogradKernel>(std::move(derivatives)));
}

}  // namespace batchrules

#include "autograd.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/functions/utils.h>

#include <algorithm>
#include <mutex>
#include <unordered_set>

namespace batchrules {
namespace {

using at::Tensor;
using torch::autograd::SavedVariable;
using torch::autograd::variable_list;

constexpr uint64_t kForwardLevel = 0;  // torch has one; transforms nest by wrapping instead

// Has one edge for each argument and one input for each output, differentiable or not.
struct Backward final : torch::autograd::Node {
  Backward(std::shared_ptr<const Derivatives> formulas, const Call& call)
      : derivatives(std::move(formulas)), constants(call.args) {
    for (size_t i = 0; i < call.args.size(); ++i) {
      const Tensor arg = call.tensor(i);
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
    Call call{constants, {}, static_cast<int64_t>(sequence_nr())};
    std::vector<bool> needed;
    for (size_t i = 0; i < args.size(); ++i) {
      if (Tensor arg = args[i].unpack(); arg.defined()) call.args[i] = std::move(arg);
      needed.push_back(task_should_compute_output(i));
    }
    for (const auto& saved : outputs) call.outputs.push_back(saved.unpack(getptr()));

    variable_list result;
    if (std::ranges::any_of(grads, &Tensor::defined)) {
      result = derivatives->vjp(call, grads, needed);
    }
    result.resize(args.size());
    return result;
  }

  std::shared_ptr<const Derivatives> derivatives;
  std::vector<c10::IValue> constants;  // the arguments that are not tensors
  std::vector<SavedVariable> args, outputs;
};

bool contains(const std::vector<size_t>& indices, size_t i) {
  return std::ranges::find(indices, i) != indices.end();
}

c10::intrusive_ptr<Backward> attach(const std::shared_ptr<const Derivatives>& derivatives,
                                    const Call& call) {
  const auto node = c10::make_intrusive<Backward>(derivatives, call);
  for (size_t i = 0; i < call.outputs.size(); ++i) {
    const bool differentiable = contains(derivatives->differentiable_outputs, i);
    torch::autograd::set_history(differentiable ? call.outputs[i] : Tensor(), node);
  }
  return node;
}

void set_tangents(const Derivatives& derivatives, Call primal) {
  std::vector<Tensor> tangents(primal.args.size());
  for (size_t i = 0; i < tangents.size(); ++i) {
    if (const Tensor arg = primal.tensor(i); torch::autograd::isFwGradDefined(arg)) {
      tangents[i] = arg._fw_grad(kForwardLevel);
      primal.args[i] = arg._fw_primal(kForwardLevel);
    }
  }
  const std::vector<Tensor> results = derivatives.jvp(primal, tangents);
  for (size_t i = 0; i < results.size(); ++i) {
    if (results[i].defined()) primal.outputs[i]._set_fw_grad(results[i], kForwardLevel, false);
  }
}

struct AutogradKernel final : c10::OperatorKernel {
  explicit AutogradKernel(Derivatives formulas)
      : derivatives(std::make_shared<const Derivatives>(std::move(formulas))) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
    Call call{torch::jit::last(*stack, op.schema().arguments().size()).vec(), {}};
    bool reverse = false, forward = false;
    for (size_t i = 0; i < call.args.size(); ++i) {
      const Tensor arg = call.tensor(i);
      reverse |= torch::autograd::compute_requires_grad(arg);
      forward |= torch::autograd::isFwGradDefined(arg);
    }
    {
      const at::AutoDispatchBelowADInplaceOrView below;
      op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
    }
    if (!reverse && !forward) return;
    for (const auto& output : torch::jit::last(*stack, op.schema().returns().size())) {
      call.outputs.push_back(output.toTensor());
    }

    // In this order: tangents must see the outputs' history, and saved outputs their tangents.
    const auto node = reverse ? attach(derivatives, call) : c10::intrusive_ptr<Backward>();
    if (forward) set_tangents(*derivatives, call);
    for (size_t i = 0; node && i < call.outputs.size(); ++i) {
      const bool saved = contains(derivatives->saved_outputs, i);
      node->outputs.emplace_back(saved ? call.outputs[i] : Tensor(),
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

void record(Derivatives derivatives, const Call& call) {
  const auto asks = [](const c10::IValue& arg) {
    return arg.isTensor() && torch::autograd::compute_requires_grad(arg.toTensor());
  };
  if (std::ranges::none_of(call.args, asks)) return;
  const auto node = attach(std::make_shared<const Derivatives>(std::move(derivatives)), call);
  for (size_t i = 0; i < call.args.size(); ++i) {
    const Tensor arg = call.tensor(i);
    if (arg.defined() && torch::autograd::isDifferentiableType(arg.scalar_type()))
      node->args[i] = SavedVariable();
  }
}

torch::CppFunction autograd_kernel(Derivatives derivatives) {
  return torch::CppFunction::makeFromBoxedFunctor(
      std::make_unique<AutogradKernel>(std::move(derivatives)));
}

}  // namespace batchrules

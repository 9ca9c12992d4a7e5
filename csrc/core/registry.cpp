#include "registry.h"

#include <torch/library.h>

#include <memory>
#include <string>
#include <vector>

namespace batchrules {
namespace {

struct Entry {
  const char* family;
  Kernel kernel;
  std::unique_ptr<torch::Library> installed;  // deleting it restores the kernel underneath
};

// Never destroyed: at exit the dispatcher may go first.
std::vector<Entry>& entries() {
  static auto* all = new std::vector<Entry>;
  return *all;
}

struct Overriding final : c10::OperatorKernel {
  Overriding(Handler handler, c10::SafeKernelFunction replaced)
      : handler(handler), replaced(std::move(replaced)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    if (!handler(op, *stack)) replaced.callBoxed(op, keys, stack);
  }

  Handler handler;
  c10::SafeKernelFunction replaced;
};

// Overriding is the point, so the dispatcher's warning about it is dropped.
struct Silence final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

c10::OperatorName parse_name(const std::string& op) {
  const size_t dot = op.find('.');
  return {op.substr(0, dot), dot == std::string::npos ? "" : op.substr(dot + 1)};
}

void install(Entry& entry) {
  const Kernel& kernel = entry.kernel;
  const c10::OperatorName name = parse_name(kernel.op);
  const auto op = c10::Dispatcher::singleton().findSchema(name);
  if (!op) return;  // this torch version lacks it

  Silence silence;
  c10::WarningUtils::WarningHandlerGuard guard(&silence);
  // A composite kernel cannot be asked for by its key, but it is what the CPU runs.
  const bool composite = kernel.key == c10::DispatchKey::CompositeImplicitAutograd;
  auto functor = std::make_unique<Overriding>(
      kernel.handler,
      op->getComputedKernelForDispatchKey(composite ? c10::DispatchKey::CPU : kernel.key));
  entry.installed = std::make_unique<torch::Library>(
      torch::Library::IMPL, std::string(*name.getNamespace()), kernel.key, __FILE__, __LINE__);
  entry.installed->impl(kernel.op, torch::CppFunction::makeFromBoxedFunctor(std::move(functor)));
}

}  // namespace

Family::Family(const char* name, std::initializer_list<Kernel> kernels) {
  for (const Kernel& kernel : kernels) entries().push_back({name, kernel, nullptr});
}

}  // namespace batchrules

// Python calls these through ctypes.
extern "C" {

// Returns null, or an error message.
C10_EXPORT const char* batchrules_switch(bool enabled, bool eager) {
  static std::string error;
  try {
    for (auto& entry : batchrules::entries()) {
      const bool own_op = std::string_view(entry.kernel.op).starts_with("batchrules::");
      if (!own_op && !(enabled && (eager || !entry.kernel.eager))) {
        entry.installed.reset();
      } else if (!entry.installed) {
        batchrules::install(entry);
      }
    }
    return nullptr;
  } catch (const std::exception& e) {
    error = e.what();
    return error.c_str();
  }
}

// One line for each kernel: its op and its family.
C10_EXPORT const char* batchrules_kernels() {
  static const std::string lines = [] {
    std::string text;
    for (const auto& entry : batchrules::entries()) {
      text += c10::str(entry.kernel.op, " ", entry.family, "\n");
    }
    return text;
  }();
  return lines.c_str();
}
}

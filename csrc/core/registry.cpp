#include "registry.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <functional>
#include <memory>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include "derivatives.h"
#include "filter.h"
#include "stages/looped.h"

namespace batchrules {
namespace {

using c10::DispatchKey;
using c10::OperatorHandle;
using c10::SafeKernelFunction;

struct Entry {
  std::string op;
  Stage stage;
  Handler handler;
  const char *family, *file;
};

// Never destroyed: at exit the dispatcher may go first.
std::vector<Entry>& entries() {
  static auto* all = new std::vector<Entry>;
  return *all;
}

struct LinkKernel final : c10::OperatorKernel {
  LinkKernel(Handler handler, SafeKernelFunction next) : handler(handler), next(std::move(next)) {}

  void operator()(const OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    if (!handler(op, *stack)) next.callBoxed(op, keys, stack);
  }

  Handler handler;
  SafeKernelFunction next;
};

// Runs the CPU kernel of another op with the same schema. See batchrules/_core/python_kernels.py.
struct ProxyKernel final : c10::OperatorKernel {
  explicit ProxyKernel(const OperatorHandle& proxy)
      : proxy(proxy), kernel(proxy.getComputedKernelForDispatchKey(DispatchKey::CPU)) {}

  void operator()(const OperatorHandle&, c10::DispatchKeySet keys, Stack* stack) {
    kernel.callBoxed(proxy, keys, stack);
  }

  OperatorHandle proxy;
  SafeKernelFunction kernel;
};

// Stands before a link of either language, and takes the calls that it does not admit past it.
struct Gate final : c10::OperatorKernel {
  using Test = std::function<bool(const OperatorHandle&, const Stack&)>;

  Gate(SafeKernelFunction link, SafeKernelFunction past, Test admits)
      : link(std::move(link)), past(std::move(past)), admits(std::move(admits)) {}

  void operator()(const OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    (admits(op, *stack) ? link : past).callBoxed(op, keys, stack);
  }

  SafeKernelFunction link, past;
  Test admits;
};

// Overriding is the point, so the dispatcher's warning about it is dropped.
struct Silence final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

c10::OperatorName parse(std::string_view op) {
  const size_t dot = op.find('.');
  return {std::string(op.substr(0, dot)), std::string(dot == op.npos ? "" : op.substr(dot + 1))};
}

// The kernels that one link puts on one key of one op, each on top of the last. They can be
// installed and removed again and again.
class Slot {
 public:
  Slot(std::string_view op, DispatchKey key) : name_(parse(op)), key_(key) {}

  // `make(below, before)` gives the kernel. `before` is what the key had before this slot.
  template <class Make>
  void add(Make make) {
    makers_.push_back([=](const SafeKernelFunction& below, const SafeKernelFunction& before) {
      return c10::KernelFunction::makeFromBoxedFunctor(make(below, before));
    });
  }

  void install() {
    Silence silence;
    c10::WarningUtils::WarningHandlerGuard guard(&silence);
    const SafeKernelFunction before = current();
    for (const auto& make : makers_) {
      // A torch::Library would parse the op's name, which takes longer than the rest.
      installed_.push_back(c10::Dispatcher::singleton().registerImpl(
          name_, key_, make(current(), before), std::nullopt, nullptr, "registered at " __FILE__));
    }
  }

  void remove() { installed_.clear(); }

 private:
  // A composite kernel cannot be asked for by its key, but it is what the CPU runs.
  SafeKernelFunction current() const {
    const auto op = c10::Dispatcher::singleton().findSchema(name_);
    TORCH_CHECK(op, "There is no op named ", name_);
    const bool composite = key_ == DispatchKey::CompositeImplicitAutograd;
    return op->getComputedKernelForDispatchKey(composite ? DispatchKey::CPU : key_);
  }

  using Maker = c10::KernelFunction(const SafeKernelFunction&, const SafeKernelFunction&);

  c10::OperatorName name_;
  DispatchKey key_;
  std::vector<std::function<Maker>> makers_;
  std::vector<c10::RegistrationHandleRAII> installed_;
};

// Returns null, or the message of what `step` threw.
template <class Step>
const char* message_of(const Step& step) {
  static std::string message;
  try {
    step();
    return nullptr;
  } catch (const std::exception& error) {
    return (message = error.what()).c_str();
  }
}

void add_gate(void* slot, const Gate::Test& admits) {
  static_cast<Slot*>(slot)->add([=](const auto& below, const auto& before) {
    return std::make_unique<Gate>(below, before, admits);
  });
}

}  // namespace

Family::Family(const char* name, std::initializer_list<Links> links, const char* file) {
  for (const Links& each : links) {
    for (const Link& link : each) {
      std::istringstream words{std::string(link.ops)};
      for (std::string op; words >> op;) {
        if (op.find("::") == std::string::npos) op.insert(0, "aten::");
        entries().push_back({op, link.stage, link.handler, name, file});
      }
    }
  }
}

// batchrules/_core/native.py calls these.
extern "C" {

// A line for each link: its op, stage, family and file.
C10_EXPORT const char* batchrules_links() {
  static const std::string lines = [] {
    std::ostringstream text;
    for (const Entry& entry : entries()) {
      text << entry.op << ' ' << static_cast<int>(entry.stage) << ' ' << entry.family << ' '
           << entry.file << '\n';
    }
    return text.str();
  }();
  return lines.c_str();
}

C10_EXPORT const char* batchrules_new_slot(const char* op, const char* key, void** slot) {
  return message_of([&] { *slot = new Slot(op, c10::parseDispatchKey(key)); });
}

C10_EXPORT void batchrules_add_link(void* slot, int64_t number) {
  static_cast<Slot*>(slot)->add([=](const auto& below, const auto&) {
    return std::make_unique<LinkKernel>(entries()[number].handler, below);
  });
}

// The schema is copied, as one with an opaque type cannot be parsed from its text.
C10_EXPORT const char* batchrules_define_proxy(const char* op, const char* name) {
  static auto* definitions = new std::vector<c10::RegistrationHandleRAII>;
  return message_of([&] {
    auto& dispatcher = c10::Dispatcher::singleton();
    auto schema = dispatcher.findSchema(parse(op)).value().schema().cloneWithName(name, "");
    schema.setAliasAnalysis(c10::AliasAnalysisKind::FROM_SCHEMA);
    definitions->push_back(dispatcher.registerDef(std::move(schema), "registered at " __FILE__));
  });
}

C10_EXPORT void batchrules_add_proxy(void* slot, const char* name) {
  const auto proxy = c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
  static_cast<Slot*>(slot)->add(
      [=](const auto&, const auto&) { return std::make_unique<ProxyKernel>(proxy); });
}

C10_EXPORT void batchrules_add_gate(void* slot, bool only_if_traced) {
  add_gate(slot, [=](const OperatorHandle& op, const Stack& stack) {
    return is_forward_mode(op, stack, only_if_traced);
  });
}

C10_EXPORT void batchrules_add_derivative_gate(void* slot, int64_t wanted) {
  add_gate(slot, [=](const OperatorHandle& op, const Stack& stack) {
    return (wanted & derivatives_taken(torch::jit::last(stack, op.schema().arguments().size()))) !=
           0;
  });
}

C10_EXPORT void batchrules_add_looped_gate(void* slot) {
  add_gate(slot, [](const OperatorHandle&, const Stack&) {
    return is_looped_example() && detail::layers().empty();
  });
}

C10_EXPORT const char* batchrules_add_filter(void* slot, const Filter* filter) {
  return message_of([&] {
    const Condition condition(*filter);
    add_gate(slot, [=](const OperatorHandle& op, const Stack& stack) {
      return condition.holds({op, stack});
    });
  });
}

C10_EXPORT const char* batchrules_install_slot(void* slot) {
  return message_of([&] { static_cast<Slot*>(slot)->install(); });
}

C10_EXPORT void batchrules_remove_slot(void* slot) { static_cast<Slot*>(slot)->remove(); }

C10_EXPORT void batchrules_delete_slot(void* slot) { delete static_cast<Slot*>(slot); }
}

}  // namespace batchrules

#include "registry.h"

#include <torch/library.h>

#include <functional>
#include <memory>
#include <sstream>
#include <string>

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

// As a Gate, before a Python rule. It may also answer a small call itself.
struct FilterKernel final : c10::OperatorKernel {
  FilterKernel(SafeKernelFunction link, SafeKernelFunction past, const Condition& condition)
      : link(std::move(link)), past(std::move(past)), condition(condition) {}

  void operator()(const OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    if (!condition.holds({op, *stack})) return past.callBoxed(op, keys, stack);
    if (!condition.ran_as_loop(op, *stack)) link.callBoxed(op, keys, stack);
  }

  SafeKernelFunction link, past;
  Condition condition;
};

// Overriding is the point, so the dispatcher's warning about it is dropped.
struct Silence final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

// One key of one op, with the kernel that was there when the slot was opened. Deleting the slot
// brings that kernel back.
class Slot {
 public:
  Slot(const std::string& name, const char* key)
      : name_(name), key_(c10::parseDispatchKey(key)), op_(find(name)), before(current()) {}

  // A composite kernel cannot be asked for by its key, but it is what the CPU runs.
  SafeKernelFunction current() const {
    const bool composite = key_ == DispatchKey::CompositeImplicitAutograd;
    return op_.getComputedKernelForDispatchKey(composite ? DispatchKey::CPU : key_);
  }

  template <class Kernel>
  void install(std::unique_ptr<Kernel> kernel) {
    Silence silence;
    c10::WarningUtils::WarningHandlerGuard guard(&silence);
    library_.emplace(torch::Library::IMPL, name_.substr(0, name_.find(':')), key_, __FILE__,
                     __LINE__);
    library_->impl(name_.c_str(), torch::CppFunction::makeFromBoxedFunctor(std::move(kernel)));
  }

 private:
  static OperatorHandle find(const std::string& name) {
    const size_t dot = name.find('.');
    const std::string overload = dot == std::string::npos ? "" : name.substr(dot + 1);
    return c10::Dispatcher::singleton().findSchemaOrThrow(name.substr(0, dot).c_str(),
                                                          overload.c_str());
  }

  std::string name_;
  DispatchKey key_;
  OperatorHandle op_;
  std::optional<torch::Library> library_;

 public:
  const SafeKernelFunction before;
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

// Before the link that has been installed since the slot was opened.
const char* install_gate(void* opened, const Gate::Test& admits) {
  Slot& slot = *static_cast<Slot*>(opened);
  return message_of(
      [&] { slot.install(std::make_unique<Gate>(slot.current(), slot.before, admits)); });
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

C10_EXPORT const char* batchrules_open_slot(const char* op, const char* key, void** slot) {
  return message_of([&] { *slot = new Slot(op, key); });
}

C10_EXPORT const char* batchrules_install_link(void* opened, int64_t number) {
  Slot& slot = *static_cast<Slot*>(opened);
  return message_of(
      [&] { slot.install(std::make_unique<LinkKernel>(entries()[number].handler, slot.before)); });
}

C10_EXPORT const char* batchrules_install_gate(void* opened, bool only_if_traced) {
  return install_gate(opened, [=](const OperatorHandle& op, const Stack& stack) {
    return is_forward_mode(op, stack, only_if_traced);
  });
}

C10_EXPORT const char* batchrules_install_derivative_gate(void* opened, int64_t wanted) {
  return install_gate(opened, [=](const OperatorHandle& op, const Stack& stack) {
    return (wanted & derivatives_taken(torch::jit::last(stack, op.schema().arguments().size()))) !=
           0;
  });
}

C10_EXPORT const char* batchrules_install_looped_gate(void* opened) {
  return install_gate(opened, [](const OperatorHandle&, const Stack&) {
    return is_looped_example() && detail::layers().empty();
  });
}

C10_EXPORT const char* batchrules_install_filter(void* opened, const Filter* filter) {
  Slot& slot = *static_cast<Slot*>(opened);
  return message_of([&] {
    slot.install(std::make_unique<FilterKernel>(slot.current(), slot.before, Condition(*filter)));
  });
}

C10_EXPORT void batchrules_close_slot(void* slot) { delete static_cast<Slot*>(slot); }
}

}  // namespace batchrules

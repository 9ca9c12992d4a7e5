#include "registry.h"

#include <memory>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include "gate.h"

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

// The list is never destroyed, because at exit the dispatcher may go first.
std::vector<Entry>& entries() {
  static auto* all = new std::vector<Entry>;
  return *all;
}

struct Link {
  Handler handler;                      // null if the link is in Python
  std::optional<OperatorHandle> proxy;  // see batchrules/_core/python_kernels.py
  Gate gate;
  CallTest test;
};

struct LinkKernel final : c10::OperatorKernel {
  LinkKernel(const Link& link, SafeKernelFunction next) : link(link), next(std::move(next)) {
    if (link.proxy) python.emplace(link.proxy->getComputedKernelForDispatchKey(DispatchKey::CPU));
  }

  void operator()(const OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    if (link.gate.admits({op, *stack}, link.test)) {
      if (python) return python->callBoxed(*link.proxy, keys, stack);  // it calls `next` itself
      if (link.handler(op, *stack)) return;
    }
    next.callBoxed(op, keys, stack);
  }

  const Link link;
  const SafeKernelFunction next;
  std::optional<SafeKernelFunction> python;
};

// Overriding is the point, so the dispatcher's warning about it is dropped.
struct Silence final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

// One link on one key of one op. It can be installed and removed again and again.
struct Slot {
  void install() {
    Silence silence;
    c10::WarningUtils::WarningHandlerGuard guard(&silence);
    const OperatorHandle op = find_op(name);
    // A composite kernel cannot be asked for by its key, but it is what the CPU runs.
    const bool composite = key == DispatchKey::CompositeImplicitAutograd;
    auto kernel = c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<LinkKernel>(
        link, op.getComputedKernelForDispatchKey(composite ? DispatchKey::CPU : key)));
    // A torch::Library would parse the op's name, which takes longer than the rest.
    installed =
        c10::Dispatcher::singleton().registerImpl(op.operator_name(), key, std::move(kernel),
                                                  std::nullopt, nullptr, "registered at " __FILE__);
  }

  const std::string name;
  const DispatchKey key;
  const Link link;
  std::optional<c10::RegistrationHandleRAII> installed{};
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

}  // namespace

Family::Family(const char* name, std::initializer_list<Links> links, const char* file) {
  for (const Links& each : links) {
    std::istringstream words{std::string(each.ops)};
    for (std::string op; words >> op;) {
      if (op.find("::") == std::string::npos) op.insert(0, "aten::");
      for (const Stage stage : each.stages) {
        const Handler handler = stage == Stage::kOlderVmap ? each.in_older_vmap : each.handler;
        entries().push_back({op, stage, handler, name, file});
      }
    }
  }
}

// batchrules/_core/slots.py calls these.
extern "C" {

// Returns a line for each C++ link: its op, stage, family and file.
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

// The link is the kernel of the op named `proxy`, or without that the C++ link of this `number`.
C10_EXPORT const char* batchrules_new_slot(const char* op, const char* key, int64_t number,
                                           const char* proxy, const Gate* gate, void** slot) {
  return message_of([&] {
    const Link link{proxy ? nullptr : entries().at(number).handler,
                    proxy ? std::optional(find_op(proxy)) : std::nullopt, *gate,
                    CallTests::find(gate->stock_fails ? gate->stock_fails : "")};
    *slot = new Slot{op, c10::parseDispatchKey(key), link};
  });
}

// The schema is copied, as one with an opaque type cannot be parsed from its text.
C10_EXPORT const char* batchrules_define_proxy(const char* op, const char* name) {
  static auto* definitions = new std::vector<c10::RegistrationHandleRAII>;
  return message_of([&] {
    auto& dispatcher = c10::Dispatcher::singleton();
    auto schema = find_op(op).schema().cloneWithName(name, "");
    schema.setAliasAnalysis(c10::AliasAnalysisKind::FROM_SCHEMA);
    definitions->push_back(dispatcher.registerDef(std::move(schema), "registered at " __FILE__));
  });
}

C10_EXPORT const char* batchrules_install_slot(void* slot) {
  return message_of([&] { static_cast<Slot*>(slot)->install(); });
}

C10_EXPORT void batchrules_remove_slot(void* slot) { static_cast<Slot*>(slot)->installed.reset(); }

C10_EXPORT void batchrules_delete_slot(void* slot) { delete static_cast<Slot*>(slot); }
}

}  // namespace batchrules

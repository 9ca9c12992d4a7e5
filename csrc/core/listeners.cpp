// Tells Python what the dispatcher does on this thread, and on autograd's threads on its behalf.
#include <ATen/ThreadLocalPythonObjects.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <atomic>
#include <memory>
#include <set>
#include <string>
#include <string_view>

// ATen/functorch/BatchedFallback.h declares this, but also every op, and takes seconds to compile.
namespace at::functorch {
TORCH_API bool isVmapFallbackWarningEnabled();
}

namespace batchrules {
namespace {

using Listener = void (*)(const char* op);
using Context = std::unique_ptr<at::ObserverContext>;

// RecordFunction takes plain functions, so the listeners cannot be captured.
std::atomic<Listener> on_fallback, on_op;

// Finds the ops that loop over a batch by catching their warning, the only sign that all such loops
// give, in both vmaps. Each of torch's entry points installs its own warning handler, so ours is
// installed again for the length of each op.
class FallbackFilter final : public at::ObserverContext, c10::WarningHandler {
 public:
  explicit FallbackFilter(const at::RecordFunction& call) {
    if (caller_ && caller_->looping_) note_part(call);
  }

  ~FallbackFilter() override { innermost_ = caller_; }

 private:
  void process(const c10::Warning& warning) override {
    constexpr std::string_view lead = "batching rule for ";
    const std::string& text = warning.msg();
    const size_t found = text.find(lead);
    if (found == std::string::npos || !text.starts_with("There is a performance drop")) {
      return outer_->process(warning);
    }
    const size_t start = found + lead.size();
    const std::string op = text.substr(start, text.find(". ", start) - start);
    on_fallback.load()(op.c_str());
    looping_ = this;
    named_ = {op};
  }

  // Under grad a composite op that loops is taken apart, and its parts loop in its place. So those
  // of them that lack a rule are named too.
  void note_part(const at::RecordFunction& call) {
    using c10::DispatchKey;
    const auto name = call.operator_name();
    const auto op = name ? c10::Dispatcher::singleton().findSchema(*name) : std::nullopt;
    if (!op) return;
    if (op->hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd)) {
      looping_ = caller_->looping_;
      return;
    }
    const auto& arguments = op->schema().arguments();
    const bool needs_rule = !arguments.empty() && arguments[0].type() == c10::TensorType::get() &&
                            !op->hasKernelForDispatchKey(DispatchKey::FuncTorchBatched) &&
                            !op->hasKernelForDispatchKey(DispatchKey::FuncTorchVmapMode);
    if (!needs_rule || caller_ == caller_->looping_) return;
    const auto [part, is_new] = caller_->looping_->named_.insert(c10::toString(*name));
    if (is_new) on_fallback.load()(part->c_str());
  }

  static inline thread_local FallbackFilter* innermost_ = nullptr;
  FallbackFilter* const caller_ = std::exchange(innermost_, this);
  FallbackFilter* looping_ = nullptr;  // the looping call, if only composite ops lie in between
  std::set<std::string> named_;
  c10::WarningHandler* outer_ = c10::WarningUtils::get_warning_handler();
  c10::WarningUtils::WarningHandlerGuard guard_{this};
};

Context filter_fallbacks(const at::RecordFunction& call) {
  return std::make_unique<FallbackFilter>(call);
}

// Leaves out the ops that a backend's kernel calls: the key is off once all transforms are done.
Context report_op(const at::RecordFunction& call) {
  if (c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerFrontMode)) {
    const std::string overload = call.overload_name();
    on_op.load()((call.name() + (overload.empty() ? "" : "." + overload)).c_str());
  }
  return nullptr;
}

at::CallbackHandle listen(at::RecordFunctionCallback::StartCallback start) {
  return at::addThreadLocalCallback(
      at::RecordFunctionCallback(start).scopes({at::RecordScope::FUNCTION}));
}

}  // namespace

// Python calls these through ctypes.
extern "C" {

// The listener hears of each op that loops over a batch, in place of the warning.
C10_EXPORT uint64_t batchrules_listen_to_fallbacks(Listener listener) {
  on_fallback = listener;
  return listen(filter_fallbacks);
}

// The listener hears of each op that is dispatched under a transform.
C10_EXPORT uint64_t batchrules_listen_to_ops(Listener listener) {
  on_op = listener;
  return listen(report_op);
}

C10_EXPORT void batchrules_stop_listening(uint64_t handle) { at::removeCallback(handle); }

// Python keeps its listeners in torch's thread state, and not every torch lets it drop them. An
// object that is left there needs the interpreter after its thread has ended.
C10_EXPORT void batchrules_drop_stashed(const char* key) {
  at::impl::ThreadLocalPythonObjects::set(key, nullptr);
}

C10_EXPORT bool batchrules_is_stashed(const char* key) {
  using Objects = at::impl::ThreadLocalPythonObjects;
  return Objects::contains(key) && Objects::get(key);
}

// Python can set this flag but not read it.
C10_EXPORT bool batchrules_fallback_warns() {
  return at::functorch::isVmapFallbackWarningEnabled();
}
}

}  // namespace batchrules

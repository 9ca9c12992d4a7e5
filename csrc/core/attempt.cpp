// Watches one attempt of batchrules.vmap to run a group of examples together.
//
// An attempt may be abandoned and run again, so it must not write to anything that outlives it. It
// must also not do what a loop would do differently, and user code must not hide its failures. A
// dispatcher mode above all transforms sees each op that the user's code calls, stops the attempt
// before such a write, and keeps the verdict where no `except` can reach it. The mode is C++
// because a Python mode would double the time of small ops.

// Or autograd's headers would declare every op of torch, which takes seconds.
#define AT_PER_OPERATOR_HEADERS

#include <ATen/EmptyTensor.h>
#include <ATen/SavedTensorHooks.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/functorch/DynamicLayer.h>
#include <ATen/ops/_is_all_true.h>
#include <c10/core/AutogradState.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/library.h>

#include <algorithm>
#include <cstdio>
#include <string>
#include <unordered_map>
#include <vector>

#include "levels.h"
#include "unwrapped.h"

namespace batchrules {
namespace {

using at::Tensor;
using c10::DispatchKey;
using c10::IValue;
using c10::OperatorHandle;
using Arguments = c10::ArrayRef<IValue>;

// Torch has two keys above functorch's and no use for them. The other one is hooks.py's.
constexpr DispatchKey kMode = DispatchKey::TESTING_ONLY_GenericMode;

// These two types are mirrored in batchrules/_core/attempt.py.
enum class Verdict : int64_t {
  kNone,
  kSplit,          // the examples disagreed
  kFailed,         // an op raised, for the reason in `text`
  kRefused,        // only a loop can do what `text` says
  kFreshWrite,     // to the shared result of the op that `text` names
  kArgumentWrite,  // to the batched argument number `argument`
  kGenerator,      // a draw from a generator of the user's
};

struct Record {
  int64_t level;  // of the vmap; 0 only counts the ops of a plain loop
  int64_t batch_size;
  bool draws_differ;
  bool stop_at_generator;
  const char* batched_origins;  // lines; see Origin::name
  int64_t argument_count;
  c10::TensorImpl** arguments;  // the batched ones
  const bool* copied;           // which of them are copies, and may be written to

  Verdict verdict;
  int64_t argument;
  bool asked_for_index;    // the last op read an integer, as x[label] does under grad
  bool may_be_recomputed;  // an op ran under saved tensor hooks, or in a custom Function
  int64_t ops, elements;
  char text[256];
};

struct Ops {
  static OperatorHandle find(const char* name, const char* overload = "") {
    return c10::Dispatcher::singleton().findSchemaOrThrow(name, overload);
  }

  OperatorHandle index = find("aten::index", "Tensor"), index_put = find("aten::index_put_"),
                 item = find("aten::item"), lift_fresh = find("aten::lift_fresh"),
                 detach = find("aten::detach_"), masked_select = find("aten::masked_select"),
                 renorm = find("aten::embedding_renorm_"),
                 select_ragged = find("_batchrules::select_ragged");
};

const Ops& ops() {
  static const Ops found;
  return found;
}

template <class Fn>
void for_tensors(const IValue& value, const Fn& fn) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) fn(value.toTensor());
  } else if (value.isList()) {
    for (const IValue& item : value.toListRef()) {
      if (!item.isTensor() && !item.isNone()) return;
      for_tensors(item, fn);
    }
  }
}

// Batch and instance norm update their running statistics, though no schema says so.
bool updates_statistics(const c10::FunctionSchema& schema, Arguments args, size_t i) {
  if (args.size() < 7 || !schema.arguments()[i].name().starts_with("running_")) return false;
  if (schema.name().find("backward") != std::string::npos) return false;
  for (const char* name : {"training", "use_input_stats"}) {
    if (const auto flag = schema.argumentIndexWithName(name)) return args[*flag].toBool();
  }
  return false;
}

// One call of an op, before it runs.
struct Call {
  Call(const OperatorHandle& op, Arguments args) : op(op), args(args) {
    const c10::FunctionSchema& schema = op.schema();
    for (size_t i = 0; i < args.size(); ++i) {
      has_generator |= args[i].isGenerator();
      for_tensors(args[i], [&](const Tensor& tensor) {
        const Unwrapped input(tensor);
        levels |= input.levels;
        reads.push_back(input.memory());
        const c10::AliasInfo* alias = schema.arguments()[i].alias_info();
        if ((alias && alias->isWrite()) || updates_statistics(schema, args, i)) {
          writes.push_back(input);
        }
      });
    }
  }

  bool is_view() const {
    const auto& returns = op.schema().returns();
    return writes.empty() && !returns.empty() && returns[0].alias_info();
  }

  const OperatorHandle& op;
  Arguments args;       // gone once the op has run
  uint64_t levels = 0;  // of the vmaps that batch any argument
  bool has_generator = false;
  c10::SmallVector<const void*, 6> reads;
  c10::SmallVector<Unwrapped, 2> writes;
};

// The index tensors of x[...]. A loop reads a 0-d integer as a number, but vmap cannot.
struct Indices {
  Indices(const IValue& list, int64_t level) {
    bool after_slice = false, after_tensor = false;
    for (const IValue& index : list.toListRef()) {
      if (!index.isTensor() || !index.toTensor().defined()) {
        after_slice = after_tensor;
        continue;
      }
      const Tensor& tensor = index.toTensor();
      const bool number = tensor.dim() == 0 && tensor.scalar_type() != at::kBool;
      batched_number |= number && Unwrapped(tensor).batched_at(level);
      only_numbers &= number;
      apart |= after_slice;
      after_tensor = true;
    }
  }

  bool batched_number = false, only_numbers = true, apart = false;
};

// The op that made a shared tensor.
struct Origin {
  OperatorHandle op;
  at::ScalarType dtype;
  c10::DimVector sizes;

  // As in "aten::zeros Long 2 [1, 49]". A line of batched_origins may leave the sizes out.
  std::string name(bool with_sizes) const {
    const std::string kind = c10::str(op.operator_name(), " ", dtype, " ", sizes.size());
    return with_sizes ? c10::str(kind, " ", c10::IntArrayRef(sizes)) : kind;
  }
};

// The size and stride of each dim, but for those of size 1 that setitem drops from its value.
std::vector<c10::SymInt> geometry(const Tensor& tensor) {
  std::vector<c10::SymInt> numbers;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.sym_size(dim) == 1) continue;
    numbers.insert(numbers.end(), {tensor.sym_size(dim), tensor.sym_stride(dim)});
  }
  return numbers;
}

// Which elements an index or index_put_ names. Two calls name the same if these are equal.
struct Place {
  Place() = default;

  explicit Place(const Call& call) : memory(call.reads.front()) {
    const Tensor& tensor = call.args[0].toTensor();
    numbers = geometry(tensor);
    numbers.insert(numbers.end(), tensor.sym_sizes().begin(), tensor.sym_sizes().end());
    numbers.push_back(Unwrapped(tensor).plain->sym_storage_offset());
    for (const IValue& item : call.args[1].toListRef()) {
      if (!item.isTensor() || !item.toTensor().defined()) {
        numbers.emplace_back(-1);
        continue;
      }
      c10::TensorImpl* index = Unwrapped(item.toTensor()).plain;
      numbers.emplace_back(index->is_inference() ? 0 : index->version_counter().current_version());
      indices.emplace_back(c10::intrusive_ptr<c10::TensorImpl>::reclaim_copy(index));
    }
  }

  bool operator==(const Place&) const = default;

  const void* memory = nullptr;
  std::vector<c10::SymInt> numbers;  // the tensor's geometry, then the version of each index
  std::vector<c10::weak_intrusive_ptr<c10::TensorImpl>> indices;
};

// What an attempt knows of one storage.
struct Memory {
  bool fresh = false;  // allocated during the attempt
  std::optional<Origin> origin;
  // In a loop x[label] is a view of x, but here it is a copy.
  Place gathered_from;
  std::vector<c10::SymInt> geometry;
  std::vector<const void*> bases;  // x, and whatever x itself was gathered from
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> gathers;
};

class Attempt {
 public:
  explicit Attempt(Record* record) : record(record) {
    for (int64_t i = 0; i < record->argument_count; ++i) {
      const void* memory = Unwrapped(record->arguments[i]).memory();
      arguments_.push_back(memory);
      if (record->copied[i]) memory_[memory].fresh = true;
    }
  }

  // The first verdict stands.
  void judge(Verdict verdict, const std::string& text) {
    if (record->verdict != Verdict::kNone) return;
    record->verdict = verdict;
    std::snprintf(record->text, sizeof(record->text), "%s", text.c_str());
  }

  // Throws if the call must not run. Returns whether a loop would read its indices as numbers.
  bool admit(const Call& call) {
    if (call.has_generator && record->stop_at_generator) stop(Verdict::kGenerator, "");
    if (edited_gather_ && !call.is_view() && !puts_back(call)) stop(Verdict::kRefused, kLostView);
    for (const Unwrapped& target : call.writes) admit_write(call, target);
    if (call.op != ops().index && call.op != ops().index_put) return false;
    const Indices indices(call.args[1], record->level);
    if (indices.batched_number && !indices.only_numbers && indices.apart) {
      stop(Verdict::kRefused, "an index has a slice between a 0-d tensor and another tensor");
    }
    return indices.batched_number && indices.only_numbers;
  }

  // Takes note of new memory. Returns whether each example needs its own copy of it.
  bool allocated(const OperatorHandle& op, const Tensor& tensor, const Unwrapped& result) {
    Memory& memory = memory_[result.memory()] = Memory();
    memory.fresh = true;
    if (result.batched_at(record->level) || tensor.layout() != at::kStrided) return false;
    if (tensor.is_nested() || result.plain->has_symbolic_sizes_strides()) return false;
    memory.origin = Origin{op, tensor.scalar_type(), c10::DimVector(tensor.sizes())};
    const std::string_view wanted = record->batched_origins;
    if (wanted.find(op.schema().name()) == std::string_view::npos) return false;
    return std::ranges::any_of(std::array{false, true}, [&](bool with_sizes) {
      return wanted.find(memory.origin->name(with_sizes) + "\n") != std::string_view::npos;
    });
  }

  void gathered(const Place& source, const Tensor& tensor) {
    const Unwrapped result(tensor);
    if (!result.storage()) return;
    Memory& memory = memory_[result.memory()];
    memory.gathered_from = source;
    memory.geometry = geometry(tensor);
    memory.bases = memory_[source.memory].bases;
    memory.bases.push_back(source.memory);
    for (const void* base : memory.bases) {
      auto& gathers = memory_[base].gathers;
      while (!gathers.empty() && gathers.back().expired()) gathers.pop_back();
      gathers.emplace_back(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(result.storage()));
    }
  }

  void finish() {
    if (edited_gather_) judge(Verdict::kRefused, kLostView);
  }

  // False inside an autograd.Function, for which functorch takes its layers off the stack.
  bool is_on_stack() const {
    const auto& layers = detail::layers();
    if (std::ssize(layers) < record->level) return false;
    const auto& layer = layers[record->level - 1];
    return layer.key() == at::functorch::TransformType::Vmap &&
           layer.batchSize().maybe_as_int() == record->batch_size;
  }

  Record* const record;
  const void* lifted = nullptr;  // the memory of the last op's result, inside torch.tensor
  const c10::impl::LocalDispatchKeySet keys_before = c10::impl::tls_local_dispatch_key_set();
  const bool threads_before = c10::AutogradState::get_tls_state().get_multithreading_enabled();
  const int backward_before = torch::autograd::get_current_graph_task_id();

 private:
  static constexpr const char* kLostView =
      "x[i] with a 0-d tensor i is a view in a loop, and it or x is edited in place";

  [[noreturn]] void stop(Verdict verdict, const std::string& text) {
    judge(verdict, text);
    TORCH_CHECK(false, "batchrules.vmap has abandoned this call, and will run it again.");
  }

  // Whether this is the last step of x[label] += y.
  bool puts_back(const Call& call) {
    if (call.op != ops().index_put || call.reads.back() != edited_gather_) return false;
    const Memory& memory = memory_[edited_gather_];
    return geometry(call.args[2].toTensor()) == memory.geometry && !call.args[3].toBool() &&
           memory.gathered_from == Place(call);
  }

  // Such a write stays inside functionalize's own tensors.
  bool is_functionalized(const Unwrapped& target) const {
    if (!target.plain->key_set().has(DispatchKey::Functionalize)) return false;
    return std::ranges::any_of(detail::layers(), [&](const auto& layer) {
      return layer.layerId() > record->level &&
             layer.key() == at::functorch::TransformType::Functionalize;
    });
  }

  void admit_write(const Call& call, const Unwrapped& target) {
    // Scaling an embedding's rows down to max_norm a second time changes nothing.
    if (call.op == ops().renorm || is_functionalized(target)) return;
    const Memory& memory = memory_[target.memory()];
    const void* put_back = std::exchange(edited_gather_, nullptr);
    for (const auto& gather : memory.gathers) {
      if (!gather.expired() && gather._unsafe_get_target() != put_back) {
        stop(Verdict::kRefused, kLostView);
      }
    }
    if (!memory.bases.empty()) edited_gather_ = target.memory();

    const auto refuse = [&](const char* what) {
      stop(Verdict::kRefused, c10::str(call.op.operator_name(), " ", what));
    };
    if (target.batched_at(record->level)) {
      const auto argument = std::ranges::find(arguments_, target.memory());
      if (argument == arguments_.end()) return;
      if (call.op.hasTag(at::Tag::inplace_view)) refuse("reshapes an argument in place");
      if (record->verdict == Verdict::kNone) record->argument = argument - arguments_.begin();
      if (!memory.fresh) stop(Verdict::kArgumentWrite, "");
    } else if (!memory.fresh || (target.storage() && !target.storage()->resizable())) {
      // A storage that cannot be resized is borrowed, as from a NumPy array.
      refuse("edits a tensor that the examples share");
    } else if ((call.levels >> record->level & 1) ||
               (record->draws_differ && call.op.hasTag(at::Tag::nondeterministic_seeded))) {
      if (!memory.origin) refuse("writes a batch into one tensor");
      stop(Verdict::kFreshWrite, memory.origin->name(/*with_sizes=*/true));
    }
  }

  std::vector<const void*> arguments_;
  std::unordered_map<const void*, Memory> memory_;
  const void* edited_gather_ = nullptr;
};

// The innermost is last. Autograd is kept on this thread while there is one.
thread_local std::vector<std::unique_ptr<Attempt>> attempts;

// A copy of `tensor` for each example of the attempt.
Tensor batched_copy(const Tensor& tensor, const Record& record) {
  const Tensor rows = at::detail::empty_cpu({record.batch_size}, at::kBool);
  // It keeps the other vmaps that batch it.
  const Tensor like = at::functorch::makeBatched(rows, 0, record.level)
                          .new_zeros({}, tensor.options().dtype(at::kBool))
                          .logical_or(tensor.new_zeros({}, at::kBool));
  return like.new_empty_strided(tensor.sizes(), tensor.strides(), tensor.options()).copy_(tensor);
}

// x[mask] and masked_select may give a result that stays padded: see ragged.py.
bool select_ragged(const Call& call, torch::jit::Stack& stack) {
  const bool flatten = call.op == ops().masked_select;
  if (!flatten && (call.op != ops().index || call.args[1].toListRef().size() != 1)) return false;
  const IValue& mask = flatten ? call.args[1] : call.args[1].toListRef()[0];
  if (!mask.isTensor() || !mask.toTensor().defined()) return false;
  if (mask.toTensor().scalar_type() != at::kBool || !Unwrapped(mask.toTensor()).levels)
    return false;
  if (attempts.back()->backward_before != torch::autograd::get_current_graph_task_id())
    return false;
  torch::jit::Stack inner{call.args[0], mask, flatten};
  ops().select_ragged.callBoxedForDispatchKey(DispatchKey::CPU, inner);
  if (inner[0].isNone()) return false;
  torch::jit::drop(stack, 2);
  stack.push_back(std::move(inner[0]));
  return true;
}

// In a loop torch reads the label of x[label] on the host, and raises if it is bad. A batch of
// labels goes to a kernel, and on a GPU a bad one would then end the CUDA context.
void check_labels(const Call& call) {
  if (call.op != ops().index && call.op != ops().index_put) return;
  const Tensor& self = call.args[0].toTensor();
  if (self.is_cpu() || self.is_meta() ||
      c10::impl::tls_is_dispatch_key_included(DispatchKey::Python)) {
    return;
  }
  int64_t dim = 0;
  for (const IValue& item : call.args[1].toListRef()) {
    const Tensor index = item.isTensor() ? item.toTensor() : Tensor();
    const bool is_mask = index.defined() && index.element_size() == 1;
    if (index.defined() && !is_mask && index.dim() == 0 && Unwrapped(index).levels) {
      const int64_t size = self.size(dim);
      TORCH_CHECK_INDEX(at::_is_all_true(index.ge(-size).logical_and(index.lt(size))).item<bool>(),
                        "an index is out of bounds for dimension ", dim, " with size ", size);
    }
    dim += is_mask ? index.dim() : 1;
  }
}

void run_watched(const OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack& stack) {
  const Call call(op, torch::jit::last(stack, op.schema().arguments().size()));
  // torch.tensor is lift_fresh, perhaps `to`, and a detach_ that changes nothing and has no rule.
  const void* lifted = std::exchange(attempts.back()->lifted, nullptr);
  const bool is_lifted = lifted && call.reads.size() == 1 && call.reads[0] == lifted &&
                         call.args[0].isTensor() && !call.args[0].toTensor().requires_grad();
  if (is_lifted && op == ops().detach) return;
  // By position, since a kernel may start an attempt of its own.
  const size_t count = attempts.size();
  uint64_t gathers = 0;
  for (size_t i = 0; i < count; ++i) {
    Record& record = *attempts[i]->record;
    ++record.ops;
    if (!record.level) {
      record.may_be_recomputed |= !c10::AutogradState::get_tls_state().get_fw_grad_mode() ||
                                  !at::SavedTensorDefaultHooks::get_tls_state().stack.empty();
      continue;
    }
    gathers |= uint64_t{attempts[i]->admit(call)} << i;
    if (record.verdict != Verdict::kNone) continue;
    record.asked_for_index = op == ops().item &&
                             !at::functorch::isBatchedTensor(call.args[0].toTensor()) &&
                             c10::isIntegralType(call.args[0].toTensor().scalar_type(), false);
  }
  if (select_ragged(call, stack)) return;
  check_labels(call);
  if (gathers && op == ops().index_put) {  // x[3] = y converts y
    IValue& value = torch::jit::peek(stack, 2, 4);
    value = value.toTensor().to(call.args[0].toTensor().scalar_type());
    gathers = 0;
  }
  const Place place = gathers ? Place(call) : Place();
  op.redispatchBoxed(keys, &stack);

  const bool transformed = keys.has(DispatchKey::FuncTorchDynamicLayerFrontMode);
  for (size_t r = stack.size() - op.schema().returns().size(); r < stack.size(); ++r) {
    Tensor replacement;
    for_tensors(stack[r], [&](Tensor tensor) {
      Unwrapped result(tensor);
      // torch.tensor fills its result by hand, and then hands it to lift_fresh.
      const bool is_new = std::ranges::find(call.reads, result.memory()) == call.reads.end();
      if (!is_new && op != ops().lift_fresh) return;
      for (size_t i = 0; i < count; ++i) {
        Attempt& attempt = *attempts[i];
        attempt.record->elements += result.plain->sym_numel().maybe_as_int().value_or(0);
        if (!attempt.record->level) continue;
        const bool wanted = attempt.allocated(op, tensor, result);
        if (gathers >> i & 1) attempt.gathered(place, tensor);
        if (!wanted || !transformed || !stack[r].isTensor() || !attempt.is_on_stack()) continue;
        replacement = tensor = batched_copy(tensor, *attempt.record);
        result = Unwrapped(tensor);
        for (size_t j = 0; j <= i; ++j) {
          if (attempts[j]->record->level) attempts[j]->allocated(op, tensor, result);
        }
      }
    });
    if (replacement.defined()) stack[r] = std::move(replacement);
  }
  if (op == ops().lift_fresh || (is_lifted && op.schema().name() == "aten::to")) {
    attempts.back()->lifted = Unwrapped(stack.back().toTensor()).memory();
  }
}

void mode(const OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard only_the_users_ops(kMode);
  keys = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kMode);
  if (attempts.empty()) return op.redispatchBoxed(keys, stack);
  // A failure is the innermost attempt's to mend. If its loop fails too, the next one hears of it.
  const auto fail = [&](const std::string& reason) {
    const auto found = std::find_if(attempts.rbegin(), attempts.rend(),
                                    [](const auto& attempt) { return attempt->record->level; });
    if (found != attempts.rend()) {
      (*found)->judge(Verdict::kFailed, c10::str(op.operator_name(), " raised", reason));
    }
  };
  try {
    run_watched(op, keys, *stack);
  } catch (const c10::Error& error) {
    fail(c10::str(": ", error.what_without_backtrace()));
    throw;
  } catch (...) {
    fail("");
    throw;
  }
}

TORCH_LIBRARY_IMPL(_, TESTING_ONLY_GenericMode, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<mode>());
}

TORCH_LIBRARY_IMPL(_, TESTING_ONLY_GenericWrapper, m) {
  m.fallback(torch::CppFunction::makeFallthrough());
}

// A way to call Python from the mode. No graph ever holds it.
TORCH_LIBRARY(_batchrules, m) {
  m.def("select_ragged(Tensor input, Tensor mask, bool flatten) -> Tensor?");
}

}  // namespace

// Python calls these through ctypes.
extern "C" {

C10_EXPORT void batchrules_begin_attempt(void* record) {
  attempts.push_back(std::make_unique<Attempt>(static_cast<Record*>(record)));
  c10::impl::tls_set_dispatch_key_included(kMode, true);
  c10::impl::tls_set_dispatch_key_excluded(kMode, false);
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
}

C10_EXPORT void batchrules_end_attempt() {
  Attempt& attempt = *attempts.back();
  attempt.finish();
  c10::impl::tls_set_dispatch_key_included(kMode, attempt.keys_before.included_.has(kMode));
  c10::impl::tls_set_dispatch_key_excluded(kMode, attempt.keys_before.excluded_.has(kMode));
  c10::AutogradState::get_tls_state().set_multithreading_enabled(attempt.threads_before);
  attempts.pop_back();
}
}

}  // namespace batchrules

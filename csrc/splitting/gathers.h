// In a loop x[label] with a 0-d label is a view of x, but under vmap it is a copy. This finds the
// edits in place that would tell the two apart.
#pragma once

#include <ATen/ops/_is_all_true.h>

#include <unordered_map>
#include <vector>

#include "footprint.h"

namespace batchrules::splitting {

// Describes the index tensors of x[...]. A loop reads a 0-d integer as a number, but vmap cannot.
struct Indices {
  Indices(const IValue& list, int64_t level) {
    bool after_slice = false, after_tensor = false;
    for (const IValue& index : list.toListRef()) {
      if (!is_tensor(index)) {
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

// In a loop torch reads the label of x[label] on the host, and raises if it is bad. A batch of
// labels goes to a kernel, and on a GPU a bad one would then end the CUDA context.
inline void check_labels(const Footprint& call) {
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

// Lists the size and stride of each dim. It skips dims of size 1, which setitem drops from a value.
inline std::vector<c10::SymInt> geometry(const Tensor& tensor) {
  std::vector<c10::SymInt> numbers;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.sym_size(dim) == 1) continue;
    numbers.insert(numbers.end(), {tensor.sym_size(dim), tensor.sym_stride(dim)});
  }
  return numbers;
}

// The elements that an index or index_put_ names. Equal places name the same elements.
struct Place {
  Place() = default;

  explicit Place(const Footprint& call) : memory(call.reads.front()) {
    const Tensor& tensor = call.args[0].toTensor();
    numbers = geometry(tensor);
    numbers.insert(numbers.end(), tensor.sym_sizes().begin(), tensor.sym_sizes().end());
    numbers.push_back(Unwrapped(tensor).plain->sym_storage_offset());
    for (const IValue& item : call.args[1].toListRef()) {
      if (!is_tensor(item)) {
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

// Tracks the copies that one pass has taken where a loop would take views.
class Gathers {
 public:
  static constexpr const char* kLostView =
      "x[i] with a 0-d tensor i is a view in a loop, and it or x is edited in place";

  void add(const Place& source, const Tensor& tensor) {
    const Unwrapped result(tensor);
    if (!result.storage()) return;
    Entry& entry = entries_[result.memory()];
    entry.from = source;
    entry.geometry = geometry(tensor);
    entry.bases = entries_[source.memory].bases;
    entry.bases.push_back(source.memory);
    for (const void* base : entry.bases) {
      auto& copies = entries_[base].copies;
      while (!copies.empty() && copies.back().expired()) copies.pop_back();
      copies.emplace_back(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(result.storage()));
    }
  }

  // New memory may have the address of some that was freed.
  void forget(const void* memory) {
    if (!entries_.empty()) entries_.erase(memory);
  }

  // A copy that was edited must be written back at once, as x[label] += y does.
  bool has_edited_copy() const { return edited_; }

  bool allows(const Footprint& call) {
    if (!edited_ || call.is_view()) return true;
    if (call.op != ops().index_put || call.reads.back() != edited_) return false;
    const Entry& entry = entries_[edited_];
    return geometry(call.args[2].toTensor()) == entry.geometry && !call.args[3].toBool() &&
           entry.from == Place(call);
  }

  // Takes note of a write. Returns false if a copy that is still alive would miss it.
  bool allows_write(const Unwrapped& target) {
    const void* put_back = std::exchange(edited_, nullptr);
    const auto found = entries_.find(target.memory());
    if (found == entries_.end()) return true;
    if (!found->second.bases.empty()) edited_ = target.memory();
    return std::ranges::all_of(found->second.copies, [&](const auto& copy) {
      return copy.expired() || copy._unsafe_get_target() == put_back;
    });
  }

 private:
  struct Entry {
    Place from;
    std::vector<c10::SymInt> geometry;
    std::vector<const void*> bases;  // x, and whatever x itself was gathered from
    std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> copies;  // the gathers from this
  };

  std::unordered_map<const void*, Entry> entries_;
  const void* edited_ = nullptr;
};

}  // namespace batchrules::splitting

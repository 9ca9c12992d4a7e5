// CTC on one utterance, on the CPU. Nothing here knows torch. T is float or double.
//
// The occupancy of a frame and a class is the probability, given the target, that the frame emits
// that class. It is minus the gradient of the loss. Rows of occupancy are min(S + 1, C) wide: a
// slot for each class if C is the smaller, else one for each target position, then the blank's.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <new>
#include <vector>

namespace batchrules::ctc {

// A table with one row for each frame.
template <class T>
struct Rows {
  T* data = nullptr;
  int64_t stride = 0;

  T* operator[](int64_t frame) const { return data + frame * stride; }
};

// Its labels and lengths have been checked.
struct Utterance {
  const int64_t* labels;
  int64_t length;  // of labels
  int64_t frames;
  int64_t classes;
  int64_t blank;
  int64_t slots;  // in a row of occupancy

  bool slot_per_class() const { return slots == classes; }
};

// Uninitialised arrays that one thread uses again for each utterance.
class Workspace {
 public:
  void reset() { used_ = 0; }

  template <class T>
  T* take(size_t count) {
    if (used_ == blocks_.size()) blocks_.emplace_back();
    Block& block = blocks_[used_++];
    if (block.bytes < count * sizeof(T)) {
      block = {};
      block.data.reset(operator new(count * sizeof(T), kAlignment));
      block.bytes = count * sizeof(T);
    }
    return static_cast<T*>(block.data.get());
  }

 private:
  static constexpr std::align_val_t kAlignment{64};
  struct Free {
    void operator()(void* data) const { operator delete(data, kAlignment); }
  };
  struct Block {
    std::unique_ptr<void, Free> data;
    size_t bytes = 0;
  };
  std::vector<Block> blocks_;
  size_t used_ = 0;
};

template <class T>
struct Kernels {
  // Returns the loss. If it is finite, adds the occupancy to the zeros given, unless they are null.
  static double align(const Utterance&, Rows<const T> log_probs, Rows<T> occupancy, Workspace&);

  // Adds to the zeros in `tangent` the derivative of the occupancy along `direction`.
  static void differentiate(const Utterance&, Rows<const T> log_probs, Rows<const T> occupancy,
                            Rows<const T> direction, Rows<T> tangent, Workspace&);

  // Writes or adds weight * (exp(log_probs) * factor - occupancy) to `out`, by class. Null
  // log_probs leave their term out, and a null factor is 1.
  static void spread(const Utterance&, Rows<const T> log_probs, Rows<const T> factor,
                     Rows<const T> occupancy, T weight, Rows<T> out, bool add);

  // The sum of direction * (exp(log_probs) - occupancy). Null log_probs leave their term out.
  static double contract(const Utterance&, Rows<const T> log_probs, Rows<const T> occupancy,
                         Rows<const T> direction);
};

}  // namespace batchrules::ctc

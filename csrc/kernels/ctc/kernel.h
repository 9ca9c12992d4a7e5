// CTC on the CPU. Nothing here knows torch. T is float or double.
//
// The occupancy of a frame and a class is the probability, given the target, that the frame emits
// that class. It is minus the gradient of the loss. Rows of occupancy are min(S + 1, C) wide: a
// slot for each class if C is the smaller, else one for each target position, then the blank's.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <new>
#include <span>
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
  int64_t slots;                     // in a row of occupancy
  bool by_class = slots == classes;  // stays as it is if the classes are renumbered

  bool slot_per_class() const { return by_class; }
};

// Uninitialised arrays that one thread uses again for each utterance.
class Workspace {
 public:
  void reset() { used_ = 0; }

  size_t bytes() const {
    size_t total = 0;
    for (const Block& block : blocks_) total += block.bytes;
    return total;
  }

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

// One utterance's part in a run of the recursion. The jobs of a run have the same strides.
template <class T>
struct Job {
  const Utterance* utterance;
  Rows<const T> log_probs;
  Rows<T> out;  // zeros, to which the occupancy is added if the loss is finite; or null
  // If given, `out` gets the occupancy's derivative along this direction, and not the occupancy.
  Rows<const T> direction = {};
  // Each frame's expectation of the direction. Adding a constant to a frame's scores leaves the
  // occupancy as it is, and taking this one out keeps sums over many frames from losing digits.
  const T* centre = nullptr;
  double loss = 0;
};

template <class T>
struct Kernels {
  // How many utterances from the start of a list, longest target first, are quickest run together.
  static size_t group_size(std::span<const Utterance* const>);

  // Runs such a group, and sets each job's loss.
  static void align(std::span<Job<T>>, Workspace&);

  // The mean of one frame's values by class, weighted by its occupancy.
  static T expectation(const Utterance&, const T* occupancy, const T* values);

  // Writes or adds weight * (exp(log_probs) * factor - occupancy) to `out`, by class. Null
  // log_probs leave their term out, and a null factor is 1.
  static void write_gradient(const Utterance&, Rows<const T> log_probs, Rows<const T> factor,
                             Rows<const T> occupancy, T weight, Rows<T> out, bool add);

  // The sum of direction * (exp(log_probs) - occupancy). Null log_probs leave their term out.
  static double directional_derivative(const Utterance&, Rows<const T> log_probs,
                                       Rows<const T> occupancy, Rows<const T> direction);
};

}  // namespace batchrules::ctc

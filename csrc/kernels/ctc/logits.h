// CTC's two passes over logits. The first gives the recursion the log-probabilities that it can
// visit, and the second writes the gradient. Each finds a row's softmax while the row is in the
// cache, so the first keeps nothing for the second. T is float or double.
#pragma once

#include "kernel.h"
#include "kernels/rnnt/kernel.h"

namespace batchrules::ctc {

using rnnt::Format;

// A number for each frame and class, in any format and with any strides.
struct Table {
  void* data = nullptr;
  Format format = Format::kNative;
  int64_t frame_stride = 0, class_stride = 0;
};

// Frames [begin, end) of the logits of one utterance, or of several that share them.
struct Stretch {
  Table logits, direction;  // the direction may be null
  int64_t classes;
  int64_t begin, end;
};

template <class T>
struct LogitKernels {
  // Where the log-softmax goes, and its derivative along the direction. Either may be null.
  struct Reader {
    // Gets a column for each label and then one for the blank. If null, one for each class.
    const Utterance* utterance;
    Rows<T> log_probs, tangent;
  };
  static void read(const Stretch&, std::span<const Reader>);

  // An utterance's part in a gradient. A null occupancy makes its frames NaN.
  struct Term {
    const Utterance* utterance;
    Rows<const T> occupancy;
    T weight;
  };
  // Writes the sum of weight * (softmax - occupancy), which is 0 past the frames of all terms. With
  // a direction it takes the softmax's derivative instead. `out` has dense rows.
  static void write_gradient(const Stretch&, std::span<const Term>, const Table& out);
};

}  // namespace batchrules::ctc

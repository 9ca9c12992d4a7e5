// The transducer loss on the CPU. Nothing here knows torch. T is float or double.
//
// An utterance's lattice has a node (t, u) for each frame t and each count u of labels emitted, and
// each node has a row of logits. A path leaves (t, u) by a blank for (t + 1, u), or by labels[u]
// for (t, u + 1). It starts at (0, 0) and ends with the blank out of (frames - 1, length). The
// occupancy of such a step is the probability, given the target, that the path takes it.
#pragma once

#include <cstdint>

namespace batchrules::rnnt {

// How numbers are stored: as T, or in 16 bits if T is float.
enum class Format { kNative, kBFloat16, kHalf };

// A number for each frame, position and class, in any format and with any strides.
struct Table {
  void* data = nullptr;
  Format format = Format::kNative;
  int64_t frame_stride = 0, position_stride = 0, class_stride = 0;
};

// Its labels and lengths have been checked.
struct Utterance {
  Table logits;
  const int64_t* labels;
  int64_t length;     // of labels
  int64_t frames;     // at least 1
  int64_t positions;  // in a frame of a table, with the padding
  int64_t classes;
  int64_t blank;
  double clamp;  // infinite for none
  bool fused_log_softmax;
};

// One frame of what the derivatives need from the forward pass. Each field has a value for each
// position. Padding holds zeros, and so do peak and log_sum without fused_log_softmax.
template <class T>
struct Nodes {
  static constexpr int64_t kFields = 4;

  Nodes(T* lattice, const Utterance& u, int64_t frame)
      : blank(lattice + frame * kFields * u.positions),
        label(blank + u.positions),
        peak(label + u.positions),
        log_sum(peak + u.positions) {}

  T *blank, *label;   // the occupancy of the two steps out; NaN if the loss is not finite
  T *peak, *log_sum;  // see softmax.h
};

// Those in [begin, end). Threads may work on different frames of one utterance.
struct Frames {
  int64_t begin, end;
};

// "The gradient" is one utterance's, after clamping. An `out` is contiguous, and gets zeros in its
// padding.
template <class T>
struct Kernels {
  // The loss takes two steps. The first reads the logits, and leaves those of each node's blank and
  // label in the lattice. The second replaces them by their occupancy, and returns the loss.
  static void read_logits(const Utterance&, Frames, T* lattice);
  static double align(const Utterance&, T* lattice);

  // Writes weight times the gradient.
  static void gradient(const Utterance&, Frames, const T* lattice, T weight, const Table& out);

  // The sum of the gradient times the direction.
  static double slope(const Utterance&, Frames, const T* lattice, const Table& direction);

  // The Jacobian of the gradient, or its transpose, times a direction. The two differ only where
  // the gradient is clamped. `tangent` is laid out as the lattice, and carries work between steps.
  struct Product {
    const T* lattice;
    Table direction;
    bool transposed;
    T* tangent;
  };
  static void read_direction(const Utterance&, Frames, const Product&);
  static void align_tangent(const Utterance&, const Product&);
  static void gradient_tangent(const Utterance&, Frames, const Product&, T weight,
                               const Table& out);
};

}  // namespace batchrules::rnnt

// The passes over the logits. With p the softmax of a node's row, and b and l the occupancy of its
// two steps, the gradient in that row is (b + l) p, less b at the blank and l at the label.
#include "kernel.h"

#include "formats.h"
#include "kernels/softmax.h"
#include "lattice.h"

namespace batchrules::rnnt {
namespace {

// Nodes (frame, first) to (frame, first + count - 1), whose rows fit in the first-level cache.
struct Block {
  int64_t frame, first, count;
};

template <class T>
struct Rows {
  const T* data;
  int64_t stride;

  const T* operator[](int64_t i) const { return data + i * stride; }
};

// Room for a block's rows, allocated when first asked for.
template <class T>
class Buffer {
 public:
  T* of_size(int64_t size) {
    if (std::ssize(values_) < size) values_.resize(size);
    return values_.data();
  }

 private:
  std::vector<T> values_;
};

// The sum of weights times values. A value with no weight may be anything, even NaN.
template <class T>
double weighted_sum(const T* weights, const T* values, int64_t size) {
  using V = simd::Vec<T>;
  V total{};
  softmax::for_each_vector<V>(size, [&](int64_t c, int64_t count) __attribute__((always_inline)) {
    const V weight = simd::load<V>(weights + c, count);
    total += weight == 0 ? V{} : weight * simd::load<V>(values + c, count);
  });
  return simd::sum(total);
}

// One thread's pass over some frames of an utterance.
template <class T>
class Pass {
  using V = simd::Vec<T>;
  using Product = typename Kernels<T>::Product;

 public:
  Pass(const Utterance& u, Frames frames)
      : u_(u), frames_(frames), clamp_(u.clamp), clamped_(std::isfinite(clamp_)) {}

  void read_logits(T* lattice) {
    std::fill(Nodes(lattice, u_, frames_.begin).blank, Nodes(lattice, u_, frames_.end).blank, 0);
    for_each_block([&](Block b) {
      const Nodes nodes(lattice, u_, b.frame);
      if (!u_.fused_log_softmax) return pick(u_.logits, b, nodes);
      const Rows<T> logits = rows(u_.logits, b, logits_);
      softmax::log_sum_exp(logits.data, logits.stride, b.count, u_.classes, nodes.peak + b.first,
                           nodes.log_sum + b.first);
      for (int64_t i = 0; i < b.count; ++i) pick(logits[i], b.first + i, nodes);
    });
  }

  void gradient(const T* lattice, T weight, const Table& out) {
    write_blocks(out, [&](Block b, T* result) {
      clamped_ ? clamped_gradient(b, lattice, weight, result)
               : true_gradient(b, lattice, weight, result);
    });
  }

  double slope(const T* lattice, const Table& direction) {
    double total = 0;
    for_each_block([&](Block b) {
      T* const gradient = gradient_.of_size(size(b));
      clamped_gradient(b, lattice, 1, gradient);
      const Rows<T> along = rows(direction, b, direction_);
      for (int64_t i = 0; i < b.count; ++i) {
        total += weighted_sum(gradient + i * u_.classes, along[i], u_.classes);
      }
    });
    return total;
  }

  // The tangent of each step's score. The tangent's `peak` gets that of the row's log-sum-exp.
  void read_direction(const Product& product) {
    for_each_block([&](Block b) {
      const Nodes nodes(product.lattice, u_, b.frame);
      const Nodes tangent(product.tangent, u_, b.frame);
      const Rows<T> along = direction(b, product);
      for (int64_t i = 0; i < b.count; ++i) pick(along[i], b.first + i, tangent);
      if (!u_.fused_log_softmax) return;
      const Rows<T> logits = rows(u_.logits, b, logits_);
      T* const p = result_.of_size(u_.classes);
      for (int64_t i = 0, u = b.first; i < b.count; ++i, ++u) {
        probabilities(logits[i], nodes, u, p);
        tangent.peak[u] = weighted_sum(p, along[i], u_.classes);
        tangent.blank[u] -= tangent.peak[u];
        tangent.label[u] -= tangent.peak[u];
      }
    });
  }

  void gradient_tangent(const Product& product, T weight, const Table& out) {
    write_blocks(out, [&](Block b, T* result) {
      const Nodes nodes(product.lattice, u_, b.frame);
      const Nodes<const T> tangent(product.tangent, u_, b.frame);
      if (u_.fused_log_softmax) {
        const Rows<T> along = direction(b, product), logits = rows(u_.logits, b, logits_);
        for (int64_t i = 0, u = b.first; i < b.count; ++i, ++u) {
          T* const row = result + i * u_.classes;
          probabilities(logits[i], nodes, u, row);
          const T mass = nodes.blank[u] + nodes.label[u], centre = tangent.peak[u];
          const T mass_tangent = tangent.blank[u] + tangent.label[u];
          update(row, u_.classes, [&](V p, int64_t c, int64_t count) {
            const V factor = mass_tangent + mass * (simd::load<V>(along[i] + c, count) - centre);
            return p == 0 ? V{} : p * factor * weight;
          });
        }
      } else {
        std::fill_n(result, size(b), 0);
      }
      subtract_steps(b, tangent, weight, result);
      if (clamped_ && !product.transposed) zero_where_clamped(b, product.lattice, result);
    });
  }

 private:
  static constexpr int64_t kBlockBytes = 8192;

  int64_t size(Block b) const { return b.count * u_.classes; }

  static int64_t start(const Table& table, Block b) {
    return b.frame * table.frame_stride + b.first * table.position_stride;
  }

  template <class F>
  void for_each_block(F f) const {
    const int64_t most = std::max<int64_t>(kBlockBytes / (u_.classes * sizeof(T)), 1);
    for (int64_t t = frames_.begin; t < std::min(frames_.end, u_.frames); ++t) {
      for (int64_t u = 0; u <= u_.length; u += most) {
        f(Block{t, u, std::min(most, u_.length + 1 - u)});
      }
    }
  }

  // f(block, rows) fills contiguous rows of T, which are the result's own if it is of that type.
  template <class F>
  void write_blocks(const Table& out, F f) {
    const bool native = out.format == Format::kNative;
    const auto clear = [&](int64_t begin, int64_t end) {
      const int64_t bytes = native ? sizeof(T) : 2;
      std::memset(static_cast<char*>(out.data) + begin * bytes, 0, (end - begin) * bytes);
    };
    int64_t written = frames_.begin * out.frame_stride;
    for_each_block([&](Block b) {
      const int64_t at = start(out, b);
      if (written < at) clear(written, at);
      T* const result = native ? static_cast<T*>(out.data) + at : result_.of_size(size(b));
      f(b, result);
      if (!native) formats::write(result, size(b), out.data, out.format, at);
      written = at + size(b);
    });
    clear(written, frames_.end * out.frame_stride);
  }

  // A table's rows, in place if they are dense rows of T.
  Rows<T> rows(const Table& table, Block b, Buffer<T>& buffer) const {
    if (table.format != Format::kNative || table.class_stride != 1) {
      return {copy(table, b, buffer), u_.classes};
    }
    return {static_cast<const T*>(table.data) + start(table, b), table.position_stride};
  }

  T* copy(const Table& table, Block b, Buffer<T>& buffer) const {
    T* const result = buffer.of_size(size(b));
    const bool one_run = table.position_stride == u_.classes * table.class_stride;
    for (int64_t i = 0; i < (one_run ? 1 : b.count); ++i) {
      formats::read(table.data, table.format, start(table, b) + i * table.position_stride,
                    table.class_stride, one_run ? size(b) : u_.classes, result + i * u_.classes);
    }
    return result;
  }

  // Copies a row's entries for the node's two steps.
  void pick(const T* row, int64_t u, const Nodes<T>& nodes) const {
    nodes.blank[u] = row[u_.blank];
    nodes.label[u] = u < u_.length ? row[u_.labels[u]] : 0;
  }

  // The same for a block, without reading the rest of its rows.
  void pick(const Table& table, Block b, const Nodes<T>& nodes) const {
    const auto read = [&](int64_t i, int64_t c, int64_t count, T* out) {
      const int64_t at = start(table, b) + i * table.position_stride + c * table.class_stride;
      formats::read(table.data, table.format, at, table.position_stride, count, out + b.first + i);
    };
    read(0, u_.blank, b.count, nodes.blank);
    for (int64_t i = 0; i < std::min(b.count, u_.length - b.first); ++i) {
      read(i, u_.labels[b.first + i], 1, nodes.label);
    }
  }

  // Replaces each vector x of `values` by f(x, its offset, its count of lanes).
  template <class F>
  BATCHRULES_INLINE static void update(T* values, int64_t size, F f) {
    softmax::for_each_vector<V>(size, [&](int64_t c, int64_t count) __attribute__((always_inline)) {
      simd::store(values + c, f(simd::load<V>(values + c, count), c, count), count);
    });
  }

  // A row's softmax, or zeros if no path visits its node.
  void probabilities(const T* logits, const Nodes<const T>& nodes, int64_t u, T* out) const {
    const T visited = nodes.blank[u] + nodes.label[u] != 0;
    softmax::gradient(logits, u_.classes, nodes.peak[u], nodes.log_sum[u], visited, out);
  }

  void subtract_steps(Block b, const Nodes<const T>& nodes, T weight, T* out) const {
    for (int64_t u = b.first; u < b.first + b.count; ++u, out += u_.classes) {
      out[u_.blank] -= weight * nodes.blank[u];
      if (u < u_.length) out[u_.labels[u]] -= weight * nodes.label[u];
    }
  }

  void true_gradient(Block b, const T* lattice, T weight, T* out) {
    const Nodes nodes(lattice, u_, b.frame);
    if (u_.fused_log_softmax) {
      const Rows<T> logits = rows(u_.logits, b, logits_);
      const int64_t classes = u_.classes;
      for (int64_t i = 0, u = b.first; i < b.count; ++i, ++u) {
        softmax::gradient(logits[i], classes, nodes.peak[u], nodes.log_sum[u],
                          weight * (nodes.blank[u] + nodes.label[u]), out + i * classes);
      }
    } else {
      std::fill_n(out, size(b), 0);
    }
    subtract_steps(b, nodes, weight, out);
  }

  void clamped_gradient(Block b, const T* lattice, T weight, T* out) {
    true_gradient(b, lattice, 1, out);
    const V limit = simd::splat<V>(clamp_);
    update(out, size(b), [&](V x, int64_t /*c*/, int64_t /*count*/) {
      return simd::min(limit, simd::max(-limit, x)) * weight;
    });
  }

  // A clamped entry of the gradient is a constant.
  void zero_where_clamped(Block b, const T* lattice, T* values) {
    T* const gradient = gradient_.of_size(size(b));
    true_gradient(b, lattice, 1, gradient);
    const T limit = clamp_;
    update(values, size(b), [&](V x, int64_t c, int64_t count) {
      const V entry = simd::load<V>(gradient + c, count);
      return simd::max(entry, -entry) > limit ? V{} : x;
    });
  }

  // What the Hessian is to multiply.
  Rows<T> direction(Block b, const Product& product) {
    if (!clamped_ || !product.transposed) return rows(product.direction, b, direction_);
    T* const along = copy(product.direction, b, direction_);
    zero_where_clamped(b, product.lattice, along);
    return {along, u_.classes};
  }

  [[maybe_unused]] const simd::FlushDenormals flush_{};
  const Utterance u_;
  const Frames frames_;
  const T clamp_;
  const bool clamped_;
  Buffer<T> logits_, direction_, gradient_, result_;
};

}  // namespace

template <class T>
void Kernels<T>::read_logits(const Utterance& u, Frames frames, T* lattice) {
  Pass<T>(u, frames).read_logits(lattice);
}

template <class T>
double Kernels<T>::align(const Utterance& u, T* lattice) {
  [[maybe_unused]] const simd::FlushDenormals flush;
  return Diagonals<T>(u, lattice).align();
}

template <class T>
void Kernels<T>::gradient(const Utterance& u, Frames frames, const T* lattice, T weight,
                          const Table& out) {
  Pass<T>(u, frames).gradient(lattice, weight, out);
}

template <class T>
double Kernels<T>::slope(const Utterance& u, Frames frames, const T* lattice,
                         const Table& direction) {
  return Pass<T>(u, frames).slope(lattice, direction);
}

template <class T>
void Kernels<T>::read_direction(const Utterance& u, Frames frames, const Product& product) {
  Pass<T>(u, frames).read_direction(product);
}

template <class T>
void Kernels<T>::align_tangent(const Utterance& u, const Product& product) {
  [[maybe_unused]] const simd::FlushDenormals flush;
  occupancy_tangent(u, product.lattice, product.tangent);
}

template <class T>
void Kernels<T>::gradient_tangent(const Utterance& u, Frames frames, const Product& product,
                                  T weight, const Table& out) {
  Pass<T>(u, frames).gradient_tangent(product, weight, out);
}

template struct Kernels<float>;
template struct Kernels<double>;

}  // namespace batchrules::rnnt

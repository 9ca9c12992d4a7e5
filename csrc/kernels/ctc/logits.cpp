#include "logits.h"

#include "kernels/rnnt/formats.h"
#include "kernels/softmax.h"

namespace batchrules::ctc {
namespace {

namespace formats = rnnt::formats;

// Copies frames [first, first + frames) of a table whose classes are not side by side, a square of
// numbers at a time. `out` has room for whole vectors.
template <class T>
[[gnu::noinline]] void transpose(const Table& table, int64_t first, int64_t frames, int64_t classes,
                                 Rows<T> out) {
  using V = simd::Vec<T>;
  constexpr int64_t W = simd::kLanes<V>;
  const bool loadable = table.format == Format::kNative && table.frame_stride == 1;
  for (int64_t c = 0; c < classes; c += W) {
    for (int64_t t = 0; t < frames; t += W) {
      const int64_t count = std::min(W, frames - t);
      std::array<V, W> square{};
      for (int64_t k = 0; k < std::min(W, classes - c); ++k) {
        const int64_t at = (first + t) * table.frame_stride + (c + k) * table.class_stride;
        if (loadable) {
          square[k] = simd::load<V>(static_cast<const T*>(table.data) + at, count);
        } else {
          formats::read(table.data, table.format, at, table.frame_stride, count,
                        reinterpret_cast<T*>(&square[k]));
        }
      }
      for (int64_t done = 1; done < W; done *= 2) {
        const std::array<V, W> before = square;
        for (int64_t k = 0; k < W / 2; ++k) {
          square[k] = softmax::every_other<0>(before[2 * k], before[2 * k + 1]);
          square[k + W / 2] = softmax::every_other<1>(before[2 * k], before[2 * k + 1]);
        }
      }
      for (int64_t k = 0; k < count; ++k) simd::store(out[t + k] + c, square[k]);
    }
  }
}

// One thread's pass over a stretch, in blocks of frames that stay in the cache.
template <class T, class Width>
class Pass {
  using V = simd::Vec<T>;
  static constexpr int64_t W = simd::kLanes<V>;
  using Reader = typename LogitKernels<T>::Reader;
  using Term = typename LogitKernels<T>::Term;

 public:
  Pass(const Stretch& stretch, Width width, size_t utterances)
      : stretch_(stretch), width_(width), padded_((width.classes + W - 1) / W * W) {
    // These two would use only a part of each cache line if they took one frame at a time.
    const bool scattered = utterances > 1 || stretch.logits.class_stride > 1;
    block_ = std::clamp<int64_t>(kBlockSize / padded_, scattered ? kFewestScatteredFrames : 1,
                                 kMostFrames);
    if (block_ > W) block_ -= block_ % W;
  }

  void read(std::span<const Reader> readers) {
    for_each_block(stretch_.end, [&] {
      exponentiate();
      softmax::take_logs(sum_, count_);
      for (const Reader& reader : readers) {
        if (reader.log_probs.data) shift(reader.utterance, logits_, peak_, sum_, reader.log_probs);
        if (reader.tangent.data) shift(reader.utterance, direction_, mean_, kZeros, reader.tangent);
      }
    });
  }

  void write_gradient(std::span<const Term> terms, const Table& out) {
    int64_t frames = 0;
    for (const Term& term : terms) frames = std::max(frames, term.utterance->frames);
    for_each_block(std::min(stretch_.end, frames), [&] {
      const Rows<T> rows = exponentiate();
      scale(terms, rows);
      for (const Term& term : terms) {
        if (term.occupancy.data) subtract(term, rows);
      }
      write(rows, out);
    });

    const int64_t bytes = out.format == Format::kNative ? sizeof(T) : 2;
    for (int64_t t = std::max(stretch_.begin, frames); t < stretch_.end; ++t) {
      char* const row = static_cast<char*>(out.data) + t * out.frame_stride * bytes;
      std::memset(row, 0, width_.classes * bytes);
    }
  }

 private:
  // Timed by `benchmarks/ctc_logits.py`.
  static constexpr int64_t kBlockSize = 2048, kMostFrames = 64, kFewestScatteredFrames = 16;
  static constexpr T kZeros[kMostFrames] = {};

  // Room for a block, in rows of whole vectors.
  class Buffer {
   public:
    Rows<T> rows(int64_t count, int64_t padded) {
      if (count * padded <= kBlockSize) return {small_, padded};
      if (!large_) large_.reset(new V[count * padded / W]);
      return {reinterpret_cast<T*>(large_.get()), padded};
    }

   private:
    alignas(V) T small_[kBlockSize];
    std::unique_ptr<V[]> large_;
  };

  template <class F>
  void for_each_block(int64_t end, F f) {
    for (first_ = stretch_.begin; first_ < end; first_ += block_) {
      count_ = std::min(block_, end - first_);
      f();
    }
  }

  // Calls f(frame, class, count) for each vector of the block's first frames.
  template <class F>
  BATCHRULES_INLINE void for_each_vector(int64_t frames, F f) const {
    const Width width = width_;  // a copy that f's stores cannot alias
    for (int64_t i = 0; i < frames; ++i) {
      width.for_each([&](int64_t c, int64_t count)
                         __attribute__((always_inline)) { f(i, c, count); });
    }
  }

  // The utterance's frames in this block.
  int64_t count_of(const Utterance& u) const { return std::min(count_, u.frames - first_); }

  // The block's rows of a table, in place if they are dense rows of T.
  [[gnu::noinline]] Rows<const T> rows(const Table table, Buffer& buffer) const {
    const int64_t start = first_ * table.frame_stride;
    if (table.format == Format::kNative && table.class_stride == 1) {
      return {static_cast<const T*>(table.data) + start, table.frame_stride};
    }
    const Rows<T> copy = buffer.rows(block_, padded_);
    if (table.class_stride != 1) {
      transpose(table, first_, count_, width_.classes, copy);
    } else if constexpr (std::is_same_v<T, float>) {
      for_each_vector(
          count_, [=](int64_t i, int64_t c, int64_t count) __attribute__((always_inline)) {
            const int64_t at = start + i * table.frame_stride + c;
            simd::store(copy[i] + c, formats::load(table.data, table.format, at, count));
          });
    }
    return {copy.data, copy.stride};
  }

  void write(Rows<T> rows, const Table out) const {
    const int64_t start = first_ * out.frame_stride;
    if (out.format == Format::kNative) {
      const Rows<T> to{static_cast<T*>(out.data) + start, out.frame_stride};
      for_each_vector(count_,
                      [=](int64_t i, int64_t c, int64_t count) __attribute__((always_inline)) {
                        simd::store(to[i] + c, simd::load<V>(rows[i] + c), count);
                      });
    } else if constexpr (std::is_same_v<T, float>) {
      for_each_vector(count_,
                      [=](int64_t i, int64_t c, int64_t count) __attribute__((always_inline)) {
                        const int64_t at = start + i * out.frame_stride + c;
                        formats::store(out.data, out.format, at, simd::load<V>(rows[i] + c), count);
                      });
    }
  }

  // Reads the block, and returns exp(logit - peak).
  [[gnu::noinline]] Rows<T> exponentiate() {
    logits_ = rows(stretch_.logits, logits_copy_);
    const Rows<T> terms = terms_.rows(block_, padded_);
    softmax::sum_exp(logits_.data, logits_.stride, count_, width_, peak_, sum_,
                     [=](int64_t i, int64_t c, V term) { simd::store(terms[i] + c, term); });
    if (!stretch_.direction.data) return terms;

    direction_ = rows(stretch_.direction, direction_copy_);
    for (int64_t top = 0; top < count_; top += W) {
      const int64_t together = std::min(W, count_ - top);
      const auto products = [&](int64_t r) __attribute__((always_inline)) {
        V total{};
        width_.for_each([&](int64_t c, int64_t count) __attribute__((always_inline)) {
          const V term = simd::load<V>(terms[top + r] + c);
          total += term == 0 ? V{} : term * simd::load<V>(direction_[top + r] + c, count);
        });
        return total;
      };
      const V totals = softmax::reduce_each<V>(together, products, std::plus());
      simd::store(mean_ + top, totals / simd::load<V>(sum_ + top, together));
    }
    return terms;
  }

  // Writes (value - first) - second, for the utterance's labels and blank, or for all classes.
  [[gnu::noinline]] void shift(const Utterance* u, Rows<const T> from, const T* first,
                               const T* second, Rows<T> table) const {
    const Rows<T> out{table[first_], table.stride};
    if (!u) {
      return for_each_vector(count_, [=](int64_t i, int64_t c,
                                         int64_t count) __attribute__((always_inline)) {
        simd::store(out[i] + c, (simd::load<V>(from[i] + c, count) - first[i]) - second[i], count);
      });
    }
    for (int64_t i = 0; i < count_of(*u); ++i) {
      const T *row = from[i], a = first[i], b = second[i];
      for (int64_t s = 0; s < u->length; ++s) out[i][s] = (row[u->labels[s]] - a) - b;
      out[i][u->length] = (row[u->blank] - a) - b;
    }
  }

  // Turns the result of exponentiate() into the softmax, or its derivative, times the weights.
  void scale(std::span<const Term> terms, Rows<T> out) const {
    T weights[kMostFrames] = {};
    for (const Term& term : terms) {
      const T weight = term.occupancy.data ? term.weight : std::numeric_limits<T>::quiet_NaN();
      const int64_t frames = count_of(*term.utterance);
      for (int64_t i = 0; i < frames; ++i) weights[i] += weight;
    }
    for (int64_t i = 0; i < count_; ++i) weights[i] /= sum_[i];
    const Rows<const T> direction = direction_;
    for_each_vector(count_,
                    [&](int64_t i, int64_t c, int64_t count) __attribute__((always_inline)) {
                      V x = simd::load<V>(out[i] + c) * weights[i];
                      if (direction.data)
                        x = x == 0 ? V{} : x * (simd::load<V>(direction[i] + c, count) - mean_[i]);
                      simd::store(out[i] + c, x);
                    });
  }

  void subtract(const Term& term, Rows<T> out) const {
    const Utterance u = *term.utterance;
    const T weight = term.weight;
    const int64_t frames = count_of(u);
    if (frames <= 0) return;
    const Rows<const T> occupancy{term.occupancy[first_], term.occupancy.stride};
    if (u.slot_per_class()) {
      return for_each_vector(
          frames, [=](int64_t i, int64_t c, int64_t count) __attribute__((always_inline)) {
            const V part = weight * simd::load<V>(occupancy[i] + c, count);
            simd::store(out[i] + c, simd::load<V>(out[i] + c) - part);
          });
    }
    for (int64_t s = 0; s <= u.length; ++s) {
      const int64_t c = s < u.length ? u.labels[s] : u.blank, slot = s < u.length ? s : u.slots - 1;
      for (int64_t i = 0; i < frames; ++i) out[i][c] -= weight * occupancy[i][slot];
    }
  }

  [[maybe_unused]] const simd::FlushDenormals flush_{};
  const Stretch stretch_;
  const Width width_;
  const int64_t padded_;
  int64_t block_;
  Buffer logits_copy_, direction_copy_, terms_;

  // The block is frames [first_, first_ + count_). read() takes the logs of the sums. The means are
  // the direction's, weighted by the softmax.
  int64_t first_ = 0, count_ = 0;
  Rows<const T> logits_, direction_;
  T peak_[kMostFrames], sum_[kMostFrames], mean_[kMostFrames];
};

}  // namespace

template <class T>
void LogitKernels<T>::read(const Stretch& stretch, std::span<const Reader> readers) {
  softmax::with_width<T>(stretch.classes, [&]<class Width>(Width width) {
    Pass<T, Width>(stretch, width, readers.size()).read(readers);
  });
}

template <class T>
void LogitKernels<T>::write_gradient(const Stretch& stretch, std::span<const Term> terms,
                                     const Table& out) {
  softmax::with_width<T>(stretch.classes, [&]<class Width>(Width width) {
    Pass<T, Width>(stretch, width, terms.size()).write_gradient(terms, out);
  });
}

template struct LogitKernels<float>;
template struct LogitKernels<double>;

}  // namespace batchrules::ctc

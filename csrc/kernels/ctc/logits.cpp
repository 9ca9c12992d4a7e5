#include "logits.h"

#include "kernels/rnnt/formats.h"
#include "kernels/softmax.h"

namespace batchrules::ctc {
namespace {

namespace formats = rnnt::formats;

// One thread's pass over a stretch, in blocks of frames that stay in the cache.
template <class T>
class Pass {
  using V = simd::Vec<T>;
  static constexpr int64_t W = simd::kLanes<V>;
  using Reader = typename LogitKernels<T>::Reader;
  using Term = typename LogitKernels<T>::Term;

 public:
  Pass(const Stretch& stretch, size_t utterances)
      : stretch_(stretch), classes_(stretch.classes), padded_((classes_ + W - 1) / W * W) {
    // These two would use only a part of each cache line if they took one frame at a time.
    const bool scattered = utterances > 1 || stretch.logits.class_stride > 1;
    block_ = std::clamp<int64_t>(kBlockBytes / (classes_ * sizeof(T)),
                                 scattered ? kFewestScatteredFrames : 1, kMostFrames);
  }

  void read(std::span<const Reader> readers) {
    for_each_block(stretch_.end, [&] {
      if (stretch_.direction.data) {
        exponentiate();
        softmax::take_logs(sum_, count_);
      } else {
        softmax::log_sum_exp(logits_.data, logits_.stride, count_, classes_, peak_, sum_);
      }
      for (const Reader& reader : readers) {
        const auto fill = [&](Rows<T> out, Rows<const T> from, auto f) {
          if (out.data)
            reader.utterance ? pick(*reader.utterance, from, out, f) : map(from, out, f);
        };
        fill(reader.log_probs, logits_,
             [&](auto x, int64_t i) { return (x - peak_[i]) - sum_[i]; });
        fill(reader.tangent, direction_, [&](auto v, int64_t i) { return v - mean_[i]; });
      }
    });
  }

  void write_gradient(std::span<const Term> terms, const Table& out) {
    int64_t frames = 0;
    for (const Term& term : terms) frames = std::max(frames, term.utterance->frames);
    const bool native = out.format == Format::kNative;

    for_each_block(std::min(stretch_.end, frames), [&] {
      const Rows<T> rows = exponentiate();
      scale(terms, rows);
      for (const Term& term : terms) {
        if (term.occupancy.data) subtract(term, rows);
      }
      if (native) {
        map({rows.data, rows.stride}, {static_cast<T*>(out.data), out.frame_stride},
            [](V x, int64_t /*i*/) { return x; });
      }
      for (int64_t i = 0; !native && i < count_; ++i) {
        formats::write(rows[i], classes_, out.data, out.format, (first_ + i) * out.frame_stride);
      }
    });

    const int64_t bytes = native ? sizeof(T) : 2;
    for (int64_t t = std::max(stretch_.begin, frames); t < stretch_.end; ++t) {
      std::memset(static_cast<char*>(out.data) + t * out.frame_stride * bytes, 0, classes_ * bytes);
    }
  }

 private:
  // Timed by `benchmarks/ctc_logits.py`.
  static constexpr int64_t kBlockBytes = 8192, kMostFrames = 64, kFewestScatteredFrames = 16;
  static constexpr int64_t kClassesPerTile = 128;

  using Buffer = std::unique_ptr<V[]>;

  // Calls f() with the members at the end of this class set for each block before frame `end`.
  template <class F>
  void for_each_block(int64_t end, F f) {
    for (first_ = stretch_.begin; first_ < end; first_ += block_) {
      count_ = std::min(block_, end - first_);
      logits_ = rows(stretch_.logits, logits_copy_);
      f();
    }
  }

  // Returns exp(logit - peak), in rows of whole vectors, and finds the direction's means.
  [[gnu::noinline]] Rows<T> exponentiate() {
    const Rows<T> terms = buffer(terms_);
    softmax::sum_exp(logits_.data, logits_.stride, count_, classes_, peak_, sum_,
                     [=](int64_t i, int64_t c, V term) { simd::store(terms[i] + c, term); });
    if (!stretch_.direction.data) return terms;

    direction_ = rows(stretch_.direction, direction_copy_);
    for (int64_t top = 0; top < count_; top += W) {
      const int64_t together = std::min(W, count_ - top);
      const auto products = [&](int64_t r) {
        V total{};
        softmax::for_each_vector<V>(
            classes_, [&](int64_t c, int64_t count) __attribute__((always_inline)) {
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

  Rows<T> buffer(Buffer& values) const {
    if (!values) values.reset(new V[std::min(block_, stretch_.end - stretch_.begin) * padded_ / W]);
    return {reinterpret_cast<T*>(values.get()), padded_};
  }

  // The block's rows of a table, in place if they are dense rows of T.
  [[gnu::noinline]] Rows<const T> rows(const Table& table, Buffer& values) const {
    const int64_t start = first_ * table.frame_stride;
    if (table.format == Format::kNative && table.class_stride == 1) {
      return {static_cast<const T*>(table.data) + start, table.frame_stride};
    }
    const Rows<T> copy = buffer(values);
    const int64_t tile = table.class_stride > 1 ? kClassesPerTile : classes_;
    for (int64_t c = 0; c < classes_; c += tile) {
      for (int64_t i = 0; i < count_; ++i) {
        formats::read(table.data, table.format,
                      start + i * table.frame_stride + c * table.class_stride, table.class_stride,
                      std::min(tile, classes_ - c), copy[i] + c);
      }
    }
    return {copy.data, copy.stride};
  }

  // The utterance's frames in this block.
  int64_t count_of(const Utterance& u) const { return std::min(count_, u.frames - first_); }

  // Sets each class of frame i of the block to f(its value, i).
  template <class F>
  void map(Rows<const T> from, Rows<T> out, F f) const {
    for (int64_t i = 0, frames = count_, classes = classes_; i < frames; ++i) {
      const T* const row = from[i];
      T* const to = out[first_ + i];
      softmax::for_each_vector<V>(classes,
                                  [&](int64_t c, int64_t count) __attribute__((always_inline)) {
                                    simd::store(to + c, f(simd::load<V>(row + c, count), i), count);
                                  });
    }
  }

  // The same for the utterance's labels and blank.
  template <class F>
  void pick(const Utterance& u, Rows<const T> from, Rows<T> out, F f) const {
    for (int64_t i = 0; i < count_of(u); ++i) {
      const T* const row = from[i];
      T* const to = out[first_ + i];
      for (int64_t s = 0; s < u.length; ++s) to[s] = f(row[u.labels[s]], i);
      to[u.length] = f(row[u.blank], i);
    }
  }

  // Turns the result of exponentiate() into the softmax, or its derivative, times the weights.
  void scale(std::span<const Term> terms, Rows<T> out) const {
    T weights[kMostFrames] = {};
    for (const Term& term : terms) {
      const T weight = term.occupancy.data ? term.weight : std::numeric_limits<T>::quiet_NaN();
      for (int64_t i = 0; i < count_of(*term.utterance); ++i) weights[i] += weight;
    }
    for (int64_t i = 0; i < count_; ++i) weights[i] /= sum_[i];
    const Rows<const T> direction = direction_;
    for (int64_t i = 0, frames = count_, classes = classes_; i < frames; ++i) {
      const T weight = weights[i];
      softmax::for_each_vector<V>(
          classes, [&](int64_t c, int64_t count) __attribute__((always_inline)) {
            V x = simd::load<V>(out[i] + c) * weight;
            if (direction.data)
              x = x == 0 ? V{} : x * (simd::load<V>(direction[i] + c, count) - mean_[i]);
            simd::store(out[i] + c, x);
          });
    }
  }

  void subtract(const Term& term, Rows<T> out) const {
    const Utterance u = *term.utterance;  // copies that the stores below cannot alias
    const T weight = term.weight;
    const int64_t frames = count_of(u);
    if (frames <= 0) return;
    const Rows<const T> occupancy{term.occupancy[first_], term.occupancy.stride};
    for (int64_t i = 0; i < frames; ++i) {
      T* const row = out[i];
      const T* const slots = occupancy[i];
      if (u.slot_per_class()) {
        softmax::for_each_vector<V>(u.classes, [&](int64_t c,
                                                   int64_t count) __attribute__((always_inline)) {
          simd::store(row + c, simd::load<V>(row + c) - weight * simd::load<V>(slots + c, count));
        });
      } else {
        for (int64_t s = 0; s < u.length; ++s) row[u.labels[s]] -= weight * slots[s];
        row[u.blank] -= weight * slots[u.slots - 1];
      }
    }
  }

  [[maybe_unused]] const simd::FlushDenormals flush_{};
  const Stretch stretch_;
  const int64_t classes_, padded_;
  int64_t block_;
  Buffer logits_copy_, direction_copy_, terms_;

  // Frames [first_, first_ + count_). read() takes the logs of the sums. The means are the
  // direction's, weighted by the softmax.
  int64_t first_ = 0, count_ = 0;
  Rows<const T> logits_, direction_;
  T peak_[kMostFrames], sum_[kMostFrames], mean_[kMostFrames];
};

}  // namespace

template <class T>
void LogitKernels<T>::read(const Stretch& stretch, std::span<const Reader> readers) {
  Pass<T>(stretch, readers.size()).read(readers);
}

template <class T>
void LogitKernels<T>::write_gradient(const Stretch& stretch, std::span<const Term> terms,
                                     const Table& out) {
  Pass<T>(stretch, terms.size()).write_gradient(terms, out);
}

template struct LogitKernels<float>;
template struct LogitKernels<double>;

}  // namespace batchrules::ctc

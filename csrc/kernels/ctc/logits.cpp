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
  using Reader = typename LogitKernels<T>::Reader;
  using Term = typename LogitKernels<T>::Term;

 public:
  Pass(const Stretch& stretch, size_t utterances) : stretch_(stretch), classes_(stretch.classes) {
    // These two would use only a part of each cache line if they took one frame at a time.
    const bool scattered = utterances > 1 || stretch.logits.class_stride > 1;
    block_ = std::clamp<int64_t>(kBlockBytes / (classes_ * sizeof(T)),
                                 scattered ? kFewestScatteredFrames : 1, kMostFrames);
  }

  void read(std::span<const Reader> readers) {
    for_each_block(stretch_.end, [&] {
      for (const Reader& reader : readers) {
        const auto fill = [&](Rows<T> out, Rows<const T> from, auto f) {
          if (out.data)
            reader.utterance ? pick(*reader.utterance, from, out, f) : map(from, out, f);
        };
        fill(reader.log_probs, logits_,
             [&](auto x, int64_t i) { return (x - peak_[i]) - log_sum_[i]; });
        fill(reader.tangent, direction_, [&](auto v, int64_t i) { return v - mean_[i]; });
      }
    });
  }

  void write_gradient(std::span<const Term> terms, const Table& out) {
    int64_t frames = 0;
    for (const Term& term : terms) frames = std::max(frames, term.utterance->frames);
    const bool native = out.format == Format::kNative;

    for_each_block(std::min(stretch_.end, frames), [&] {
      const Rows<T> rows =
          native ? Rows<T>{static_cast<T*>(out.data) + first_ * out.frame_stride, out.frame_stride}
                 : buffer(result_);
      write_softmax(terms, rows);
      for (const Term& term : terms) {
        if (term.occupancy.data) subtract(term, rows);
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

  using Buffer = std::unique_ptr<T[]>;

  // Calls f() with the members at the end of this class set for each block before frame `end`.
  template <class F>
  void for_each_block(int64_t end, F f) {
    for (first_ = stretch_.begin; first_ < end; first_ += block_) {
      count_ = std::min(block_, end - first_);
      load_block();
      f();
    }
  }

  [[gnu::noinline]] void load_block() {
    logits_ = rows(stretch_.logits, logits_copy_);
    softmax::log_sum_exp(logits_.data, logits_.stride, count_, classes_, peak_, log_sum_);
    if (!stretch_.direction.data) return;
    direction_ = rows(stretch_.direction, direction_copy_);
    T* const p = buffer(result_).data;
    for (int64_t i = 0; i < count_; ++i) {
      softmax::gradient<T>(logits_[i], classes_, peak_[i], log_sum_[i], 1, p);
      mean_[i] = softmax::weighted_sum(p, direction_[i], classes_);
    }
  }

  Rows<T> buffer(Buffer& values) const {
    if (!values) values.reset(new T[std::min(block_, stretch_.end - stretch_.begin) * classes_]);
    return {values.get(), classes_};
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
    for (int64_t i = 0; i < count_; ++i) {
      const T* const row = from[i];
      T* const to = out[first_ + i];
      softmax::for_each_vector<V>(classes_,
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

  void write_softmax(std::span<const Term> terms, Rows<T> out) const {
    T weights[kMostFrames] = {};
    for (const Term& term : terms) {
      const T weight = term.occupancy.data ? term.weight : std::numeric_limits<T>::quiet_NaN();
      for (int64_t i = 0; i < count_of(*term.utterance); ++i) weights[i] += weight;
    }
    for (int64_t i = 0; i < count_; ++i) {
      softmax::gradient(logits_[i], classes_, peak_[i], log_sum_[i], weights[i], out[i]);
    }
    for (int64_t i = 0; direction_.data && i < count_; ++i) {
      softmax::for_each_vector<V>(
          classes_, [&](int64_t c, int64_t count) __attribute__((always_inline)) {
            const V p = simd::load<V>(out[i] + c, count);
            const V tangent = simd::load<V>(direction_[i] + c, count) - mean_[i];
            simd::store(out[i] + c, p == 0 ? V{} : p * tangent, count);
          });
    }
  }

  void subtract(const Term& term, Rows<T> out) const {
    const Utterance u = *term.utterance;  // copies that the stores below cannot alias
    const T weight = term.weight;
    const int64_t frames = count_of(u);
    if (frames <= 0) return;
    const Rows<const T> occupancy{term.occupancy[first_], term.occupancy.stride};
    if (u.slot_per_class()) {
      // Rows that are adjacent in memory are taken as one long row.
      const int64_t run = out.stride == u.classes && occupancy.stride == u.classes ? frames : 1;
      for (int64_t i = 0; i < frames; i += run) {
        softmax::for_each_vector<V>(
            run * u.classes, [&](int64_t c, int64_t count) __attribute__((always_inline)) {
              const V part = weight * simd::load<V>(occupancy[i] + c, count);
              simd::store(out[i] + c, simd::load<V>(out[i] + c, count) - part, count);
            });
      }
      return;
    }
    for (int64_t s = 0; s <= u.length; ++s) {
      const int64_t c = s < u.length ? u.labels[s] : u.blank, slot = s < u.length ? s : u.slots - 1;
      for (int64_t i = 0; i < frames; ++i) out[i][c] -= weight * occupancy[i][slot];
    }
  }

  [[maybe_unused]] const simd::FlushDenormals flush_{};
  const Stretch stretch_;
  const int64_t classes_;
  int64_t block_;
  Buffer logits_copy_, direction_copy_, result_;

  // Frames [first_, first_ + count_). `mean_` is the direction's, weighted by the softmax.
  int64_t first_ = 0, count_ = 0;
  Rows<const T> logits_, direction_;
  T peak_[kMostFrames], log_sum_[kMostFrames], mean_[kMostFrames];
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

// The gradients of a table, given as rows and the indices where they are added. Python calls these
// through ctypes, from batchrules/_per_sample/factors/lookups.py, on contiguous CPU memory.
#include <algorithm>
#include <bit>
#include <cstdint>
#include <vector>

namespace {

struct Lookups {
  int64_t examples, steps, width;
  bool is_double;
  const int64_t* indices;  // (examples, steps)
  const void* values;      // (examples, steps, width)
};

template <class Real>
double sum_of_squares(const Real* __restrict x, int64_t size) {
  constexpr int kLanes = 16;
  double lanes[kLanes] = {}, total = 0;
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes) {
    for (int k = 0; k < kLanes; ++k) lanes[k] += double(x[i + k]) * x[i + k];
  }
  for (; i < size; ++i) total += double(x[i]) * x[i];
  for (const double lane : lanes) total += lane;
  return total;
}

template <class Real>
void merge(const Lookups& in, Real* out, double* squares) {
  const int64_t size = in.steps * in.width;
  // An open hash table, from an index to the first step that has it.
  const int bits = std::bit_width(uint64_t(2 * in.steps + 1));
  std::vector<int64_t> firsts(uint64_t(1) << bits);
  for (int64_t example = 0; example < in.examples; ++example, out += size) {
    const int64_t* indices = in.indices + example * in.steps;
    std::copy_n(static_cast<const Real*>(in.values) + example * size, size, out);
    std::fill(firsts.begin(), firsts.end(), -1);
    for (int64_t step = 0; step < in.steps; ++step) {
      uint64_t slot = uint64_t(indices[step]) * 0x9E3779B97F4A7C15 >> (64 - bits);
      while (firsts[slot] >= 0 && indices[firsts[slot]] != indices[step]) {
        slot = (slot + 1) & (firsts.size() - 1);
      }
      if (firsts[slot] < 0) {
        firsts[slot] = step;
        continue;
      }
      Real *first = out + firsts[slot] * in.width, *repeat = out + step * in.width;
      for (int64_t i = 0; i < in.width; ++i) first[i] += repeat[i];
      std::fill_n(repeat, in.width, Real(0));
    }
    squares[example] = sum_of_squares(out, size);
  }
}

template <class Real>
void add(const Lookups& in, const Real* scales, Real* table, int64_t row_stride) {
  constexpr int64_t kAhead = 8;  // rows; a large table is not in the cache
  const int64_t count = in.examples * in.steps;
  for (int64_t at = 0; at < count; ++at) {
    if (at + kAhead < count) __builtin_prefetch(table + in.indices[at + kAhead] * row_stride, 1);
    const Real* __restrict values = static_cast<const Real*>(in.values) + at * in.width;
    Real* __restrict row = table + in.indices[at] * row_stride;
    const Real scale = scales[at / in.steps];
    for (int64_t i = 0; i < in.width; ++i) row[i] += scale * values[i];
  }
}

}  // namespace

#pragma GCC visibility push(default)

// Writes the values with each repeat added to its index's first row and then zeroed, and each
// example's squared norm.
extern "C" void batchrules_merge_lookups(const Lookups* in, void* out, double* squares) {
  if (in->is_double) return merge(*in, static_cast<double*>(out), squares);
  merge(*in, static_cast<float*>(out), squares);
}

// Adds each example's rows, times its scale, to the table. The indices must be in range.
extern "C" void batchrules_add_lookups(const Lookups* in, const void* scales, void* table,
                                       int64_t row_stride) {
  if (in->is_double) {
    return add(*in, static_cast<const double*>(scales), static_cast<double*>(table), row_stride);
  }
  add(*in, static_cast<const float*>(scales), static_cast<float*>(table), row_stride);
}

#pragma GCC visibility pop

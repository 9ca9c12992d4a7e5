// A matrix that multiplies a few rows at every time step. BLAS would repack it at each step, which
// at these sizes costs as much as the product.
#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "kernels/simd.h"

namespace batchrules::rnn {

template <class T>
constexpr int kLanes = simd::kLanes<simd::Vec<T>>;

#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif

// Scratch rows, each padded to whole vectors.
template <class T>
class Rows {
 public:
  Rows(int64_t rows, int64_t columns)
      : stride_((columns + kLanes<T> - 1) / kLanes<T>), data_(rows * stride_) {}

  simd::Vec<T>* vectors(int64_t row) { return data_.data() + row * stride_; }
  T* operator[](int64_t row) { return reinterpret_cast<T*>(vectors(row)); }
  int64_t stride() const { return stride_; }  // in vectors

 private:
  int64_t stride_;
  std::vector<simd::Vec<T>> data_;
};

template <class T>
class PackedMatrix {
 public:
  // The source is row-major: (depth, columns), or (columns, depth) if transposed.
  PackedMatrix(const T* source, int64_t depth, int64_t columns, bool transposed)
      : depth_(depth),
        panels_((columns + kColumns - 1) / kColumns),
        data_(panels_ * depth, kColumns) {
    for (int64_t panel = 0; panel < panels_; ++panel) {
      const int64_t first = panel * kColumns, count = std::min(kColumns, columns - first);
      T* to = data_[panel * depth];
      if (transposed) {
        transpose(source + first * depth, count, to);
        continue;
      }
      for (int64_t k = 0; k < depth; ++k) {
        std::copy_n(source + k * columns + first, count, to + k * kColumns);
      }
    }
  }

  // result[i] = rows[i] @ this matrix. The result is as wide as the matrix.
  void multiply(const std::vector<const T*>& rows, Rows<T>& result) {
    const int64_t count = rows.size(), tiles = (count + kTileRows - 1) / kTileRows;
    // Alternate the order of the panels, so that each call starts with those still in the cache.
    backwards_ = !backwards_;
    for (int64_t i = 0; i < panels_; ++i) {
      const int64_t panel = backwards_ ? panels_ - 1 - i : i, column = panel * kTileVectors;
      const int64_t width = std::min<int64_t>(kTileVectors, result.stride() - column);
      for (int64_t tile = 0, row = 0; tile < tiles; ++tile) {
        const int64_t height = count / tiles + (tile < count % tiles);
        kTiles[(height - 1) * kTileVectors + width - 1](&rows[row], data_.vectors(panel * depth_),
                                                        depth_, result.vectors(row) + column,
                                                        result.stride());
        row += height;
      }
    }
  }

 private:
  using V = simd::Vec<T>;
  // A tile's sums fill three quarters of the registers.
  static constexpr int kTileRows = 6, kTileVectors = kRegisters / 8;
  static constexpr int64_t kColumns = kTileVectors * kLanes<T>;

  // A cache line of each source row at a time.
  void transpose(const T* from, int64_t count, T* to) const {
    constexpr int64_t kLine = 64 / sizeof(T);
    for (int64_t start = 0; start < depth_; start += kLine) {
      const int64_t stop = std::min(depth_, start + kLine);
      for (int64_t j = 0; j < count; ++j) {
        for (int64_t k = start; k < stop; ++k) to[k * kColumns + j] = from[j * depth_ + k];
      }
    }
  }

  template <int height, int width>
  static void tile(const T* const* rows, const V* panel, int64_t depth, V* result, int64_t stride) {
    V sums[height][width] = {};
    for (int64_t k = 0; k < depth; ++k, panel += kTileVectors) {
#pragma GCC unroll 8
      for (int i = 0; i < height; ++i) {
#pragma GCC unroll 4
        for (int j = 0; j < width; ++j) sums[i][j] += rows[i][k] * panel[j];
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < height; ++i) {
#pragma GCC unroll 4
      for (int j = 0; j < width; ++j) result[i * stride + j] = sums[i][j];
    }
  }

  static constexpr auto kTiles = []<int... i>(std::integer_sequence<int, i...>) {
    return std::array{&tile<i / kTileVectors + 1, i % kTileVectors + 1>...};
  }(std::make_integer_sequence<int, kTileRows * kTileVectors>());

  int64_t depth_, panels_;
  Rows<T> data_;  // panel by panel, depth_ rows each
  bool backwards_ = false;
};

}  // namespace batchrules::rnn

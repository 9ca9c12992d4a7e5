#include "kernel.h"

#include "activations.h"
#include "packed_matrix.h"

namespace batchrules::rnn {
namespace {

// How many sequences step together: few enough to stay in cache. Timed by benchmarks/recurrent.py.
constexpr int64_t kMaxBlock = 48;

// One vector's worth of a row, or less at the row's end.
template <class T>
struct Piece {
  int64_t start, count;

  simd::Vec<T> load(const T* row) const { return simd::load<simd::Vec<T>>(row + start, count); }
  void store(T* row, simd::Vec<T> v) const { simd::store(row + start, v, count); }
};

template <class T, class F>
[[gnu::flatten]] void for_each_piece(int64_t size, F f) {
  int64_t start = 0;
  for (; start + kLanes<T> <= size; start += kLanes<T>) f(Piece<T>{start, kLanes<T>});
  if (start < size) f(Piece<T>{start, (size - start) % kLanes<T>});
}

// One step of one sequence. `gates` is its row of the reserve and `product` is h @ w_hh.T.
template <class T>
void cell_forward(const Layout& layout, T* gates, const T* product, const T* b_ih, const T* b_hh,
                  T* c, T* h) {
  const int64_t H = layout.hidden;
  const auto sum = [=](Piece<T> p, int64_t at) {
    return (p.load(gates + at) + p.load(b_ih + at)) + (p.load(product + at) + p.load(b_hh + at));
  };
  const auto sigmoid_gates = [=](int64_t at, int64_t size) {
    for_each_piece<T>(size,
                      [=](auto p) { p.store(gates + at, Activations<T>::sigmoid(sum(p, at))); });
  };
  switch (layout.cell) {
    case Cell::kLstm:
      sigmoid_gates(0, 2 * H);
      sigmoid_gates(3 * H, H);
      for_each_piece<T>(H, [=](auto p) {
        const auto g = Activations<T>::tanh(sum(p, 2 * H)), before = p.load(c);
        p.store(c, p.load(gates + H) * before + p.load(gates) * g);
        p.store(gates + 2 * H, g);
        p.store(gates + 4 * H, before);
      });
      return for_each_piece<T>(
          H, [=](auto p) { p.store(h, p.load(gates + 3 * H) * Activations<T>::tanh(p.load(c))); });
    case Cell::kGru:
      sigmoid_gates(0, 2 * H);
      return for_each_piece<T>(H, [=](auto p) {
        const auto hidden_side = p.load(product + 2 * H) + p.load(b_hh + 2 * H);
        const auto input_side = p.load(gates + 2 * H) + p.load(b_ih + 2 * H);
        const auto n = Activations<T>::tanh(input_side + p.load(gates) * hidden_side);
        p.store(h, (p.load(h) - n) * p.load(gates + H) + n);
        p.store(gates + 2 * H, n);
        p.store(gates + 3 * H, hidden_side);
      });
    case Cell::kTanh:
    case Cell::kRelu:
      return for_each_piece<T>(H, [=, relu = layout.cell == Cell::kRelu](auto p) {
        const auto x = sum(p, 0), zero = decltype(x){};
        const auto y = relu ? (x < 0 ? zero : x) : Activations<T>::tanh(x);
        p.store(gates, y);
        p.store(h, y);
      });
  }
}

// `carry` is the gradient that reaches the previous step past the weights: that of an LSTM's cell
// state, or that of the share of h which a GRU keeps.
template <class T>
void cell_backward(const Layout& layout, const T* gates, const T* grad_h, T* carry, T* deltas) {
  const int64_t H = layout.hidden;
  switch (layout.cell) {
    case Cell::kLstm:
      return for_each_piece<T>(H, [=](auto p) {
        const auto i = p.load(gates), f = p.load(gates + H), g = p.load(gates + 2 * H);
        const auto o = p.load(gates + 3 * H), before = p.load(gates + 4 * H), dh = p.load(grad_h);
        const auto squashed = Activations<T>::tanh(f * before + i * g);
        const auto dc = p.load(carry) + dh * o * (1 - squashed * squashed);
        p.store(deltas, dc * g * (i * (1 - i)));
        p.store(deltas + H, dc * before * (f * (1 - f)));
        p.store(deltas + 2 * H, dc * i * (1 - g * g));
        p.store(deltas + 3 * H, dh * squashed * (o * (1 - o)));
        p.store(carry, dc * f);
      });
    case Cell::kGru:
      return for_each_piece<T>(H, [=](auto p) {
        const auto r = p.load(gates), z = p.load(gates + H), n = p.load(gates + 2 * H);
        const auto dh = p.load(grad_h) + p.load(carry), dn = dh * (1 - z) * (1 - n * n);
        const auto dr = dn * p.load(gates + 3 * H) * (r * (1 - r));
        const auto dz = dh * (p.load(gates + 4 * H) - n) * (z * (1 - z));
        for (T* side : {deltas, deltas + 3 * H}) {
          p.store(side, dr);
          p.store(side + H, dz);
        }
        p.store(deltas + 2 * H, dn);
        p.store(deltas + 5 * H, dn * r);
        p.store(carry, dh * z);
      });
    case Cell::kTanh:
    case Cell::kRelu:
      return for_each_piece<T>(H, [=, relu = layout.cell == Cell::kRelu](auto p) {
        const auto y = p.load(gates), dh = p.load(grad_h), zero = decltype(y){};
        p.store(deltas, relu ? (y <= 0 ? zero : dh) : dh * (1 - y * y));
      });
  }
}

// Sequences of one group that step together.
struct Block {
  Extent extent;
  int64_t group, first, size;

  int64_t example(int64_t i) const { return (first + i) / extent.batch; }

  // Each sequence's row at step 0, among rows of all examples. A step adds extent.batch.
  std::vector<int64_t> rows() const {
    std::vector<int64_t> result(size);
    for (int64_t i = 0; i < size; ++i) {
      result[i] = first + i + example(i) * (extent.steps - 1) * extent.batch;
    }
    return result;
  }
};

// Calls for_group(group) once for each group among the sequences, and its result on each block.
template <class F>
void for_each_block(const Extent& extent, int64_t begin, int64_t end, F for_group) {
  [[maybe_unused]] const simd::FlushDenormals flush;  // a vanishing gradient passes through them
  const int64_t per_group = extent.examples * extent.batch;
  while (begin < end) {
    const int64_t group = begin / per_group, stop = std::min(end, (group + 1) * per_group);
    auto run = for_group(group);
    for (int64_t left = (stop - begin + kMaxBlock - 1) / kMaxBlock; left > 0; --left) {
      const Block block{extent, group, begin, (stop - begin) / left};
      run(block);
      begin += block.size;
    }
  }
}

template <class T>
std::vector<const T*> pointers(Rows<T>& rows, int64_t count) {
  std::vector<const T*> result(count);
  for (int64_t i = 0; i < count; ++i) result[i] = rows[i];
  return result;
}

template <class T>
void copy(const T* from, int64_t size, T* to) {
  for_each_piece<T>(size, [=](auto p) { p.store(to, p.load(from)); });
}

template <class T>
void add(const T* from, int64_t size, T* to) {
  for_each_piece<T>(size, [=](auto p) { p.store(to, p.load(to) + p.load(from)); });
}

}  // namespace

template <class T>
void Recurrence<T>::run(const Forward& data, int64_t begin, int64_t end) const {
  const int64_t H = layout.hidden, P = layout.output(), G = layout.gates(), R = layout.reserve();
  for_each_block(extent, begin, end, [&](int64_t group) {
    PackedMatrix<T> recurrent(w_hh + group * G * P, P, G, /*transposed=*/true);
    PackedMatrix<T> projection(w_hr + group * layout.projection * H, H, layout.projection, true);
    return [&, recurrent = std::move(recurrent),
            projection = std::move(projection)](const Block& block) mutable {
      Rows<T> h(block.size, P), product(block.size, G);
      const auto rows = block.rows();
      const auto h_rows = pointers(h, block.size);
      std::vector<const T*> unprojected(block.size);
      for (int64_t i = 0; i < block.size; ++i) copy(data.h0 + (block.first + i) * P, P, h[i]);

      for (int64_t step = 0; step < extent.steps; ++step) {
        const int64_t now = (reverse ? extent.steps - 1 - step : step) * extent.batch;
        recurrent.multiply(h_rows, product);
        for (int64_t i = 0; i < block.size; ++i) {
          T* saved = data.reserve + (rows[i] + now) * R;
          T* result = layout.projection ? saved + layout.unprojected_at() : h[i];
          copy(h[i], P, saved + layout.h_before_at());
          cell_forward(layout, saved, product[i], data.b_ih + block.group * G,
                       data.b_hh + block.group * G,
                       data.c + (block.first + i) * layout.cell_state(), result);
          unprojected[i] = result;
        }
        if (layout.projection) projection.multiply(unprojected, h);
        for (int64_t i = 0; i < block.size; ++i) copy(h[i], P, data.output + (rows[i] + now) * P);
      }
    };
  });
}

template <class T>
void Recurrence<T>::run(const Backward& data, int64_t begin, int64_t end) const {
  const int64_t H = layout.hidden, P = layout.output(), G = layout.gates(), R = layout.reserve();
  const int64_t D = layout.deltas(), C = layout.cell_state();
  for_each_block(extent, begin, end, [&](int64_t group) {
    PackedMatrix<T> recurrent(w_hh + group * G * P, G, P, /*transposed=*/false);
    PackedMatrix<T> projection(w_hr + group * layout.projection * H, layout.projection, H, false);
    return [&, recurrent = std::move(recurrent),
            projection = std::move(projection)](const Block& block) mutable {
      Rows<T> grad_h(block.size, P), carry(block.size, H), grad_unprojected(block.size, H);
      Rows<T>& grad_cell_output = layout.projection ? grad_unprojected : grad_h;
      const auto rows = block.rows();
      const auto grad_h_rows = pointers(grad_h, block.size);
      std::vector<const T*> saved(block.size), hidden_deltas(block.size);
      for (int64_t i = 0; i < block.size; ++i) {
        copy(data.grad_c + (block.first + i) * C, C, carry[i]);
        saved[i] = data.reserve + block.example(i) * data.reserve_stride +
                   (block.first + i) % extent.batch * R;
      }

      for (int64_t step = 0; step < extent.steps; ++step) {
        const int64_t now = (reverse ? step : extent.steps - 1 - step) * extent.batch;
        for (int64_t i = 0; i < block.size; ++i) {
          add(data.grad_output + (rows[i] + now) * P, P, grad_h[i]);
        }
        if (layout.projection) projection.multiply(grad_h_rows, grad_unprojected);
        for (int64_t i = 0; i < block.size; ++i) {
          T* deltas = data.deltas + (rows[i] + now) * D;
          cell_backward(layout, saved[i] + now * R, grad_cell_output[i], carry[i], deltas);
          copy(grad_h[i], layout.projection, deltas + G);
          hidden_deltas[i] = deltas + layout.hidden_deltas_at();
        }
        recurrent.multiply(hidden_deltas, grad_h);
      }

      for (int64_t i = 0; i < block.size; ++i) {
        if (layout.cell == Cell::kGru) add(carry[i], H, grad_h[i]);
        copy(grad_h[i], P, data.grad_h0 + (block.first + i) * P);
        copy(carry[i], C, data.grad_c + (block.first + i) * C);
      }
    };
  });
}

template struct Recurrence<float>;
template struct Recurrence<double>;

}  // namespace batchrules::rnn

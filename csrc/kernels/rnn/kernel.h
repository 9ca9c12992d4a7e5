// The recurrence of one layer and direction, on plain memory. The products that span all time steps
// are the caller's.
#pragma once

#include <cstdint>

namespace batchrules::rnn {

enum class Cell { kLstm, kGru, kTanh, kRelu };

// What one sequence leaves behind at each step. Forward writes a row of the reserve, and backward a
// row of deltas, from which each weight's gradient is one matrix product:
//
//         reserve                                       deltas
//   LSTM  i f g o | c before | h before | unprojected h  gates | h (the last two only if projected)
//   GRU   r z n | hidden side of n | h before            input side of gates | hidden side
//   RNN   h | h before                                   gate
struct Layout {
  Cell cell;
  int64_t hidden;
  int64_t projection;  // 0 for none

  int64_t output() const { return projection ? projection : hidden; }
  int64_t cell_state() const { return cell == Cell::kLstm ? hidden : 0; }
  int64_t gates() const { return hidden * (cell == Cell::kLstm ? 4 : cell == Cell::kGru ? 3 : 1); }

  int64_t h_before_at() const { return gates() + (gates() > hidden ? hidden : 0); }
  int64_t unprojected_at() const { return h_before_at() + output(); }
  int64_t reserve() const { return unprojected_at() + (projection ? hidden : 0); }

  int64_t hidden_deltas_at() const { return cell == Cell::kGru ? gates() : 0; }
  int64_t deltas() const { return hidden_deltas_at() + gates() + projection; }
};

// Arrays over time are (groups, examples, steps, batch, *), states are (groups, examples, batch,
// *), and each group has its own weights. Sequences are numbered as the states are.
struct Extent {
  int64_t groups, examples, steps, batch;

  int64_t sequences() const { return groups * examples * batch; }
};

template <class T>
struct Recurrence {
  Layout layout;
  Extent extent;
  bool reverse;
  const T *w_hh, *w_hr;

  struct Forward {
    const T *b_ih, *b_hh, *h0;
    T* c;        // from the first cell state to the last
    T* reserve;  // each row starts with input @ w_ih.T
    T* output;
  };

  struct Backward {
    const T* grad_output;
    const T* reserve;
    int64_t reserve_stride;  // between examples: 0 where they are cotangents of one forward pass
    T* grad_c;               // from that of the last cell state to that of the first
    T *grad_h0, *deltas;
  };

  // For sequences begin to end. No sequence depends on another, so threads need not meet.
  void run(const Forward& data, int64_t begin, int64_t end) const;
  void run(const Backward& data, int64_t begin, int64_t end) const;
};

}  // namespace batchrules::rnn

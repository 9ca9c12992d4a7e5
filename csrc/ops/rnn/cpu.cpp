// The ops on the CPU: the kernel for the recurrence, and BLAS for the products over all steps.
#include <ATen/Parallel.h>
#include <ATen/ops/bmm.h>
#include <ATen/ops/mm.h>

#include "core/interrupt.h"
#include "core/tensor_memory.h"
#include "layer.h"

namespace batchrules::rnn {
namespace {

// The least work that repays waking a thread, and the cost of a gate's sigmoid or tanh, both in
// multiply-adds. Timed by `benchmarks/recurrent.py --threads 2`.
constexpr int64_t kWorkPerThread = 1 << 18, kWorkPerActivation = 32;

template <class T>
class Fused {
 public:
  explicit Fused(const Layer& layer) : layer_(layer), layout_(layer.layout) {
    const auto sizes = layer[kInput].sizes();
    const int64_t g = layer.group_dims, t = sizes.size() - 3;
    extent_ = {c10::multiply_integers(sizes.slice(0, g)),
               c10::multiply_integers(sizes.slice(g, t - g)), sizes[t], sizes[t + 1]};
  }

  std::vector<Tensor> forward() const {
    const Tensor output = allocate(layer_.sequence_shape(layout_.output()));
    const Tensor reserve = allocate(layer_.sequence_shape(layout_.reserve()));
    const Tensor c = copy_or_zeros(kC0, layer_.state_shape(layout_.cell_state()));
    const int64_t g = layer_.group_dims;
    multiply(matrices(layer_[kInput], g), matrices(operand(kWih), g).transpose(1, 2),
             matrices(reserve, g).narrow(2, 0, layout_.gates()));

    const c10::SymDimVector bias_shape{extent_.groups, layout_.gates()};
    const Tensor b_ih = operand_or_zeros(kBih, bias_shape),
                 b_hh = operand_or_zeros(kBhh, bias_shape);
    const Tensor h0 = operand(kH0);
    run(typename Recurrence<T>::Forward{read(b_ih), read(b_hh), read(h0), write(c), write(reserve),
                                        write(output)});
    return {output, c, reserve};
  }

  std::vector<Tensor> backward() const {
    const int64_t g = layer_.group_dims, kept = g + layer_.split_dims, G = layout_.gates();
    const Tensor grad_output =
        operand_or_zeros(kGradOutput, layer_.sequence_shape(layout_.output()));
    const Tensor grad_h0 = allocate(layer_.state_shape(layout_.output()));
    const Tensor grad_c = copy_or_zeros(kGradC, layer_.state_shape(layout_.cell_state()));
    const Tensor deltas = allocate(layer_.sequence_shape(layout_.deltas()));
    Tensor reserve = matrices(layer_[kReserve], layer_[kReserve].dim() - 3);
    if (reserve.size(0) && !reserve[0].is_contiguous()) reserve = reserve.contiguous();
    run(typename Recurrence<T>::Backward{read(grad_output), read(reserve), reserve.stride(0),
                                         write(grad_c), write(grad_h0), write(deltas)});

    std::vector<Tensor> grads(kOperands);
    if (layer_.mask[kH0]) grads[kH0] = grad_h0;
    if (layer_.mask[kC0]) grads[kC0] = grad_c;
    for (size_t i = 0; i < kOperands; ++i) {
      if (!grads[i].defined()) grads[i] = allocate(layer_.gradient_shape(i));
    }
    if (layer_.mask[kInput]) {
      multiply(matrices(deltas, g).narrow(2, 0, G), matrices(operand(kWih), g),
               matrices(grads[kInput], g));
    }
    const Tensor split = matrices(deltas, kept);
    const auto outer = [&](size_t weight, int64_t at, const Tensor& x, int64_t x_at) {
      if (!layer_.mask[weight]) return;
      const Tensor grad = matrices(grads[weight], kept);
      multiply(split.narrow(2, at, grad.size(1)).transpose(1, 2),
               matrices(x.narrow(-1, x_at, grad.size(2)), kept), grad);
    };
    outer(kWih, 0, layer_[kInput], 0);
    outer(kWhh, layout_.hidden_deltas_at(), layer_[kReserve], layout_.h_before_at());
    outer(kWhr, G, layer_[kReserve], layout_.unprojected_at());
    const Tensor sums = layer_.mask[kBih] || layer_.mask[kBhh] ? split.sum(1) : Tensor();
    for (const size_t bias : {kBih, kBhh}) {
      const int64_t at = bias == kBih ? 0 : layout_.hidden_deltas_at();
      if (layer_.mask[bias]) grads[bias].view({sums.size(0), G}).copy_(sums.narrow(1, at, G));
    }
    grads.push_back(deltas);
    return grads;
  }

 private:
  static const T* read(const Tensor& t) { return t.defined() ? t.const_data_ptr<T>() : nullptr; }
  static T* write(const Tensor& t) { return t.mutable_data_ptr<T>(); }

  // Reshapes a tensor to a stack of matrices, one for each index into the first `kept` dims.
  static Tensor matrices(const Tensor& tensor, int64_t kept) {
    const auto sizes = tensor.sizes();
    return tensor.reshape({c10::multiply_integers(sizes.slice(0, kept)),
                           c10::multiply_integers(sizes.slice(kept, sizes.size() - kept - 1)),
                           sizes.back()});
  }

  static void multiply(const Tensor& a, const Tensor& b, Tensor result) {
    if (result.size(0) != 1) {
      at::bmm_out(result, a, b);
    } else {
      result = result[0];
      at::mm_out(result, a[0], b[0]);
    }
  }

  Tensor allocate(c10::SymIntArrayRef shape) const {
    return with_huge_pages(layer_[kInput].new_empty_symint(shape));
  }

  Tensor operand(size_t i) const { return layer_[i].defined() ? layer_[i].contiguous() : Tensor(); }

  Tensor operand_or_zeros(size_t i, c10::SymIntArrayRef shape) const {
    return layer_[i].defined() ? operand(i) : allocate(shape).zero_();
  }

  Tensor copy_or_zeros(size_t i, c10::SymIntArrayRef shape) const {
    return layer_[i].defined() ? allocate(shape).copy_(layer_[i]) : allocate(shape).zero_();
  }

  template <class Data>
  void run(const Data& data) const {
    const Tensor w_hh = operand(kWhh), w_hr = operand(kWhr);
    const Recurrence<T> recurrence{layout_, extent_, layer_.reverse, read(w_hh), read(w_hr)};
    const int64_t work = extent_.steps * layout_.gates() * (layout_.output() + kWorkPerActivation);
    interruptible_for(0, extent_.sequences(), kWorkPerThread / work + 1,
                      [&](int64_t begin, int64_t end) { recurrence.run(data, begin, end); });
  }

  const Layer& layer_;
  Layout layout_;
  Extent extent_;
};

template <class T>
std::vector<Tensor> fused(const Layer& layer) {
  return layer.is_backward() ? Fused<T>(layer).backward() : Fused<T>(layer).forward();
}

}  // namespace

std::vector<Tensor> on_cpu(const Layer& layer) {
  const auto dtype = layer[kInput].scalar_type();
  if (dtype == at::kFloat) return fused<float>(layer);
  if (dtype == at::kDouble) return fused<double>(layer);
  if (at::isComplexType(dtype)) return on_any_device(layer);
  Layer widened = layer;
  for (Tensor& tensor : widened.tensors) {
    if (tensor.defined()) tensor = tensor.to(at::kFloat);
  }
  auto results = fused<float>(widened);
  for (size_t i = 0; i < std::min(results.size(), kDeltas); ++i) results[i] = results[i].to(dtype);
  return results;
}

}  // namespace batchrules::rnn

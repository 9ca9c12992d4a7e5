// Global average pooling. The other rules for pooling are in batchrules/fallbacks/pooling.py.
#include "core/plumbing.h"

namespace batchrules {
namespace {

// On channels-last input, torch's definition sets the strides of its result in place, which vmap
// refuses.
template <int64_t dims>
std::optional<Tensor> global_mean(const Tensor& x, SymIntArrayRef size) {
  if (!count_transforms(Transform::Vmap) || x.dim() != dims + 2 || x.is_quantized() ||
      x.is_nested() || x.layout() != at::kStrided || !size.equals(SymDimVector(dims, 1))) {
    return std::nullopt;
  }
  if (!is_symbolic(x) && x.stride(1) > x.stride(-1)) return std::nullopt;
  return x.mean(c10::IntArrayRef({2, 3, 4}).slice(0, dims), /*keepdim=*/true);
}

const Family family("pooling", {
                                   intercept<global_mean<1>>("adaptive_avg_pool1d"),
                                   intercept<global_mean<2>>("adaptive_avg_pool2d"),
                                   intercept<global_mean<3>>("adaptive_avg_pool3d"),
                               });

}  // namespace
}  // namespace batchrules

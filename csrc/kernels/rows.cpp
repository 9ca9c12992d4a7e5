#include "rows.h"

#include <algorithm>
#include <bit>

#ifdef __AVX512BW__
#include <immintrin.h>
#endif

namespace batchrules::row_kernels {
namespace {

// Where the branch-free loops must stop. They touch the next packed element even where the mask is
// clear, which would be out of bounds after the last place that is set.
int64_t past_last_set(const uint8_t* mask, int64_t begin, int64_t end) {
  while (end > begin && !mask[end - 1]) --end;
  return end;
}

#ifdef __AVX512BW__
uint16_t bits_of_16(const uint8_t* mask) {
  const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(mask));
  return _mm_test_epi8_mask(bytes, bytes);
}

uint8_t bits_of_8(const uint8_t* mask) {
  const __m128i bytes = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(mask));
  return _mm_test_epi8_mask(bytes, bytes);
}
#endif

// Short windows side by side. Each element of out is written once, by a loop that vectorises.
template <int64_t kSize, int64_t kStep, class Real>
void sum_short_windows(Real* __restrict out, const Real* __restrict in, const Windows& w) {
  constexpr int64_t kBefore = (kSize - 1) / kStep;  // how many earlier windows reach into one
  const auto sum_at = [&](int64_t place) {
    Real sum = 0;
    for (int64_t i = std::max<int64_t>(place / kStep - kBefore, 0); i < w.count; ++i) {
      if (i * kStep > place) break;
      if (place - i * kStep < kSize) sum += in[i * kSize + place - i * kStep];
    }
    return sum;
  };
  const int64_t first = std::min(kBefore, w.count);
  for (int64_t place = 0; place < first * kStep; ++place) out[place] = sum_at(place);
  for (int64_t i = first; i < w.count; ++i) {
    for (int64_t k = 0; k < kStep; ++k) {
      Real sum = 0;
      for (int64_t back = kBefore; back >= 0; --back) {
        if (k + back * kStep < kSize) sum += in[(i - back) * kSize + k + back * kStep];
      }
      out[i * kStep + k] = sum;
    }
  }
  for (int64_t place = w.count * kStep; place < w.length; ++place) out[place] = sum_at(place);
}

// kSize is the size of a window, or 0 if only `w` knows it. Every path sums an element's windows
// from first to last, as stock does.
template <int64_t kSize, class Real>
void add_windows(Real* __restrict out, const Real* __restrict in, const Windows& w) {
  const int64_t size = kSize ? kSize : w.size, inner = w.inner;
  if constexpr (kSize > 0) {
    if (inner == 1 && w.step == 1) return sum_short_windows<kSize, 1>(out, in, w);
    if (inner == 1 && w.step == 2) return sum_short_windows<kSize, 2>(out, in, w);
  }
  std::fill_n(out, w.length * inner, Real(0));
  for (int64_t i = 0; i < w.count; ++i, out += w.step * inner, in += inner * size) {
    if (inner == 1) {
      for (int64_t k = 0; k < size; ++k) out[k] += in[k];
    } else if constexpr (kSize > 0) {
#pragma omp simd
      for (int64_t j = 0; j < inner; ++j) {
        for (int64_t k = 0; k < kSize; ++k) out[k * inner + j] += in[j * kSize + k];
      }
    } else {
      for (int64_t k = 0; k < size; ++k) {
        for (int64_t j = 0; j < inner; ++j) out[k * inner + j] += in[j * size + k];
      }
    }
  }
}

}  // namespace

int64_t count_set(const uint8_t* mask, int64_t size) {
  constexpr int64_t kBlock = 1 << 15;  // a 16-bit counter cannot overflow, and is quick to widen to
  int64_t count = 0;
  for (int64_t begin = 0; begin < size; begin += kBlock) {
    uint16_t part = 0;
    for (int64_t i = begin; i < std::min(begin + kBlock, size); ++i) part += mask[i] != 0;
    count += part;
  }
  return count;
}

template <class Word>
void masked_scatter(Word* out, const uint8_t* mask, const Word* source, const Word* otherwise,
                    int64_t size) {
  int64_t i = 0;
#ifdef __AVX512BW__
  for (; sizeof(Word) == 4 && i + 16 <= size; i += 16) {
    const auto set = bits_of_16(mask + i);
    const __m512i kept = _mm512_loadu_si512(otherwise + i);
    _mm512_storeu_si512(out + i, _mm512_mask_expandloadu_epi32(kept, set, source));
    source += std::popcount(set);
  }
  for (; sizeof(Word) == 8 && i + 8 <= size; i += 8) {
    const auto set = bits_of_8(mask + i);
    const __m512i kept = _mm512_loadu_si512(otherwise + i);
    _mm512_storeu_si512(out + i, _mm512_mask_expandloadu_epi64(kept, set, source));
    source += std::popcount(set);
  }
#endif
  for (const int64_t end = past_last_set(mask, i, size); i < end; ++i) {
    const Word set = mask[i] != 0;
    out[i] = (*source & Word(-set)) | (otherwise[i] & Word(set - 1));
    source += set;
  }
  std::copy(otherwise + i, otherwise + size, out + i);
}

template <class Word>
void masked_select(Word* out, const uint8_t* mask, const Word* in, int64_t size) {
  int64_t i = 0;
#ifdef __AVX512BW__
  for (; sizeof(Word) == 4 && i + 16 <= size; i += 16) {
    const auto set = bits_of_16(mask + i);
    const __m512i packed = _mm512_maskz_compress_epi32(set, _mm512_loadu_si512(in + i));
    _mm512_mask_storeu_epi32(out, (1u << std::popcount(set)) - 1, packed);
    out += std::popcount(set);
  }
  for (; sizeof(Word) == 8 && i + 8 <= size; i += 8) {
    const auto set = bits_of_8(mask + i);
    const __m512i packed = _mm512_maskz_compress_epi64(set, _mm512_loadu_si512(in + i));
    _mm512_mask_storeu_epi64(out, (1u << std::popcount(set)) - 1, packed);
    out += std::popcount(set);
  }
#endif
  for (const int64_t end = past_last_set(mask, i, size); i < end; ++i) {
    *out = in[i];
    out += mask[i] != 0;
  }
}

template <class Word>
int64_t put(Word* out, int64_t size, const int64_t* index, const Word* source, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    if (index[i] < -size || index[i] >= size) return i;
    out[index[i] + (index[i] < 0 ? size : 0)] = source[i];
  }
  return count;
}

template <class Real>
void overlap_add(Real* out, const Real* in, const Windows& w) {
  if (w.inner == 1 && w.size == w.step) {
    return std::fill(std::copy_n(in, w.count * w.size, out), out + w.length, Real(0));
  }
  switch (w.size) {
    case 2:
      return add_windows<2>(out, in, w);
    case 3:
      return add_windows<3>(out, in, w);
    case 4:
      return add_windows<4>(out, in, w);
    case 5:
      return add_windows<5>(out, in, w);
    case 8:
      return add_windows<8>(out, in, w);
    default:
      return add_windows<0>(out, in, w);
  }
}

template void masked_scatter(uint16_t*, const uint8_t*, const uint16_t*, const uint16_t*, int64_t);
template void masked_scatter(uint32_t*, const uint8_t*, const uint32_t*, const uint32_t*, int64_t);
template void masked_scatter(uint64_t*, const uint8_t*, const uint64_t*, const uint64_t*, int64_t);
template void masked_select(uint16_t*, const uint8_t*, const uint16_t*, int64_t);
template void masked_select(uint32_t*, const uint8_t*, const uint32_t*, int64_t);
template void masked_select(uint64_t*, const uint8_t*, const uint64_t*, int64_t);
template int64_t put(uint16_t*, int64_t, const int64_t*, const uint16_t*, int64_t);
template int64_t put(uint32_t*, int64_t, const int64_t*, const uint32_t*, int64_t);
template int64_t put(uint64_t*, int64_t, const int64_t*, const uint64_t*, int64_t);
template void overlap_add(float*, const float*, const Windows&);
template void overlap_add(double*, const double*, const Windows&);

}  // namespace batchrules::row_kernels

#include "views_kernel.h"

#include <algorithm>
#include <bit>

#ifdef __AVX512BW__
#include <immintrin.h>
#endif

namespace batchrules::views {
namespace {

// The branch-free loops touch the next free element even where the mask is clear, and after the
// last one that is set there is no such element.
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

// A stride of 0 stands for the one given at run time. Constants let the compiler vectorise.
template <int64_t kOut, int64_t kIn, class Real>
void add_strided(Real* __restrict out, int64_t out_stride, const Real* __restrict in,
                 int64_t in_stride, int64_t size) {
  for (int64_t i = 0; i < size; ++i) {
    out[i * (kOut ? kOut : out_stride)] += in[i * (kIn ? kIn : in_stride)];
  }
}

template <int64_t kSize, class Real>
void add_windows(Real* out, const Real* in, const Windows& w) {
  const int64_t size = kSize ? kSize : w.size;
  if (w.inner > 1) {
    for (int64_t i = 0; i < w.count; ++i) {
      for (int64_t k = 0; k < size; ++k) {
        add_strided<1, kSize>(out + (i * w.step + k) * w.inner, 1, in + i * w.inner * size + k,
                              size, w.inner);
      }
    }
  } else if (kSize && w.step == 1) {
    // Last offset first, so that each element sums its windows in the order that stock does.
    for (int64_t k = size; k-- > 0;) add_strided<1, kSize>(out + k, 1, in + k, size, w.count);
  } else if (size < 8) {
    for (int64_t k = size; k-- > 0;) add_strided<0, kSize>(out + k, w.step, in + k, size, w.count);
  } else {
    for (int64_t i = 0; i < w.count; ++i) {
      add_strided<1, 1>(out + i * w.step, 1, in + i * size, 1, size);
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
void spread(Word* out, const uint8_t* mask, const Word* source, const Word* otherwise,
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
void pack(Word* out, const uint8_t* mask, const Word* in, int64_t size) {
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

template <class Real>
void overlap_add(Real* out, const Real* in, const Windows& w) {
  const bool tiled = w.inner == 1 && w.size == w.step;
  const int64_t copied = tiled ? w.count * w.size : 0;
  std::copy_n(in, copied, out);
  std::fill(out + copied, out + w.length * w.inner, Real(0));
  if (tiled) return;
  switch (w.size) {
    case 2:
      return add_windows<2>(out, in, w);
    case 3:
      return add_windows<3>(out, in, w);
    case 4:
      return add_windows<4>(out, in, w);
    case 8:
      return add_windows<8>(out, in, w);
    default:
      return add_windows<0>(out, in, w);
  }
}

template void spread(uint16_t*, const uint8_t*, const uint16_t*, const uint16_t*, int64_t);
template void spread(uint32_t*, const uint8_t*, const uint32_t*, const uint32_t*, int64_t);
template void spread(uint64_t*, const uint8_t*, const uint64_t*, const uint64_t*, int64_t);
template void pack(uint16_t*, const uint8_t*, const uint16_t*, int64_t);
template void pack(uint32_t*, const uint8_t*, const uint32_t*, int64_t);
template void pack(uint64_t*, const uint8_t*, const uint64_t*, int64_t);
template void overlap_add(float*, const float*, const Windows&);
template void overlap_add(double*, const double*, const Windows&);

}  // namespace batchrules::views

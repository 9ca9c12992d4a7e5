// The loops behind rules/masks.cpp and rules/unfold.cpp, on contiguous CPU memory.
#pragma once

#include <cstdint>

namespace batchrules::row_kernels {

int64_t count_set(const uint8_t* mask, int64_t size);

// out[i] is the next element of source where mask[i] is set, and otherwise[i] elsewhere. source
// must hold an element for each that is set. Word is an unsigned integer as wide as an element.
template <class Word>
void masked_scatter(Word* out, const uint8_t* mask, const Word* source, const Word* otherwise,
                    int64_t size);

// The reverse: writes to out, in order, the elements of in where mask is set.
template <class Word>
void masked_select(Word* out, const uint8_t* mask, const Word* in, int64_t size);

// out[index[i]] = source[i], where a negative index counts from the end. Returns how many it wrote
// before it met an index out of range.
template <class Word>
int64_t put(Word* out, int64_t size, const int64_t* index, const Word* source, int64_t count);

struct Windows {
  int64_t length;  // of the dim that was unfolded
  int64_t inner;   // elements in each place along that dim
  int64_t count, size, step;
};

// Sums in (count, inner, size) into out (length, inner), each window in the place that it is from.
template <class Real>
void overlap_add(Real* out, const Real* in, const Windows& windows);

}  // namespace batchrules::row_kernels

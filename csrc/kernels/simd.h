// Vectors of floats and doubles. GCC's vector extensions do the arithmetic on any CPU; intrinsics
// stand in where AVX2 or AVX-512 has a better instruction.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#if defined(__SSE2__)
// GCC 12 takes the deliberately undefined operands inside its own intrinsics for mistakes.
#pragma GCC diagnostic push
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#pragma GCC diagnostic ignored "-Wuninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#define BATCHRULES_INLINE [[gnu::always_inline]] inline

namespace batchrules::simd {

#if defined(__AVX512F__)
inline constexpr int kBytes = 64;
#elif defined(__AVX2__)
inline constexpr int kBytes = 32;
#else
inline constexpr int kBytes = 16;
#endif

template <class T, int lanes>
struct VecOf {
  typedef T type __attribute__((vector_size(lanes * sizeof(T))));
};

template <class T, int lanes = kBytes / sizeof(T)>
using Vec = typename VecOf<T, lanes>::type;

template <class V>
using Lane = std::decay_t<decltype(V{}[0])>;

template <class V>
inline constexpr int kLanes = sizeof(V) / sizeof(Lane<V>);

// Integers as wide as V's lanes. A comparison gives these: all ones where it holds.
template <class V>
using Bits = Vec<std::conditional_t<sizeof(Lane<V>) == 4, int32_t, int64_t>, kLanes<V>>;

template <class V>
using UnsignedBits = Vec<std::make_unsigned_t<Lane<Bits<V>>>, kLanes<V>>;

template <class V>
inline constexpr bool kFloats = std::is_same_v<V, Vec<float>>;

template <class V>
inline constexpr bool kDoubles = std::is_same_v<V, Vec<double>>;

template <class V>
inline constexpr int kMantissaBits = std::numeric_limits<Lane<V>>::digits - 1;

template <class V>
inline constexpr int kExponentBias = std::numeric_limits<Lane<V>>::max_exponent - 1;

template <class V>
BATCHRULES_INLINE V splat(Lane<V> x) {
  return x - V{};
}

// As on x86, these give b if either is NaN.
template <class V>
BATCHRULES_INLINE V min(V a, V b) {
#if defined(__AVX512F__)
  if constexpr (kFloats<V>) return _mm512_min_ps(a, b);
  if constexpr (kDoubles<V>) return _mm512_min_pd(a, b);
#elif defined(__AVX2__)
  if constexpr (kFloats<V>) return _mm256_min_ps(a, b);
  if constexpr (kDoubles<V>) return _mm256_min_pd(a, b);
#endif
  return a < b ? a : b;
}

template <class V>
BATCHRULES_INLINE V max(V a, V b) {
#if defined(__AVX512F__)
  if constexpr (kFloats<V>) return _mm512_max_ps(a, b);
  if constexpr (kDoubles<V>) return _mm512_max_pd(a, b);
#elif defined(__AVX2__)
  if constexpr (kFloats<V>) return _mm256_max_ps(a, b);
  if constexpr (kDoubles<V>) return _mm256_max_pd(a, b);
#endif
  return a > b ? a : b;
}

// a * b + c, rounded once where kFused.
inline constexpr bool kFused = kBytes > 16;

template <class V>
BATCHRULES_INLINE V multiply_add(V a, V b, V c) {
#if defined(__AVX512F__)
  if constexpr (kFloats<V>) return _mm512_fmadd_ps(a, b, c);
  if constexpr (kDoubles<V>) return _mm512_fmadd_pd(a, b, c);
#elif defined(__AVX2__)
  if constexpr (kFloats<V>) return _mm256_fmadd_ps(a, b, c);
  if constexpr (kDoubles<V>) return _mm256_fmadd_pd(a, b, c);
#endif
  return a * b + c;
}

// True for -0.0 too.
template <class V>
BATCHRULES_INLINE auto sign_bit(V x) {
  return std::bit_cast<Bits<V>>(x) < 0;
}

// Lanes [start, start + lanes) of a followed by b.
template <int start, class V>
BATCHRULES_INLINE V window(V a, V b) {
#if defined(__AVX512F__)
  if constexpr (kFloats<V>) return V(_mm512_alignr_epi32(__m512i(b), __m512i(a), start));
  if constexpr (kDoubles<V>) return V(_mm512_alignr_epi64(__m512i(b), __m512i(a), start));
#endif
  return [&]<int... i>(std::integer_sequence<int, i...>) {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, (start + i)...);
#else
    return __builtin_shuffle(a, b, Bits<V>{(start + i)...});
#endif
  }(std::make_integer_sequence<int, kLanes<V>>());
}

template <class V>
BATCHRULES_INLINE Lane<V> sum(V x) {
  if constexpr (kLanes<V> == 1) {
    return x[0];
  } else if constexpr (kLanes<V> == 2) {
    return x[0] + x[1];
  } else {
    using Half = Vec<Lane<V>, kLanes<V> / 2>;
    return [&]<int... i>(std::integer_sequence<int, i...>) {
      return sum(Half{x[i]...} + Half{x[i + kLanes<Half>]...});
    }(std::make_integer_sequence<int, kLanes<Half>>());
  }
}

// Lane by lane: with the microcode that many Intel CPUs now run, the gather instruction is slower.
template <class V, class T>
BATCHRULES_INLINE V gather(const T* base, const int32_t* index) {
  return [&]<int... i>(std::integer_sequence<int, i...>) {
    return V{Lane<V>(base[index[i]])...};
  }(std::make_integer_sequence<int, kLanes<V>>());
}

// A gather from a table of two or four vectors, which AVX-512 does in registers.
template <class V>
inline constexpr bool kHasLookup = sizeof(V) == 64;

#if defined(__AVX512F__)
template <class V, size_t size>
BATCHRULES_INLINE V lookup(const std::array<V, size>& table, const int32_t* index) {
  const __m512i at =
      kFloats<V>
          ? _mm512_loadu_si512(index)
          : _mm512_cvtepi32_epi64(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(index)));
  const auto pick = [&](V a, V b) -> V {
    if constexpr (kFloats<V>) return _mm512_permutex2var_ps(a, at, b);
    if constexpr (kDoubles<V>) return _mm512_permutex2var_pd(a, at, b);
  };
  const V low = pick(table[0], table[1]);
  if constexpr (size == 2) return low;
  return Bits<V>(at) < 2 * kLanes<V> ? low : pick(table[size - 2], table[size - 1]);
}
#else
template <class V, size_t size>
V lookup(const std::array<V, size>& table, const int32_t* index);
#endif

// a / b, as accurate as a T.
template <class T, class V>
BATCHRULES_INLINE V divide(V a, V b) {
#if defined(__AVX512F__)
  if constexpr (kDoubles<V> && sizeof(T) == 4) {
    const V inverse = _mm512_rcp14_pd(b), guess = a * inverse;
    return multiply_add(multiply_add(-b, guess, a), inverse, guess);
  }
#endif
  return a / b;
}

#if defined(__AVX2__) && !defined(__AVX512F__)
template <class V>
BATCHRULES_INLINE __m256i first_lanes(int64_t count) {
  return [&]<int... i>(std::integer_sequence<int, i...>) {
    return __m256i(Bits<V>{i...} < Lane<Bits<V>>(count));
  }(std::make_integer_sequence<int, kLanes<V>>());
}
#endif

// The first `count` lanes, or all if there are fewer. The others are zero.
template <class V, class T>
BATCHRULES_INLINE V load(const T* from, int64_t count = kLanes<V>) {
  if constexpr (!std::is_same_v<T, Lane<V>>) {
    return __builtin_convertvector(load<Vec<T, kLanes<V>>>(from, count), V);
  } else {
    V x{};
    if (count >= kLanes<V>) {
      std::memcpy(&x, from, sizeof(V));
      return x;
    }
#if defined(__AVX512F__)
    if constexpr (kFloats<V>) return _mm512_maskz_loadu_ps((1 << count) - 1, from);
    if constexpr (kDoubles<V>) return _mm512_maskz_loadu_pd((1 << count) - 1, from);
    if constexpr (std::is_same_v<V, Vec<float, 8>>)
      return _mm256_maskz_loadu_ps((1 << count) - 1, from);
#elif defined(__AVX2__)
    if constexpr (kFloats<V>) return _mm256_maskload_ps(from, first_lanes<V>(count));
    if constexpr (kDoubles<V>) return _mm256_maskload_pd(from, first_lanes<V>(count));
#endif
    for (int i = 0; i < count; ++i) x[i] = from[i];
    return x;
  }
}

// The same, converting to T.
template <class T, class V>
BATCHRULES_INLINE void store(T* to, V x, int64_t count = kLanes<V>) {
  if constexpr (std::is_same_v<T, Lane<V>>) {
    if (count >= kLanes<V>) return void(std::memcpy(to, &x, sizeof(V)));
#if defined(__AVX512F__)
    if constexpr (kFloats<V>) return _mm512_mask_storeu_ps(to, (1 << count) - 1, x);
    if constexpr (kDoubles<V>) return _mm512_mask_storeu_pd(to, (1 << count) - 1, x);
#elif defined(__AVX2__)
    if constexpr (kFloats<V>) return _mm256_maskstore_ps(to, first_lanes<V>(count), x);
    if constexpr (kDoubles<V>) return _mm256_maskstore_pd(to, first_lanes<V>(count), x);
#endif
  }
  for (int i = 0; i < count && i < kLanes<V>; ++i) to[i] = T(x[i]);
}

// x * 2^power for a whole power no greater than the exponent bias. Zero if 2^power underflows.
template <class V>
BATCHRULES_INLINE V scale(V x, V power) {
#if defined(__AVX512F__)
  if constexpr (kFloats<V>) return _mm512_scalef_ps(x, power);
  if constexpr (kDoubles<V>) return _mm512_scalef_pd(x, power);
#endif
  // The addition leaves the biased exponent in the low bits.
  const V biased = max(power, splat<V>(-kExponentBias<V>)) +
                   Lane<V>((int64_t{1} << kMantissaBits<V>)+kExponentBias<V>);
  return x * std::bit_cast<V>(std::bit_cast<UnsignedBits<V>>(biased) << kMantissaBits<V>);
}

// mantissa * 2^exponent, with a whole exponent
template <class V>
struct Split {
  V mantissa, exponent;
};

// x must be positive. The mantissa is in [1, 2).
template <class V>
BATCHRULES_INLINE Split<V> frexp(V x) {
  using U = UnsignedBits<V>;
  const V base = splat<V>(int64_t{1} << kMantissaBits<V>);
  const U bits = std::bit_cast<U>(x);
  const U fraction = bits & ((Lane<U>{1} << kMantissaBits<V>)-1);
  return {std::bit_cast<V>(fraction | std::bit_cast<U>(splat<V>(1))),
          std::bit_cast<V>(bits >> kMantissaBits<V> | std::bit_cast<U>(base)) -
              (base + kExponentBias<V>)};
}

inline constexpr double kLn2 = 0.6931471805599453;

// exp(x) with the mantissa near 1, as accurate as a T. |x| must be under 2^(mantissa bits - 2).
template <class T, class V>
BATCHRULES_INLINE Split<V> split_exp(V x) {
  using R = Lane<V>;
  const V rounder = splat<V>(int64_t{3} << (kMantissaBits<V> - 1));
  const V power = multiply_add(x, splat<V>(1 / kLn2), rounder) - rounder;

  V rest;  // x - power * ln 2, whose product needs more digits than R has
  if constexpr (kFloats<V> && !kFused) {
    for (int i = 0; i < kLanes<V>; ++i) rest[i] = R(x[i] - power[i] * kLn2);
  } else {
    constexpr R high = kFloats<V> ? R(kLn2) : R(0x1.62e42feep-1);
    constexpr R low = kFloats<V> ? R(kLn2 - high) : R(0x1.a39ef35793c76p-33);
    rest = multiply_add(power, splat<V>(-low), multiply_add(power, splat<V>(-high), x));
  }

  // Taylor's series. Doubles that stand in for floats do so to keep errors from adding up.
  constexpr int degree = sizeof(T) == 8 ? 13 : sizeof(R) == 8 ? 9 : 7;
  constexpr auto coefficient = [](int n) {
    double factorial = 1;
    for (int i = 2; i <= n; ++i) factorial *= i;
    return R(1 / factorial);
  };
  V series = splat<V>(coefficient(degree));
#pragma GCC unroll 13
  for (int n = degree - 1; n >= 0; --n)
    series = multiply_add(series, rest, splat<V>(coefficient(n)));
  return {series, power};
}

template <class V>
BATCHRULES_INLINE V exp(V x) {
  const V limit = splat<V>((kExponentBias<V> + 3) * kLn2);
  const auto [mantissa, power] = split_exp<Lane<V>>(min(limit, max(-limit, x)));
  if constexpr (kBytes == 64) return scale(mantissa, power);
  const V part = min(power, splat<V>(kExponentBias<V>));
  return scale(scale(mantissa, part), power - part);
}

// Treats denormal numbers as zero while it lives: x86 takes a hundred cycles over each.
class FlushDenormals {
#if defined(__SSE2__)
 public:
  FlushDenormals() { _mm_setcsr(before_ | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON); }
  FlushDenormals(const FlushDenormals&) = delete;
  ~FlushDenormals() { _mm_setcsr(before_); }

 private:
  const unsigned before_ = _mm_getcsr();
#endif
};

}  // namespace batchrules::simd

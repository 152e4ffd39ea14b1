// Compares two arrays. The library builds this for the CPU, and NVRTC for a GPU.
#ifndef DEUTERON_COMPARE
#define DEUTERON_COMPARE

#ifdef __CUDACC__
#define DL_ANYWHERE __device__ inline
#else
#define DL_ANYWHERE inline
#endif

namespace deuteron::tuner {

struct Difference {
  double outliers = 0;
  double squared_error = 0;
  double squared_size = 0;  // Of the wanted values.
};

/// Only floats have a fraction, and only they may differ at all.
struct NumberFormat {
  int bytes;
  int fraction_bits;
};

DL_ANYWHERE unsigned long long bits_at(const char* array, long long i, int bytes) {
  if (bytes == 1) return reinterpret_cast<const unsigned char*>(array)[i];
  if (bytes == 2) return reinterpret_cast<const unsigned short*>(array)[i];
  if (bytes == 4) return reinterpret_cast<const unsigned*>(array)[i];
  return reinterpret_cast<const unsigned long long*>(array)[i];
}

DL_ANYWHERE double double_of(unsigned long long bits) {
#ifdef __CUDACC__
  return __longlong_as_double(bits);
#else
  return __builtin_bit_cast(double, bits);
#endif
}

/// The 8-bit floats with 3 bits of fraction have no infinity.
DL_ANYWHERE double value_of(unsigned long long bits, NumberFormat format) {
  if (format.bytes == 8) return double_of(bits);
  const int width = 8 * format.bytes - 1;
  const int top = (1 << (width - format.fraction_bits)) - 1;
  const int exponent = static_cast<int>(bits >> format.fraction_bits) & top;
  const long long unit = 1LL << format.fraction_bits;
  const long long fraction = static_cast<long long>(bits) & (unit - 1);
  const unsigned long long sign = bits >> width << 63;
  if (exponent == top && (format.fraction_bits != 3 || fraction == 7))
    return double_of(sign | 0x7FFULL << 52 | (fraction != 0 ? 1ULL << 51 : 0));
  const unsigned long long scale =
      1023 + (exponent > 0 ? exponent : 1) - top / 2 - format.fraction_bits;
  return static_cast<double>(fraction + (exponent > 0 ? unit : 0)) * double_of(sign | scale << 52);
}

/// Of the elements `first`, `first + step` and so on. A NaN matches a NaN.
DL_ANYWHERE Difference compare(const char* found, const char* wanted, long long first,
                               long long count, long long step, NumberFormat format,
                               double absolute, double relative) {
  Difference sum;
  for (long long i = first; i < count; i += step) {
    const unsigned long long x = bits_at(found, i, format.bytes);
    const unsigned long long y = bits_at(wanted, i, format.bytes);
    if (format.fraction_bits == 0) {
      sum.outliers += x != y ? 1 : 0;
      continue;
    }
    const double a = value_of(x, format);
    const double b = value_of(y, format);
    const double error = a > b ? a - b : b - a;
    if (error * 0 != 0) {  // One of them is not finite.
      sum.outliers += a == b || (a != a && b != b) ? 0 : 1;
      continue;
    }
    sum.outliers += error > absolute + relative * (b < 0 ? -b : b) ? 1 : 0;
    sum.squared_error += error * error;
    sum.squared_size += b * b;
  }
  return sum;
}

}  // namespace deuteron::tuner

#endif

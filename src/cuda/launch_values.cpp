#include "cuda/launch_values.h"

#include <algorithm>
#include <bit>
#include <limits>

namespace deuteron::cuda {
namespace {

static_assert(std::endian::native == std::endian::little, "a narrow scalar is its word's start");

constexpr uint64_t kTmaAlignmentBytes = 16;
constexpr uint64_t kSwizzleBytes = 128;

uint64_t scalar_word(ir::DType dtype, const ir::Number& number) {
  if (!ir::is_float(dtype)) return ir::wrap_to(dtype, std::get<int64_t>(number));
  const double value = std::visit([](auto x) { return static_cast<double>(x); }, number);
  if (dtype == ir::DType::F64) return std::bit_cast<uint64_t>(value);
  if (dtype == ir::DType::F32) return std::bit_cast<uint32_t>(static_cast<float>(value));
  return ir::narrow_bits(dtype, value);
}

/// The rule of `cuTensorMapEncodeTiled` that `map` breaks, or null.
const char* broken_rule(const TensorMapValues& map) {
  if (std::bit_cast<uintptr_t>(map.address) % kTmaAlignmentBytes != 0)
    return "the address must be a multiple of 16";
  const uint64_t row_bytes = map.box[0] * map.stride_bytes[0];
  if (map.stride_bytes[0] != static_cast<uint64_t>(map.element_bytes))
    return "the first stride must be 1";
  if (row_bytes % kTmaAlignmentBytes != 0 || row_bytes > kSwizzleBytes) {
    return "a row of the box must be a multiple of 16 bytes, and at most 128";
  }
  for (int i = 0; i < map.rank; ++i) {
    if (map.sizes[i] > INT32_MAX) return "a size must be below 2^31";
    if (map.box[i] < 1 || map.box[i] > 256) return "a side of the box must be 1 to 256";
    if (i > 0 &&
        (map.stride_bytes[i] % kTmaAlignmentBytes != 0 || map.stride_bytes[i] >> 40 != 0)) {
      return "a stride must be a multiple of 16 bytes, from 0 to below 2^40";
    }
  }
  return nullptr;
}

}  // namespace

uint32_t checked_block_count(const Program& program, const ir::Arguments& arguments) {
  constexpr int64_t kMostBlocks = std::numeric_limits<int32_t>::max();
  const int64_t blocks = program.block_count(arguments);
  if (blocks >= 0 && blocks <= kMostBlocks) return static_cast<uint32_t>(blocks);
  throw Error(Code::Launch, fmt("kernel '{}' needs {} blocks, and a grid holds at most {}",
                                program.entry, blocks, kMostBlocks))
      .help("use larger block sizes, or split the input");
}

bool TensorMapValues::is_empty() const {
  return std::count(sizes.begin(), sizes.begin() + rank, 0) > 0;
}

TensorMapValues tensor_map_values(const Program& program, const TensorMapSpec& spec,
                                  const ir::Arguments& arguments) {
  const size_t rank = spec.sizes.size();
  expect(rank >= 1 && rank <= TensorMapValues::kMaxRank && spec.strides.size() == rank &&
             spec.box.size() == rank,
         "a tensor map has a size, a stride and a side for each of at most 5 dimensions");
  TensorMapValues map{arguments.tensors.at(spec.tensor), ir::size_bytes(spec.dtype),
                      static_cast<int>(rank)};
  for (size_t i = 0; i < rank; ++i) {
    map.sizes[i] = spec.sizes[i].value(arguments);
    map.box[i] = spec.box[i];
    // The stride of a dimension of size 1 means nothing, and may be anything.
    const bool unused = i > 0 && map.sizes[i] == 1;
    map.stride_bytes[i] =
        unused ? kTmaAlignmentBytes : spec.strides[i].value(arguments) * map.element_bytes;
  }
  if (const char* rule = map.is_empty() ? nullptr : broken_rule(map)) {
    throw Error(Code::Launch, fmt("kernel '{}' cannot reach its tensor {} through a tensor map: {}",
                                  program.entry, spec.tensor, rule))
        .help("pass a contiguous copy of the tensor");
  }
  return map;
}

void Parameters::assign(const Program& program, const ir::Arguments& arguments) {
  expect(arguments.scalars.size() == program.scalar_dtypes.size(),
         "a launch has a number for each scalar");
  words_.clear();
  for (void* tensor : arguments.tensors) words_.push_back(std::bit_cast<uintptr_t>(tensor));
  for (size_t i = 0; i < arguments.scalars.size(); ++i) {
    words_.push_back(scalar_word(program.scalar_dtypes[i], arguments.scalars[i]));
  }
  tensor_maps_.resize(program.tensor_maps.size());
  addresses_.clear();
  for (uint64_t& word : words_) addresses_.push_back(&word);
  for (TensorMapBytes& map : tensor_maps_) addresses_.push_back(&map);
}

}  // namespace deuteron::cuda

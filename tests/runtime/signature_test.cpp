#include "runtime/signature.h"

#include <gtest/gtest.h>

#include <array>
#include <set>

#include "runtime/specialization_table.h"

namespace deuteron {
namespace {

alignas(64) std::array<float, 256> memory;

struct View {
  int offset = 0;
  ir::Ints sizes{8};
  ir::Ints strides{1};
  ir::DType dtype = ir::DType::F32;
  Device device;
};

Signature signature_of(const std::vector<View>& views) {
  Signature signature;
  for (const View& view : views) {
    signature.add_tensor({.data = &memory.at(view.offset),
                          .device = view.device,
                          .dtype = view.dtype,
                          .sizes = view.sizes,
                          .strides = view.strides,
                          .object = &memory},
                         "x");
  }
  return signature;
}

TEST(Signature, HasAllThatCodeMayAssume) {
  const std::vector<std::vector<View>> calls{{{}},
                                             {{.offset = 1}},
                                             {{.sizes = {9}}},
                                             {{.strides = {2}}},
                                             {{.sizes = {8, 1}, .strides = {1, 1}}},
                                             {{.dtype = ir::DType::I32}},
                                             {{.device = {Device::Kind::Cuda, 0}}},
                                             {{.device = {Device::Kind::Cuda, 1}}},
                                             {{}, {.offset = 8}},
                                             {{}, {.offset = 4}}};
  std::set<Key> keys;
  for (const auto& call : calls) keys.insert(signature_of(call).key());
  EXPECT_EQ(keys.size(), calls.size());
}

TEST(Signature, HasNoAddressAndOnlyConstantScalars) {
  EXPECT_EQ(signature_of({{.offset = 0}}).key(), signature_of({{.offset = 12}}).key());
  EXPECT_EQ(signature_of({{.offset = 1}}).key(), signature_of({{.offset = 6}}).key());
  const auto key_of = [](double value, bool is_constant) {
    Signature signature;
    signature.add_scalar(value, is_constant);
    return signature.key();
  };
  EXPECT_EQ(key_of(2.5, false), key_of(3.5, false));
  EXPECT_NE(key_of(0.0, true), key_of(-0.0, true));
}

TEST(Signature, JoinsTensorsThatOverlapThroughAnother) {
  using Numbers = std::vector<int>;
  EXPECT_EQ(signature_of({{}, {.offset = 8}, {.offset = 16}}).storages(), (Numbers{0, 1, 2}));
  EXPECT_EQ(signature_of({{}, {.offset = 8}, {.offset = 15}}).storages(), (Numbers{0, 1, 1}));
  EXPECT_EQ(signature_of({{}, {.offset = 8}, {.offset = 7}}).storages(), (Numbers{0, 0, 0}));
  EXPECT_EQ(signature_of({{.offset = 14}, {.strides = {2}}}).storages(), (Numbers{0, 0}));
  EXPECT_EQ(signature_of({{}, {.offset = 2, .sizes = {0}}}).storages(), (Numbers{0, 1}));
}

TEST(Signature, RefusesTensorsOnTwoGpus) {
  try {
    signature_of({{.device = {Device::Kind::Cuda, 0}}, {.device = {Device::Kind::Cuda, 1}}});
    FAIL();
  } catch (const Error& error) {
    EXPECT_EQ(error.code(), Code::Device);
    EXPECT_NE(std::string(error.what()).find("cuda:0, but x is on cuda:1"), std::string::npos);
  }
}

TEST(Signature, RewindsToAMark) {
  Signature signature = signature_of({{}});
  signature.rewind({});
  EXPECT_TRUE(signature.key().empty());
  EXPECT_TRUE(signature.inputs().empty());
  EXPECT_FALSE(signature.device());
}

TEST(SpecializationTable, FindsTheEntryThatApplies) {
  SpecializationTable<int> table;
  table.insert({1}, std::make_shared<int>(10));
  table.insert({1}, std::make_shared<int>(11));
  EXPECT_EQ(*table.find({1}, [](int entry) { return entry == 10; }), 10);
  EXPECT_EQ(table.find({1}, [](int entry) { return entry == 12; }), nullptr);
  EXPECT_EQ(table.find({2}, [](int) { return true; }), nullptr);
}

TEST(SpecializationTable, MayBeClearedDuringASearch) {
  SpecializationTable<int> table;
  table.insert({1}, std::make_shared<int>(10));
  table.insert({1}, std::make_shared<int>(11));
  const auto clearing = [&](int entry) {
    table.clear();
    return entry == 10;
  };
  EXPECT_EQ(*table.find({1}, clearing), 10);
  EXPECT_EQ(table.find({1}, clearing), nullptr);
}

}  // namespace
}  // namespace deuteron

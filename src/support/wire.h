// Plain data as bytes, for another process or for the cache.
#pragma once

#include <cstring>
#include <map>
#include <string>
#include <string_view>
#include <type_traits>
#include <variant>
#include <vector>

#include "support/error.h"

namespace deuteron::wire {

/// A struct takes part by `void fields(auto& visit, Type& value) { visit(value.a, value.b); }` in
/// its own namespace, unless its bytes are all there is to it.
template <typename T>
concept Flat = std::is_trivially_copyable_v<T>;

class Writer {
 public:
  template <typename... All>
  void operator()(const All&... values) {
    (put(values), ...);
  }

  std::string bytes;

 private:
  template <typename T>
  void put(const T& value) {
    if constexpr (Flat<T>) {
      bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
    } else {
      fields(*this, const_cast<T&>(value));
    }
  }
  void put(const std::string& text) {
    put(uint64_t{text.size()});
    bytes += text;
  }
  template <typename T>
  void put(const std::vector<T>& items) {
    put(uint64_t{items.size()});
    for (const T& item : items) put(item);
  }
  template <typename K, typename V>
  void put(const std::map<K, V>& entries) {
    put(uint64_t{entries.size()});
    for (const auto& [key, value] : entries) (*this)(key, value);
  }
  template <typename... All>
  void put(const std::variant<All...>& one) {
    put(uint64_t{one.index()});
    std::visit([&](const auto& held) { put(held); }, one);
  }
};

/// Reads what a `Writer` was given, in the same order and types.
class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  template <typename... All>
  void operator()(All&... values) {
    (get(values), ...);
  }

  template <typename T>
  T next() {
    T value{};
    get(value);
    return value;
  }

 private:
  std::string_view take(size_t size) {
    expect(size <= rest_.size(), "a message ends early");
    rest_.remove_prefix(size);
    return {rest_.data() - size, size};
  }

  template <typename T>
  void get(T& value) {
    if constexpr (Flat<T>) {
      std::memcpy(&value, take(sizeof value).data(), sizeof value);
    } else {
      fields(*this, value);
    }
  }
  void get(std::string& text) { text = take(next<uint64_t>()); }
  template <typename T>
  void get(std::vector<T>& items) {
    for (auto left = next<uint64_t>(); left > 0; --left) items.push_back(next<T>());
  }
  template <typename K, typename V>
  void get(std::map<K, V>& entries) {
    for (auto left = next<uint64_t>(); left > 0; --left) get(entries[next<K>()]);
  }
  template <typename... All>
  void get(std::variant<All...>& one) {
    auto index = next<uint64_t>();
    ((index-- == 0 ? get(one.template emplace<All>()) : void()), ...);
  }

  std::string_view rest_;
};

template <typename... All>
std::string encode(const All&... values) {
  Writer writer;
  writer(values...);
  return std::move(writer.bytes);
}

template <typename T>
T decode(std::string_view bytes) {
  return Reader(bytes).next<T>();
}

}  // namespace deuteron::wire

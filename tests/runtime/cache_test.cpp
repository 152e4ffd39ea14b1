#include "runtime/cache.h"

#include <sys/stat.h>

#include <thread>

#include "runtime/files.h"
#include "runtime/sandbox.h"
#include "runtime/sha256.h"
#include "runtime/stored_tunings.h"
#include "runtime/system_compiler.h"

namespace deuteron {
namespace {

namespace fs = std::filesystem;
using namespace std::string_literals;

TEST(Sha256, MatchesTheStandardsExamples) {
  EXPECT_EQ(sha256(""), "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855");
  EXPECT_EQ(sha256("abc"), "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
  EXPECT_EQ(sha256("abcdbcdecdefdefgefghfghighijhijkijkljklmklmnlmnomnopnopq"),
            "248d6a61d20638b8e5c026930c3e6039a33ce45964ff2167f6ecedd419db06c1");
  EXPECT_EQ(sha256(std::string(1000000, 'a')),
            "cdc76e5c9914fb9281a1c7e284d73e67f1809a48a497200e046d39ccc7112cd0");
}

class Cache : public Sandbox {
 protected:
  std::string entry(const std::string& key) const { return path("cache/kernels-1/" + key); }
};

TEST_F(Cache, FindsItsFolder) {
  EXPECT_EQ(cache_directory(), path("cache"));
  set("DEUTERON_CACHE_DIR", std::nullopt);
  set("XDG_CACHE_HOME", path("xdg"));
  set("HOME", path("home"));
  EXPECT_EQ(cache_directory(), path("xdg/deuteron"));
  set("XDG_CACHE_HOME", "relative");
  EXPECT_EQ(cache_directory(), path("home/.cache/deuteron"));
  set("HOME", std::nullopt);
  cache_store("key", "bytes");
  EXPECT_EQ(cache_load("key"), std::nullopt);
}

TEST_F(Cache, KeepsPartsOfAKeyApart) { EXPECT_NE(cache_key({"ab", "c"}), cache_key({"a", "bc"})); }

TEST_F(Cache, StoresBytesForItsUserAlone) {
  EXPECT_EQ(cache_load("key"), std::nullopt);
  cache_store("key", "\n\0\xFF"s);
  EXPECT_EQ(cache_load("key"), "\n\0\xFF"s);
  EXPECT_EQ(fs::status(path("cache")).permissions(), fs::perms::owner_all);
  EXPECT_EQ(fs::status(entry("key")).permissions(), fs::perms::owner_read | fs::perms::owner_write);
  fs::permissions(entry("key"), fs::perms::others_write, fs::perm_options::add);
  EXPECT_EQ(cache_load("key"), std::nullopt);
}

TEST_F(Cache, MissesOnAnyDamage) {
  cache_store("key", "bytes");
  const std::string whole = read_file(entry("key")).value();
  for (size_t i = 0; i < whole.size(); ++i) {
    std::string changed = whole;
    changed[i] ^= 1;
    for (const std::string& damaged : {changed, whole.substr(0, i), whole + "x"}) {
      ASSERT_TRUE(publish_file(entry("key"), damaged));
      EXPECT_EQ(cache_load("key"), std::nullopt) << i;
    }
  }
  ASSERT_TRUE(publish_file(entry("other"), whole));
  EXPECT_EQ(cache_load("other"), std::nullopt);
  ASSERT_EQ(mkfifo(entry("pipe").c_str(), 0600), 0);
  EXPECT_EQ(cache_load("pipe"), std::nullopt);
}

TEST_F(Cache, NeverShowsHalfAnEntry) {
  const std::string first(20000, 'a'), second(30000, 'b');
  cache_store("key", first);
  std::thread writer([&] {
    for (int i = 0; i < 20; ++i) cache_store("key", i % 2 == 0 ? second : first);
  });
  for (int i = 0; i < 20; ++i) {
    const auto seen = cache_load("key");
    EXPECT_TRUE(seen == first || seen == second);
  }
  writer.join();
}

TEST_F(Cache, StaysWithinItsLimit) {
  const std::string bytes(30000, 'a');
  const auto key = [](int i) { return cache_key({to_text(i)}); };
  const auto total_bytes = [] {
    int64_t sum = 0;
    for (const CacheEntry& it : cache_entries(Shelf::Kernels)) sum += it.size_bytes;
    return sum;
  };
  cache_store(key(-1), "tuning", Shelf::Tunings);
  for (int i = 0; i < 20; ++i) cache_store(key(i), bytes);
  ASSERT_TRUE(publish_file(entry("notes.txt"), bytes));
  fs::remove(path("cache/usage-1"));  // As an older release leaves it.
  set("DEUTERON_CACHE_MAX_MB", "0.3");
  for (int i = 20; i < 60; ++i) {
    for (const auto& file : fs::directory_iterator(entry("")))
      fs::last_write_time(file, file.last_write_time() - std::chrono::seconds(1));
    EXPECT_EQ(cache_load(key(0)), bytes) << i;
    cache_store(key(i), bytes);
    EXPECT_LE(total_bytes(), 300000);
    EXPECT_EQ(cache_load(key(i)), bytes);
  }
  EXPECT_GT(total_bytes(), 150000);
  EXPECT_EQ(cache_load(key(-1), Shelf::Tunings), "tuning");
  EXPECT_EQ(cache_clear(Shelf::Kernels), 0);
  EXPECT_TRUE(fs::exists(entry("notes.txt")));
  set("DEUTERON_CACHE_MAX_MB", "1 GB");
  EXPECT_TRUE(fails_with(Code::Config, "number of megabytes", [] { cache_limit_bytes(); }));
}

TEST_F(Cache, ReadsFormatOneOfTunings) {
  const auto word = [](char value) { return value + std::string(7, '\0'); };
  const std::string zero_us = word(0);
  cache_store("key",
              word(1) + "k" + word(3) + "CPU" + "\1\0\0\0\xFF\xFF\xFF\xFF"s + word(0) + word(1) +
                  word(1) + "n" + word(1) + word(7) + word(1) + word(1) + word(16) + word(1) +
                  word(7) + "threads" + word(64) + zero_us + zero_us,
              Shelf::Tunings);
  const StoredTuning tuning = load_tuning("key").value();
  EXPECT_EQ(tuning.effort, Effort::Quick);
  EXPECT_EQ(tuning.choice, (Choice{-1, {}, {{"n", int64_t{7}}}, {{{16}, {{"threads", 64}}}}}));
}

/// Compiles through a script that counts its runs.
class SystemCompiler : public Cache {
 protected:
  SystemCompiler() : real_(system_compiler_info().command) {
    write_script("");
    set("DEUTERON_CXX", path("counting c++"));
  }

  void write_script(const std::string& comment) {
    publish_file(path("counting c++"), fmt("#!/bin/sh\n#{}\nprintf x >> {}\nexec {} \"$@\"\n",
                                           comment, path("runs"), real_));
    fs::permissions(path("counting c++"), fs::perms::owner_all);
  }
  size_t runs() const { return read_file(path("runs")).value_or("").size(); }
  static int answer(const std::string& flag = "-DN=42") {
    return compile_and_load("extern \"C\" int answer() { return N; }", {flag})
        .function<int()>("answer")();
  }

  std::string real_;
};

TEST_F(SystemCompiler, CompilesAgainOnlyWhenSomethingChanged) {
  EXPECT_EQ(answer(), 42);
  EXPECT_EQ(answer(), 42);
  EXPECT_EQ(runs(), 1);
  EXPECT_EQ(answer("-DN=7"), 7);
  EXPECT_EQ(runs(), 2);
  write_script("a newer release");
  EXPECT_EQ(answer(), 42);
  EXPECT_EQ(runs(), 3);
}

TEST_F(SystemCompiler, RepairsADamagedEntry) {
  answer();
  for (const auto& file : fs::directory_iterator(entry(""))) fs::resize_file(file, 3000);
  EXPECT_EQ(answer(), 42);
  EXPECT_EQ(answer(), 42);
  EXPECT_EQ(runs(), 2);
}

TEST_F(SystemCompiler, WorksWithoutACacheAndLeavesNoFiles) {
  fs::create_directory(path("tmp"));
  set("TMPDIR", path("tmp"));
  publish_file(path("cache"), "a file where the folder should be");
  EXPECT_EQ(answer(), 42);
  EXPECT_TRUE(fs::is_empty(path("tmp")));
}

TEST_F(SystemCompiler, TakesACommandOfSeveralWords) {
  set("DEUTERON_CXX", std::nullopt);
  set("CXX", real_ + " -DN=5");
  EXPECT_EQ(answer("-O1"), 5);
  EXPECT_NE(system_compiler_info().version, "");
}

TEST_F(SystemCompiler, SaysWhatWentWrong) {
  EXPECT_TRUE(fails_with(Code::Toolchain, "no_such_name", [] { answer("-DN=no_such_name"); }));
  EXPECT_TRUE(fails_with(Code::Toolchain, "cannot load",
                         [] { compile_and_load("int f(); int x = f();", {}); }));
  set("DEUTERON_CXX", path("absent"));
  EXPECT_TRUE(fails_with(Code::Toolchain, "DEUTERON_CXX names", [] { answer(); }));
  set("DEUTERON_CXX", std::nullopt);
  set("CXX", std::nullopt);
  set("PATH", path("absent"));
  EXPECT_TRUE(fails_with(Code::Toolchain, "install g++ or clang++", [] { answer(); }));
}

}  // namespace
}  // namespace deuteron

#include "smalt/backend/compile_cache.hpp"

#include <sys/wait.h>
#include <unistd.h>

#include <fstream>

#include "smalt/error.hpp"
#include "support.hpp"

namespace smalt::testing {
namespace {

namespace fs = std::filesystem;

class CompileCache : public ::testing::Test {
 protected:
  void SetUp() override { fs::create_directories(root_); }
  void TearDown() override { fs::remove_all(root_); }

  static std::string result_for(const std::string& key) { return std::string(100'000, '\0') + key; }

  bool gives_the_result(const std::string& key) {
    return result_for(key) == backend::compile_cached(key, [&] {
             ++compilations_;
             return result_for(key);
           });
  }

  fs::path root_ = fs::temp_directory_path() / concat("smalt-cache-test-", getpid());
  fs::path cache_ = root_ / "cache";
  ScopedVariable directory_{"SMALT_CACHE_DIR", cache_};
  int compilations_ = 0;
};

TEST_F(CompileCache, CompilesEachKeyOnceIntoAPrivateFolder) {
  for (const char* key : {"a", "b", "a", "b"}) EXPECT_TRUE(gives_the_result(key));
  EXPECT_EQ(compilations_, 2);
  EXPECT_EQ(fs::status(cache_).permissions(), fs::perms::owner_all);
}

TEST_F(CompileCache, ReplacesDamagedEntries) {
  ASSERT_TRUE(gives_the_result("a"));
  const fs::path entry = fs::directory_iterator(cache_)->path();
  std::fstream(entry).seekp(5000).put('x');
  EXPECT_TRUE(gives_the_result("a"));
  for (const int size : {50'000, 3, 0}) {
    fs::resize_file(entry, size);
    EXPECT_TRUE(gives_the_result("a"));
  }
  EXPECT_TRUE(gives_the_result("a"));
  EXPECT_EQ(compilations_, 5);
}

TEST_F(CompileCache, WorksWhereNothingCanBeWritten) {
  std::ofstream(root_ / "file").put('x');  // Permissions would not stop root.
  const ScopedVariable impossible("SMALT_CACHE_DIR", root_ / "file" / "cache");
  EXPECT_TRUE(gives_the_result("a") && gives_the_result("a"));
  EXPECT_EQ(compilations_, 2);
}

TEST_F(CompileCache, IgnoresAFolderThatOthersCanWrite) {
  ASSERT_TRUE(gives_the_result("a"));
  fs::permissions(cache_, fs::perms::all);
  EXPECT_TRUE(gives_the_result("a"));
  EXPECT_EQ(compilations_, 2);
}

TEST_F(CompileCache, ProcessesMayRace) {
  constexpr int kKeys = 20;
  std::vector<pid_t> children(6);
  for (pid_t& child : children) {
    child = fork();
    if (child != 0) continue;
    bool right = true;
    for (int key = 0; key < kKeys; ++key) right &= gives_the_result(std::to_string(key));
    _exit(right ? 0 : 1);
  }
  for (const pid_t child : children) {
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
  }
  for (int key = 0; key < kKeys; ++key) EXPECT_TRUE(gives_the_result(std::to_string(key)));
  EXPECT_EQ(compilations_, 0);
  EXPECT_EQ(std::distance(fs::directory_iterator(cache_), {}), kKeys);
}

}  // namespace
}  // namespace smalt::testing

#include "engine/schedule/kv/disk_cache.h"

#include <gtest/gtest.h>
#include <sys/stat.h>

#include <filesystem>
#include <fstream>

#include "engine/schedule/test_rig.h"

namespace miser::schedule {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kFakePageFile = 128 + api::kPageTokens * sizeof(api::TokenId);

// One run of a server. Its scheduler is stepped under the lock that the cache shares.
struct ServerOnDisk {
  ServerOnDisk(const api::ExecutorLimits& limits, DiskCache::Options options)
      : rig(limits),
        cache(
            rig.scheduler.pool(), *rig.executor.limits().page_memory, [this] { return DiskCache::Lock(mutex); },
            std::move(options)) {
    rig.audits = false;  // a page may be lent
    rig.scheduler.on_stop([this](const Sequence& sequence) {
      const std::span<const api::TokenId> tokens = sequence.first(sequence.num_computed());
      cache.save({sequence.job().scope, sequence.job().scope, {tokens.begin(), tokens.end()}});
    });
  }

  // Returns how many tokens were cached.
  int run(const Job& added) {
    cache.load({added.scope, added.scope, {added.prompt.begin(), added.prompt.end() - 1}},
               [](int, int) { return Seconds(); });
    DiskCache::Lock held(mutex);
    const Rig::Record& record = rig.add(added);
    for (; record.open(); held.lock()) {
      rig.step();
      held.unlock();
    }
    EXPECT_EQ(record.reply, rig.reply_alone(added));
    return record.cached;
  }

  std::mutex mutex;
  Rig rig;
  DiskCache cache;
};

class DiskCacheTest : public testing::Test {
 protected:
  void SetUp() override {
    std::string name = testing::TempDir() + "miser-disk-XXXXXX";
    root = mkdtemp(name.data());
    folder = root / "cache";
  }
  void TearDown() override { fs::remove_all(root); }

  DiskCache::Options options() const {
    return {.files = *PageFiles::open(folder, most_bytes), .identity = identity, .grace = 1min, .last_writes = 1min};
  }

  // In a server of its own.
  int run(const Job& added) {
    ServerOnDisk server(limits, options());
    const int cached = server.run(added);
    counts = server.cache.counts();
    return cached;
  }

  // In the order of their pages.
  std::vector<fs::path> files() const {
    std::vector<fs::path> all(fs::directory_iterator{folder}, {});
    std::ranges::sort(all, std::greater(), [](const fs::path& path) { return fs::last_write_time(path); });
    return all;
  }

  fs::path root;
  fs::path folder;
  api::ExecutorLimits limits = roomy_limits();
  int64_t most_bytes = 1 << 30;
  std::string identity = "one model";
  DiskCache::Counts counts;
  const Job five_pages = job(5 * 32 + 7, 3, 1U);
};

TEST_F(DiskCacheTest, APrefixOutlastsARestartForItsOwnScopeAndModelOnly) {
  EXPECT_EQ(run(five_pages), 0);
  EXPECT_EQ(fs::status(folder).permissions(), fs::perms::owner_all);
  ASSERT_EQ(files().size(), 5);
  EXPECT_EQ(fs::status(files()[0]).permissions(), fs::perms::owner_read | fs::perms::owner_write);
  EXPECT_EQ(run(five_pages), 5 * 32);

  Job other = five_pages;
  other.prompt[70] = 500;
  EXPECT_EQ(run(other), 2 * 32);
  other = five_pages;
  other.scope = "b";
  EXPECT_EQ(run(other), 0);
  identity = "another";
  EXPECT_EQ(run(five_pages), 0);
}

TEST_F(DiskCacheTest, OnlyAWindowsLastPagesAndOneSnapshotAreRead) {
  limits.page_groups.push_back({.pages = 100, .window = 40});
  limits.states = 2;
  limits.snapshots = 4;
  run(five_pages);
  EXPECT_EQ(run(five_pages), 5 * 32);
  EXPECT_EQ(counts.read, 5 + 2 + 1);
}

TEST_F(DiskCacheTest, ABadFileIsAMissAndIsWrittenAnew) {
  const auto overwrite = [](int at) {
    return [at](const fs::path& path) { std::fstream(path).seekp(at).put('\x7f'); };
  };
  const std::vector<std::function<void(const fs::path&)>> faults = {
      overwrite(9),
      overwrite(kFakePageFile - 1),
      [](const fs::path& path) { fs::resize_file(path, 0); },
      [](const fs::path& path) { fs::resize_file(path, kFakePageFile - 1); },
      [](const fs::path& path) { fs::resize_file(path, kFakePageFile + 1); },
      [&](const fs::path& path) { fs::copy_file(files()[0], path, fs::copy_options::overwrite_existing); },
      [&](const fs::path& path) { fs::rename(path, root / "moved"), fs::create_symlink(root / "moved", path); },
      [&](const fs::path& path) { fs::remove(path), fs::create_symlink(root / "nothing", path); },
      [](const fs::path& path) { fs::remove(path), mkfifo(path.c_str(), 0600); },
      [](const fs::path& path) { fs::remove(path), fs::create_directory(path); }};
  run(five_pages);
  for (size_t index = 0; index < faults.size(); ++index) {
    SCOPED_TRACE(index);
    faults[index](files()[3]);
    EXPECT_EQ(run(five_pages), 3 * 32);
    EXPECT_EQ(counts.faults, 1);
    EXPECT_EQ(run(five_pages), 5 * 32);
  }
}

TEST_F(DiskCacheTest, TheFolderKeepsToItsSizeAndLosesTheEndsOfOldPrefixesFirst) {
  most_bytes = 8 * kFakePageFile;
  run(five_pages);
  std::ofstream(folder / "notes.tmp") << std::string(most_bytes, 'x');
  std::ofstream(files().back().string() + ".0123abcd.tmp") << "half a page";
  const Job later = job(5 * 32 + 7, 3, 2U);
  run(later);
  EXPECT_EQ(files().size(), 8 + 1);
  EXPECT_TRUE(fs::exists(folder / "notes.tmp"));
  EXPECT_EQ(run(later), 5 * 32);
  EXPECT_EQ(run(five_pages), 3 * 32);

  const Job too_long = job(20 * 32, 1, 3U);
  run(too_long);
  EXPECT_EQ(run(too_long), 8 * 32);
}

TEST_F(DiskCacheTest, APrefixThatWasEvictedComesBack) {
  ServerOnDisk server(roomy_limits(8), options());
  server.run(five_pages);
  while (server.cache.counts().written < 5) std::this_thread::yield();
  server.run(job(7 * 32 + 20, 3, 2U));
  while (server.cache.counts().written < 12) std::this_thread::yield();
  EXPECT_EQ(server.run(five_pages), 5 * 32);
}

TEST_F(DiskCacheTest, ADiskThatIsSlowerThanPrefillIsNotWaitedFor) {
  run(five_pages);
  DiskCache::Options hurried = options();
  hurried.grace = -1s;
  ServerOnDisk server(limits, hurried);
  const int cached = server.run(five_pages);
  EXPECT_EQ(server.cache.counts().faults, cached < 5 * 32 ? 1 : 0);
  EXPECT_EQ(server.cache.counts().read, cached / 32);
}

TEST_F(DiskCacheTest, TightPoolsWithSeveralClientsGiveTheRightTokensAndLeakNoPage) {
  int64_t read = 0;
  for (unsigned seed = 0; seed < 12; ++seed) {
    limits = {200, 200, 64, 8, {{.pages = 7 + static_cast<int>(seed)}}};
    if (seed % 2 == 0) limits.page_groups.push_back({.pages = 6, .window = 40});
    if (seed % 3 == 0) limits.states = 3, limits.snapshots = 3;
    identity = std::to_string(seed % 6);
    ServerOnDisk server(limits, options());
    std::vector<std::jthread> clients;
    for (unsigned client = 0; client < 3; ++client) {
      clients.emplace_back([&server, random = std::minstd_rand(3 * seed + client + 1)]() mutable {
        for (int turn = 0; turn < 8; ++turn) {
          const auto text = static_cast<unsigned>(random() % 3);
          server.run(job(static_cast<int>(1 + random() % 190), 4, text));
        }
      });
    }
    clients.clear();
    read += server.cache.counts().read;
    DiskCache::Lock held(server.mutex);
    while (server.rig.scheduler.pool().has_lent_pages()) held.unlock(), held.lock();
    EXPECT_EQ(server.rig.scheduler.pool().used_pages(), 0);
  }
  EXPECT_GT(read, 20);
}

}  // namespace
}  // namespace miser::schedule

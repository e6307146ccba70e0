#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "core/base/time.h"
#include "core/base/work_queue.h"
#include "engine/schedule/kv/page_files.h"
#include "engine/schedule/kv/page_pool.h"

namespace miser::schedule {

// The prefix cache's second tier. Its own thread copies full pages and snapshots from a PagePool to PageFiles, and
// load() brings them back into the pool before a prompt is admitted. So the scheduler knows nothing of the disk.
//
// The pool's lock is held only to borrow and return a page, never for a copy or for the disk.
class DiskCache {
 public:
  using Lock = std::unique_lock<std::mutex>;

  struct Options {
    std::shared_ptr<PageFiles> files;
    std::string identity;  // of the weights, the numerics and the program
    // A load may take this much longer than the prefill that it saves. It covers a disk's first answer.
    base::Duration grace = std::chrono::milliseconds(500);
    // The destructor goes on writing what is waiting for this long.
    base::Duration last_writes = std::chrono::seconds(10);
  };

  struct Prefix {
    std::string scope;  // these two: as in Job
    std::string disk_scope;
    std::vector<api::TokenId> tokens;
    std::vector<api::EmbeddingRows> embeddings;  // their values are not read
  };

  struct Counts {
    int64_t read = 0;  // pages and snapshots
    int64_t written = 0;
    int64_t faults = 0;
  };

  // `lock` takes the lock that guards the pool. The pool and the memory must outlive this.
  DiskCache(PagePool& pool, api::PageMemory& memory, std::function<Lock()> lock, Options options);
  ~DiskCache();

  // Returns at once, and may be called with the pool's lock. Pages that are evicted before their turn are not written.
  void save(Prefix prefix);

  // Brings as much of the prefix into the pool as the disk has, unless that is slower than `prefill_time` of the same
  // positions. It waits for the disk, but no longer than that.
  void load(const Prefix& prefix, const std::function<base::Seconds(int from, int to)>& prefill_time);

  Counts counts() const { return {read_, written_, faults_}; }

 private:
  class Cursor;
  using Presence = std::array<bool, kSnapshots + 1>;  // of a page, by group
  struct Wanted {
    int page = 0;
    PageFiles::Key key;
  };

  std::vector<PageFiles::Key> keys_of(const Prefix& prefix) const;
  bool uses(int group) const { return group == kSnapshots ? pool_.recurrent() : group < pool_.groups(); }

  void write_waiting();
  void write(const Prefix& prefix);

  std::vector<Presence> in_memory(const Prefix& prefix);
  int usable_pages(std::span<const Presence> pages) const;
  std::vector<Wanted> find_on_disk(const Prefix& prefix, const std::vector<Presence>& held) const;
  void read_into_pool(const Prefix& prefix, std::span<const Wanted> wanted,
                      const std::function<base::TimePoint(int page)>& deadline_of);
  void discard_damaged(std::span<const Wanted> files);
  std::shared_future<void> start_reading(std::function<void()> work);
  bool await(const std::shared_future<void>& reading, base::TimePoint deadline);

  void note_fault(const Error& error);

  PagePool& pool_;
  api::PageMemory& memory_;
  const std::function<Lock()> lock_;
  const Options options_;
  std::atomic<int64_t> read_ = 0;
  std::atomic<int64_t> written_ = 0;
  std::atomic<int64_t> faults_ = 0;

  std::mutex mutex_;  // guards the next four
  std::deque<Prefix> waiting_;
  base::TimePoint stop_at_ = base::TimePoint::max();
  base::TimePoint next_log_;
  std::shared_future<void> overdue_;  // no load starts until this read has ended

  std::condition_variable changed_;
  base::WorkQueue readers_{2};
  std::thread writer_;
};

}  // namespace miser::schedule

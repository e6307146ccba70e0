#include "engine/schedule/kv/disk_cache.h"

#include <openssl/sha.h>

#include <algorithm>
#include <utility>

#include "core/base/log.h"

namespace miser::schedule {
namespace {

constexpr size_t kMostWaitingPrefixes = 256;  // beyond these, the oldest is not written
constexpr size_t kReadsAhead = 3;
constexpr std::chrono::minutes kBetweenFaultLogs{1};

template <class T>
void append_bytes(std::span<const T> values, std::string& text) {
  text.append(reinterpret_cast<const char*>(values.data()), values.size_bytes());
}

auto sha256_of(std::string_view text) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest;
  MISER_CHECK(SHA256(reinterpret_cast<const unsigned char*>(text.data()), text.size(), digest.data()) != nullptr);
  return digest;
}

int full_pages_of(const DiskCache::Prefix& prefix) { return static_cast<int>(prefix.tokens.size() / api::kPageTokens); }

}  // namespace

// Walks along a prefix in the tree, and keeps its place there while the pool's lock is not held.
class DiskCache::Cursor {
 public:
  Cursor(DiskCache& cache, const Prefix& prefix) : cache_(cache), pool_(cache.pool_), prefix_(prefix) {}
  Cursor(const Cursor&) = delete;
  Cursor& operator=(const Cursor&) = delete;

  // Makes the prefix the most recently used, and its start the last of it to be evicted.
  ~Cursor() {
    const Lock held = cache_.lock_();
    for (const PrefixTree::Node* node = node_; node != nullptr; node = node->parent) {
      for (int group = 0; group <= kSnapshots; ++group) {
        if (node->pages[group] == api::PageId::none) continue;
        pool_.hold(group, node->pages[group]);
        pool_.release(group, node->pages[group]);
      }
    }
    pool_.tree_.release(node_);
  }

  // Says which groups have that page. Nothing if the tree ends before it and is not to `grow`.
  std::optional<Presence> move_to(int page, bool grow) {
    const Lock held = cache_.lock_();
    for (; page_ < page; ++page_) {
      const auto edge = PrefixTree::Edge::of(prefix_.tokens, prefix_.embeddings, page_ + 1);
      const PrefixTree::Node* const next =
          grow ? pool_.tree_.find_or_add(node_, prefix_.scope, edge) : pool_.tree_.find(node_, prefix_.scope, edge);
      if (next == nullptr) return std::nullopt;
      PrefixTree::hold(next);
      pool_.tree_.release(std::exchange(node_, next));
    }
    Presence present;
    std::ranges::transform(node_->pages, present.begin(), [](api::PageId id) { return id != api::PageId::none; });
    return present;
  }

  // False if it has been evicted.
  bool export_page(int group, std::span<std::byte> bytes) {
    Lock held = cache_.lock_();
    const api::PageId id = node_->pages[group];
    if (id == api::PageId::none) return false;
    pool_.hold(group, id);
    lend(held, [&] { cache_.memory_.export_page(group, id, bytes); });
    pool_.release(group, id);
    return true;
  }

  // False if the pool has no page for it but those of this prefix.
  bool import_page(int group, std::span<const std::byte> bytes) {
    Lock held = cache_.lock_();
    // What is attached to a pinned prefix stays for good.
    if (node_->pages[group] != api::PageId::none || (node_->pinned() && prefix_.scope != PrefixTree::kPinned))
      return true;
    pool_.fit_memory();
    if (pool_.available(group) <= imported_[group]++) return false;
    const api::PageId id = pool_.take(group);
    lend(held, [&] { cache_.memory_.import_page(group, id, bytes); });
    if (node_->pages[group] == api::PageId::none) pool_.attach(group, id, node_);
    pool_.release(group, id);
    return true;
  }

 private:
  void lend(Lock& held, const std::function<void()>& copy) {
    ++pool_.lent_;
    held.unlock();
    copy();
    held.lock();
    --pool_.lent_;
  }

  DiskCache& cache_;
  PagePool& pool_;
  const Prefix& prefix_;
  const PrefixTree::Node* node_ = nullptr;
  int page_ = -1;  // that leads to it
  std::array<int, kSnapshots + 1> imported_{};
};

DiskCache::DiskCache(PagePool& pool, api::PageMemory& memory, std::function<Lock()> lock, Options options)
    : pool_(pool), memory_(memory), lock_(std::move(lock)), options_(std::move(options)) {
  writer_ = std::thread([this] { write_waiting(); });
}

DiskCache::~DiskCache() {
  {
    const std::lock_guard lock(mutex_);
    stop_at_ = base::Clock::now() + options_.last_writes;
  }
  changed_.notify_one();
  writer_.join();
}

// Each key covers the one before it, and so the whole prefix.
std::vector<PageFiles::Key> DiskCache::keys_of(const Prefix& prefix) const {
  std::vector<PageFiles::Key> keys;
  // The same weights have larger pages when their draft layers are loaded.
  auto last = sha256_of(fmt::format("{} {}\n{}", options_.identity, memory_.page_bytes(0), prefix.disk_scope));
  for (int page = 0; page < full_pages_of(prefix); ++page) {
    const auto edge = PrefixTree::Edge::of(prefix.tokens, prefix.embeddings, page);
    std::string text(last.begin(), last.end());
    append_bytes(edge.tokens, text);
    append_bytes(std::span(&edge.digest, 1), text);
    last = sha256_of(text);
    keys.push_back({last});
  }
  return keys;
}

void DiskCache::note_fault(const Error& error) {
  ++faults_;
  Lock held(mutex_);
  if (base::Clock::now() < next_log_) return;
  next_log_ = base::Clock::now() + kBetweenFaultLogs;
  held.unlock();
  base::log("--cache-dir: {}", error.message);
}

// Writing

void DiskCache::save(Prefix prefix) {
  if (full_pages_of(prefix) == 0) return;
  {
    const std::lock_guard lock(mutex_);
    if (waiting_.size() == kMostWaitingPrefixes) waiting_.pop_front();
    waiting_.push_back(std::move(prefix));
  }
  changed_.notify_one();
}

void DiskCache::write_waiting() {
  for (Lock held(mutex_);; held.lock()) {
    changed_.wait(held, [&] { return !waiting_.empty() || stop_at_ != base::TimePoint::max(); });
    if (waiting_.empty() || base::Clock::now() > stop_at_) return;
    const Prefix prefix = std::move(waiting_.front());
    waiting_.pop_front();
    held.unlock();
    write(prefix);
  }
}

// From the start, so that whatever has been written when the process is killed is of use.
void DiskCache::write(const Prefix& prefix) {
  const auto must_stop = [this] {
    const std::lock_guard lock(mutex_);
    return base::Clock::now() > stop_at_;
  };
  const PageFiles::Time now = std::chrono::system_clock::now();
  std::vector<PageFiles::Key> keys = keys_of(prefix);
  std::vector<std::byte> bytes;
  Cursor cursor(*this, prefix);
  for (int page = 0; page < std::ssize(keys) && !must_stop() && cursor.move_to(page, false); ++page) {
    // A prefix's end counts as older than its start, and so is deleted first.
    const PageFiles::Time used = now - std::chrono::microseconds(page);
    for (PageFiles::Key& key = keys[page]; key.group <= kSnapshots; ++key.group) {
      if (!uses(key.group) || options_.files->touch(key, used)) continue;
      bytes.resize(std::max<size_t>(bytes.size(), memory_.page_bytes(key.group)));
      const std::span<std::byte> own = std::span(bytes).first(memory_.page_bytes(key.group));
      if (!cursor.export_page(key.group, own)) continue;
      const Result<bool> written = options_.files->write(key, own, used);
      if (!written.ok()) return note_fault(written.error());
      if (!*written) return;
      ++written_;
    }
  }
}

// Reading

void DiskCache::load(const Prefix& prefix, const std::function<base::Seconds(int, int)>& prefill_time) {
  const base::TimePoint start = base::Clock::now() + options_.grace;
  const std::vector<Presence> held = in_memory(prefix);
  const int cached = usable_pages(held);
  if (cached == full_pages_of(prefix)) return;
  if (const std::lock_guard lock(mutex_);
      overdue_.valid() && overdue_.wait_for(base::Duration()) != std::future_status::ready) {
    return;
  }
  const auto wanted = std::make_shared<std::vector<Wanted>>();
  if (!await(start_reading([this, prefix, held, wanted] { *wanted = find_on_disk(prefix, held); }), start)) return;
  read_into_pool(prefix, *wanted, [&](int page) {
    const base::Seconds saved =
        prefill_time(cached * api::kPageTokens, (std::max(page, cached) + 1) * api::kPageTokens);
    return start + std::chrono::duration_cast<base::Duration>(saved);
  });
}

std::vector<DiskCache::Presence> DiskCache::in_memory(const Prefix& prefix) {
  std::vector<Presence> pages(full_pages_of(prefix));
  Cursor cursor(*this, prefix);
  for (int page = 0; page < std::ssize(pages); ++page) {
    const std::optional<Presence> present = cursor.move_to(page, false);
    if (!present) break;
    pages[page] = *present;
  }
  return pages;
}

// The most pages from whose end a sequence could go on.
int DiskCache::usable_pages(std::span<const Presence> pages) const {
  PagePool::Gaps gaps{};
  int usable = 0;
  for (int end = 1; end <= std::ssize(pages); ++end) {
    for (int group = 0; group < pool_.groups(); ++group) {
      if (!pages[end - 1][group]) gaps[group] = end;
    }
    if (pool_.attends_past(gaps, end) && (!pool_.recurrent() || pages[end - 1][kSnapshots])) usable = end;
  }
  return usable;
}

// Only what a sequence needs to go on from the furthest place: a window's last pages, and one snapshot. But
// other prompts branch from a pinned one anywhere, and cannot add to it.
std::vector<DiskCache::Wanted> DiskCache::find_on_disk(const Prefix& prefix, const std::vector<Presence>& held) const {
  const std::vector<PageFiles::Key> keys = keys_of(prefix);
  std::vector<Presence> anywhere = held;
  for (int page = 0; page < std::ssize(keys); ++page) {
    bool is_broken = false;
    for (int group = 0; group <= kSnapshots; ++group) {
      if (!uses(group) || held[page][group]) continue;
      anywhere[page][group] = options_.files->has({keys[page].prefix, group});
      is_broken |= !anywhere[page][group] && group != kSnapshots && pool_.groups_[group].shape.window == 0;
    }
    if (is_broken) break;
  }
  const int end = usable_pages(anywhere);
  std::vector<Wanted> wanted;
  for (int page = 0; page < end; ++page) {
    for (int group = 0; group <= kSnapshots; ++group) {
      const int first = group == kSnapshots ? end - 1 : pool_.first_needed(group, end * api::kPageTokens);
      const bool is_needed = page >= first || prefix.scope == PrefixTree::kPinned;
      if (is_needed && anywhere[page][group] && !held[page][group])
        wanted.push_back({page, {keys[page].prefix, group}});
    }
  }
  return wanted;
}

// The readers read and check the next files while this thread copies one into the pool.
void DiskCache::read_into_pool(const Prefix& prefix, std::span<const Wanted> wanted,
                               const std::function<base::TimePoint(int)>& deadline_of) {
  struct Buffer {
    std::vector<std::byte> bytes;
    Status status;
  };
  // A read that was given up on still has its buffer.
  const auto buffers = std::make_shared<std::array<Buffer, kReadsAhead>>();
  std::array<std::shared_future<void>, kReadsAhead> reads;
  const auto start = [&](size_t index) {
    if (index >= wanted.size()) return;
    reads[index % kReadsAhead] = start_reading([this, buffers, index, key = wanted[index].key] {
      Buffer& buffer = (*buffers)[index % kReadsAhead];
      buffer.bytes.resize(memory_.page_bytes(key.group));
      buffer.status = options_.files->read(key, buffer.bytes);
    });
  };
  for (size_t index = 0; index < kReadsAhead; ++index) start(index);

  Cursor cursor(*this, prefix);
  for (size_t index = 0; index < wanted.size() && base::job_wanted(); start(index++ + kReadsAhead)) {
    const auto& [page, key] = wanted[index];
    if (!await(reads[index % kReadsAhead], deadline_of(page))) return;
    const Buffer& buffer = (*buffers)[index % kReadsAhead];
    if (!buffer.status.ok()) {
      discard_damaged(wanted.subspan(std::min(index + kReadsAhead, wanted.size())));
      return note_fault(buffer.status.error());
    }
    cursor.move_to(page, true);
    if (!cursor.import_page(key.group, buffer.bytes)) return;
    ++read_;
  }
}

// Their pages are about to be computed, and only those that have no file will be written.
void DiskCache::discard_damaged(std::span<const Wanted> files) {
  readers_.post([this, all = std::vector(files.begin(), files.end())] {
    std::vector<std::byte> bytes;
    for (const auto& [page, key] : all) {
      bytes.resize(memory_.page_bytes(key.group));
      if (const Status read = options_.files->read(key, bytes); !read.ok()) note_fault(read.error());
    }
  });
}

std::shared_future<void> DiskCache::start_reading(std::function<void()> work) {
  const auto task = std::make_shared<std::packaged_task<void()>>(std::move(work));
  std::shared_future<void> done = task->get_future().share();
  readers_.post([task] { (*task)(); });
  return done;
}

bool DiskCache::await(const std::shared_future<void>& reading, base::TimePoint deadline) {
  if (reading.wait_until(deadline) == std::future_status::ready) {
    reading.get();
    return true;
  }
  note_fault(invalid("reading is slower than prefilling, so a prompt is computed instead"));
  const std::lock_guard lock(mutex_);
  overdue_ = reading;
  return false;
}

}  // namespace miser::schedule

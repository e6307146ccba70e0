#include "engine/hub/download.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <system_error>

#include "core/base/log.h"
#include "core/base/words.h"

namespace miser::hub {
namespace {

// Opens for writing, and creates the file if need be.
class OpenFile {
 public:
  explicit OpenFile(const std::string& path) : id_(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666)) {}
  OpenFile(const OpenFile&) = delete;
  OpenFile& operator=(const OpenFile&) = delete;
  ~OpenFile() {
    if (id_ >= 0) close(id_);
  }
  int id() const { return id_; }  // negative on failure

 private:
  int id_;
};

Error cannot_write(const std::string& path) {
  return invalid("cannot write {}: {}", path, std::generic_category().message(errno));
}

struct Download {
  Remote* remote;
  const Cache* cache;
  const OnProgress* on_progress;
  std::string commit;
  std::string file;
  Blob blob;

  std::string target() const { return cache->snapshot(commit) + "/" + file; }

  // The Python client has other names for its partial files, so the two never write to the same one.
  std::string partial() const { return cache->blob_path(blob) + ".miser.incomplete"; }

  int64_t bytes_missing() const {
    if (size_of(cache->blob_path(blob)) == blob.size) return 0;
    return blob.size - std::clamp<int64_t>(size_of(partial()), 0, blob.size);
  }

  void report(int64_t done) const {
    if (*on_progress) (*on_progress)({file, done, blob.size});
  }

  Status fill_partial(int64_t from) const {
    const std::string path = partial();
    const OpenFile out(path);
    if (out.id() < 0 || ftruncate(out.id(), from) != 0) return cannot_write(path);
    if (from < blob.size) report(from);
    MISER_TRY(remote->read(commit, file, from, blob.size, [&](int64_t offset, std::string_view bytes) -> Status {
      if (offset == 0 && ftruncate(out.id(), 0) != 0) return cannot_write(path);
      while (!bytes.empty()) {
        const ssize_t written = pwrite(out.id(), bytes.data(), bytes.size(), offset);
        if (written < 0) return cannot_write(path);
        bytes.remove_prefix(static_cast<size_t>(written));
        offset += written;
      }
      if (offset < blob.size) report(offset);
      return {};
    }));
    return fsync(out.id()) == 0 ? Status() : cannot_write(path);
  }

  // The hash is taken from the disk, so it also covers what an earlier process wrote.
  Status fetch_blob() const {
    const std::string path = partial();
    int64_t from = size_of(path) > blob.size ? 0 : std::max<int64_t>(size_of(path), 0);
    while (true) {
      MISER_TRY(fill_partial(from));
      MISER_ASSIGN(const std::string hash, hash_file(path, blob));
      if (hash == blob.hash) break;
      std::remove(path.c_str());
      if (from == 0)
        return invalid("the download is corrupt, and was deleted: its hash is {}, not {}", hash, blob.hash);
      from = 0;
    }
    if (std::rename(path.c_str(), cache->blob_path(blob).c_str()) != 0) return cannot_write(cache->blob_path(blob));
    report(blob.size);
    return {};
  }

  // On a file system without locks the hash is the only guard.
  Status install() const {
    const OpenFile lock(cache->lock_path(blob));
    if (lock.id() < 0) return cannot_write(cache->lock_path(blob));
    if (flock(lock.id(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
      base::log("waiting for another process that is downloading {}", file);
      flock(lock.id(), LOCK_EX);
    }
    if (size_of(target()) == blob.size) return {};
    const bool is_new = size_of(cache->blob_path(blob)) != blob.size;
    if (is_new) MISER_TRY(fetch_blob());
    return cache->place(blob, is_new, commit, file);
  }
};

Status check_room(const Cache& cache, const std::vector<Download>& downloads) {
  const std::string folder = cache.blob_path({});
  struct statvfs disk = {};
  if (statvfs(folder.c_str(), &disk) != 0 || disk.f_blocks == 0) return {};  // some network file systems cannot tell
  const auto free = static_cast<int64_t>(disk.f_bavail * disk.f_frsize);
  int64_t needed = 0;
  for (const Download& download : downloads) needed += std::min(download.bytes_missing(), INT64_MAX - needed);
  if (needed <= free) return {};
  return invalid("it needs {}, but {} has {} free (HF_HOME moves the cache)", base::format_bytes(needed), folder,
                 base::format_bytes(free));
}

}  // namespace

Status download(Remote& remote, const Cache& cache, const std::string& commit, const std::vector<std::string>& files,
                const OnProgress& on_progress) {
  std::vector<Download> downloads;
  for (const std::string& file : files) {
    const auto blob = remote.describe(commit, file);
    if (!blob.ok()) return blob.error().within(file);
    Download download{&remote, &cache, &on_progress, commit, file, *blob};
    if (size_of(download.target()) != blob->size) downloads.push_back(std::move(download));
  }
  if (downloads.empty()) return {};
  MISER_TRY(cache.prepare());
  MISER_TRY(check_room(cache, downloads));
  for (const Download& download : downloads) {
    if (const Status status = download.install(); !status.ok()) return status.error().within(download.file);
  }
  return {};
}

}  // namespace miser::hub

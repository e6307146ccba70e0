#include "engine/schedule/kv/page_files.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <utility>
#include <vector>

#include "core/base/file.h"
#include "core/base/hash.h"

namespace miser::schedule {
namespace {

namespace fs = std::filesystem;

// A file is a line of this many bytes, and then the page.
constexpr size_t kHeaderBytes = 128;
constexpr int kFormatVersion = 1;
constexpr size_t kKeyDigits = 64;

// The folder is listed again after this share of its size has been written, which shows what other processes did.
constexpr int kListingsPerFill = 16;

// The cache leaves this much of the file system free, or a twentieth of it if that is less.
constexpr int64_t kMostDiskLeftFree = int64_t{1} << 30;

// Reading compares the whole line with this, so nothing in it is parsed.
std::string header_of(const PageFiles::Key& key, std::span<const std::byte> page) {
  const std::string checksum = base::stable_hash({reinterpret_cast<const char*>(page.data()), page.size()});
  const std::string line = fmt::format("miser-kv {} {:02x} {} {} {}", kFormatVersion, fmt::join(key.prefix, ""),
                                       key.group, page.size(), checksum);
  return fmt::format("{:{}}\n", line, kHeaderBytes - 1);
}

// A page's, or that of the temporary file that becomes one. Nothing else in the folder is counted or deleted.
bool is_page_name(std::string_view name) {
  return name.find_first_not_of("0123456789abcdef") == kKeyDigits && name.find(".kv") == kKeyDigits + 2 &&
         (name.ends_with(".kv") || name.ends_with(".tmp"));
}

struct ListedPage {
  PageFiles::Time used;
  int64_t bytes = 0;
  fs::path path;
};

Result<std::vector<ListedPage>> list_pages(const std::string& folder) {
  std::vector<ListedPage> pages;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    struct stat facts = {};
    if (!is_page_name(entry->path().filename().native()) || lstat(entry->path().c_str(), &facts) != 0) continue;
    const auto used = std::chrono::seconds(facts.st_mtim.tv_sec) + std::chrono::nanoseconds(facts.st_mtim.tv_nsec);
    pages.push_back({PageFiles::Time(used), facts.st_size, entry->path()});
  }
  if (error) return invalid("cannot list {}: {}", folder, error.message());
  return pages;
}

}  // namespace

Result<std::shared_ptr<PageFiles>> PageFiles::open(const std::string& folder, int64_t most_bytes) {
  std::error_code error;
  if (fs::create_directories(folder, error)) fs::permissions(folder, fs::perms::owner_all, error);
  if (!error && access(folder.c_str(), R_OK | W_OK | X_OK) != 0) error.assign(errno, std::generic_category());
  if (error) return invalid("cannot use {} as a folder: {}", folder, error.message());

  // What a killed process was writing.
  MISER_ASSIGN(const std::vector<ListedPage> pages, list_pages(folder));
  for (const ListedPage& page : pages) {
    if (page.path.extension() == ".tmp") unlink(page.path.c_str());
  }
  std::shared_ptr<PageFiles> files(new PageFiles(folder, most_bytes));
  MISER_TRY(files->make_room(0, Time::max()));
  files->room_ = 0;  // how many bytes the free inodes hold shows only with a page's size
  return files;
}

std::string PageFiles::path_of(const Key& key) const {
  return fmt::format("{}/{:02x}.{}.kv", folder_, fmt::join(key.prefix, ""), key.group);
}

bool PageFiles::has(const Key& key) const {
  struct stat facts = {};
  return lstat(path_of(key).c_str(), &facts) == 0;
}

bool PageFiles::touch(const Key& key, Time used) const {
  const auto seconds = std::chrono::floor<std::chrono::seconds>(used);
  const timespec stamp = {seconds.time_since_epoch().count(), std::chrono::nanoseconds(used - seconds).count()};
  return utimensat(AT_FDCWD, path_of(key).c_str(), std::array{stamp, stamp}.data(), AT_SYMLINK_NOFOLLOW) == 0;
}

Status PageFiles::read(const Key& key, std::span<std::byte> page) const {
  const std::string path = path_of(key);
  // Without O_NONBLOCK, a pipe of that name would never open.
  const int file = ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
  if (file < 0 && errno != ELOOP && errno != EACCES)
    return invalid("cannot read {}: {}", path, std::generic_category().message(errno));

  std::string header(kHeaderBytes, '\0');
  const std::array<iovec, 2> parts = {{{header.data(), header.size()}, {page.data(), page.size()}}};
  const auto size = static_cast<ssize_t>(header.size() + page.size());
  struct stat facts = {};
  const bool is_own = file >= 0 && fstat(file, &facts) == 0 && S_ISREG(facts.st_mode) && facts.st_uid == geteuid();
  const bool is_whole = is_own && facts.st_size == size && readv(file, parts.data(), parts.size()) == size;
  if (file >= 0) close(file);
  if (is_whole && header == header_of(key, page)) return {};
  std::remove(path.c_str());
  return invalid("{} is {}", path, is_own ? "damaged" : "not a file of this user's");
}

Result<bool> PageFiles::write(const Key& key, std::span<const std::byte> page, Time used) {
  const auto bytes = static_cast<int64_t>(kHeaderBytes + page.size());
  const std::lock_guard lock(writing_);
  if (room_ < bytes) MISER_TRY(make_room(bytes, used));
  if (room_ < bytes) return false;
  // After a failure the folder is listed again, since the disk may have filled.
  const int64_t room = std::exchange(room_, 0);
  const std::string header = header_of(key, page);
  MISER_ASSIGN(const auto file, base::NewFile::create(path_of(key), base::Readers::owner));
  MISER_TRY(file->write(0, std::as_bytes(std::span(header))));
  MISER_TRY(file->write(kHeaderBytes, page));
  MISER_TRY(file->commit());
  touch(key, used);
  room_ = room - bytes;
  return true;
}

Status PageFiles::make_room(int64_t bytes, Time used) {
  // Someone may have cleared the cache by deleting its folder.
  std::error_code error;
  if (fs::create_directory(folder_, error)) fs::permissions(folder_, fs::perms::owner_all, error);
  MISER_ASSIGN(std::vector<ListedPage> pages, list_pages(folder_));
  struct statvfs disk = {};
  if (statvfs(folder_.c_str(), &disk) != 0)
    return invalid("cannot find the free space of {}: {}", folder_, std::generic_category().message(errno));

  int64_t taken = 0;
  for (const ListedPage& page : pages) taken += page.bytes;
  const int64_t left_free = std::min(kMostDiskLeftFree, static_cast<int64_t>(disk.f_blocks * disk.f_frsize / 20));
  int64_t room = static_cast<int64_t>(disk.f_bavail * disk.f_frsize) - left_free;
  // Some file systems state no number of inodes.
  if (disk.f_files > 0 && bytes > 0 && std::cmp_less(disk.f_favail, room / bytes))
    room = static_cast<int64_t>(disk.f_favail) * bytes;
  const int64_t limit = std::min(most_bytes_, taken + room);
  const int64_t wanted = std::max(bytes, limit / kListingsPerFill);
  if (taken + bytes > limit) {
    std::ranges::sort(pages, {}, &ListedPage::used);
    for (const ListedPage& page : pages) {
      if (taken + wanted <= limit || page.used >= used) break;
      if (unlink(page.path.c_str()) == 0 || errno == ENOENT) taken -= page.bytes;
    }
  }
  room_ = std::min(limit - taken, wanted);
  if (limit < bytes && bytes <= most_bytes_ && bytes > 0) return invalid("the disk of {} is full", folder_);
  return {};
}

}  // namespace miser::schedule

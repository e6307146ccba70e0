#include "engine/hub/cache.h"

#include <unistd.h>

#include <filesystem>

#include "core/base/file.h"
#include "core/base/json.h"
#include "core/base/words.h"

namespace miser::hub {
namespace {

namespace fs = std::filesystem;

// Backup programs skip a folder that has this file.
constexpr std::string_view kCacheTag = "Signature: 8a477f597d28d172789f06886806bc55\n";

Status make_folder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) return invalid("cannot create {}: {} (HF_HOME moves the cache)", folder.string(), error.message());
  return {};
}

Status write_into_folder(const fs::path& path, std::string_view content) {
  MISER_TRY(make_folder(path.parent_path()));
  return base::write_file(path.string(), content);
}

// Both kinds of listing are {"files": {PATH: ...}}.
std::optional<Listing> read_listing(const std::string& path) {
  const auto tree = base::read_json_file(path);
  const Json* files = tree.ok() ? base::member(*tree, "files") : nullptr;
  if (files == nullptr || !files->is_object()) return std::nullopt;
  Listing listing;
  for (const auto& file : files->items()) listing.insert(file.key());
  return listing;
}

}  // namespace

int64_t size_of(const std::string& path) {
  std::error_code error;
  const auto size = fs::file_size(path, error);
  return error ? -1 : static_cast<int64_t>(size);
}

Cache::Cache(CacheOptions options, const std::string& repository) : options_(std::move(options)) {
  const std::string name = "models--" + base::join(base::split(repository, '/'), "--");
  folder_ = options_.folder + "/" + name;
  locks_ = options_.folder + "/.locks/" + name;
}

std::string Cache::current_commit() const {
  const auto text = base::read_text_file(folder_ + "/refs/main");
  return text.ok() && is_hash(base::trimmed(*text)) ? std::string(base::trimmed(*text)) : "";
}

Listing Cache::files_present(const std::string& commit) const {
  const fs::path root = snapshot(commit);
  Listing files;
  std::error_code error;
  for (fs::recursive_directory_iterator entry(root, error), end; !error && entry != end; entry.increment(error)) {
    if (size_of(entry->path().string()) >= 0) files.insert(entry->path().lexically_relative(root).string());
  }
  return files;
}

std::optional<Listing> Cache::known_listing(const std::string& commit) const {
  auto own = read_listing(fmt::format("{}/.miser/{}.json", folder_, commit));
  return own ? own : read_listing(fmt::format("{}/trees/{}.json", folder_, commit));
}

bool Cache::known_absent(const std::string& commit, const std::string& file) const {
  return size_of(fmt::format("{}/.no_exist/{}/{}", folder_, commit, file)) >= 0;
}

Status Cache::prepare() const {
  MISER_TRY(make_folder(folder_ + "/blobs"));
  MISER_TRY(make_folder(locks_));
  const std::string tag = options_.folder + "/CACHEDIR.TAG";
  return size_of(tag) >= 0 ? Status() : base::write_file(tag, kCacheTag);
}

Status Cache::place(const Blob& blob, bool is_new, const std::string& commit, const std::string& file) const {
  const fs::path source = blob_path(blob);
  const fs::path target = fs::path(snapshot(commit)) / file;
  MISER_TRY(make_folder(target.parent_path()));

  const fs::path staged = source.string() + ".staged.incomplete";
  std::error_code error;
  fs::remove(staged, error);
  if (options_.symlinks) fs::create_symlink(source.lexically_relative(target.parent_path()), staged, error);
  if (!options_.symlinks || error) {
    if (is_new) {
      fs::rename(source, staged, error);
    } else {
      fs::copy_file(source, staged, error);
    }
  }
  if (!error) fs::rename(staged, target, error);
  if (error) return invalid("cannot write {}: {}", target.string(), error.message());
  return {};
}

Status Cache::make_current(const std::string& commit, const Listing& listing) const {
  if (known_listing(commit) != listing && access(folder_.c_str(), W_OK) == 0) {
    std::vector<std::string> members;
    for (const std::string& file : listing) members.push_back(base::to_text(file) + ":{}");
    MISER_TRY(write_into_folder(fmt::format("{}/.miser/{}.json", folder_, commit),
                                fmt::format("{{\"files\":{{{}}}}}\n", base::join(members, ","))));
  }
  // No line end: the Python client would take it for part of the commit.
  return current_commit() == commit ? Status() : write_into_folder(folder_ + "/refs/main", commit);
}

}  // namespace miser::hub

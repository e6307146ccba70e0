#pragma once

#include <optional>
#include <string>

#include "engine/hub/blob.h"
#include "engine/hub/environment.h"
#include "engine/hub/selection.h"

namespace miser::hub {

// One repository's part of the Hugging Face cache:
//
//   models--ORG--NAME/blobs/HASH               a file's content
//                     snapshots/COMMIT/PATH    a link to its blob
//                     refs/main                the commit in use
//                     .no_exist/COMMIT/PATH    the Python client's note that the repository has no such file
//                     trees/COMMIT.json        the Python client's listing
//                     .miser/COMMIT.json       miser's listing, without the sizes and hashes that the other needs
//   .locks/models--ORG--NAME/HASH.lock
class Cache {
 public:
  Cache(CacheOptions options, const std::string& repository);

  std::string snapshot(const std::string& commit) const { return folder_ + "/snapshots/" + commit; }
  std::string blob_path(const Blob& blob) const { return folder_ + "/blobs/" + blob.hash; }
  std::string lock_path(const Blob& blob) const { return locks_ + "/" + blob.hash + ".lock"; }

  std::string current_commit() const;  // empty if there is none
  Listing files_present(const std::string& commit) const;
  std::optional<Listing> known_listing(const std::string& commit) const;
  bool known_absent(const std::string& commit, const std::string& file) const;

  // Makes the folders for blobs and locks.
  Status prepare() const;

  // Puts a whole blob into the snapshot. Without links a blob that `is_new` moves there, and any other is copied.
  Status place(const Blob& blob, bool is_new, const std::string& commit, const std::string& file) const;

  // Call it once the model's files are in place. Writes nothing if the commit is the current one already and the
  // cache is read-only.
  Status make_current(const std::string& commit, const Listing& listing) const;

 private:
  CacheOptions options_;
  std::string folder_;
  std::string locks_;
};

// Follows links; -1 if there is no such file.
int64_t size_of(const std::string& path);

}  // namespace miser::hub

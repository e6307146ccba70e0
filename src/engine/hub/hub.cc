#include "engine/hub/hub.h"

#include <algorithm>
#include <filesystem>

#include "core/base/json.h"
#include "core/base/log.h"
#include "core/base/words.h"
#include "engine/hub/download.h"
#include "engine/hub/model_name.h"

namespace miser::hub {
namespace {

std::string path_in(const std::string& snapshot, const Selection& selection) {
  return selection.gguf.empty() ? snapshot : snapshot + "/" + selection.gguf;
}

// The cached files, if they are all that select_files picks from `listing`.
std::optional<Selection> select_present(const Listing& listing, const Listing& present, const std::string& snapshot,
                                        const std::string& tag, Need need) {
  const auto selection = select_files(listing, tag, need);
  if (!selection.ok()) return std::nullopt;
  if (!std::ranges::all_of(selection->files, [&](const std::string& file) { return present.contains(file); }))
    return std::nullopt;
  if (selection->sharded && !select_shards(present, fmt::format("{}/{}", snapshot, kShardIndex)).ok())
    return std::nullopt;
  return *selection;
}

// Without a listing, an absent file may be one that the repository lacks or one that nobody asked for. This is true
// if no such file could change the model's behaviour.
bool speaks_for_itself(const Cache& cache, const std::string& commit, const Listing& present, const std::string& tag,
                       const Selection& selection) {
  if (!selection.gguf.empty()) return !tag.empty() || has_tag(selection.gguf, base::split(kDefaultTags, ' ')[0]);
  const auto settled = [&](const std::string& file) {
    return present.contains(file) || cache.known_absent(commit, file);
  };
  const auto config = base::read_json_file(cache.snapshot(commit) + "/tokenizer_config.json");
  const bool has_template = config.ok() && base::member(*config, "chat_template") != nullptr;
  return settled("generation_config.json") && settled("tokenizer_config.json") &&
         (has_template || settled("chat_template.jinja"));
}

struct Cached {
  std::string path;       // empty if the cache has nothing that could be loaded
  bool complete = false;  // if not, the hub may have more: a chat template, say
};

Cached look_in(const Cache& cache, const std::string& tag, Need need) {
  const std::string commit = cache.current_commit();
  if (commit.empty()) return {};
  const std::string snapshot = cache.snapshot(commit);
  const Listing present = cache.files_present(commit);
  const std::optional<Listing> listing = cache.known_listing(commit);
  if (listing) {
    if (const auto all = select_present(*listing, present, snapshot, tag, need)) return {path_in(snapshot, *all), true};
  }
  const auto some = select_present(present, present, snapshot, tag, need);
  if (!some) return {};
  return {path_in(snapshot, *some), !listing && speaks_for_itself(cache, commit, present, tag, *some)};
}

// Every file comes from one commit, which becomes the current one only when they are all there.
Result<std::string> fetch(const Cache& cache, const ModelName& model, Need need, const OnProgress& on_progress) {
  MISER_ASSIGN(RemoteOptions options, remote_options());
  Remote remote(std::move(options), model.repository);
  MISER_ASSIGN(const Revision revision, remote.newest_revision());
  MISER_ASSIGN(const Selection selection, select_files(revision.files, model.tag, need));
  const std::string snapshot = cache.snapshot(revision.commit);
  MISER_TRY(download(remote, cache, revision.commit, selection.files, on_progress));
  if (selection.sharded) {
    MISER_ASSIGN(const auto shards, select_shards(revision.files, fmt::format("{}/{}", snapshot, kShardIndex)));
    MISER_TRY(download(remote, cache, revision.commit, shards, on_progress));
  }
  MISER_TRY(cache.make_current(revision.commit, revision.files));
  return path_in(snapshot, selection);
}

// "models/tiny" has the form of a repository, but beside a folder "models" it is more likely a mistyped path.
Error about(const ModelName& model, const Error& error) {
  std::error_code ignored;
  const std::string owner = model.repository.substr(0, model.repository.find('/'));
  if (!std::filesystem::is_directory(owner, ignored)) return error.within(model.repository);
  return error.within(fmt::format("there is no file or folder {}, and as a repository", model.repository));
}

Result<LocalModel> locate(std::string_view text, Need need, bool wants_newest, const OnProgress& on_progress) {
  MISER_ASSIGN(const ModelName model, parse_model_name(text));
  if (model.repository.empty()) return LocalModel{model.name, model.path};
  MISER_ASSIGN(const CacheOptions options, cache_options());
  const Cache cache(options, model.repository);
  const Cached cached = look_in(cache, model.tag, need);
  const bool must_ask = wants_newest && !options.offline;
  if (cached.complete && !must_ask) return LocalModel{model.name, cached.path};

  const Result<std::string> fetched = options.offline
                                          ? failure(ErrorKind::not_found,
                                                    "the cache at {} lacks some or all of it, and HF_HUB_OFFLINE or "
                                                    "TRANSFORMERS_OFFLINE forbids downloads",
                                                    options.folder)
                                          : fetch(cache, model, need, on_progress);
  if (fetched.ok()) return LocalModel{model.name, *fetched};
  if (cached.path.empty() || wants_newest) return about(model, fetched.error());
  base::log("{}: {}; using {}, which may lack the model's chat template or defaults", model.repository,
            fetched.error().message, cached.path);
  return LocalModel{model.name, cached.path};
}

}  // namespace

Result<LocalModel> resolve(std::string_view model, Need need, const OnProgress& on_progress) {
  return locate(model, need, false, on_progress);
}

Result<LocalModel> pull(std::string_view model, const OnProgress& on_progress) {
  return locate(model, Need::everything, true, on_progress);
}

}  // namespace miser::hub

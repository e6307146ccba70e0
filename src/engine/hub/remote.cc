#include "engine/hub/remote.h"

#include <algorithm>
#include <thread>

#include "core/base/json.h"
#include "core/base/log.h"
#include "core/base/words.h"

namespace miser::hub {
namespace {

using Reply = net::HttpClient::Reply;

constexpr std::chrono::milliseconds kFirstPause{250};

bool is_success(const Reply& reply) { return reply.status == 200 || reply.status == 206; }

bool is_safe_path(const std::string& path) {
  const std::string framed = "/" + path + "/";
  return framed.find("//") == std::string::npos && framed.find("/../") == std::string::npos &&
         std::ranges::none_of(path, [](unsigned char c) { return c < 0x20 || c == 0x7f; });
}

Result<Revision> parse_revision(const std::string& body) {
  MISER_ASSIGN(const Json info, base::parse_json(body));
  const Json* commit = base::member(info, "sha");
  const Json* files = base::member(info, "siblings");
  if (commit == nullptr || !commit->is_string() || !is_hash(commit->get<std::string>())) return invalid("no commit");
  if (files == nullptr || !files->is_array()) return invalid("no list of files");
  Revision revision{.commit = commit->get<std::string>()};
  for (const Json& file : *files) {
    const Json* path = base::member(file, "rfilename");
    if (path != nullptr && path->is_string() && is_safe_path(path->get<std::string>())) {
      revision.files.insert(path->get<std::string>());
    }
  }
  return revision;
}

// A redirect to storage describes the file in X-Linked-* headers. Those of the storage itself do not.
std::string linked_or_own(const Reply& reply, std::string_view linked, std::string_view own) {
  return reply.headers.contains(linked) ? reply.header(linked) : reply.header(own);
}

Result<Blob> parse_blob(const Reply& reply) {
  std::string hash = linked_or_own(reply, "x-linked-etag", "etag");
  if (hash.starts_with("W/")) hash.erase(0, 2);
  std::erase(hash, '"');
  if (!is_hash(hash))
    return invalid("the hub gives {} as its hash, not 40 or 64 hexadecimal digits", base::excerpt(hash));
  const int64_t size =
      base::parse_number<int64_t>(linked_or_own(reply, "x-linked-size", "content-length")).value_or(-1);
  if (size < 0) return invalid("the hub does not give its size");
  return Blob{hash, size};
}

// Retry-After: 7, or RateLimit: "api";r=0;t=7
std::chrono::seconds requested_pause(const Reply& reply) {
  std::string seconds = reply.header("retry-after");
  for (const std::string& item : base::split(reply.header("ratelimit"), ';')) {
    if (seconds.empty() && reply.status == 429 && item.starts_with("t=")) seconds = item.substr(2);
  }
  return std::chrono::seconds(base::parse_number<uint32_t>(seconds).value_or(0));
}

// Where in the file the body of a reply starts.
Result<int64_t> body_start(const Reply& reply, int64_t requested) {
  if (reply.status == 200) return 0;
  const std::string range = reply.header("content-range");
  if (range.starts_with(fmt::format("bytes {}-", requested))) return requested;
  return invalid("the server sent the range \"{}\" when asked for the bytes from {}", range, requested);
}

}  // namespace

std::string Remote::file_url(const std::string& commit, const std::string& file) const {
  return fmt::format("{}/{}/resolve/{}/{}", options_.endpoint, repository_, commit, net::escape_url_path(file));
}

Error Remote::refusal(const Reply& reply, const std::string& origin) const {
  const std::string said = reply.header("x-error-message");
  const std::string answer =
      fmt::format("{} answers {}{}{}", origin, reply.status, said.empty() ? "" : ": ", said.substr(0, 300));
  // Storage refuses a signed address that has expired, and the next attempt gets a new one.
  const bool expired = origin != options_.origin && (reply.status == 403 || reply.status == 410);
  if (expired || reply.status == 408 || reply.status == 429 || (reply.status >= 500 && reply.status != 501)) {
    return failure(ErrorKind::unavailable, "{}", answer);
  }
  const char* token = options_.token.empty() ? "set HF_TOKEN" : "check that your token may read it";
  if (reply.header("x-error-code") == "GatedRepo") {
    return invalid("the repository is gated: accept its terms at {}/{} and {}", options_.origin, repository_, token);
  }
  if (reply.status == 401 || reply.status == 403 || reply.status == 404) {
    return failure(ErrorKind::not_found, "not found; check the spelling, and if it is private, {} ({})", token, answer);
  }
  return invalid("{}", answer);
}

Result<Reply> Remote::follow(Request request, const net::HttpClient::OnBody& on_body) {
  request.headers.emplace_back("Accept-Encoding: identity");
  const auto on_success = [&](const Reply& reply, std::string_view piece) {
    return is_success(reply) ? on_body(reply, piece) : Status();
  };
  std::string origin = options_.origin;
  std::string linked_hash;
  for (int redirects = 0; redirects <= kMaxRedirects; ++redirects) {
    Request hop = request;
    if (origin == options_.origin && !options_.token.empty())
      hop.headers.push_back("Authorization: Bearer " + options_.token);
    MISER_ASSIGN(Reply reply, client_.send(hop, on_success));
    reached_ = true;
    retry_after_ = requested_pause(reply);
    if (linked_hash.empty()) linked_hash = reply.header("x-linked-etag");
    if (!linked_hash.empty()) reply.headers["x-linked-etag"] = linked_hash;
    if (is_success(reply)) return reply;
    if (reply.location.empty()) return refusal(reply, origin);
    if (request.head_only && !linked_hash.empty() && reply.headers.contains("x-linked-size")) return reply;

    const auto next = net::origin_of(reply.location);
    if (!next.ok()) return invalid("{} redirects to something that is {}", origin, next.error().message);
    if (origin.starts_with("https:") && !next->starts_with("https:")) {
      return invalid("{} redirects to {}, which is not encrypted", origin, *next);
    }
    origin = *next;
    request.url = reply.location;
  }
  return invalid("more than {} redirects, the last to {}", kMaxRedirects, origin);
}

bool Remote::retries(const Error& error) {
  const auto requested = std::exchange(retry_after_, {});
  if (error.kind != ErrorKind::unavailable || !reached_ || failures_ == kMaxRetries) return false;
  if (requested > kMaxRetryAfter) {
    base::log("the hub asks for a pause of {} s, and miser waits at most {}", requested.count(),
              kMaxRetryAfter.count());
    return false;
  }
  if (requested.count() > 0) base::log("{}; waiting {} s, as it asks", error.message, requested.count());
  std::this_thread::sleep_for(std::max<std::chrono::milliseconds>(requested, kFirstPause * (1 << failures_++)));
  return true;
}

Result<Revision> Remote::newest_revision() {
  const Request request{.url = fmt::format("{}/api/models/{}/revision/main", options_.endpoint, repository_),
                        .patience = options_.metadata_patience};
  for (failures_ = 0;;) {
    std::string body;
    const auto reply = follow(request, [&](const Reply&, std::string_view piece) -> Status {
      if (body.append(piece).size() <= kMaxListingBytes) return {};
      return invalid("its listing is larger than {}", base::format_bytes(kMaxListingBytes));
    });
    if (reply.ok()) {
      auto revision = parse_revision(body);
      return revision.ok() ? revision : revision.error().within(options_.origin + " does not answer as a model hub");
    }
    if (!retries(reply.error())) return reply.error();
  }
}

Result<Blob> Remote::describe(const std::string& commit, const std::string& file) {
  const Request request{.url = file_url(commit, file), .head_only = true, .patience = options_.metadata_patience};
  for (failures_ = 0;;) {
    const auto reply = follow(request, [](const Reply&, std::string_view) { return Status(); });
    if (reply.ok()) return parse_blob(*reply);
    if (!retries(reply.error())) return reply.error();
  }
}

Status Remote::read(const std::string& commit, const std::string& file, int64_t offset, int64_t size,
                    const OnBytes& on_bytes) {
  int64_t furthest = offset;
  for (failures_ = 0; offset < size;) {
    Request request{.url = file_url(commit, file), .patience = options_.download_patience};
    if (offset > 0) request.headers.push_back(fmt::format("Range: bytes={}-", offset));
    bool started = false;
    const auto reply = follow(request, [&](const Reply& head, std::string_view piece) -> Status {
      if (!std::exchange(started, true)) {
        MISER_ASSIGN(offset, body_start(head, offset));
      }
      if (std::ssize(piece) > size - offset) return invalid("the server sent more than its {} bytes", size);
      MISER_TRY(on_bytes(offset, piece));
      offset += std::ssize(piece);
      return {};
    });
    if (offset > furthest) failures_ = 0;
    furthest = std::max(furthest, offset);
    const Error error =
        reply.ok() ? failure(ErrorKind::unavailable, "it ends after {} of {} bytes", offset, size) : reply.error();
    if (offset == size && error.kind == ErrorKind::unavailable) break;
    if (!retries(error)) return error;
  }
  return {};
}

}  // namespace miser::hub

#include "serving/policy/shared_responses.h"

#include <fmt/format.h>

#include "core/base/words.h"
#include "serving/policy/stored_response.h"

namespace miser::policy {
namespace {

using std::chrono::milliseconds;

std::string key_part(const std::optional<std::string>& text) {
  if (!text) return "*";
  const Digest digest = Digester().add(*text).finish();
  return fmt::format("{:02x}", fmt::join(digest.begin(), digest.begin() + 8, ""));
}

std::string key_start(const std::string& account, const std::optional<std::string>& model,
                      const std::optional<std::string>& salt) {
  return fmt::format("miser:reply:{}:{}:{}:", account, key_part(model), key_part(salt));
}

std::string shared_key(const SharedResponses::Place& place) {
  return key_start(place.account, place.model, place.salt) + fmt::format("{:02x}", fmt::join(place.key, ""));
}

int64_t unix_ms() {
  return std::chrono::duration_cast<milliseconds>(std::chrono::system_clock::now().time_since_epoch()).count();
}

}  // namespace

Result<std::optional<ResponseStore::Found>> SharedResponses::find(const Place& place, int choices,
                                                                  const api::CacheControl& control) {
  MISER_ASSIGN(const Valkey::Reply reply, valkey_->ask({"GET", shared_key(place)}));
  std::optional<StoredResponse> stored = reply.text ? read_stored(*reply.text) : std::nullopt;
  if (!stored || std::ssize(stored->response.choices) != choices) return std::nullopt;
  const base::Duration age = milliseconds(std::clamp<int64_t>(unix_ms() - stored->unix_ms, 0, int64_t{1} << 40));
  if (age > control.max_age.value_or(age) || age + control.min_fresh > ttl_) return std::nullopt;
  return ResponseStore::Found{std::make_shared<Response>(std::move(stored->response)), age};
}

void SharedResponses::put(const Place& place, const Response& response) {
  valkey_->tell({"SET", shared_key(place), stored_bytes(response, unix_ms()), "PX",
                 std::to_string(std::chrono::ceil<milliseconds>(ttl_).count())});
}

Result<int64_t> SharedResponses::purge(const std::string& account, const std::optional<std::string>& model,
                                       const std::optional<std::string>& salt) {
  int64_t purged = 0;
  for (std::string cursor; cursor != "0";) {
    MISER_ASSIGN(const Valkey::Reply page, valkey_->ask({"SCAN", cursor.empty() ? "0" : cursor, "MATCH",
                                                         key_start(account, model, salt) + "*", "COUNT", "1000"}));
    if (page.items.size() != 2)
      return failure(ErrorKind::unavailable, "the shared store does not answer SCAN as Valkey does");
    cursor = page.items[0].text.value_or("0");
    Valkey::Command removal = {"UNLINK"};
    for (const Valkey::Reply& key : page.items[1].items) removal.push_back(key.text.value_or(""));
    if (removal.size() == 1) continue;
    MISER_ASSIGN(const Valkey::Reply count, valkey_->ask(std::move(removal)));
    purged += base::parse_number<int64_t>(count.text.value_or("")).value_or(0);
  }
  return purged;
}

}  // namespace miser::policy

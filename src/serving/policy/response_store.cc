#include "serving/policy/response_store.h"

namespace miser::policy {

std::optional<ResponseStore::Found> ResponseStore::find(const Digest& key, const api::CacheControl& control,
                                                        base::TimePoint now) {
  const std::lock_guard lock(mutex_);
  const Entry* entry = entries_.find(key);
  if (entry == nullptr) return std::nullopt;
  // Another thread may have stored it since this one read the clock.
  const base::Duration age = std::max(now - entry->stored, base::Duration());
  if (age >= limits_.ttl) {
    entries_.erase(key);
    return std::nullopt;
  }
  if (age > control.max_age.value_or(age) || age + control.min_fresh > limits_.ttl) return std::nullopt;
  return Found{entry->response, age};
}

void ResponseStore::put(const Digest& key, Owner owner, Response response, base::TimePoint now) {
  if (response.bytes > most_response_bytes()) return;
  for (api::Delta& choice : response.choices) {
    choice.text.shrink_to_fit();
    choice.scores.shrink_to_fit();
  }
  size_t bytes = sizeof(Response) + response.bytes + owner.model.size() + owner.salt.size();
  if (const auto& report = response.finished.context) {
    bytes += report->documents_kept.size() * sizeof(int);
    for (const std::string& warning : report->warnings) bytes += sizeof(std::string) + warning.size();
  }
  auto kept = std::make_shared<const Response>(std::move(response));
  const std::lock_guard lock(mutex_);
  if (owner.purges != purges_[owner.tenant]) return;
  sweep(now);
  entries_.put(key, {std::move(kept), std::move(owner), now}, bytes);
}

int64_t ResponseStore::purge(int tenant, const std::optional<std::string>& model,
                             const std::optional<std::string>& salt) {
  const std::lock_guard lock(mutex_);
  ++purges_[tenant];
  return entries_.erase_if([&](const Entry& entry) {
    const Owner& owner = entry.owner;
    return owner.tenant == tenant && (!model || owner.model == *model) && (!salt || owner.salt == *salt);
  });
}

int64_t ResponseStore::purges(int tenant) const {
  const std::lock_guard lock(mutex_);
  return purges_[tenant];
}

ResponseStore::Size ResponseStore::size(base::TimePoint now) {
  const std::lock_guard lock(mutex_);
  sweep(now);
  return {entries_.size(), entries_.bytes(), entries_.evictions()};
}

// A little at a time, since the engine's thread or the I/O thread pays for it.
void ResponseStore::sweep(base::TimePoint now) {
  constexpr size_t kAtOnce = 256;
  entries_.erase_oldest(kAtOnce, [&](const Entry& entry) { return now - entry.stored >= limits_.ttl; });
}

}  // namespace miser::policy

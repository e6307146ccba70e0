#include "serving/policy/rate_limits.h"

#include <algorithm>
#include <cmath>

#include "core/base/words.h"

namespace miser::policy {
namespace {

constexpr int kIdleBucketsPerSync = 100;

// For each key, with its use and its drain a second as arguments: the new level. By the store's clock, the only one
// that all replicas share.
constexpr std::string_view kBucketScript = R"(
local clock = redis.call('TIME')
local now = clock[1] + clock[2] / 1e6
local levels = {}
for i, key in ipairs(KEYS) do
  local used, drain = tonumber(ARGV[2 * i - 1]), tonumber(ARGV[2 * i])
  local old = redis.call('HMGET', key, 'level', 'at')
  local level = math.max(0, (old[1] or 0) - drain * math.max(0, now - (old[2] or now)))
  level = math.max(0, level + used)
  if used ~= 0 then
    redis.call('HSET', key, 'level', tostring(level), 'at', string.format('%.6f', now))
    redis.call('EXPIRE', key, math.ceil(level / drain) + 1)
  end
  levels[i] = tostring(level)
end
return levels)";

}  // namespace

RateLimits::RateLimits(std::shared_ptr<Valkey> valkey) : valkey_(std::move(valkey)) {
  if (!valkey_) return;
  syncing_ = std::jthread([this](const std::stop_token& stop) {
    for (; !stop.stop_requested(); std::this_thread::sleep_for(kSyncEvery)) sync();
  });
}

void RateLimits::Bucket::add(double amount) {
  level = std::max(0.0, level + amount);
  unshared += amount;
}

RateLimits::Bucket* RateLimits::bucket_of(const api::Account& account, bool of_tokens, base::TimePoint now) {
  const std::optional<api::Rate>& rate = of_tokens ? account.tokens : account.requests;
  if (!rate) return nullptr;
  Bucket& bucket = buckets_[fmt::format("miser:{}:{}", of_tokens ? "tokens" : "requests", account.id)];
  bucket.rate = *rate;
  now = std::max(now, bucket.drained);
  bucket.level =
      std::max(0.0, bucket.level - rate->per_second() * base::to_seconds(now - std::exchange(bucket.drained, now)));
  return &bucket;
}

void RateLimits::watch(const api::Account& account, base::TimePoint now) {
  const std::lock_guard lock(mutex_);
  for (const bool of_tokens : {false, true}) bucket_of(account, of_tokens, now);
}

// A request that is larger than its whole bucket gets in when that is empty, and the key then waits the longer.
Status RateLimits::admit(const api::Account& account, int64_t tokens, base::TimePoint now) {
  if (!account.requests && !account.tokens) return {};
  const std::lock_guard lock(mutex_);
  const std::array<std::pair<Bucket*, double>, 2> charges = {
      {{bucket_of(account, false, now), 1}, {bucket_of(account, true, now), static_cast<double>(tokens)}}};
  for (const auto& [bucket, amount] : charges) {
    if (bucket == nullptr) continue;
    const api::Rate& rate = bucket->rate;
    const double excess = bucket->level + std::min(std::max(amount, 1.0), rate.amount) - rate.amount;
    if (excess <= 1e-9) continue;
    return Error{ErrorKind::overloaded,
                 fmt::format("this key may use {:.0f} {} in {:g} s", rate.amount,
                             bucket == charges[0].first ? "requests" : "tokens", rate.period.count()),
                 "", "rate_limit_exceeded", static_cast<int>(std::min(std::ceil(excess / rate.per_second()), 1e9))};
  }
  for (const auto& [bucket, amount] : charges) {
    if (bucket != nullptr) bucket->add(amount);
  }
  return {};
}

void RateLimits::settle(const api::Account& account, int64_t tokens, base::TimePoint now) {
  if (!account.tokens) return;
  const std::lock_guard lock(mutex_);
  bucket_of(account, true, now)->add(static_cast<double>(tokens));
}

void RateLimits::sync() {
  std::vector<std::pair<const std::string, Bucket>*> chosen;
  Valkey::Command arguments;
  std::unique_lock lock(mutex_);
  const std::string first_idle = std::exchange(next_idle_, "");
  int idle = 0;
  for (auto& entry : buckets_) {
    Bucket& bucket = entry.second;
    if (bucket.unshared == 0 && (entry.first < first_idle || idle++ >= kIdleBucketsPerSync)) {
      if (idle == kIdleBucketsPerSync + 1 && next_idle_.empty()) next_idle_ = entry.first;
      continue;
    }
    chosen.push_back(&entry);
    arguments.insert(arguments.end(), {fmt::format("{}", std::exchange(bucket.unshared, 0)),
                                       fmt::format("{}", bucket.rate.per_second())});
  }
  lock.unlock();
  if (chosen.empty() || !valkey_->worth_asking()) return;
  Valkey::Command command = {"EVAL", std::string(kBucketScript), std::to_string(chosen.size())};
  for (const auto* entry : chosen) command.push_back(entry->first);
  command.insert(command.end(), arguments.begin(), arguments.end());
  const Result<Valkey::Reply> reply = valkey_->ask(std::move(command));
  if (!reply.ok() || reply->items.size() != chosen.size()) return;
  const base::TimePoint now = base::Clock::now();
  lock.lock();
  for (size_t i = 0; i < chosen.size(); ++i) {
    Bucket& bucket = chosen[i]->second;
    const std::optional<double> level = base::parse_number<double>(reply->items[i].text.value_or(""));
    if (!level) continue;
    bucket.level = std::max(0.0, *level + bucket.unshared);
    bucket.drained = std::max(now, bucket.drained);
  }
}

}  // namespace miser::policy

#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <thread>

#include "core/api/account.h"
#include "serving/policy/valkey.h"

namespace miser::policy {

// Each key's requests and tokens, as buckets that use fills and time drains. With a Valkey, replicas pool their use in
// the background, so no request waits for it. For any thread; time is an argument.
class RateLimits {
 public:
  static constexpr auto kSyncEvery = std::chrono::milliseconds(50);

  explicit RateLimits(std::shared_ptr<Valkey> valkey = nullptr);

  // Follows the other replicas' use of these, even before it has seen a request of theirs.
  void watch(const api::Account& account, base::TimePoint now);

  // Counts a request and the tokens that it is expected to take, or refuses it.
  Status admit(const api::Account& account, int64_t tokens, base::TimePoint now);
  // Counts more tokens, or gives some back.
  void settle(const api::Account& account, int64_t tokens, base::TimePoint now);

 private:
  struct Bucket {
    api::Rate rate;
    double level = 0;
    double unshared = 0;
    base::TimePoint drained;

    void add(double amount);
  };

  Bucket* bucket_of(const api::Account& account, bool of_tokens, base::TimePoint now);
  void sync();

  std::shared_ptr<Valkey> valkey_;
  std::mutex mutex_;
  std::map<std::string, Bucket> buckets_;  // by their keys in Valkey
  std::string next_idle_;
  std::jthread syncing_;
};

}  // namespace miser::policy

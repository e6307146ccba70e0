#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/api/service.h"
#include "core/base/json.h"

namespace miser::server {

// The served models. Reading takes no lock: they are set once, and until then every look-up is `unavailable`.
class Catalog {
 public:
  using Models = std::vector<std::shared_ptr<api::Service>>;

  struct Health {
    bool ok = false;
    Json report;
  };

  void fill(Models models);  // at least one, with distinct names

  // No name means the first.
  Result<api::Service*> find(const std::optional<std::string>& name) const;
  // No name means the first that fits. One that does not fit is an error.
  Result<api::Service*> find(const std::optional<std::string>& name,
                             const std::function<bool(const api::ModelCard&)>& fits) const;
  Result<Json> describe(const std::string& name) const;
  Result<Json> list() const;
  std::vector<std::pair<std::string, api::Load>> loads() const;  // by name; none while loading
  Health health(bool draining) const;

 private:
  Result<std::span<const std::shared_ptr<api::Service>>> models() const;

  Models models_;
  int64_t filled_at_ = 0;  // Unix time
  std::atomic<bool> filled_ = false;
};

}  // namespace miser::server

#include "serving/server/catalog.h"

#include <ctime>

#include "core/base/words.h"
#include "serving/wire/openai_reply.h"

namespace miser::server {

void Catalog::fill(Models models) {
  MISER_CHECK(!filled_ && !models.empty());
  models_ = std::move(models);
  filled_at_ = std::time(nullptr);
  filled_ = true;
}

Result<std::span<const std::shared_ptr<api::Service>>> Catalog::models() const {
  if (!filled_) return Error{ErrorKind::unavailable, "the model is still loading", "", "model_loading"};
  return std::span(models_);
}

Result<api::Service*> Catalog::find(const std::optional<std::string>& name) const {
  MISER_ASSIGN(const auto all, models());
  std::vector<std::string> served;
  for (const auto& model : all) {
    if (!name || *name == model->card().name) return model.get();
    served.push_back(model->card().name);
  }
  return Error{ErrorKind::not_found,
               fmt::format("the model {} is not served here; the models are: {}", base::excerpt(name.value_or("")),
                           base::join(served, ", ")),
               "model", "model_not_found"};
}

Result<api::Service*> Catalog::find(const std::optional<std::string>& name,
                                    const std::function<bool(const api::ModelCard&)>& fits) const {
  MISER_ASSIGN(api::Service* const named, find(name));
  if (fits(named->card())) return named;
  for (const auto& model : models_) {
    if (!name && fits(model->card())) return model.get();
  }
  return api::wrong_model(named->card());
}

Result<Json> Catalog::describe(const std::string& name) const {
  MISER_ASSIGN(const api::Service* model, find(name));
  return wire::model_json(model->card(), filled_at_);
}

Result<Json> Catalog::list() const {
  MISER_ASSIGN(const auto all, models());
  Json data = Json::array();
  for (const auto& model : all) data.push_back(wire::model_json(model->card(), filled_at_));
  return Json{{"object", "list"}, {"data", std::move(data)}};
}

std::vector<std::pair<std::string, api::Load>> Catalog::loads() const {
  std::vector<std::pair<std::string, api::Load>> all;
  for (size_t i = 0; filled_ && i < models_.size(); ++i) all.emplace_back(models_[i]->card().name, models_[i]->load());
  return all;
}

Catalog::Health Catalog::health(bool draining) const {
  if (!filled_) return {false, {{"status", "loading"}, {"models", Json::array()}}};
  bool stalled = false;
  Json reports = Json::array();
  for (const auto& [name, load] : loads()) {
    stalled = stalled || load.stalled;
    reports.push_back({{"id", name},
                       {"running", load.running},
                       {"waiting", load.waiting},
                       {"kv_pages_used", load.kv_pages_used},
                       {"kv_pages", load.kv_pages},
                       {"stalled", load.stalled},
                       {"loaded", !load.unloaded}});
  }
  const char* const status = draining ? "draining" : stalled ? "stalled" : "ok";
  return {!stalled && !draining, {{"status", status}, {"models", std::move(reports)}}};
}

}  // namespace miser::server

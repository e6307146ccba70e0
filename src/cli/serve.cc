#include "cli/command.h"
#include "cli/common_settings.h"
#include "cli/find_model.h"
#include "cli/model_settings.h"
#include "cli/onnx_model.h"
#include "cli/served_models.h"
#include "cli/server_process.h"
#include "cli/server_settings.h"
#include "cli/service_settings.h"
#include "cli/warm_prompts.h"
#include "core/base/log.h"
#include "serving/upstream/spec.h"

namespace miser::cli {
namespace {

constexpr int kMaxModels = 64;

Result<server::Catalog::Models> load_with_policies(std::vector<std::string> operands, const base::Settings& settings,
                                                   const runner::Options& service, Policies policies) {
  if (operands.empty()) operands.emplace_back(kDefaultModel);
  MISER_ASSIGN(server::Catalog::Models models, load_served(operands, settings, service, policies, true));
  for (server::Catalog::Model& model : models) {
    if (!model->card().generates()) continue;
    MISER_ASSIGN(model, with_policies(model, policies));
  }
  return models;
}

Status serve(const std::vector<std::string>& models, const base::Settings& settings) {
  if (std::ranges::any_of(models, upstream::is_upstream)) {
    return failure(ErrorKind::usage, "serve takes models, not a URL; `miser edge` stands in front of other servers");
  }
  const Signals signals(false);
  MISER_ASSIGN(const std::vector<std::string> keys, api_keys(settings));
  MISER_ASSIGN(const runner::Options service, service_options(settings, static_cast<int>(keys.size())));
  MISER_ASSIGN(Policies policies, read_policies(settings));
  MISER_TRY(connect_shared_store(settings, policies));
  MISER_ASSIGN(const auto server, listen_as_set(settings, keys, policies));
  MISER_ASSIGN(server::Catalog::Models loaded,
               load_or_exit(*server, [&] { return load_with_policies(models, settings, service, policies); }));
  server->ready(std::move(loaded));
  base::log("ready at {}", server->http().url());
  int number = 0;
  while (number == 0) number = signals.wait(std::chrono::hours(1));
  shut_down(*server, number, settings);
  return {};
}

}  // namespace

Command serve_command() {
  std::vector<const base::Setting*> settings;
  for (const auto& group : {address_settings(),
                            engine_settings(),
                            service_settings(),
                            policy_settings(),
                            served_model_settings(),
                            {&kWarm},
                            onnx_settings(),
                            server_settings(),
                            {&kConfig}}) {
    settings.insert(settings.end(), group.begin(), group.end());
  }
  return {.name = "serve",
          .summary = "Serve models over the OpenAI API, and ONNX models over the Open Inference Protocol.",
          .operand = "MODEL",
          .max_operands = kMaxModels,
          .settings = std::move(settings),
          .run = serve};
}

}  // namespace miser::cli

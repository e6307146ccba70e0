#include "app/models/served_models.h"

#include <algorithm>
#include <cstdlib>
#include <filesystem>

#include "app/common_settings.h"
#include "app/models/local_model.h"
#include "app/models/model_settings.h"
#include "app/models/onnx_model.h"
#include "app/models/service_settings.h"
#include "app/models/warm_prompts.h"
#include "core/api/sample_tensors.h"
#include "core/base/file.h"
#include "core/base/hash.h"
#include "core/base/setting_table.h"
#include "engine/weights/identity.h"
#include "serving/policy/context/relevance.h"
#include "serving/policy/loading/on_demand.h"

namespace miser::app {
namespace {

constexpr Setting kOnDemand{
    .name = "on-demand",
    .type = takes::list("NAME"),
    .help = "A served model that is in memory only while it is used. Every other model stays warm."};
constexpr Setting kUnloadAfter{.name = "unload-after",
                               .type = takes::duration(100, kDayMs),
                               .preset = "5m",
                               .help = "How long a model of --on-demand may be idle before it is unloaded."};
constexpr Setting kReranker{
    .name = "reranker",
    .type = takes::text("NAME"),
    .help = "A served reranker, to choose the documents that keep_documents keeps. Without it, BM25 chooses."};

constexpr Setting kCacheDir{.name = "cache-dir",
                            .type = takes::text("FOLDER"),
                            .help =
                                "Also keep the prefix cache in this folder, so that it outlasts eviction, unloading "
                                "and restarts. The files are as private as the prompts."};
constexpr Setting kCacheDirSize{.name = "cache-dir-size",
                                .type = takes::bytes(1),
                                .preset = "10GiB",
                                .help = "The most that --cache-dir holds, for all models together."};

const SettingTable<runner::Options> kEncoderTable = {
    {MISER_FIELD(truncate_inputs),
     {.name = "truncate-inputs",
      .type = takes::toggle(),
      .preset = "false",
      .help = "Cut an encoder's input that is too long, as sentence-transformers does, unless its request says "
              "otherwise."}},
};

struct Served {
  std::string operand;
  std::string name;
  std::string path;
  bool generates = false;
  bool has_kv_cache = false;
};

Result<std::vector<Served>> find_all(const std::vector<std::string>& models) {
  std::vector<Served> all;
  for (const std::string& model : models) {
    MISER_ASSIGN(const hub::LocalModel found, find_model(model, hub::Need::everything));
    if (std::ranges::count(all, found.name, &Served::name) > 0) {
      return failure(ErrorKind::usage, "two models are named \"{}\"; rename one with alias=MODEL", found.name);
    }
    all.push_back({model, found.name, found.path});
    if (is_onnx(found.path)) continue;
    MISER_ASSIGN(const weights::Checkpoint checkpoint, weights::Checkpoint::open(found.path));
    all.back().generates = !model::pools(checkpoint);
    all.back().has_kv_cache = model::has_kv_cache(checkpoint);
  }
  return all;
}

Status check_named(const std::vector<Served>& all, const Settings& settings) {
  for (const Setting* setting : {&kOnDemand, &kReranker}) {
    for (const std::string& name : settings.list(*setting)) {
      if (std::ranges::count(all, name, &Served::name) > 0) continue;
      return failure(ErrorKind::usage, "--{}: the model {} is not served here", setting->name, base::excerpt(name));
    }
  }
  for (const Setting* setting : onnx_settings()) {
    if (!settings.typed(*setting) || std::ranges::any_of(all, is_onnx, &Served::path)) continue;
    return failure(ErrorKind::usage, "--{} has no use without an ONNX model", setting->name);
  }
  if (settings.typed(kUnloadAfter) && settings.list(kOnDemand).empty())
    return failure(ErrorKind::usage, "--unload-after has no use without --on-demand");
  return {};
}

// Another build's kernels may round otherwise, or lay their pages out otherwise, whatever its version says.
Status open_cache_dir(const Settings& settings, runner::Options& service) {
  if (!settings.has(kCacheDir)) {
    if (!settings.typed(kCacheDirSize)) return {};
    return failure(ErrorKind::usage, "--cache-dir-size has no use without --cache-dir");
  }
  api::ExecutorLimits limits;
  runner::Options engine;
  apply_engine_settings(settings, engine, limits);
  if (!engine.cache) return failure(ErrorKind::usage, "--cache-dir has no use with --no-prefix-cache");
  // No shell has expanded it in a config, and a folder named ~ is dangerous to remove.
  std::string folder = settings.text(kCacheDir);
  const char* const home = std::getenv("HOME");
  if (home != nullptr && (folder + "/").starts_with("~/")) folder.replace(0, 1, home);
  auto files = schedule::PageFiles::open(folder, settings.integer(kCacheDirSize));
  if (!files.ok()) return files.error().within("--cache-dir");
  service.cache_files = *std::move(files);
  MISER_ASSIGN(const base::MappedFile program, base::MappedFile::open("/proc/self/exe"));
  service.program = base::stable_hash({reinterpret_cast<const char*>(program.bytes().data()), program.bytes().size()});
  return {};
}

// A model of --on-demand is loaded once even so: a fault in it shows at the start, and its card is known.
Result<std::shared_ptr<api::Service>> warm_or_on_demand(const Served& served, policy::OnDemand::Loader loader,
                                                        const Settings& settings) {
  const auto stamp = [path = served.path, chat_template = settings.text_or_empty(kChatTemplate)] {
    return weights::file_stamp(path) + weights::file_stamp(chat_template);
  };
  std::string first_stamp = stamp();
  MISER_ASSIGN(std::shared_ptr<api::Service> model, loader());
  if (std::ranges::count(settings.list(kOnDemand), served.name) == 0) return model;
  return std::make_shared<policy::OnDemand>(model->card(), std::move(first_stamp), std::move(loader), stamp,
                                            settings.duration(kUnloadAfter).value_or(base::Duration()));
}

Status check_shapes(const server::Catalog::Models& models, const Settings& settings) {
  MISER_ASSIGN(api::Shapes shapes, api::parse_shapes(settings.list(kShape)));
  for (const server::Catalog::Model& model : models) {
    for (const api::Tensor& input : model->card().tensors.value_or(api::Signature()).inputs) shapes.erase(input.name);
  }
  if (shapes.empty()) return {};
  return failure(ErrorKind::usage, "--shape: no model has the input {}", base::excerpt(shapes.begin()->first));
}

Status use_reranker(const std::shared_ptr<api::Service>& model, Policies& policies) {
  const Result<policy::Ranker> ranker = policy::ranker_of(model);
  if (!ranker.ok()) return failure(ErrorKind::usage, "--reranker: {}", ranker.error().message);
  policies.rank_with(*ranker, model);
  return {};
}

}  // namespace

SettingList served_model_settings() {
  return base::concat({{&kCacheDir, &kCacheDirSize, &kOnDemand, &kUnloadAfter, &kReranker}, kEncoderTable.settings()});
}

Result<server::Catalog::Models> load_served(const std::vector<std::string>& models, const Settings& settings,
                                            runner::Options service, Policies& policies, bool are_all) {
  MISER_ASSIGN(const std::vector<WarmPrompt> warm, read_warm_prompts(settings.list(kWarm)));
  MISER_ASSIGN(const std::vector<Served> all, find_all(models));
  std::set<std::string> generating;
  for (const Served& served : all) {
    if (served.generates) {
      generating.insert(served.name);
    } else if (uses_cuda(settings)) {
      return failure(ErrorKind::usage, "--device cuda runs only language models; serve {} from another process",
                     served.name);
    }
  }
  MISER_TRY(check_models_of(warm, generating));
  if (are_all) MISER_TRY(check_models_of(policies, generating));
  MISER_TRY(check_named(all, settings));
  MISER_ASSIGN(service, kEncoderTable.read(settings, service));
  MISER_TRY(open_cache_dir(settings, service));
  if (all.size() > 1) service.device = std::make_shared<schedule::Device>();

  // A model of --on-demand keeps its share while it is unloaded, so that there is room when it comes back.
  const Loading loading = {
      .kv_sharers = std::max(1, static_cast<int>(std::ranges::count_if(all, &Served::has_kv_cache))),
      .may_pool = true,
      .hashed = true};
  server::Catalog::Models loaded;
  for (const Served& served : all) {
    const auto load = [&settings, served, service, warm, loading]() -> Result<std::shared_ptr<api::Service>> {
      if (is_onnx(served.path)) return load_onnx({served.name, served.path}, settings, service);
      // Asking the hub again could bring another revision, whose files nobody watches.
      std::error_code error;
      const bool is_pinned = !served.operand.ends_with(served.path) && std::filesystem::exists(served.path, error);
      const std::string operand = is_pinned ? served.name + "=" + served.path : served.operand;
      MISER_ASSIGN(auto engine, load_engine(operand, settings, service, loading));
      if (!engine->card().generates()) return engine;
      MISER_TRY(pin(warm, *engine));
      report_targets(service.schedule.targets, *engine);
      return engine;
    };
    MISER_ASSIGN(loaded.emplace_back(), warm_or_on_demand(served, load, settings));
    if (settings.has(kReranker) && settings.text(kReranker) == served.name)
      MISER_TRY(use_reranker(loaded.back(), policies));
  }
  MISER_TRY(check_shapes(loaded, settings));
  return loaded;
}

}  // namespace miser::app

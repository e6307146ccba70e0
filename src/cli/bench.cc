#include <algorithm>

#include "cli/bench_case.h"
#include "cli/command.h"
#include "cli/common_settings.h"
#include "cli/local_model.h"
#include "cli/model_settings.h"
#include "core/base/json.h"
#include "core/base/log.h"
#include "core/base/machine.h"
#include "core/run/statistics.h"
#include "engine/compute/cpu/ceilings.h"
#include "engine/compute/cuda/cuda_backend.h"

namespace miser::cli {
namespace {

using Kind = base::Setting::Kind;

constexpr base::Setting kCases{
    .name = "cases",
    .unit = "LIST",
    .preset = "prefill-32,prefill-512,decode,decode-4-streams,decode-16-streams",
    .help = "What to time, separated by commas. Add -at-N to a case to start it N tokens deep.",
};
constexpr base::Setting kRounds{
    .name = "rounds",
    .kind = Kind::integer,
    .unit = "N",
    .preset = "3",
    .min = 1,
    .max = 1000,
    .help = "Runs of each case. The median is reported.",
};
constexpr base::Setting kDecodeTokens{
    .name = "decode-tokens",
    .kind = Kind::integer,
    .unit = "TOKENS",
    .preset = "32",
    .min = 1,
    .max = 1 << 20,
    .help = "Tokens that each stream of a decode case generates.",
};
constexpr base::Setting kProfile{
    .name = "profile",
    .kind = Kind::toggle,
    .preset = "false",
    .help = "Also show the time of each kind of op.",
};

Result<std::vector<BenchCase>> parse_cases(std::string_view list, int decode_tokens) {
  std::vector<BenchCase> cases;
  for (size_t begin = 0, end = 0; end != std::string_view::npos; begin = end + 1) {
    end = list.find(',', begin);
    MISER_ASSIGN(cases.emplace_back(), BenchCase::parse(list.substr(begin, end - begin), decode_tokens));
  }
  return cases;
}

// The most that the device can do, in bytes and in operations a second, and those figures as the report has them.
struct Peaks {
  double memory;
  double ops;
  std::string_view share_key;  // names the arithmetic
  Json described;
};

// The CPU's if there is a probe.
Result<Peaks> measure_peaks(compute::CeilingProbe* probe) {
  if (probe == nullptr) {
    MISER_ASSIGN(const compute::CudaCeilings gpu, compute::measure_cuda_ceilings());
    return Peaks{gpu.memory,
                 gpu.bf16,
                 "bf16_share",
                 {{"bf16_gop_per_s", gpu.bf16 / 1e9}, {"memory_gb_per_s", gpu.memory / 1e9}}};
  }
  const compute::Ceilings cpu = probe->measure();
  return Peaks{
      cpu.memory,
      cpu.int8,
      "int8_share",
      {{"int8_gop_per_s", cpu.int8 / 1e9}, {"f32_gop_per_s", cpu.f32 / 1e9}, {"memory_gb_per_s", cpu.memory / 1e9}}};
}

// The rates of some work, and their shares of the ceilings.
Json rates(const compute::OpCost& cost, const Peaks& peaks) {
  const double bytes = static_cast<double>(cost.bytes) / base::to_seconds(cost.time);
  const double ops = 2 * static_cast<double>(cost.multiply_adds) / base::to_seconds(cost.time);
  const auto counted = [](double value) { return value > 0 ? Json(value) : Json(); };
  return {{"gb_per_s", counted(bytes / 1e9)},
          {"memory_share", counted(bytes / peaks.memory)},
          {"gop_per_s", counted(ops / 1e9)},
          {peaks.share_key, counted(ops / peaks.ops)}};
}

Result<Json> time_case(const BenchCase& bench_case, const BenchCase& before, model::Model& model,
                       compute::CeilingProbe* probe, const base::Settings& settings) {
  base::log("timing {}", bench_case.name);
  MISER_ASSIGN(BenchTrial trial, BenchTrial::prepare(bench_case, before, model));
  MISER_ASSIGN(const Peaks peaks, measure_peaks(probe));
  std::vector<compute::OpCost> costs;
  std::vector<double> speeds;
  base::Duration elapsed{};
  for (int round = 0; round < settings.integer(kRounds); ++round) {
    MISER_TRY(model.backend().profile(&costs));
    base::Duration time = trial.run();
    MISER_TRY(model.backend().profile(nullptr));
    // A GPU's profile costs it its graphs, so it is timed again without.
    if (probe == nullptr) elapsed += time = trial.run();
    speeds.push_back(bench_case.tokens * bench_case.streams / base::to_seconds(time));
  }

  compute::OpCost total;
  for (const compute::OpCost& cost : costs) total += cost;
  Json result = {{"name", bench_case.name}, {"tokens_per_s", *run::median(speeds)}, {"rounds", speeds}};
  result.update(rates({"", probe == nullptr ? elapsed : total.time, total.bytes, total.multiply_adds}, peaks));
  result["ceilings"] = peaks.described;
  if (!settings.toggle(kProfile)) return result;
  std::ranges::sort(costs, std::greater(), &compute::OpCost::time);
  for (const compute::OpCost& cost : costs) {
    Json& op = result["ops"].emplace_back(Json{{"name", cost.op},
                                               {"ms", base::to_ms(cost.time) / static_cast<double>(speeds.size())},
                                               {"time_share", base::to_ms(cost.time) / base::to_ms(total.time)}});
    op.update(rates(cost, peaks));
  }
  return result;
}

void print_table(const Json& report, bool of_gpu) {
  const auto rate_columns = [&](const Json& row) {
    if (row["gb_per_s"].is_null()) return std::string();
    return fmt::format("{:8.1f}{:6.0f}%{:9.0f}{:6.0f}%", row["gb_per_s"].get<double>(),
                       100 * row["memory_share"].get<double>(), row["gop_per_s"].get<double>(),
                       100 * row[of_gpu ? "bf16_share" : "int8_share"].get<double>());
  };
  fmt::print("{}, {} threads, {}\n\n{:30}{:>10}{:>8}{:>7}{:>9}{:>7}   ceilings: GB/s, {} GOP/s\n",
             report["cpu"].get<std::string>(), report["threads"].get<int>(), report["numerics"].get<std::string>(),
             "case", "tokens/s", "GB/s", "", "GOP/s", "", of_gpu ? "bf16" : "int8 and f32");
  for (const Json& row : report["cases"]) {
    const Json& ceilings = row["ceilings"];
    const auto ceiling = [&](const char* key) { return ceilings[key].get<double>(); };
    fmt::print("{:30}{:10.1f}{}   {:.1f}, {}\n", row["name"].get<std::string>(), row["tokens_per_s"].get<double>(),
               rate_columns(row), ceiling("memory_gb_per_s"),
               of_gpu ? fmt::format("{:.0f}", ceiling("bf16_gop_per_s"))
                      : fmt::format("{:.0f}, {:.0f}", ceiling("int8_gop_per_s"), ceiling("f32_gop_per_s")));
    for (const Json& op : row.value("ops", Json::array())) {
      fmt::print("  {:18}{:9.2f} ms{:7.1f}%{}\n", op["name"].get<std::string>(), op["ms"].get<double>(),
                 100 * op["time_share"].get<double>(), rate_columns(op));
    }
  }
}

Status bench(const std::vector<std::string>& operands, const base::Settings& settings) {
  MISER_ASSIGN(const auto cases, parse_cases(settings.text(kCases), static_cast<int>(settings.integer(kDecodeTokens))));
  MISER_ASSIGN(const auto model, load_model(operands[0], settings));
  const int threads = thread_count(settings);
  MISER_TRY(model->backend().profile(nullptr));
  std::unique_ptr<compute::CeilingProbe> probe;
  if (!uses_cuda(settings)) {
    MISER_ASSIGN(probe, compute::CeilingProbe::create(isa_name(settings), threads));
  }
  MISER_ASSIGN(BenchTrial warm_up, BenchTrial::prepare({.name = "warming up", .tokens = 2}, {}, *model));
  warm_up.run();

  Json report = {{"model", operands[0]},
                 {"numerics", model->description().numerics},
                 {"cpu", base::cpu_name()},
                 {"threads", threads}};
  BenchCase before;
  for (const BenchCase& bench_case : cases) {
    MISER_ASSIGN(report["cases"].emplace_back(), time_case(bench_case, before, *model, probe.get(), settings));
    before = bench_case;
  }
  settings.toggle(kJson) ? fmt::print("{}\n", base::to_text(report)) : print_table(report, uses_cuda(settings));
  return {};
}

}  // namespace

Command bench_command() {
  std::vector<const base::Setting*> settings = model_settings();
  settings.insert(settings.end(), {&kCases, &kRounds, &kDecodeTokens, &kProfile, &kJson, &kConfig});
  return {
      .name = "bench",
      .summary = "Time the engine's prefill, decode and batched decode, beside the machine's ceilings.",
      .operand = "MODEL",
      .min_operands = 1,
      .max_operands = 1,
      .settings = settings,
      .run = bench,
  };
}

}  // namespace miser::cli

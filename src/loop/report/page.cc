#include "loop/report/page.h"

#include <openssl/evp.h>
#include <openssl/sha.h>

#include <array>

#include "core/run/summary_json.h"
#include "loop/report/finding_tables.h"
#include "loop/report/page_data.h"
#include "loop/report/run_tables.h"

namespace miser::report {
namespace {

constexpr std::string_view kPageFrame =
#include "page_html.inc"
    ;
constexpr std::string_view kPageStyle =
#include "page_css.inc"
    ;
// clang-format off
constexpr std::string_view kPageScript =
#include "dom_js.inc"
#include "plot_js.inc"
#include "charts_js.inc"
#include "request_charts_js.inc"
#include "page_js.inc"
    ;
// clang-format on

// How a Content-Security-Policy names the one inline style or script that it allows.
std::string policy_hash(std::string_view text) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest;
  SHA256(reinterpret_cast<const unsigned char*>(text.data()), text.size(), digest.data());
  std::array<unsigned char, size_t{2} * SHA256_DIGEST_LENGTH> base64;
  const int length = EVP_EncodeBlock(base64.data(), digest.data(), SHA256_DIGEST_LENGTH);
  return "sha256-" + std::string(base64.begin(), base64.begin() + length);
}

// Without a "<", no text can end the element that holds it.
std::string embedded(const Json& data) {
  std::string text;
  for (const char c : base::to_text(data)) text += c == '<' ? std::string_view("\\u003c") : std::string_view(&c, 1);
  return text;
}

}  // namespace

Report assess(std::span<const NamedRun> runs, const std::optional<run::Slo>& slo, std::optional<size_t> after) {
  MISER_CHECK(!runs.empty());
  Report report;
  for (const NamedRun& named : runs) {
    const std::optional<run::Slo> target = named.target(slo);
    report.runs.push_back({&named, run::summarize(named.run, named.run.main_phase, target),
                           isolate::diagnose(named.run, target.value_or(run::Slo::chat()))});
  }
  report.after = after.value_or(runs.size() - 1);
  if (report.after > 0) report.comparison = reassess::compare(runs.front().run, runs[report.after].run, slo);
  report.verdict = runs.size() == 2 && report.comparison ? comparison_verdict(*report.comparison)
                                                         : run_verdict(runs.back().run, report.runs.back().summary);
  return report;
}

Json to_json(const Report& report) {
  Json runs = Json::array();
  for (const auto& [named, summary, diagnosis] : report.runs) {
    runs.push_back(
        {{"name", named->name}, {"summary", run::to_json(summary)}, {"diagnosis", isolate::to_json(diagnosis)}});
  }
  return {{"headline", report.verdict.text},
          {"runs", std::move(runs)},
          {"comparison", report.comparison ? reassess::to_json(*report.comparison) : Json()}};
}

std::string page_html(const Report& report) {
  return fmt::format(fmt::runtime(kPageFrame), fmt::arg("style", kPageStyle), fmt::arg("script", kPageScript),
                     fmt::arg("style_hash", policy_hash(kPageStyle)), fmt::arg("script_hash", policy_hash(kPageScript)),
                     fmt::arg("data", embedded(page_data(report))));
}

}  // namespace miser::report

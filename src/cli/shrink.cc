#include "loop/shrink/shrink.h"

#include "cli/command.h"
#include "cli/common_settings.h"
#include "cli/find_model.h"
#include "cli/model_settings.h"
#include "cli/shrink_report.h"
#include "cli/text_samples.h"
#include "core/base/machine.h"
#include "loop/shrink/own_text.h"

namespace miser::cli {
namespace {

using base::Setting;

constexpr int64_t kFewestCalibrationTokens = 1024;
constexpr int64_t kHeldOutShare = 8;  // one token is held out for so many that calibrate

constexpr Setting kShrunkType{
    .name = "quant",
    .kind = Setting::Kind::choice,
    .unit = "TYPE",
    .choices = "q8_0|q6_k|q5_k|q4_k|iq4_xs|iq4_nl|q4_0",
    .help = "The type of the layers' matrices; the output head keeps six bits or more. Give this, --max-kl or --size.",
};
constexpr Setting kMaxKl{
    .name = "max-kl",
    .kind = Setting::Kind::number,
    .unit = "NATS",
    .min = 1e-6,
    .max = 100,
    .help = "Choose each matrix's type for a small file whose mean KL divergence on held-out text is at most this.",
};
constexpr Setting kShrunkSize{
    .name = "size",
    .kind = Setting::Kind::bytes,
    .unit = "BYTES",
    .min = 1,
    .help = "Choose each matrix's type for the least divergence in a file of at most this size.",
};
constexpr Setting kShrunkFile{
    .name = "output", .unit = "FILE", .help = "The GGUF file to write. It is required.", .letter = 'o'};
constexpr Setting kCalibrationFile{
    .name = "calibration",
    .unit = "FILE",
    .help =
        "Text like what the model will see, or a workload (.jsonl, .json, .csv) whose prompts it answers. Without "
        "it, the model writes its own text in twelve languages.",
};
constexpr Setting kCalibrationTokens{
    .name = "calibration-tokens",
    .kind = Setting::Kind::integer,
    .unit = "TOKENS",
    .preset = "16384",
    .min = kFewestCalibrationTokens,
    .max = 1 << 22,
    .help = "About how many tokens to calibrate on. Time and memory grow with it, and divergence falls.",
};
constexpr Setting kHeldOutFile{
    .name = "text",
    .unit = "FILE",
    .help =
        "The text to check quality on, as far as an eighth of --calibration-tokens goes. Without it, a part of the "
        "calibration text is held out.",
};

Result<shrink::Goal> read_goal(const base::Settings& settings) {
  if (settings.has(kShrunkType) + settings.has(kMaxKl) + settings.has(kShrunkSize) != 1) {
    return failure(ErrorKind::usage, "give exactly one of --quant, --max-kl and --size");
  }
  if (!settings.has(kShrunkFile) || settings.text(kShrunkFile).empty())
    return failure(ErrorKind::usage, "give the file to write, as -o FILE.gguf");
  if (settings.has(kMaxKl)) return shrink::Goal{.kl = settings.number(kMaxKl)};
  if (settings.has(kShrunkSize)) return shrink::Goal{.bytes = settings.integer(kShrunkSize)};
  return shrink::Goal{.type = weights::type_named(settings.text(kShrunkType))};
}

Result<shrink::Samples> gather_text(const shrink::Original& original, int64_t tokens, const base::Settings& settings,
                                    const shrink::Workshop& workshop) {
  if (!settings.has(kCalibrationFile)) return shrink::write_own_text(original, tokens, workshop);
  const std::string& path = settings.text(kCalibrationFile);
  if (!is_workload_file(path))
    return read_text_samples(path, original.tokenizer, shrink::sample_tokens(original.config));
  MISER_ASSIGN(shrink::Samples prompts, read_prompt_samples(path, original));
  return shrink::answer_prompts(original, std::move(prompts), tokens, workshop);
}

struct Corpus {
  shrink::Samples calibration;
  shrink::Samples held_out;
};

Result<Corpus> gather_corpus(const shrink::Original& original, const base::Settings& settings,
                             const shrink::Workshop& workshop) {
  const int64_t tokens = settings.integer(kCalibrationTokens);
  const int64_t held_out = tokens / kHeldOutShare;
  Corpus corpus;
  if (settings.has(kHeldOutFile)) {
    MISER_ASSIGN(auto text, read_text_samples(settings.text(kHeldOutFile), original.tokenizer,
                                              shrink::sample_tokens(original.config)));
    shrink::shuffle(text);
    corpus.held_out = shrink::take_tokens(text, held_out);
  }
  MISER_ASSIGN(auto text,
               gather_text(original, tokens + (corpus.held_out.empty() ? held_out + shrink::kMaxSampleTokens : 0),
                           settings, workshop));
  shrink::shuffle(text);
  std::erase_if(
      text, [&](const auto& sample) { return sample.size() < 2 || std::ranges::count(corpus.held_out, sample) > 0; });
  if (corpus.held_out.empty()) {
    corpus.held_out = shrink::take_tokens(text, std::min(held_out, shrink::count_tokens(text) / (kHeldOutShare + 1)));
  }
  corpus.calibration = shrink::take_tokens(text, tokens);
  if (const int64_t found = shrink::count_tokens(corpus.calibration); found < kFewestCalibrationTokens) {
    return invalid("the calibration text has only {} tokens that are neither repeated nor held out; it needs {}", found,
                   kFewestCalibrationTokens);
  }
  return corpus;
}

Status shrink_model(const std::vector<std::string>& operands, const base::Settings& settings) {
  MISER_ASSIGN(const shrink::Goal goal, read_goal(settings));
  const std::string& path = settings.text(kShrunkFile);
  MISER_TRY(make_backend(settings));
  MISER_ASSIGN(const hub::LocalModel local, find_model(operands[0], hub::Need::everything));
  MISER_ASSIGN(const auto original, shrink::Original::open(local.path, local.name));
  MISER_TRY(shrink::check_feasible(original, goal, path, settings.integer(kCalibrationTokens)));

  StageProgress progress;
  MISER_ASSIGN(const shrink::Workshop workshop, make_workshop(settings, progress));
  MISER_ASSIGN(const Corpus corpus, gather_corpus(original, settings, workshop));
  MISER_ASSIGN(shrink::Check check, shrink::Check::prepare(original, corpus.held_out, workshop));
  MISER_ASSIGN(const shrink::Shrunk shrunk, shrink::shrink(original, goal, corpus.calibration, check, path, workshop));
  MISER_ASSIGN(const Json comparison, compare_shrunk(original, shrunk, check, workshop));
  MISER_TRY(shrunk.file->commit());

  const std::string source = settings.has(kCalibrationFile) ? settings.text(kCalibrationFile) : "the model's own text";
  Json report = {{"model", operands[0]},
                 {"output", path},
                 {"calibration", {{"source", source}, {"tokens", shrink::count_tokens(corpus.calibration)}}},
                 {"cpu", base::cpu_name()},
                 {"threads", thread_count(settings)}};
  report.update(comparison);
  fmt::print("{}", settings.toggle(kJson) ? base::to_text(report) + "\n" : shrink_text(report));
  return {};
}

}  // namespace

Command shrink_command() {
  std::vector<const Setting*> settings = {
      &kShrunkType, &kMaxKl, &kShrunkSize, &kShrunkFile, &kCalibrationFile, &kCalibrationTokens, &kHeldOutFile};
  std::ranges::copy(backend_settings(), std::back_inserter(settings));
  settings.push_back(&kJson);
  return {
      .name = "shrink",
      .summary = "Write a smaller GGUF file of a model, and show what that costs and gains.",
      .operand = "MODEL",
      .min_operands = 1,
      .max_operands = 1,
      .settings = settings,
      .run = shrink_model,
  };
}

}  // namespace miser::cli

#include "serving/server/metrics.h"

#include <fmt/format.h>

#include <algorithm>
#include <ctime>
#include <functional>

#include "core/base/machine.h"
#include "serving/wire/policy_fields.h"

namespace miser::server {
namespace {

std::string label(std::string_view name, std::string_view value) {
  std::string text = fmt::format("{}=\"", name);
  for (const char c : value) {
    if (c == '\\' || c == '"' || c == '\n') text += '\\';
    text += c == '\n' ? 'n' : c;
  }
  return text + '"';
}

}  // namespace

void Metrics::Histogram::add(base::Duration time) {
  const double seconds = base::to_seconds(time);
  ++counts[std::ranges::lower_bound(kBounds, seconds) - kBounds.begin()];
  sum += seconds;
}

void Metrics::Model::add(const api::ContextReport& report) {
  removed["documents"] += report.documents_dropped;
  removed["messages"] += report.messages_dropped;
  removed["repeats"] += report.repeats_dropped;
  removed["tokens"] += report.tokens_removed;
  capped += report.output_cut ? 1 : 0;
  warnings += std::ssize(report.warnings);
}

void Metrics::add_gap(const std::string& model, base::Duration gap) {
  const std::lock_guard lock(mutex_);
  models_[model].gap.add(gap);
}

void Metrics::add(const RequestInfo& request, const RequestResult& ending) {
  const std::lock_guard lock(mutex_);
  Model& model = models_[request.model];
  ++model.outcomes[std::string(ending.name())];
  if (ending.error && ending.error->kind == ErrorKind::overloaded) {
    const auto known = model.refusals.find(ending.error->code);
    ++(known == model.refusals.end() ? model.refusals["upstream"] : known->second);
  }
  if (!ending.finished) return;
  const auto& [usage, at, cache, context, warnings, remote, served_by, doubtful] = *ending.finished;
  if (served_by) ++model.pools[served_by->pool];
  const bool reused = api::was_reused(cache);
  if (!request.only_prefills) {
    model.tokenize.add(at.tokenized - at.received);
    model.queue.add(ending.finished->queue().value_or(at.scheduled - at.tokenized));
    if (const auto prefill = ending.finished->prefill()) model.prefill.add(*prefill);
    model.decode.add(at.last_token - at.first_token);
    model.post.add(ending.at - at.last_token);
    model.first_token.add(at.first_token - at.received);
    model.total.add(ending.at - at.received);
    if (ending.output_tokens > 1 && !reused)
      model.per_token.add((at.last_token - at.first_token) / (ending.output_tokens - 1));
  }
  model.prompt_tokens += usage.prompt_tokens;
  model.cached_tokens += usage.cached_tokens;
  model.output_tokens += usage.completion_tokens;
  model.drafts += usage.drafts.tried;
  model.accepted_drafts += usage.drafts.accepted;
  if (cache != api::CacheUse::off) ++model.cache_uses[std::string(wire::cache_use_name(cache))];
  if (reused) model.reused_tokens += usage.completion_tokens;
  if (context) model.add(*context);
}

// Writes a family at a time. A name that ends in _total is a counter.
class Metrics::Writer {
 public:
  Writer(std::map<std::string, Model> models, Loads loads) : models_(std::move(models)), loads_(loads) {
    for (const auto& [name, load] : loads) models_[name];
  }

  void histogram(std::string_view name, std::string_view help, Histogram Model::* member) {
    heading(name, help, "histogram");
    for (const auto& [model, load] : loads_) {
      const Histogram& histogram = models_[model].*member;
      const std::string labels = label("model", model);
      int64_t count = 0;
      for (size_t i = 0; i <= kBounds.size(); ++i) {
        count += histogram.counts[i];
        line("{}_bucket{{{},le=\"{}\"}} {}", name, labels, i < kBounds.size() ? fmt::to_string(kBounds[i]) : "+Inf",
             count);
      }
      line("{0}_sum{{{1}}} {2}\n{0}_count{{{1}}} {3}", name, labels, histogram.sum, count);
    }
  }

  void counter(std::string_view name, std::string_view help, int64_t Model::* member) {
    heading(name, help);
    for (const auto& [model, load] : loads_) line("{}{{{}}} {}", name, label("model", model), models_[model].*member);
  }

  void counters(std::string_view name, std::string_view help, std::string_view by,
                std::map<std::string, int64_t> Model::* member) {
    heading(name, help);
    for (const auto& [model, totals] : models_) {
      for (const auto& [value, count] : totals.*member)
        line("{}{{{},{}}} {}", name, label("model", model), label(by, value), count);
    }
  }

  template <class Read>
  void load(std::string_view name, std::string_view help, Read read) {
    heading(name, help);
    const std::string_view key = name.starts_with("vllm:") ? "model_name" : "model";
    for (const auto& [model, load] : loads_) line("{}{{{}}} {}", name, label(key, model), std::invoke(read, load));
  }

  template <class Read>
  void workers(std::string_view name, std::string_view help, Read read) {
    heading(name, help);
    for (const auto& [model, load] : loads_) {
      // Entries that differ only in their keys are one series.
      std::map<std::string, double> values;
      for (const api::WorkerLoad& worker : load.workers) {
        values[label("worker", worker.name) + "," + label("region", worker.region)] +=
            static_cast<double>(std::invoke(read, worker));
      }
      for (const auto& [labels, value] : values) line("{}{{{},{}}} {}", name, label("model", model), labels, value);
    }
  }

  void process(std::string_view name, std::string_view help, auto value) {
    heading(name, help);
    line("{} {}", name, value);
  }

  std::string text() && { return std::move(text_); }

 private:
  void heading(std::string_view name, std::string_view help, std::string_view type = "gauge") {
    line("# HELP {0} {1}\n# TYPE {0} {2}", name, help, name.ends_with("_total") ? "counter" : type);
  }

  template <class... Args>
  void line(fmt::format_string<Args...> format, Args&&... args) {
    text_.append(fmt::format(format, std::forward<Args>(args)...)).push_back('\n');
  }

  std::map<std::string, Model> models_;
  Loads loads_;
  std::string text_;
};

void Metrics::write_policies(Writer& out, const policy::ResponseStore::Size& stored) {
  out.counters("miser_context_removed_total", "What the context policies removed from finished requests.", "what",
               &Model::removed);
  out.counter("miser_context_capped_total", "Replies that ended at the cap on output tokens.", &Model::capped);
  out.counter("miser_context_warnings_total", "Warnings of the context policies.", &Model::warnings);
  out.load("miser_summaries_total", "Summaries of dropped turns that were written.", &api::Load::summaries);
  out.load("miser_summaries_failed_total", "Those that were refused or failed.", &api::Load::summaries_failed);
  out.counters("miser_response_cache_requests_total", "Finished requests, by the response cache's part.", "result",
               &Model::cache_uses);
  out.counter("miser_response_cache_tokens_total", "Reply tokens that were not computed again.", &Model::reused_tokens);
  out.process("miser_response_cache_entries", "Stored replies.", stored.entries);
  out.process("miser_response_cache_bytes", "The memory that they take.", stored.bytes);
  out.process("miser_response_cache_evictions_total", "Replies that made room for others.", stored.evictions);
}

void Metrics::write_upstreams(Writer& out) {
  using api::WorkerLoad;
  out.workers("miser_upstream_up", "Whether a worker passes its health checks and has its breaker closed.",
              &WorkerLoad::up);
  out.workers("miser_upstream_open_requests", "Requests under way at a worker.", &WorkerLoad::open);
  out.workers("miser_upstream_round_trip_seconds", "The least of a worker's latest health checks.",
              [](const WorkerLoad& worker) { return base::to_seconds(worker.round_trip); });
  out.workers("miser_upstream_requests_total", "Attempts sent to a worker.", &WorkerLoad::requests);
  out.workers("miser_upstream_failures_total", "Those of them that failed through no fault of the request.",
              &WorkerLoad::failures);
  out.load("miser_upstream_retries_total", "Attempts that followed a failed one.", &api::Load::retries);
  out.load("miser_upstream_hedges_total", "Attempts that raced a late one.", &api::Load::hedges);
  out.counters("miser_routed_requests_total", "Finished requests, by the pool or local model that answered.", "pool",
               &Model::pools);
}

void Metrics::write_load(Writer& out) {
  using api::Load;
  out.load("miser_sequences_running", "Sequences that hold a slot.", &Load::running);
  out.load("miser_sequences_waiting", "Sequences in the queue.", &Load::waiting);
  out.load("miser_kv_pages", "Pages of the KV cache.", &Load::kv_pages);
  out.load("miser_kv_pages_used", "Pages that sequences or pinned prompts hold.", &Load::kv_pages_used);
  // Kubernetes inference gateways route by these three.
  out.load("vllm:num_requests_running", "Sequences that hold a slot.", &Load::running);
  out.load("vllm:num_requests_waiting", "Sequences in the queue.", &Load::waiting);
  out.load("vllm:kv_cache_usage_perc", "The share of KV pages in use, from 0 to 1.", [](const Load& load) {
    return static_cast<double>(load.kv_pages_used) / static_cast<double>(std::max<int64_t>(1, load.kv_pages));
  });
}

std::string Metrics::load_text(Loads loads) {
  Writer out({}, loads);
  write_load(out);
  return std::move(out).text();
}

std::string Metrics::text(Loads loads, const Stores& stores) const {
  std::unique_lock lock(mutex_);
  Writer out(models_, loads);
  lock.unlock();

  out.counters("miser_requests_total", "Requests to a model, by how they ended.", "outcome", &Model::outcomes);
  out.counters("miser_refusals_total", "Requests refused as overload, by cause.", "reason", &Model::refusals);
  out.histogram("miser_tokenize_seconds", "From arrival until the prompt is tokens.", &Model::tokenize);
  out.histogram("miser_queue_seconds", "From then to its first step.", &Model::queue);
  out.histogram("miser_prefill_seconds", "From then to the first token.", &Model::prefill);
  out.histogram("miser_decode_seconds", "From the first token to the last.", &Model::decode);
  out.histogram("miser_post_seconds", "From the last token to the end of the reply.", &Model::post);
  out.histogram("miser_time_to_first_token_seconds", "From arrival to the first token.", &Model::first_token);
  out.histogram("miser_token_gap_seconds", "Between two pieces of a reply's text.", &Model::gap);
  out.histogram("miser_time_per_output_token_seconds", "A reply's mean time for a token after the first.",
                &Model::per_token);
  out.histogram("miser_request_seconds", "From arrival to the end of the reply.", &Model::total);
  out.counter("miser_prompt_tokens_total", "Prompt tokens of finished requests.", &Model::prompt_tokens);
  out.counter("miser_cached_tokens_total", "Those of them that came from a cache.", &Model::cached_tokens);
  out.counter("miser_output_tokens_total", "Reply tokens of finished requests.", &Model::output_tokens);
  out.counter("miser_draft_tokens_total", "Draft tokens that the model checked.", &Model::drafts);
  out.counter("miser_accepted_draft_tokens_total", "Those of them that were right.", &Model::accepted_drafts);

  write_policies(out, stores.responses);
  if (stores.shared_store_up)
    out.process("miser_shared_store_up", "Whether the last command to Valkey or Redis succeeded.",
                *stores.shared_store_up ? 1 : 0);
  if (stores.memory != nullptr) {
    out.process("miser_request_memory_bytes", "What the bodies and replies of open requests hold.",
                stores.memory->used());
    out.process("miser_request_memory_limit_bytes", "What they may hold.", stores.memory->capacity());
    out.process("miser_request_memory_refusals_total", "Times that there was no room.", stores.memory->refusals());
  }
  if (std::ranges::any_of(loads, [](const auto& entry) { return !entry.second.workers.empty(); })) write_upstreams(out);

  using api::Load;
  write_load(out);
  out.load("miser_kv_pages_cached", "Pages kept for later prompts until their room is needed.", &Load::kv_pages_cached);
  out.load("miser_disk_pages_read_total", "Pages and snapshots loaded from --cache-dir.", &Load::disk_pages_read);
  out.load("miser_disk_pages_written_total", "Pages and snapshots stored there.", &Load::disk_pages_written);
  out.load("miser_disk_faults_total", "Its files that were damaged, or could not be written or read in time.",
           &Load::disk_faults);
  out.load("miser_preemptions_total", "Times that a sequence gave up its slot and pages.", &Load::preemptions);
  out.load("miser_steps_total", "Passes through the model.", &Load::steps);
  out.load("miser_busy_seconds_total", "Time spent in steps; its rate is the utilisation.",
           [](const Load& load) { return base::to_seconds(load.busy); });

  out.process("process_cpu_seconds_total", "User and system CPU time.",
              static_cast<double>(std::clock()) / CLOCKS_PER_SEC);
  if (const auto bytes = base::resident_memory())
    out.process("process_resident_memory_bytes", "Resident memory.", *bytes);
  return std::move(out).text();
}

}  // namespace miser::server

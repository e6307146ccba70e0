#include "serving/policy/cache/response_cache.h"

#include <algorithm>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "serving/policy/cache/request_key.h"
#include "serving/policy/cache/single_flight.h"

namespace miser::policy {
namespace {

bool wants_anew(const api::CacheControl& control) { return control.no_cache || control.max_age == base::Duration(); }

SharedResponses::Place place_of(const Digest& key, const api::ModelCard& card, const api::Envelope& envelope) {
  return {envelope.account ? envelope.account->id : "", card.name, envelope.cache_salt, key};
}

int choices_of(const api::Task& task) {
  const auto* request = std::get_if<api::Request>(&task);
  return request != nullptr ? request->choices : 0;
}

Digest key_of(const api::ModelCard& card, const api::Envelope& envelope, const api::Task& task) {
  if (const auto* request = std::get_if<api::Request>(&task)) return request_key(card, envelope, *request);
  return request_key(card, envelope, std::get<api::Encoding>(task));
}

// Anything may have written to the shared store, and those who write the reply rely on its shape.
bool has_shape_for(const Response& response, const api::ModelCard& card, const api::Task& task) {
  if (std::ssize(response.choices) != choices_of(task)) return false;
  const auto* encoding = std::get_if<api::Encoding>(&task);
  if (encoding == nullptr || !response.encoded || !card.encoder) return encoding == nullptr && !response.encoded;
  const api::Head& head = *card.encoder;
  const size_t width = head.labels.empty() ? encoding->dimensions.value_or(head.dimensions) : head.labels.size();
  const auto& rows = response.encoded->rows;
  return rows.size() == encoding->inputs.size() &&
         std::ranges::all_of(rows, [width](const std::vector<float>& row) { return row.size() == width; });
}

// Whether the same request may soon get a better reply: once its summary is ready, or from its route's first choice.
bool is_provisional(const api::Finished& finished) {
  const std::string reason = finished.served_by ? finished.served_by->reason : "";
  return finished.doubtful || (finished.context && finished.context->summary_pending) || reason == "failed" ||
         reason == "slow" || reason == "busy";
}

void replay(const ResponseStore::Found& found, base::TimePoint received, const api::Sink& sink) {
  const api::Finished finished = reused(found.response->finished, api::CacheUse::hit, received, base::Clock::now());
  sink(api::Accepted{finished.usage.prompt_tokens, api::CacheUse::hit, found.age, finished.served_by});
  found.response->send_outputs(sink);
  sink(finished);
}

}  // namespace

// The computations that can be joined. Tickets may outlive the cache, so they share it.
struct ResponseCache::InFlight {
  std::mutex mutex;
  std::unordered_map<Digest, std::weak_ptr<Computation>, DigestHash> computations;
};

// Owned by the Tickets of those who wait for it, so the last of them cancels it. Never let one go under a lock.
struct ResponseCache::Computation {
  Digest key{};
  int64_t purges = 0;
  Location location;
  std::shared_ptr<InFlight> in_flight;
  std::shared_ptr<SingleFlight> flight;
  api::Ticket ticket;

  ~Computation() {
    const std::lock_guard lock(in_flight->mutex);
    const auto listed = in_flight->computations.find(key);
    if (listed != in_flight->computations.end() && listed->second.expired()) in_flight->computations.erase(listed);
  }
};

ResponseCache::ResponseCache(std::shared_ptr<api::Service> model, std::shared_ptr<ResponseStore> store, bool sampled,
                             std::shared_ptr<SharedResponses> shared)
    : Wrapper(std::move(model)),
      store_(std::move(store)),
      shared_(std::move(shared)),
      sampled_(sampled),
      in_flight_(std::make_shared<InFlight>()) {}

bool ResponseCache::is_cacheable(const api::Task& task) const {
  const auto* request = std::get_if<api::Request>(&task);
  // An encoder, here or behind a gateway, always gives the same result.
  if (request == nullptr || request->relays_encoding()) return true;
  const api::SamplingOptions& sampling = request->sampling;
  const bool greedy = sampling.temperature ? *sampling.temperature == 0 : card().greedy;
  // The stored form of a reply has no place for a prompt's scores, and a hit would prefill nothing.
  return request->choices > 0 && !request->prompt_logprobs && !request->only_prefills() && request->verbatim.empty() &&
         (greedy || sampling.seed || sampled_);
}

api::Ticket ResponseCache::submit(api::Envelope envelope, api::Task task, api::Sink sink) {
  if (!std::holds_alternative<api::Request>(task) && !std::holds_alternative<api::Encoding>(task))
    return inner().submit(std::move(envelope), std::move(task), std::move(sink));
  if (refresh_card(false)) return dispatch(std::move(envelope), std::move(task), std::move(sink));
  const base::Owner owner = envelope.owner();
  auto start = [this, envelope = std::move(envelope), task = std::move(task)](api::Sink later) mutable {
    refresh_card(true);
    return dispatch(std::move(envelope), std::move(task), std::move(later));
  };
  return queue_.defer(owner, SubmitQueue::kLargeBytes + 1, std::move(sink), std::move(start));
}

api::Ticket ResponseCache::dispatch(api::Envelope envelope, api::Task task, api::Sink sink) {
  if (!envelope.cache || !is_cacheable(task)) {
    if (envelope.cache_control.only_if_cached) {
      sink(api::Failed{not_cached(), api::CacheUse::bypassed});
      return {};
    }
    return inner().submit(std::move(envelope), std::move(task), [sink = std::move(sink)](api::Event event) {
      set_cache_use(event, api::CacheUse::bypassed);
      sink(std::move(event));
    });
  }
  const size_t bytes = api::task_bytes(task, SubmitQueue::kLargeBytes);
  if (bytes <= kInlineBytes && !(shared_ && shared_->worth_asking()))
    return answer(std::move(envelope), std::move(task), std::move(sink), false);
  const base::Owner owner = envelope.owner();
  auto start = [this, envelope = std::move(envelope), task = std::move(task)](api::Sink later) mutable {
    return answer(std::move(envelope), std::move(task), std::move(later), true);
  };
  return queue_.defer(owner, bytes, std::move(sink), std::move(start));
}

std::optional<ResponseStore::Found> ResponseCache::find(const Digest& key, const api::Envelope& envelope,
                                                        bool on_worker, Location& location) const {
  if (shared_ && on_worker) {
    auto lookup = shared_->find(place_of(key, card(), envelope), envelope.cache_control);
    if (lookup.ok()) {
      location.purge_mark = std::move(lookup->purge_mark);
      return std::move(lookup->found);
    }
  }
  // Other replicas' purges do not reach this one's memory, so what it holds is good for one outage only.
  const int64_t outage = shared_ ? shared_->outage() : 0;
  if (shared_ && outage == 0) return std::nullopt;
  location.own_key = shared_ ? Digester().add(key, outage).finish() : key;
  return store_->find(*location.own_key, envelope.cache_control, base::Clock::now());
}

api::Ticket ResponseCache::answer(api::Envelope envelope, api::Task task, api::Sink sink, bool on_worker) {
  const Digest key = key_of(card(), envelope, task);
  const api::CacheControl& control = envelope.cache_control;
  Location location;
  auto found = find(key, envelope, on_worker, location);
  if (wants_anew(control) || (found && !has_shape_for(*found->response, card(), task))) found.reset();
  if (const api::ServedBy* by = found ? found->response->finished.served_by.get() : nullptr;
      by && !still_serves(*by, found->age))
    found.reset();
  if (!found && !control.only_if_cached)
    return compute(key, location, std::move(envelope), std::move(task), std::move(sink));
  if (!found) {
    sink(api::Failed{not_cached(), api::CacheUse::miss});
    return {};
  }
  const auto start = [hit = *found, received = envelope.received](const api::Sink& to) {
    replay(hit, received, to);
    return api::Ticket();
  };
  const size_t bytes = found->response->bytes;
  if (on_worker || bytes <= kInlineBytes) return start(sink);
  return queue_.defer(envelope.owner(), bytes, std::move(sink), start);
}

std::shared_ptr<ResponseCache::Computation> ResponseCache::prepare(const Digest& key, const Location& location,
                                                                   const api::Envelope& envelope, int choices) const {
  const ResponseStore::Owner owner = {envelope.tenant, card().name, envelope.cache_salt,
                                      store_->purges(envelope.tenant)};
  const auto on_complete = [store = store_, shared = shared_, place = place_of(key, card(), envelope), owner,
                            location](Response response) {
    if (is_provisional(response.finished)) return;
    if (location.own_key) return store->put(*location.own_key, owner, std::move(response), base::Clock::now());
    if (location.purge_mark && store->purges(owner.tenant) == owner.purges)
      shared->put(place, *location.purge_mark, response);
  };
  const size_t most_bytes = envelope.cache_control.no_store ? 0 : store_->most_response_bytes();
  auto computation = std::make_shared<Computation>();
  computation->key = key;
  computation->purges = owner.purges;
  computation->location = location;
  computation->in_flight = in_flight_;
  computation->flight = std::make_shared<SingleFlight>(choices, most_bytes, on_complete,
                                                       base::Reservation(envelope.memory, envelope.tenant));
  return computation;
}

api::Ticket ResponseCache::compute(const Digest& key, const Location& location, api::Envelope envelope, api::Task task,
                                   api::Sink sink) {
  const auto channel = std::make_shared<api::Channel>(std::move(sink));
  const auto ticket_for = [&channel](const std::shared_ptr<Computation>& computation) {
    return api::Ticket([channel, computation] {
      channel->close();
      computation->flight->leave(channel);
    });
  };
  // A time limit runs from its own request's arrival, and would end the computation too early for later ones.
  const bool may_join = !envelope.timeout && !wants_anew(envelope.cache_control);
  const bool may_lead = !envelope.timeout && !envelope.cache_control.no_store;

  const std::shared_ptr<Computation> own = prepare(key, location, envelope, choices_of(task));
  MISER_CHECK(own->flight->join(channel, api::CacheUse::miss, envelope.received));
  std::shared_ptr<Computation> other;
  const auto list_own = [&] {
    if (may_lead) in_flight_->computations[key] = own;
  };
  {
    const std::lock_guard lock(in_flight_->mutex);
    const auto listed = in_flight_->computations.find(key);
    if (may_join && listed != in_flight_->computations.end()) other = listed->second.lock();
    if (!other) list_own();
  }
  if (other) {
    if (other->purges == own->purges && other->location == location &&
        other->flight->join(channel, api::CacheUse::shared, envelope.received)) {
      return ticket_for(other);
    }
    const std::lock_guard lock(in_flight_->mutex);
    list_own();
  }
  own->ticket = inner().submit(std::move(envelope), std::move(task),
                               [flight = own->flight](const api::Event& event) { flight->add(event); });
  return ticket_for(own);
}

}  // namespace miser::policy

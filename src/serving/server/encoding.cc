#include "serving/server/encoding.h"

#include <mutex>

#include "serving/server/respond.h"
#include "serving/wire/encoding_reply.h"

namespace miser::server {
namespace {

// Up to this many results are written by the model's own thread, which takes less than a hand-over.
constexpr size_t kInlineResults = 4;

// One call, from its submission to its release.
class OpenEncoding {
 public:
  OpenEncoding(wire::EncodingForm form, const api::ModelCard& card, std::shared_ptr<net::Responder> responder,
               Witness witness)
      : form_(std::move(form)), card_(card), responder_(std::move(responder)), witness_(std::move(witness)) {}

  void answer(const Result<api::Encoded>& result) {
    const base::TimePoint now = base::Clock::now();
    const std::string body = result.ok() ? wire::encoding_reply(form_, card_, *result, now) : "";
    const std::lock_guard lock(mutex_);
    ending_ = result.ok() ? Ending{.at = now, .finished = result->finished} : Ending::of(result.error());
    result.ok() ? responder_->send(200, kJsonType, body) : send_error(*responder_, result.error());
  }

  // As in a Generation, no Ticket is dropped under the lock.
  void keep(api::Ticket& ticket) {
    const std::lock_guard lock(mutex_);
    if (witness_.ended) ticket_ = std::move(ticket);
  }

  void release() {
    api::Ticket dropped;
    const std::lock_guard lock(mutex_);
    dropped = std::move(ticket_);
    if (responder_->wanted()) {
      ending_ = Ending::of(shutting_down());
      send_error(*responder_, shutting_down());
    }
    std::exchange(witness_, {})
        .ended(ending_.value_or(Ending{.outcome = Ending::Outcome::cancelled, .at = base::Clock::now()}));
  }

 private:
  const wire::EncodingForm form_;
  const api::ModelCard& card_;
  const std::shared_ptr<net::Responder> responder_;
  std::mutex mutex_;
  Witness witness_;
  std::optional<Ending> ending_;
  api::Ticket ticket_;
};

}  // namespace

void start_encoding(api::Service& service, wire::EncodingCall call, const std::shared_ptr<net::Responder>& responder,
                    Witness witness, Offload offload) {
  const auto open = std::make_shared<OpenEncoding>(std::move(call.form), service.card(), responder, std::move(witness));
  responder->on_release([open] { open->release(); });
  api::Ticket ticket =
      service.encode(std::move(call.encoding), [open, offload = std::move(offload)](Result<api::Encoded> result) {
        if (!result.ok() || result->rows.size() <= kInlineResults) return open->answer(result);
        offload([open, result = std::move(result)] { open->answer(result); });
      });
  open->keep(ticket);
}

}  // namespace miser::server

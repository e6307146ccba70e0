#include "core/api/service.h"

#include <utility>

namespace miser::api {

Ticket::Ticket(Ticket&& other) noexcept : cancel_(std::exchange(other.cancel_, nullptr)) {}

Ticket& Ticket::operator=(Ticket&& other) noexcept {
  Ticket taken(std::move(other));
  std::swap(cancel_, taken.cancel_);
  return *this;
}

Ticket::~Ticket() {
  if (cancel_) cancel_();
}

}  // namespace miser::api

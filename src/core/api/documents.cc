#include "core/api/documents.h"

#include <algorithm>
#include <utility>

namespace miser::api {

std::string document_text(const Json& document) {
  std::string head;
  std::string text;
  for (const auto& [key, value] : document.get_ref<const Json::object_t&>()) {
    std::string shown = value.is_string() ? value.get<std::string>() : base::to_text(value);
    if (key == "text") {
      text = std::move(shown);
    } else {
      head += fmt::format("{}: {}\n", key, shown);
    }
  }
  return head + text;
}

Chat with_documents_in_message(Chat chat) {
  std::string blocks;
  for (const Json& document : std::exchange(chat.documents, Json::array())) {
    blocks += fmt::format("<document>\n{}\n</document>\n\n", document_text(document));
  }
  auto& messages = chat.messages.get_ref<Json::array_t&>();
  const auto last = std::find_if(messages.rbegin(), messages.rend(),
                                 [](const Json& message) { return message.value("role", "") == "user"; });
  if (last == messages.rend()) {
    messages.push_back({{"role", "user"}, {"content", std::move(blocks)}});
  } else {
    // A relayed message may have none: that is for the upstream to refuse.
    if (const Json* content = base::member(*last, "content")) blocks += content->get_ref<const std::string&>();
    (*last)["content"] = std::move(blocks);
  }
  return chat;
}

}  // namespace miser::api

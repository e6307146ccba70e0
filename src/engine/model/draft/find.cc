#include "engine/model/draft/find.h"

namespace miser::model {

void find_draft_layer(const Family& family, const weights::TensorSet& tensors, bool is_gguf, Network& network) {
  Network drafter = {.config = family.config, .rope_frequencies = network.rope_frequencies};
  drafter.config.layers = {family.config.layers.back()};
  drafter.config.vocabulary = static_cast<int>(network.embedding().rows());
  Inventory inventory = {.tensors = tensors, .is_gguf = is_gguf};
  family.build_drafter(Scope(drafter.config, inventory), drafter);
  if (!drafter.head) return;
  if (!inventory.status.ok()) {
    network.notes.push_back(fmt::format("its MTP layer is left out: {}", inventory.status.error().message));
    return;
  }
  for (const auto& [name, tensor] : tensors.by_name) {
    const bool drafts = name.starts_with(is_gguf ? "blk." : "mtp.") && family.is_unused(name);
    if (!drafts || inventory.taken.contains(&tensor)) continue;
    network.notes.push_back(
        fmt::format("only its first MTP layer is used, with the model's embedding and head, so "
                    "tensors such as {} are left out",
                    weights::in_quotes(name)));
    break;
  }
  network.drafter = std::make_unique<Network>(std::move(drafter));
}

Status find_assistant(const weights::Checkpoint& assistant, const weights::TensorSet& tensors, const Family& family,
                      Network& network) {
  MISER_ASSIGN(Fields fields, open_config(assistant));
  MISER_ASSIGN(const std::unique_ptr<Family> own, read_family(assistant, fields));
  const auto misfit = [&](std::string_view reason) {
    return failure(ErrorKind::usage, "the assistant {} does not fit the model: {}", assistant.path(), reason);
  };
  if (const Status fits = own->fit_to(family); !fits.ok()) return misfit(fits.error().message);
  const auto rows = static_cast<int>(network.embedding().rows());
  if (const int own_rows = own->config.vocabulary.value_or(rows); own_rows != rows)
    return misfit(fmt::format("it has {} tokens, and the model {}", own_rows, rows));
  own->config.vocabulary = rows;
  Result<Network> drafter = find_network(*own, tensors, assistant.gguf() != nullptr);
  if (!drafter.ok()) return drafter.error().within(assistant.path());
  network.drafter = std::make_unique<Network>(*std::move(drafter));
  return {};
}

Status refuse_assistant(const Family& family, const std::string& path) {
  if (!family.registration->is_assistant) return {};
  return failure(ErrorKind::usage, "{} is an assistant, which only drafts for its model: name it as --draft", path);
}

}  // namespace miser::model

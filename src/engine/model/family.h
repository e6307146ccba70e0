#pragma once

#include <memory>
#include <string_view>

#include "engine/model/network.h"
#include "engine/weights/checkpoint.h"

namespace miser::model {

class Family;

// The names under which checkpoints ask for a family. Each families/NAME.cc defines NAME::registrations(), and the
// build finds it there.
struct Registration {
  std::string_view model_type;
  std::string_view multimodal_type;  // of a config that has this one as its text_config
  std::string_view gguf_architecture;
  bool reads_gguf = true;                                          // else another family reads that architecture
  compute::Rope::Pairs gguf_pairs = compute::Rope::Pairs::halves;  // converters may reorder the rows of Q and K
  bool is_encoder = false;                                         // so it always pools
  bool is_assistant = false;                                       // its blocks are draft layers for another model
  std::unique_ptr<Family> (*make)() = nullptr;
};

// One architecture: how files describe it, and which blocks it is made of.
class Family {
 public:
  Config config;
  const Registration* registration = nullptr;

  virtual ~Family() = default;

  // Both fill the config, and leave a problem in the fields. GGUF's are the keys under the architecture's name.
  virtual void read_json(Fields& json) = 0;
  virtual void read_gguf(Fields& /*gguf*/) {}
  // The inverse of read_gguf(), after read_json(). It refuses a config that GGUF cannot express.
  virtual Status write_gguf(GgufKeys& /*gguf*/) const { return invalid("{} has no GGUF form", config.family); }

  // Adds the blocks. `model` holds the text model's tensors, without a prefix such as "model.".
  virtual void build(const Scope& model, Network& network) const = 0;
  // Adds the blocks of a layer for multi-token prediction, if the checkpoint has one. The config of `root` has only
  // that layer.
  virtual void build_drafter(const Scope& /*root*/, Network& /*drafter*/) const {}
  // For an assistant, before build(): names the layers of `model` whose keys and values it reads, or says what differs.
  virtual Status fit_to(const Family& /*model*/) { return invalid("{} is no assistant", config.family); }
  // Whether the checkpoint may have this tensor though no block takes it.
  virtual bool is_unused(std::string_view tensor) const;
};

template <class Kind, auto... Arguments>
std::unique_ptr<Family> make() {
  return std::make_unique<Kind>(Arguments...);
}

// The checkpoint's config.json or GGUF metadata.
Result<Fields> open_config(const weights::Checkpoint& checkpoint);

// Refuses, by name, an architecture or a feature that miser does not have.
Result<std::unique_ptr<Family>> read_family(const weights::Checkpoint& checkpoint, Fields& fields);

// Each matrix is left in its stored type. Fails if a tensor is missing, misshapen or left over.
Result<Network> find_network(const Family& family, const weights::TensorSet& tensors, bool is_gguf);

}  // namespace miser::model

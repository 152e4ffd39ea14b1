// Reading the Python objects of one call into a signature.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "frontend/frontend.h"
#include "objects.h"
#include "pytorch.h"
#include "runtime/signature.h"

namespace deuteron::python {

/// The record `deuteron._source.Source`.
std::shared_ptr<const Source> to_source(nb::handle record);

/// The numbers that become inputs, though they come from where constants do.
enum class Varying { None, Floats, Numbers };

/// One walk both builds the key and, when a kernel is to be compiled, describes the object to the
/// front end. So nothing can be described without being guarded.
class Call {
 public:
  /// Where an object came from.
  struct Origin {
    std::string_view name;  // For errors. It must outlive the call.
    bool constant = false;  // Whether its scalars go into the key, or become inputs.
    Varying varying = Varying::None;
  };

  /// An object that has attributes; see `frontend::Object::handle`.
  struct Handle {
    nb::object object;
    bool constant = false;
  };

  struct Mark {
    Signature::Mark signature;
    size_t handles = 0;
  };

  /// A tensor that is read in place of another, wherever that is found.
  struct Substitute {
    nb::object original;
    nb::object tensor;
  };

  /// The kernel's own function has the handle 0.
  Call(nb::handle function, bool static_shapes, std::vector<Substitute> substitutes = {});
  /// For a backward, which goes on with the handles of its forward.
  Call(std::vector<Handle> handles, Device device);
  Call(const Call&) = default;
  Call(Call&&) = default;
  Call& operator=(const Call&) = default;
  Call& operator=(Call&&) = default;
  ~Call();

  /// `object` is null for one that does not exist. `description` may be null too.
  void read(nb::handle object, Origin origin, frontend::Object* description);

  Mark mark() const { return {signature_.mark(), handles_.size()}; }
  void rewind(Mark mark);

  Signature& signature() { return signature_; }
  const Signature& signature() const { return signature_; }
  const Handle& handle(int64_t number) const { return handles_[number]; }
  const std::vector<Handle>& handles() const { return handles_; }

  /// That of the tensors, else of the first device among the arguments.
  Device device() const;

  /// See `frontend::Environment::hides_class`.
  bool hides_class(frontend::Object::Kind kind, std::string_view name) const;

  /// The code objects that were described. The key has their addresses, so they must outlive it.
  const std::vector<nb::object>& described_code() const { return described_code_; }

  /// Whether the functions that were described allocate with NumPy, and never with PyTorch.
  bool allocates_with_numpy() const { return names_numpy_allocator_ && !names_torch_allocator_; }

 private:
  using Kind = frontend::Object::Kind;

  /// A class that the key does not tell from that of a plain `kind`.
  struct HiddenClass {
    Kind kind;
    nb::object type;
    size_t words;  // The length of the key before its instance.
  };

  void hide_class(Kind kind, nb::handle object);
  void add_kind(Kind kind, frontend::Object* description);
  bool read_plain(nb::handle object, Origin origin, frontend::Object* description);
  bool read_torch(nb::handle object, Origin origin, frontend::Object* description);
  bool read_container(nb::handle object, Origin origin, frontend::Object* description);
  void read_scalar(Kind kind, ir::Number value, Origin origin, frontend::Object* description);
  void read_known(int known, nb::handle object, Origin origin, frontend::Object* description);
  void read_dtype(ir::DType dtype, frontend::Object* description);
  void read_text(Kind kind, std::string_view text, frontend::Object* description);
  void read_tensor(nb::handle object, const PyTorch* torch, Origin origin,
                   frontend::Object* description);
  void read_items(Kind kind, nb::handle items, Origin origin, frontend::Object* description);
  void read_keys(nb::handle keys, Origin origin, frontend::Object* description);
  void add_handle(nb::handle object, Origin origin, frontend::Object* description);
  void read_handle(Kind kind, nb::handle object, Origin origin, frontend::Object* description);
  void read_opaque(nb::handle object, Origin origin, frontend::Object* description);
  void read_function(nb::handle function, Origin origin, frontend::Object* description);

  const PyTorch* torch_ = PyTorch::if_imported();
  Signature signature_;
  std::vector<Handle> handles_;
  std::vector<Substitute> substitutes_;
  std::vector<nb::object> tensors_;  // Held, since other threads run while a kernel does.
  std::vector<nb::object> described_code_;
  std::vector<HiddenClass> hidden_classes_;
  std::optional<Device> named_device_;
  int depth_ = 0;
  bool names_numpy_allocator_ = false;
  bool names_torch_allocator_ = false;
};

inline bool is_torch_tensor(const Input& input) {
  return input.object != nullptr && PyTorch::owner_of(object_of(input.object)) != nullptr;
}

}  // namespace deuteron::python

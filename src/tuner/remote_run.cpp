#include "tuner/remote_run.h"

#include <algorithm>
#include <cstring>
#include <list>
#include <utility>

#include "runtime/cuda_memory.h"
#include "runtime/layout.h"

namespace deuteron::tuner {
namespace {

struct StandIn : Executable {
  explicit StandIn(int code) : code(code) {}
  std::optional<plan::Warning> launch(const ir::Arguments&, void*) override {
    internal_error("a candidate is launched outside the tuner");
  }

  int code;
};

char* begin_of(Span span) { return static_cast<char*>(span.data); }
char* end_of(Span span) { return begin_of(span) + span.bytes; }

/// Memory of the caller's, and its twin in the worker.
struct Region {
  enum class Newer { Neither, Here, There };

  Span span;
  char* twin = nullptr;
  bool is_input = false;
  bool is_written = false;
  bool is_read_only = false;
  std::weak_ptr<void> owner;  // Unless it is an input.
  int scratch_number = -1;
  Newer newer = Newer::Neither;
  std::optional<std::string> original;  // Of an input, from before the first call back.
};

/// Inputs that overlap become one region.
std::list<Region> input_regions(const plan::Plan& plan, const Trial& trial) {
  std::list<Region> regions;
  for (const Span span : trial.taped) regions.push_back({.span = span, .is_input = true});
  for (const plan::Input& entry : plan.tensor_inputs) {
    const Input& input = trial.signature->inputs()[entry.input];
    regions.push_back(
        {{input.data, input.span_bytes}, nullptr, true, entry.written, input.read_only});
  }
  regions.remove_if([](const Region& it) { return it.span.bytes == 0; });
  regions.sort([](const Region& a, const Region& b) { return a.span.data < b.span.data; });
  for (auto first = regions.begin(); first != regions.end();) {
    const auto second = std::next(first);
    if (second == regions.end() || begin_of(second->span) >= end_of(first->span)) {
      ++first;
      continue;
    }
    first->span.bytes = std::max(end_of(first->span), end_of(second->span)) - begin_of(first->span);
    first->is_written |= second->is_written;
    first->is_read_only &= second->is_read_only;
    regions.erase(second);
  }
  return regions;
}

class MirroringHost : public Host {
 public:
  MirroringHost(const plan::Plan& plan, Trial& trial, Subject& subject, RemoteDevice& device,
                double seconds)
      : trial_(trial),
        subject_(subject),
        device_(device),
        seconds_(seconds),
        regions_(input_regions(plan, trial)) {
    for (Region& region : regions_) {
      region.twin = device_.copy_of(region.span);
      if (region.is_written) give_own_twin(region);
    }
  }

  HostTensor allocate(ir::DType dtype, const ir::Ints& sizes, const ir::Ints& strides) override {
    HostTensor tensor = trial_.host->allocate(dtype, sizes, strides);
    const Region& region = add(tensor, {sizes, strides});
    device_.ask(Poison{region.twin, region.span.bytes});
    return tensor;
  }

  void launch(Executable& executable, const ir::Arguments& arguments) override {
    Launch launch{static_cast<StandIn&>(executable).code, arguments};
    for (void*& address : launch.arguments.tensors) {
      Region* region = find(address);
      address = twin_of(address);
      if (region != nullptr && region->is_written) region->newer = Region::Newer::There;
    }
    device_.launch(launch, seconds_);
    outcome_.recording.launches.push_back(std::move(launch));
  }

  void read_element(const void* from, void* to, size_t bytes) override {
    device_.read(to, twin_of(from), static_cast<int64_t>(bytes));
  }

  void check_interrupt() override { trial_.host->check_interrupt(); }

  /// It may read or change any tensor.
  void call_back(const plan::Callback& callback, const Loc& loc, Frame& frame) override {
    forget_freed();
    for (Region& region : regions_) {
      if (region.is_read_only) continue;
      if (region.is_input && !region.original) region.original = contents_of(region.span);
      if (region.newer == Region::Newer::There) device_.download(region.span, region.twin);
      if (!region.is_written) give_own_twin(region);
      region.newer = Region::Newer::Here;
    }
    trial_.host->call_back(callback, loc, frame);
    forget_freed();
    adopt(callback.result, frame);
  }

  Outcome finish(const plan::Plan& plan, const plan::Result& result, const Frame& frame) {
    collect(result, frame);
    for (const plan::Input& entry : plan.tensor_inputs) {
      const Input& input = trial_.signature->inputs()[entry.input];
      if (entry.written) add_output(input.data, input.span_bytes, input.dtype);
    }
    return std::move(outcome_);
  }

  void restore_inputs() {
    for (const Region& region : regions_) {
      if (!region.original || contents_of(region.span) == *region.original) continue;
      copy_to(subject_.device, region.span.data, region.original->data(), region.span.bytes,
              subject_.stream);
    }
  }

 private:
  std::string contents_of(Span span) const {
    std::string bytes(span.bytes, '\0');
    copy_from(subject_.device, bytes.data(), span.data, span.bytes, subject_.stream);
    return bytes;
  }

  /// Keeps the worker's first copy of an input as it is, for the runs to come.
  void give_own_twin(Region& region) {
    const Copy restore{device_.room_for(region.span), region.twin, region.span.bytes};
    device_.ask(restore);
    outcome_.recording.restores.push_back(restore);
    region.twin = restore.to;
    region.is_written = true;
  }

  void forget_freed() {
    regions_.remove_if([](const Region& it) { return !it.is_input && it.owner.expired(); });
  }

  Region& add(const HostTensor& tensor, const Layout& layout) {
    forget_freed();
    Region region{.span = {tensor.data, layout.span() * ir::size_bytes(tensor.dtype)},
                  .is_written = true,
                  .owner = tensor.base};
    const auto is_taken = [&](const Region& other) {
      return other.span.bytes == region.span.bytes && other.scratch_number == region.scratch_number;
    };
    for (region.scratch_number = 0; std::ranges::any_of(regions_, is_taken);)
      ++region.scratch_number;
    region.twin = device_.scratch(region.span.bytes, region.scratch_number);
    return regions_.emplace_back(std::move(region));
  }

  /// Takes note of the tensors that a call back has made.
  void adopt(const plan::Yield& yield, const Frame& frame) {
    using Kind = plan::Yield::Kind;
    for (const plan::Yield& item : yield.items) adopt(item, frame);
    if (yield.kind != Kind::Tensor && yield.kind != Kind::View) return;
    const HostTensor& tensor = frame.tensors[yield.slot];
    if (find(tensor.data) != nullptr) return;
    Layout layout;
    for (const plan::Expr& size : yield.sizes)
      layout.sizes.push_back(evaluate_int(size, frame.scalars));
    for (const plan::Expr& stride : yield.strides)
      layout.strides.push_back(evaluate_int(stride, frame.scalars));
    add(tensor, yield.kind == Kind::View ? layout : Layout::contiguous(layout.sizes)).newer =
        Region::Newer::Here;
  }

  Region* find(const void* address) {
    const auto found = std::ranges::find_if(regions_, [&](const Region& it) {
      return address >= it.span.data && address < end_of(it.span) &&
             (it.is_input || !it.owner.expired());
    });
    return found == regions_.end() ? nullptr : &*found;
  }

  /// Null for the address of no element. The twin is brought up to date.
  char* twin_of(const void* address) {
    Region* region = find(address);
    if (region == nullptr) return nullptr;
    if (region->newer == Region::Newer::Here) {
      device_.upload(region->twin, region->span);
      region->newer = Region::Newer::Neither;
    }
    return region->twin + (static_cast<const char*>(address) - begin_of(region->span));
  }

  void add_output(const void* address, int64_t bytes, ir::DType dtype) {
    const Region* region = find(address);
    if (region == nullptr || !region->is_written) return;
    bytes = std::min(bytes, end_of(region->span) - static_cast<const char*>(address));
    outcome_.outputs.push_back({twin_of(address), bytes / ir::size_bytes(dtype), dtype});
  }

  void collect(const plan::Result& result, const Frame& frame) {
    for (const plan::Result& item : result.items) collect(item, frame);
    if (result.kind == plan::Result::Kind::Scalar)
      outcome_.numbers.push_back(evaluate(result.scalar, frame.scalars));
    if (result.kind != plan::Result::Kind::Tensor) return;
    const HostTensor& tensor = frame.tensors[result.tensor];
    if (tensor.is_input) return;
    const int64_t bytes =
        tensor.is_view ? Layout{tensor.sizes, tensor.strides}.span() * ir::size_bytes(tensor.dtype)
                       : INT64_MAX;
    add_output(tensor.data, bytes, tensor.dtype);
  }

  Trial& trial_;
  Subject& subject_;
  RemoteDevice& device_;
  const double seconds_;
  std::list<Region> regions_;
  Outcome outcome_;
};

}  // namespace

void load_remotely(Specialization& code, const std::vector<int>& binaries) {
  std::vector<std::unique_ptr<Executable>> stand_ins;
  for (const int binary : binaries) stand_ins.push_back(std::make_unique<StandIn>(binary));
  code.load_stand_ins(std::move(stand_ins));
}

Outcome run_remotely(const Specialization& code, Trial& trial, Subject& subject,
                     RemoteDevice& device, double seconds) {
  MirroringHost host(code.plan(), trial, subject, device, seconds);
  Frame& frame = *trial.frame = {.tape = trial.tape};
  const auto tidy_up = [&] {
    frame = {};
    host.restore_inputs();
  };
  Outcome outcome;
  try {
    outcome = host.finish(code.plan(), execute(code, *trial.signature, host, frame), frame);
  } catch (...) {
    tidy_up();
    throw;
  }
  tidy_up();
  return outcome;
}

}  // namespace deuteron::tuner

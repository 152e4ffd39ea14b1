#include "tuner/remote_device.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "runtime/cuda_memory.h"
#include "runtime/stopwatch.h"

namespace deuteron::tuner {

RemoteDevice::RemoteDevice(Subject& subject, const Nursery& nursery, const Binaries& binaries)
    : subject_(subject), binaries_(binaries), worker_(nursery) {
  worker_.send(Start{subject.device.kind == Device::Kind::Cuda ? subject.device.index : -1});
}

std::string RemoteDevice::await(double seconds) {
  const Stopwatch watch;
  for (Worker* ready = nullptr; ready == nullptr;) {
    if (watch.seconds() > seconds)
      throw Error(Code::Launch, fmt("it was stopped after {} seconds", std::ceil(seconds)));
    subject_.wait([&] { ready = Worker::wait_for_any({&worker_}); });
  }
  return worker_.receive();
}

std::string RemoteDevice::ask(const Request& request, double seconds) {
  is_lost_ = true;
  if (std::exchange(is_starting_, false)) await(kPatientSeconds);
  worker_.send(request);
  std::string reply = await(seconds);
  is_lost_ = false;
  return reply;
}

void RemoteDevice::launch(const Launch& launch, double seconds) {
  const Binary& binary = binaries_[launch.code];
  if (loaded_.insert(launch.code).second) ask(Load{launch.code, binary.program, binary.bytes});
  ask(launch, seconds);
}

void RemoteDevice::upload(char* address, Span from) {
  for (int64_t done = 0; done < from.bytes; done += kWindowBytes) {
    const int64_t bytes = std::min(from.bytes - done, kWindowBytes);
    subject_.wait([&] {
      copy_from(subject_.device, worker_.window(), static_cast<char*>(from.data) + done, bytes,
                subject_.stream);
    });
    ask(Transfer{address + done, bytes, true});
  }
}

void RemoteDevice::download(Span to, char* address) {
  for (int64_t done = 0; done < to.bytes; done += kWindowBytes) {
    const int64_t bytes = std::min(to.bytes - done, kWindowBytes);
    ask(Transfer{address + done, bytes, false});
    copy_to(subject_.device, static_cast<char*>(to.data) + done, worker_.window(), bytes,
            subject_.stream);
  }
}

void RemoteDevice::read(void* to, char* address, int64_t bytes) {
  ask(Transfer{address, bytes, false});
  std::memcpy(to, worker_.window(), bytes);
}

char* RemoteDevice::allocate(int64_t bytes) { return wire::decode<char*>(ask(Allocate{bytes})); }

char* RemoteDevice::scratch(int64_t bytes, int number) {
  char*& address = scratch_[{bytes, number}];
  if (address == nullptr) address = allocate(bytes);
  return address;
}

char* RemoteDevice::aligned_as(Span span) {
  const auto offset =
      static_cast<int64_t>(reinterpret_cast<uintptr_t>(span.data) % Allocate::kAlignmentBytes);
  return allocate(offset + span.bytes) + offset;
}

char* RemoteDevice::copy_of(Span span) {
  const SpanKey key{span.data, span.bytes};
  if (!copies_.contains(key)) {
    char* address = aligned_as(span);
    upload(address, span);
    copies_[key] = address;
  }
  return copies_[key];
}

char* RemoteDevice::room_for(Span span) {
  char*& address = rooms_[{span.data, span.bytes}];
  if (address == nullptr) address = aligned_as(span);
  return address;
}

}  // namespace deuteron::tuner

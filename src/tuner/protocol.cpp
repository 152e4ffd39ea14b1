#include "tuner/protocol.h"

#include <sys/socket.h>

#include <cerrno>

namespace deuteron::tuner {
namespace {

bool receive_all(int socket, char* to, size_t bytes) {
  while (bytes > 0) {
    const ssize_t count = recv(socket, to, bytes, 0);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return false;
    to += count;
    bytes -= count;
  }
  return true;
}

}  // namespace

bool send_message(int socket, std::string_view bytes) {
  const std::string framed = wire::encode(uint64_t{bytes.size()}).append(bytes);
  for (std::string_view rest = framed; !rest.empty();) {
    const ssize_t count = send(socket, rest.data(), rest.size(), MSG_NOSIGNAL);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return false;
    rest.remove_prefix(count);
  }
  return true;
}

std::optional<std::string> receive_message(int socket) {
  constexpr uint64_t kMostBytes = uint64_t{1} << 30;  // More is the work of a stray store.
  uint64_t size = 0;
  if (!receive_all(socket, reinterpret_cast<char*>(&size), sizeof size) || size > kMostBytes)
    return std::nullopt;
  std::string bytes(size, '\0');
  return receive_all(socket, bytes.data(), size) ? std::optional(std::move(bytes)) : std::nullopt;
}

}  // namespace deuteron::tuner

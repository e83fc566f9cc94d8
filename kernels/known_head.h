// Finds the body of an HTTP request whose head has been parsed before. See api/transport/heads.py.
#pragma once

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <optional>
#include <string_view>

namespace rnnserve {

// What is left of `message` after `before`, some digits and `after`, if it has just as many bytes as those digits say.
inline std::optional<std::string_view> counted_body(std::string_view message, std::string_view before, std::string_view after) {
  if (message.substr(0, before.size()) != before) return std::nullopt;
  message.remove_prefix(before.size());
  uint32_t length;
  const auto [end, error] = std::from_chars(message.data(), message.data() + std::min<size_t>(message.size(), 9), length);
  if (error != std::errc()) return std::nullopt;
  message.remove_prefix(end - message.data());
  if (message.substr(0, after.size()) != after || message.size() - after.size() != length) return std::nullopt;
  return message.substr(after.size());
}

}  // namespace rnnserve

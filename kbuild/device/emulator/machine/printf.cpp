// The device's printf. The host's formats each conversion.
#include <cstring>

#include "machine.hpp"

namespace {

constexpr size_t max_printed_bytes = 1 << 16;

// The compiler packs the arguments one after another, each at its natural alignment.
template <class T>
T next_argument(Thread& thread, u32 site, u64* arguments) {
  const u64 address = (*arguments + sizeof(T) - 1) / sizeof(T) * sizeof(T);
  *arguments = address + sizeof(T);
  T value;
  kb_load(thread, site, address, &value, sizeof value, weak);
  return value;
}

// `spec` is the conversion's text up to its length, such as "%-8.3". Nothing of the user's but
// flags and digits goes into the host's format.
std::string convert(Thread& thread, u32 site, const std::string& spec, const std::string& length,
                    char type, u64* arguments) {
  if (std::strchr("eEfFgGaA", type))
    return format_text((spec + type).c_str(), next_argument<double>(thread, site, arguments));
  if (type == 'p') return format_text("0x%llx", next_argument<u64>(thread, site, arguments));
  if (type == 's') {
    const u64 address = next_argument<u64>(thread, site, arguments);
    const std::string text = address ? read_string(thread, site, address) : "(null)";
    return format_text((spec + type).c_str(), text.c_str());
  }
  if (type != 'c' && !length.empty() && length[0] != 'h')
    return format_text((spec + "ll" + type).c_str(), next_argument<u64>(thread, site, arguments));
  const std::string narrow = type == 'c' ? "" : length.substr(0, length == "hh" ? 2 : 1);
  return format_text((spec + narrow + type).c_str(), next_argument<u32>(thread, site, arguments));
}

}  // namespace

std::string read_string(Thread& thread, u32 site, u64 address) {
  std::string text;
  while (const char next = next_argument<char>(thread, site, &address)) text += next;
  return text;
}

u32 kb_printf(Thread& thread, u32 site, u64 format_address, u64 arguments) {
  const std::string format = read_string(thread, site, format_address);
  std::string text;
  u32 count = 0;
  for (const char* at = format.c_str(); *at;) {
    if (*at != '%' || at[1] == '%') {
      text += *at;
      at += *at == '%' ? 2 : 1;
      continue;
    }
    const char* start = at++;
    std::string spec = "%";
    const auto take = [&](const char* characters, size_t most) {
      const size_t length = std::min(std::strspn(at, characters), most);
      return std::string(std::exchange(at, at + length), length);
    };
    const auto take_number = [&] {
      if (take("*", 1).empty()) return take("0123456789", 3);
      return std::to_string(next_argument<s32>(thread, site, &arguments) % 1000);
    };
    spec += take("-+ #0", 5);
    spec += take_number();
    if (!take(".", 1).empty()) {
      const std::string precision = take_number();
      if (precision[0] != '-') spec += "." + precision;
    }
    const std::string length = take("hlzjt", 2);
    if (*at && std::strchr("diouxXcpseEfFgGaA", *at)) {
      text += convert(thread, site, spec, length, *at++, &arguments);
      ++count;
    } else {
      text.append(start, at);
    }
  }

  Launch& launch = *lane_of(thread).cluster->launch;
  const std::lock_guard guard(launch.mutex);
  std::string& printed = launch.history->printed;
  if (printed.size() > max_printed_bytes) return count;
  printed += text;
  if (printed.size() > max_printed_bytes) {
    printed.resize(max_printed_bytes);
    printed += "\n(the rest is left out)\n";
  }
  return count;
}

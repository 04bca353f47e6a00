// Ending a launch early, and saying why.
#include <cstdarg>
#include <cstdio>

#include "machine.hpp"

std::string text(const char* format, ...) {
  char buffer[sizeof(Outcome::message)];
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(buffer, sizeof buffer, format, arguments);
  va_end(arguments);
  return buffer;
}

std::string describe_thread(const Launch& launch, u32 cluster, u32 thread) {
  u32 place[7][3];
  place_block(launch, cluster - 1, thread / launch.block_threads, place);
  const u32 *block = place[u32(Special::ctaid)], *size = launch.block,
            n = thread % launch.block_threads;
  return text("thread (%u, %u, %u) of block (%u, %u, %u)", n % size[0], n / size[0] % size[1],
              n / size[0] / size[1], block[0], block[1], block[2]);
}

void stop(Launch& launch, Ending ending, u32 site, const std::string& message, u32 other_site) {
  if (!launch.stopped.exchange(true)) {
    *launch.outcome = {ending, site, other_site, {}};
    message.copy(launch.outcome->message, sizeof(Outcome::message) - 1);
  }
  throw Stop();
}

void fault(Lane& lane, u32 site, const std::string& what, u32 other_site) {
  Launch& launch = *lane.cluster->launch;
  stop(launch, Ending::fault, site,
       describe_thread(launch, lane.cluster->id, lane.number) + " " + what, other_site);
}

void kb_trap(Thread& thread, u32 site, const char* what) { fault(lane_of(thread), site, what); }

void kb_unsupported(Thread& thread, u32 site) {
  stop(*lane_of(thread).cluster->launch, Ending::unsupported, site, "");
}

void kb_assert_failed(Thread& thread, u32 site, u64 message) {
  std::string condition;
  for (char next; kb_load(thread, site, message++, &next, 1, weak), next;) condition += next;
  fault(lane_of(thread), site, "fails the assertion `" + condition + "`");
}

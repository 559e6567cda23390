// The open communicators, by number. A compiled graph holds the number, and so no address of this process.
#pragma once

#include "allreduce/params.h"
#include "host/call.h"

namespace fi::allreduce {

struct OpenLink {
  Link link;
  Capacity capacity;
  int device;
};

// Raises if the link is closed, or if one of its kernels has timed out.
OpenLink healthy_link(const char* op, int64_t number);

}  // namespace fi::allreduce

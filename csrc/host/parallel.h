// torch's thread pool, for CPU kernels, which include none of torch's headers.
#pragma once

#include <cstdint>
#include <functional>

namespace fi {

// Calls `body(begin, end)` on runs of at least `grain` indices. An exception in `body` loses its message.
void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body);

int thread_count();

}  // namespace fi

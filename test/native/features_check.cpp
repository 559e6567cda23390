// Prints each GPU's features, and the clusters that sampling and RMSNorm then use. choose_check.cpp does that
// for attention.
#include <cstdio>

#include "gpus.h"
#include "norm/layout.h"
#include "sampling/plan.h"

using namespace fi;

namespace {

void print(const char* name, const DeviceCaps& caps) {
  sampling::Params p{};
  p.requests = 16, p.vocab = 151936, p.top_k_factor = 50, p.aligned = true;
  const sampling::Plan plan = make_plan(p, caps);
  std::printf("%s: %d KB%s%s%s; sampling %d x %d KB; norm %d\n", name, caps.shared_per_block >> 10,
              caps.pdl ? ", PDL" : "", caps.clusters ? ", clusters" : "", caps.wgmma ? ", wgmma" : "",
              plan.cluster.value, plan.shared_bytes >> 10,
              norm::choose_layout(1 << 17, 0, caps.clusters).cluster);
}

}  // namespace

int main() {
  for (const auto& [name, caps] : kGpus) print(name, caps);
  print("H100 with 8.0's code", caps_of(kH100Device, {80, 90, false}));
  print("H100 with Blackwell's code", caps_of(kH100Device, {90, 90, false}));
  print("B200 with 8.0's code", cuda::caps_of({148, 228 << 10, 227 << 10, 126 << 20}, {80, 100, true}));
}

// The prefill kernel's three producer warps: one each copies q, K and V.
#pragma once

#include "attention/common/paged_kv.cuh"
#include "attention/common/query.cuh"
#include "attention/sm90/prefill/shared.cuh"
#include "cuda/widen.cuh"

namespace fi::attention::prefill {

// Copies 32 rows, of which lane i knows the i-th, to `kPanels` panels from `to` on. A null row, and the bytes
// from `bytes` on, become zeros.
template <class Tile, int kPanels = Tile::kCount>
__device__ __forceinline__ void copy_rows(uint32_t to, const char* rows, int bytes) {
  // A lone warp waits for each address that it fetches, so a row has few lanes, and each makes many copies.
  constexpr int kLanes = 4, kAtOnce = 32 / kLanes;
  const unsigned lane = threadIdx.x % 32, chunk = lane % kLanes, own = lane / kLanes;
  const uint32_t exist = __ballot_sync(cuda::kAllLanes, rows != nullptr) >> own;
#pragma unroll
  for (int row = 0; row < 32; row += kAtOnce) {
    const uintptr_t start = __shfl_sync(cuda::kAllLanes, reinterpret_cast<uintptr_t>(rows), row + own);
    const char* from = reinterpret_cast<const char*>(start + 16 * chunk);
    const int left = exist & 1u << row ? bytes - 16 * int(chunk) : 0;
#pragma unroll
    for (int i = 0; i < 8 * kPanels; i += kLanes) {
      const uint32_t place = to + Tile::offset(row % 8 + own, i % 8 + chunk) + row / 8 * 1024;
      cuda::cp_async(place + i / 8 * Tile::kPanelBytes, from + 16 * i, 16 * i >= left);
    }
  }
}

// FP8 lands in a tile's last panels, from this one on.
template <class Tile>
constexpr int kFirstFp8Panel = Tile::kCount / 2;

// For a whole warp. Each panel is made from half of one of FP8, and overwrites only what has been read.
template <DType kType, class Tile>
__device__ __forceinline__ void widen_in_place(Tile& tile) {
  using cuda::kAtomBytes;
  constexpr int kBatch = 4;
  const auto chunk = [&](int at) -> uint4& { return *reinterpret_cast<uint4*>(tile.bytes + at); };
  const unsigned row = threadIdx.x % 8, quarter = threadIdx.x % 32 / 8;
#pragma unroll 1
  for (int panel = 0; panel < Tile::kCount; ++panel) {
    const int from = Tile::offset(row, 8 * kFirstFp8Panel<Tile> + 4 * panel + quarter);
    const int to = Tile::offset(row, 8 * panel + 2 * quarter);
#pragma unroll
    for (int at = 0; at < Tile::kPanelBytes; at += kBatch * kAtomBytes) {
      uint4 raw[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) raw[i] = chunk(from + at + i * kAtomBytes);
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        chunk(to + at + i * kAtomBytes) = cuda::widen_e4m3_to<kType>(raw[i].x, raw[i].y);
        chunk((to ^ 16) + at + i * kAtomBytes) = cuda::widen_e4m3_to<kType>(raw[i].z, raw[i].w);
      }
    }
  }
}

// A bad page spoils its whole request, so a work tile must know of those that it does not read too. Its
// splits share out the table, and the combine spreads the NaN.
__device__ __forceinline__ bool has_bad_data(const Params& p, const WorkTile& work) {
  const Segment& s = work.segment;
  const Request& r = s.request;
  bool bad = r.fault != Fault::none;
  if (p.ragged() || r.first_key == r.length) return bad;
  const int first_page = p.page_size.quotient(r.first_key), last_page = p.page_size.quotient(r.length - 1);
  const int share = unsigned(last_page - first_page) / work.splits + 1;
  const int begin = first_page + work.split * share, last = lesser(begin + share - 1, last_page);
#pragma unroll 1
  for (int first = begin + threadIdx.x % 32; first <= last; first += 4 * 32) {
    PageId ids[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      ids[i] = PageId::of_entry(p, table_row(p, s.index), lesser(first + 32 * i, last), true);
#pragma unroll
    for (const PageId& id : ids) bad |= id.page() >= uint32_t(p.pages);
  }
  return __any_sync(cuda::kAllLanes, bad);
}

template <class C>
__device__ __forceinline__ void produce_q(const Params& p, Shared<C>& shared) {
  int checked = -1;
  bool poisoned;
#pragma unroll 1
  for (unsigned n = 0; const WorkTile* work = shared.work.await(n); ++n) {
    const auto row_at = [&](int first) {
      return QueryRow::of(p, work->segment, work->tile, first + threadIdx.x % 32);
    };
#pragma unroll 1
    for (int first = 0; !C::kQInRegisters && n > 0 && first < C::kRows; first += 32)
      row_at(first).prefetch(p, work->segment);
    shared.q_pipeline.producer_acquire(n);
#pragma unroll 1
    for (int first = 0; first < C::kRows; first += 32) {
      const QueryRow row = row_at(first);
      copy_rows<typename C::Queries>(shared.q.address() + 128 * first,
                                     row.exists ? row.in(p.q, work->segment) : nullptr, 2 * p.head_dim);
    }
    cuda::cp_async_wait_all();
    cuda::fence_proxy_async();
    shared.q_pipeline.producer_commit(n);

    if (checked != work->segment.index) poisoned = has_bad_data(p, *work);
    checked = work->splits == 1 ? work->segment.index : -1;
    if (threadIdx.x % 32 == 0) shared.work[n].poisoned = poisoned;
    shared.page_checks.producer_commit(n);
    shared.work.consumer_release(n);
  }
}

// Copies K, or V if `is_v`: in boxes by TMA, or row by row where pages are no multiple of 8 tokens.
template <class C, class Tile, bool kFp8>
class KvProducer {
  static constexpr int kStages = C::kStages;
  // Where the copies go.
  static constexpr int kFirstPanel = kFp8 ? kFirstFp8Panel<Tile> : 0, kPanels = Tile::kCount - kFirstPanel;

 public:
  __device__ KvProducer(const Params& p, const Launch& l, const TensorMaps& maps, Shared<C>& shared,
                        bool is_v)
      : p(p),
        l(l),
        is_v(is_v),
        map(is_v ? maps.v : maps.k),
        shared(shared),
        buffers(reinterpret_cast<Tile*>(is_v ? shared.v[0].bytes : shared.k[0].bytes)),
        pipeline(is_v ? shared.v_pipeline : shared.k_pipeline) {}

  __device__ __forceinline__ void operator()() {
    if (C::kGeneral && l.box_keys == 0) {
      each_work_tile([&](int key, int steps) { copy_by_rows(key, steps); });
    } else {
      each_work_tile([&](int key, int steps) { copy_by_boxes(key, steps); });
    }
  }

 private:
  static constexpr int kLeadSteps = 4;  // Enough to hide the claim of the next work tile.

  const Params& p;
  const Launch& l;
  const bool is_v;
  const CUtensorMap& map;
  Shared<C>& shared;
  Tile* const buffers;
  cuda::Pipeline<kStages>& pipeline;
  const int lane = threadIdx.x % 32;
  const WorkTile* work;
  unsigned step = 0, edges = 0;

  __device__ Tile& buffer(unsigned n) const { return buffers[n % kStages]; }
  __device__ uint32_t first_panel() const { return buffer(step).address() + kFirstPanel * Tile::kPanelBytes; }

  template <class Copy>
  __device__ __forceinline__ void each_work_tile(Copy copy) {
#pragma unroll 1
    for (unsigned n = 0; (work = shared.work.await(n)); ++n) {
      copy(cuda::uniform(work->first_key), cuda::uniform(work->steps));
      shared.work.consumer_release(n);
    }
  }

  // `start(key)` starts the copies of `step`, and `finish(n, key)` hands those of step n on. With `kLag` 1
  // the next step's copies travel meanwhile, or each step would wait out the memory's whole latency.
  template <int kLag, class Start, class Finish>
  __device__ __forceinline__ void each_step(int key, int steps, Start start, Finish finish) {
    const int lead = lesser(steps, kLeadSteps);
#pragma unroll 1
    for (int left = steps; left > -kLag; --left, ++step, key += C::kKeys) {
      if (!is_v && left == lead && cuda::elect_one()) shared.work_wanted.arrive();
      if (kLag == 0 || left > 0) start(key);
      if (kLag == 0 || left < steps) finish(step - kLag, key - kLag * C::kKeys);
    }
    step -= kLag;
  }

  // Landing `n` signals that copies which this warp must still work on have arrived.
  __device__ cuda::Mbarrier& landed(unsigned n) const { return shared.landed[is_v][n % 2]; }

  __device__ __forceinline__ PageId look_up(int key) const { return PageId::of_key(p, work->segment, key); }
  __device__ __forceinline__ KvSlot place(int key, PageId ids) const {
    return KvSlot::of(p, work->segment.request.k_first, key, ids.page());
  }
  // Where the tile's columns begin in a row of the cache.
  __device__ int first_byte() const {
    return is_v && C::kValueDim == kMaxTileColumns ? cuda::uniform(work->first_column) * (kFp8 ? 1 : 2) : 0;
  }

  // Lane i finds box i. A page that does not exist gives zeros, and `has_bad_data` spoils its request.
  __device__ __forceinline__ void copy_by_boxes(int key, int steps) {
    const int first_key = cuda::uniform(work->segment.request.first_key),
              length = cuda::uniform(work->segment.request.length);
    const int head = cuda::uniform(work->tile.kv_head);
    PageId ids = look_up(key + lane * l.box_keys);
    // A box that reaches outside the request's keys may bring NaN. Masks remove it from K but not from V.
    const auto at_edge = [&](int key) {
      const auto cuts_box = [&](int edge) {
        return unsigned(edge - key) < C::kKeys && (edge & (l.box_keys - 1));
      };
      return is_v && (cuts_box(first_key) || cuts_box(length));
    };
    const auto start = [&](int key) {
      const int own = key + lane * l.box_keys;
      KvSlot at = place(own, ids);
      if (!at.exists(p) || own + l.box_keys <= first_key) at.page = ~0u;
      ids = look_up(own + C::kKeys);
      pipeline.producer_acquire(step);
      start_boxes(at, head,
                  kFp8           ? landed(step)
                  : at_edge(key) ? landed(edges)
                                 : pipeline.full[step % kStages]);
    };
    // A lag takes three stages: one is being read, one widened and one filled.
    each_step<(kFp8 && kStages > 2)>(key, steps, start, [&](unsigned n, int key) {
      if (!kFp8 && !at_edge(key)) return;
      const unsigned landing = kFp8 ? n : edges++;
      landed(landing).wait(landing / 2 % 2);
      if constexpr (kFp8) widen_in_place<C::kType>(buffer(n));
      __syncwarp();
      if (at_edge(key))
        clear_rows(buffer(n), 0, first_key - key), clear_rows(buffer(n), length - key, C::kKeys);
      cuda::fence_proxy_async();
      pipeline.producer_commit(n);
    });
  }

  __device__ __forceinline__ void start_boxes(const KvSlot& own, int head, cuda::Mbarrier& barrier) const {
    const int first_pair = first_byte() / 2;
    const auto start = [&]<int kBoxes>(int first) {
      int2 boxes[kBoxes];
#pragma unroll
      for (int i = 0; i < kBoxes; ++i) {
        boxes[i] = {__shfl_sync(cuda::kAllLanes, int(own.token), first + i),
                    __shfl_sync(cuda::kAllLanes, int(own.page), first + i)};
      }
      const bool leads = cuda::elect_one();
      if (first == 0) barrier.follow(leads);
      if (!leads) return;
      if (first == 0) cuda::arrive_expect_tx(barrier, kPanels * Tile::kPanelBytes);
#pragma unroll
      for (int i = 0; i < kBoxes * kPanels; ++i) {
        const int box = i / kPanels, panel = i % kPanels;
        cuda::tma_load_4d(first_panel() + panel * Tile::kPanelBytes + 128 * (first + box) * l.box_keys, map,
                          {first_pair + 64 * panel, boxes[box].x, head, boxes[box].y}, barrier, l.policy);
      }
    };
    const bool in_fours = l.box_keys <= C::kKeys / 4;
#pragma unroll 1
    for (int box = 0; box * l.box_keys < C::kKeys; box += in_fours ? 4 : 1) {
      in_fours ? start.template operator()<4>(box) : start.template operator()<1>(box);
    }
  }

  __device__ __forceinline__ void clear_rows(Tile& tile, int first, int end) const {
#pragma unroll 1
    for (int chunk = 8 * clamp(first, 0, C::kKeys) + lane; chunk < 8 * clamp(end, 0, C::kKeys); chunk += 32) {
#pragma unroll
      for (int i = 0; i < Tile::kCount; ++i)
        reinterpret_cast<uint4*>(tile.bytes + i * Tile::kPanelBytes)[chunk] = {};
    }
  }

  // Lane i finds row i of every 32. The next step's pages are looked up while this one's rows travel.
  __device__ __forceinline__ void copy_by_rows(int key, int steps) {
    constexpr int kGroups = C::kKeys / 32;
    const int skipped = first_byte(),
              bytes = (is_v ? p.value_dim : p.head_dim) * size_of(p.cache_dtype) - skipped;
    const char* rows[kGroups];
    const auto look_up_step = [&] {
      PageId ids[kGroups];
#pragma unroll
      for (int i = 0; i < kGroups; ++i) ids[i] = look_up(key + 32 * i);
      const int first_key = work->segment.request.first_key, head = work->tile.kv_head;
#pragma unroll
      for (int i = 0; i < kGroups; ++i, key += 32) {
        const KvSlot at = place(key, ids[i]);
        const char* row = (is_v ? p.v : p.k).at(at.page, at.token, head) + skipped;
        rows[i] = at.exists(p) & (key >= first_key) ? row : nullptr;
      }
    };
    key += lane;
    look_up_step();
    // These copies are bound by their own instructions, and gain nothing from a lag.
    const auto start = [&](int) {
      pipeline.producer_acquire(step);
#pragma unroll
      for (int i = 0; i < kGroups; ++i)
        copy_rows<Tile, kPanels>(first_panel() + 128 * 32 * i, rows[i], bytes);
      look_up_step();
    };
    each_step<0>(0, steps, start, [&](unsigned n, int) {
      cuda::cp_async_wait_all();
      __syncwarp();
      if constexpr (kFp8) widen_in_place<C::kType>(buffer(n));
      cuda::fence_proxy_async();
      pipeline.producer_commit(n);
    });
  }
};

}  // namespace fi::attention::prefill

// MLA for tiles of one or two bands of 16 query rows. A band's four math warps share each stage of 32 keys:
// each takes a quarter of the columns in both products, and a quarter of the rows in the softmax between
// them.
//
// These rows would fill a quarter or half of a wgmma tile, and the memory is their bound anyway. Copying by
// rows reaches the same bandwidth as TMA, and serves FP8 and every page size and alignment as well.
#include "attention/mla/config.h"
#include "attention/streaming.cuh"
#include "cuda/mma.cuh"

namespace fi::attention::mla {
namespace {

constexpr int kBandRows = 16, kBandWarps = 4, kStageKeys = 32;

// Widening FP8 keeps one band's warps too busy for the memory, so those blocks are small enough to pair up.
constexpr int loader_warps(DType cache) { return cache == DType::e4m3 ? 2 : 4; }

template <DType kCacheType, int kPaddedValueDim, int kTileRows, bool kBatchInvariant = false>
struct Config {
  static constexpr bool kInvariant = kBatchInvariant;
  static constexpr DType kCache = kCacheType;
  static constexpr bool kFp8 = kCache == DType::e4m3;
  static constexpr DType kMath = kFp8 ? DType::f16 : kCache;
  static constexpr int kBands = kTileRows / kBandRows, kMathWarps = kBands * kBandWarps;
  static constexpr int kLoaderWarps = loader_warps(kCache), kThreads = 32 * (kMathWarps + kLoaderWarps);
  // Warp w takes the w-th 16 of every 64 columns.
  static constexpr int kValueSlices = kPaddedValueDim / 64, kKeySlices = kValueSlices + kRopeDim / 64;
  static constexpr int kSliceBytes = 64 * size_of(kCache), kRowBytes = kKeySlices * kSliceBytes;
  using Stage = Rows<kStageKeys, kRowBytes>;

  // An item is what one thread holds of a row in two slices.
  struct Items {
    static constexpr int kColumns = 8, kPerRow = kPaddedValueDim / kColumns;
    static __device__ int column(int item, int pair) {
      const int within = kFp8 ? item % 4 * 4 + pair % 2 * 2 : item % 4 * 2 + pair % 2 * 8;
      return item / 16 * 128 + pair / 2 * 64 + item / 4 % 4 * 16 + within;
    }
  };
};

template <class C>
struct Copier {
  static constexpr int kKeys = kStageKeys / C::kLoaderWarps;
  using Share = Rows<kKeys, C::kRowBytes>;

  const Params& p;

  __device__ Copier(const Params& p, const Tile&) : p(p) {}
  __device__ const char* row(const Place& place) const { return place.row(p, p.k, p.k.data); }
  __device__ int bytes() const { return p.head_dim * size_of(C::kCache); }

  __device__ __forceinline__ void prefetch(const Place& place, int keys) const {
    Share::prefetch(row(place), keys, bytes());
  }
  __device__ __forceinline__ void copy(uint32_t to, const Place& place, int keys,
                                       cuda::CachePolicy policy) const {
    Share::copy(to, row(place), keys, bytes(), policy);
  }
  __device__ __forceinline__ void copy_unaligned(uint8_t* to, const Place& place, int keys) const {
    Share::copy_unaligned(to, row(place), keys, bytes());
  }
};

// What a band's warps pass to each other. Rows are padded against bank conflicts.
struct Exchange {
  alignas(16) float dots[kBandWarps][kBandRows][kStageKeys + 8];
  alignas(16) uint16_t weights[kBandRows][kStageKeys + 8];
  float shrink[kBandRows];
  float2 statistics[kBandRows];
  Destination destinations[kBandRows];
};

template <class C>
class Accumulator {
  static constexpr int kLaneColumns = C::kFp8 ? 4 : 2;

  const Params& p;
  Exchange& exchange;
  const int band, warp, lane = threadIdx.x % 32, g = lane / 4, c = lane % 4;
  const uint16_t* q_rows[2];
  int q_columns[2];
  uint4 q[C::kKeySlices];
  float q_scale[2] = {1, 1};
  float out[C::kValueSlices][2][4] = {};
  // In the softmax, eight lanes take a row, and a lane four keys.
  const int softmax_row = 4 * warp + lane / 8;
  float reference = kNoScore, weight = 0, factor;
  KeyRange visible;

 public:
  // Reads nothing, so it can run ahead of the dependency wait.
  __device__ __forceinline__ Accumulator(const Params& p, Exchange& exchange, int band, int warp,
                                         const Segment& s, const Tile& tile)
      : p(p), exchange(exchange), band(band), warp(warp) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const QueryRow row = QueryRow::of(p, s, tile, kBandRows * band + 8 * h + g);
      const int first = 16 * warp + kLaneColumns * c;
      q_rows[h] = reinterpret_cast<const uint16_t*>(row.in_q(p, s)) + first;
      q_columns[h] = row.exists ? p.head_dim - first : 0;
    }
    visible = visible_keys(p, s.request, QueryRow::of(p, s, tile, kBandRows * band + softmax_row).token);
  }

  __device__ void sync() const { cuda::sync_warps<32 * kBandWarps>(2 + band); }

  // Starts the loads, and does not wait for them.
  __device__ __forceinline__ void load_queries() {
    with_query_loader(p, [&](auto load_pair) {
#pragma unroll
      for (int i = 0; i < C::kKeySlices; ++i) {
        const int first = 64 * i, second = first + (C::kFp8 ? 2 : 8);
        const auto pair = [&](int h, int at) { return at < q_columns[h] ? load_pair(q_rows[h] + at) : 0; };
        q[i] = {pair(0, first), pair(1, first), pair(0, second), pair(1, second)};
      }
    });
    factor = p.k_scale[0];
  }

  __device__ __forceinline__ void begin() {
    factor = score_factor(p, factor);
    if (C::kFp8 && p.dtype == DType::bf16) {
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        q_scale[h] = narrow_to_f16([&](auto visit) {
#pragma unroll
          for (uint4& x : q) visit(h ? x.y : x.x), visit(h ? x.w : x.z);
        });
      }
    }
  }

  __device__ __forceinline__ void begin_next_leaf() {
    reference = kNoScore, weight = 0;
#pragma unroll
    for (int i = 0; i < 8 * C::kValueSlices; ++i) out[i / 8][i / 4 % 2][i % 4] = 0;
  }

  __device__ __forceinline__ void add_stage(uint32_t stage, int first_key) {
    multiply_keys(stage);
    sync();
    weigh(first_key + lane % 8 * 4);
    sync();
    rescale();
    multiply_values(stage);
  }

  // Calls `visit(row of the band, its destination, item within the row, partial)` for each item of this
  // thread.
  template <class Visit>
  __device__ __forceinline__ void finish(Visit visit) const {
    const float total = cuda::lanes_sum(weight, 1, 8);
    if (lane % 8 == 0) exchange.statistics[softmax_row] = {reference, total};
    sync();
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float2 statistics = exchange.statistics[8 * h + g];
      const Destination to = exchange.destinations[8 * h + g];
      if (!to.out) continue;
#pragma unroll
      for (int j = 0; j < C::kValueSlices / 2; ++j) {
        Partial<8> item{statistics.x, statistics.y};
#pragma unroll
        for (int e = 0; e < 8; ++e) {
          const auto& tiles = out[2 * j + e / 4];
          item.sum[e] = C::kFp8 ? tiles[e % 2][2 * h + e / 2 % 2] : tiles[e / 2 % 2][2 * h + e % 2];
        }
        visit(8 * h + g, to, 16 * j + 4 * warp + c, item);
      }
    }
    sync();
  }

 private:
  __device__ __forceinline__ void multiply_keys(uint32_t stage) const {
    float dots[kStageKeys / 8][4] = {};
    const uint32_t keys =
        stage + (C::kFp8 ? C::Stage::offset(lane, warp)
                         : C::Stage::offset(lane % 8 + lane / 16 * 8, 2 * warp + lane / 8 % 2));
#pragma unroll
    for (int i = 0; i < C::kKeySlices; ++i) {
      uint2 k[kStageKeys / 8];
      const uint4 x = cuda::load_matrices<false>(keys + i * C::kSliceBytes);
      if constexpr (C::kFp8) {
        const auto widen = [](uint32_t word) {
          return uint2{cuda::widen_e4m3(word), cuda::widen_e4m3(word >> 16)};
        };
        k[0] = widen(x.x), k[1] = widen(x.y), k[2] = widen(x.z), k[3] = widen(x.w);
      } else {
        const uint4 y = cuda::load_matrices<false>(keys + i * C::kSliceBytes + 16 * C::kRowBytes);
        k[0] = {x.x, x.y}, k[1] = {x.z, x.w}, k[2] = {y.x, y.y}, k[3] = {y.z, y.w};
      }
#pragma unroll
      for (int n = 0; n < 4; ++n) cuda::mma<C::kMath>(dots[n], q[i], k[n]);
    }
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const int n = j / 2, h = j % 2;
      *reinterpret_cast<float2*>(&exchange.dots[warp][8 * h + g][8 * n + 2 * c]) = {
          dots[n][2 * h] * q_scale[h], dots[n][2 * h + 1] * q_scale[h]};
    }
  }

  __device__ __forceinline__ void weigh(int key) {
    float s[4] = {};
#pragma unroll
    for (int w = 0; w < kBandWarps; ++w) {
      const float4 x = reinterpret_cast<const float4*>(exchange.dots[w][softmax_row])[lane % 8];
      s[0] += x.x, s[1] += x.y, s[2] += x.z, s[3] += x.w;
    }
    // Unlike an assignment, the addition keeps a poisoned NaN.
#pragma unroll
    for (int i = 0; i < 4; ++i) s[i] = fmaf(s[i], factor, visible.contains(key + i) ? 0 : -INFINITY);
    const float highest = fmaxf(fmaxf(s[0], s[1]), fmaxf(s[2], s[3]));
    float shrink = 1;
    if (__any_sync(cuda::kAllLanes, highest > reference + kSlack)) {
      const float higher = fmaxf(reference, cuda::lanes_max(highest, 1, 8));
      weight *= shrink = cuda::exp2_fast(reference - higher);
      reference = higher;
    }
#pragma unroll
    for (float& x : s) x = cuda::exp2_fast(x - reference);
    reinterpret_cast<uint2*>(exchange.weights[softmax_row])[lane % 8] = {cuda::pack(C::kMath, s[0], s[1]),
                                                                         cuda::pack(C::kMath, s[2], s[3])};
    if (lane % 8 == 0) exchange.shrink[softmax_row] = shrink;
    weight += (s[0] + s[1]) + (s[2] + s[3]);
  }

  __device__ __forceinline__ void rescale() {
    const float shrink[2] = {exchange.shrink[g], exchange.shrink[8 + g]};
    if (!__any_sync(cuda::kAllLanes, shrink[0] != 1 || shrink[1] != 1)) return;
#pragma unroll
    for (int i = 0; i < 8 * C::kValueSlices; ++i) out[i / 8][i / 4 % 2][i % 4] *= shrink[i / 2 % 2];
  }

  __device__ __forceinline__ void multiply_values(uint32_t stage) {
    const uint32_t weights = cuda::shared_address(&exchange.weights[lane % 16][lane / 16 * 8]);
    const uint4 w[2] = {cuda::load_matrices<false>(weights), cuda::load_matrices<false>(weights + 32)};
    const uint32_t values =
        stage + (C::kFp8 ? C::Stage::offset(lane, warp) : C::Stage::offset(lane % 16, 2 * warp + lane / 16));
#pragma unroll
    for (int i = 0; i < C::kValueSlices; ++i) {
      uint2 v[2][2];  // By half of the keys, and by tile of columns.
      const uint4 x = cuda::load_matrices<true>(values + i * C::kSliceBytes);
      if constexpr (C::kFp8) {
        // Each word has two columns of two keys. The even columns make one tile and the odd ones the other.
        const auto widen = [](uint32_t early, uint32_t late, uint2(&tiles)[2]) {
          early = __byte_perm(early, 0, 0x3120), late = __byte_perm(late, 0, 0x3120);
          tiles[0] = {cuda::widen_e4m3(early), cuda::widen_e4m3(late)};
          tiles[1] = {cuda::widen_e4m3(early >> 16), cuda::widen_e4m3(late >> 16)};
        };
        widen(x.x, x.y, v[0]), widen(x.z, x.w, v[1]);
      } else {
        const uint4 y = cuda::load_matrices<true>(values + i * C::kSliceBytes + 16 * C::kRowBytes);
        v[0][0] = {x.x, x.y}, v[0][1] = {x.z, x.w}, v[1][0] = {y.x, y.y}, v[1][1] = {y.z, y.w};
      }
#pragma unroll
      for (int j = 0; j < 4; ++j) cuda::mma<C::kMath>(out[i][j % 2], w[j / 2], v[j / 2][j % 2]);
    }
  }
};

template <class C>
class Block : StreamingBlock<C::kThreads, typename C::Items, C::kInvariant> {
  using Items = typename C::Items;
  using Base = StreamingBlock<C::kThreads, Items, C::kInvariant>;
  static constexpr int kMathWarps = C::kMathWarps;
  using Base::guessing, Base::l, Base::lane, Base::p, Base::t, Base::warp;

 public:
  struct Shared : Base::Shared {
    Ring ring;
    Exchange exchanges[C::kBands];
  };

  __device__ Block(const Params& p, const Streaming& l, Shared& shared, uint8_t* stages)
      : Base(p, l, shared), shared(shared), stages(stages) {}

  __device__ __forceinline__ void operator()() {
    if (warp == kMathWarps && lane < kMaxStages) {
      shared.ring.full[lane].init(32 * C::kLoaderWarps);
      shared.ring.empty[lane].init_for_warps(kMathWarps);
    }
    this->run(32 * kMathWarps, [&](Segment& s) {
      if (warp < kMathWarps) return compute(s);
      const int key_offset = (warp - kMathWarps) * Copier<C>::kKeys;
      return this->template load<Copier<C>>(s, shared.ring, this->member(blockIdx.x), key_offset,
                                            stages + key_offset * C::kRowBytes, C::Stage::kBytes);
    });
  }

 private:
  Shared& shared;
  uint8_t* const stages;

  __device__ __forceinline__ bool compute(Segment& s) {
    const int band = C::kBands == 1 ? 0 : warp >> 2, first_row = kBandRows * band;
    Exchange& exchange = shared.exchanges[band];
    cuda::RingPosition at;
    do {
      const Tile tile = Tile::of(p, t, s, this->member(blockIdx.x));
      Accumulator<C> accumulator(p, exchange, band, warp & 3, s, tile);
      const Part part = part_of(t, s);
      if (guessing) cuda::wait_for_inputs();
      if (!this->confirm(guessing && warp == kMathWarps - 1, [&] { accumulator.load_queries(); }))
        return false;
      if (s.empty()) continue;

      if ((warp & 3) == 0 && lane < kBandRows)
        exchange.destinations[lane] = Destination::of(p, s, QueryRow::of(p, s, tile, first_row + lane));
      accumulator.begin();
      const int first = s.first_step * kStageKeys, end = s.end_step * kStageKeys;
      const Segment& parked = this->park(s);
      if constexpr (C::kInvariant) {
        tally_leaves(accumulator, at, first, end, leaf_steps(t.steps(s.request)) * kStageKeys);
        deliver_total(accumulator, part, exchange);
      } else if (add_keys(accumulator, at, first, end); part == kWhole) {
        accumulator.finish([&](int, const Destination& to, int item, const Partial<8>& sum) {
          to.write<Items>(p, item, sum);
        });
      } else {
        accumulator.finish([&](int row, const Destination&, int item, const Partial<8>& sum) {
          this->post(part, (first_row + row) * Items::kPerRow + item, sum);
        });
      }
      s = parked;
    } while (this->advance(s));
    return true;
  }

  __device__ __forceinline__ void add_keys(Accumulator<C>& accumulator, cuda::RingPosition& at, int first,
                                           int end) {
#pragma unroll 1
    for (int key = first; key < end; key += kStageKeys) {
      shared.ring.full[at.stage].wait(at.parity);
      accumulator.add_stage(cuda::shared_address(stages + at.stage * C::Stage::kBytes), key);
      __syncwarp();
      shared.ring.empty[at.stage].arrive_as_warp(lane == 0);
      at.advance(l.stages);
    }
  }

  __device__ __forceinline__ void tally_leaves(Accumulator<C>& accumulator, cuda::RingPosition& at, int first,
                                               int end, int leaf_keys) {
    static_assert(C::kBands == 1);
#pragma unroll 1
    for (int key = first; key < end; key += leaf_keys) {
      add_keys(accumulator, at, key, lesser(key + leaf_keys, end));
      accumulator.finish([&](int row, const Destination&, int item, const Partial<8>& leaf) {
        const auto running = this->running_total(stages, row * Items::kPerRow + item);
        const auto tally = Tally<8>::of(leaf.reference, leaf.weight, leaf.sum);
        running.store(key == first ? tally : tally + running.load());
      });
      accumulator.begin_next_leaf();
    }
  }

  __device__ __forceinline__ void deliver_total(const Accumulator<C>& accumulator, Part part,
                                                const Exchange& exchange) {
#pragma unroll 1
    for (unsigned item = threadIdx.x; item < kBandRows * Items::kPerRow; item += 32 * kBandWarps) {
      const Destination to = exchange.destinations[item / Items::kPerRow];
      if (!to.out) break;
      const auto running = this->running_total(stages, item);
      this->deliver(part, to, item, running.load());
      running.clear();
    }
    accumulator.sync();
  }
};

template <class C>
__global__ void __launch_bounds__(C::kThreads, C::kFp8&& C::kBands == 1 && !C::kInvariant ? 2 : 1)
    few_rows_kernel(const __grid_constant__ Params p, const __grid_constant__ Streaming l) {
  __shared__ typename Block<C>::Shared shared;
  extern __shared__ __align__(128) uint8_t stages[];
  static_assert(C::kBands > 1 || sizeof(shared) <= kMostStaticSharedBytes);
  Block<C>(p, l, shared, stages)();
}

template <class C>
void launch_config(const Params& p, const Streaming& l, Gpu gpu) {
  cuda::launch<few_rows_kernel<C>>({l.grid.blocks(), C::kThreads, l.shared_bytes}, gpu, p, l);
}

template <DType kCache, int kValueDim>
void launch_for_dim(const Params& p, const Streaming& l, Gpu gpu) {
  if (p.batch_invariant) return launch_config<Config<kCache, kValueDim, 16, true>>(p, l, gpu);
  if (l.grid.tiling.rows_log2 == 4) return launch_config<Config<kCache, kValueDim, 16>>(p, l, gpu);
  launch_config<Config<kCache, kValueDim, 32>>(p, l, gpu);
}

template <DType kCache>
void launch(const Params& p, const Streaming& l, Gpu gpu) {
  padded_value_dim(p) == 256 ? launch_for_dim<kCache, 256>(p, l, gpu)
                             : launch_for_dim<kCache, 512>(p, l, gpu);
}

}  // namespace

Streaming choose_few_rows(const Params& p, int device) {
  const int rows = greater(p.max_q_len * p.group.value, 1), dim = padded_value_dim(p);
  // A second band, or a second block, needs the shared memory that a running total takes or other GPUs lack.
  const bool has_room = cuda::limits(device).hopper && !p.batch_invariant;
  const int tile_rows = has_room && rows > kBandRows && p.tactic.shape != Tactic::Shape::small ? 32 : 16,
            tiles = ceil_div(rows, tile_rows);
  const int team_log2 = lesser(ceil_log2(tiles), 3);
  const int64_t units = int64_t{greater(p.batch, 1)} * ceil_div(tiles, 1 << team_log2);
  const bool pairs_up =
      has_room && p.cache_dtype == DType::e4m3 && rows <= kBandRows && 4 * units >= most_blocks(device);
  const int items = lesser(rows, tile_rows) * dim / 8;
  Streaming l{};
  l.grid = {
      {ceil_log2(tile_rows), team_log2, ceil_log2(kStageKeys), p.batch > 8 ? 2 : 1},
      {nullptr, items * (p.batch_invariant ? items_per_tally(8) : 1)},
      choose_teams(p, units, lesser((pairs_up ? 2 : 1) * most_blocks(device), kMaxBlocks) >> team_log2, 64),
      team_log2};
  // More in flight than saturates the memory only shares it out less evenly.
  const int ring_bytes = (pairs_up                                                           ? 40
                          : (rows > kBandRows || p.batch_invariant) != p.tactic.flips_memory ? 112
                                                                                             : 80)
                         << 10;
  l.choose(p, !pairs_up, kStageKeys / loader_warps(p.cache_dtype),
           kStageKeys * (dim + kRopeDim) * size_of(p.cache_dtype), ring_bytes, items * sizeof(Tally<8>),
           tiles == 1, device);
  return l;
}

void attend_few_rows(const Params& p, const Streaming& l, Gpu gpu) {
  if (p.cache_dtype == DType::f16) return launch<DType::f16>(p, l, gpu);
  if (p.cache_dtype == DType::bf16) return launch<DType::bf16>(p, l, gpu);
  launch<DType::e4m3>(p, l, gpu);
}

}  // namespace fi::attention::mla

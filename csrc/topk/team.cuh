// How the blocks and warps of unsorted.cu share out a row.
#pragma once

#include "topk/cluster.cuh"
#include "topk/tile.cuh"

namespace fi::topk {

// Up to this many tiles, every block of a cluster selects from the whole row, which is quicker than their
// exchanges.
constexpr int kFewTiles = 8;

// The warps that work on a row. The host knows only its width, so it may have launched more.
struct Team {
  Cluster cluster;
  int warps_log2, warp;
  Cluster writers{};  // The blocks that have the same list, and each write a share of it.

  __device__ int warps() const { return 1 << warps_log2; }
  __device__ int threads() const { return 32 << warps_log2; }
  // The places of a list that each warp writes.
  __device__ int part_of(int count) const {
    return 32 * (((count - 1) >> (5 + warps_log2 + writers.size_log2)) + 1);
  }
};

// A block's run of tiles, which its warps take in turn.
template <DType kType>
struct Share : Team {
  Tiles<kType> tiles;
  int first, end;

  // `team` is the launch's.
  static __device__ __forceinline__ Share of(const Tiles<kType>& tiles, Team team) {
    if (tiles.count() <= kFewTiles) team.writers = team.cluster, team.cluster = {};
    const int each = (tiles.count() + team.cluster.size() - 1) >> team.cluster.size_log2,
              first = each * team.cluster.rank;
    team.warps_log2 = lesser(team.warps_log2, each > 16 ? 5 : each > 8 ? 4 : 3);
    return {team, tiles, first, lesser(first + each, tiles.count())};
  }

  // Before `first` if this warp has none.
  __device__ int last_tile() const { return first + warp + ((end - 1 - first - warp) & -warps()); }
};

}  // namespace fi::topk

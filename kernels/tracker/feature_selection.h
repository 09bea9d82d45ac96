// Host loops for greedy corner selection on a grid of regions. `arguments.context` is a CornerGrid.
// A corner's score is 0 once it is suppressed, and negative while it is masked.
#include "tracker/vectors.h"

constexpr int REGION_COUNT = REGIONS_PER_SIDE * REGIONS_PER_SIDE;

FUNCTION CornerGrid& get_grid(const Arguments& arguments) { return *static_cast<CornerGrid*>(arguments.context); }
FUNCTION Corner* get_corners(const CornerGrid& grid) { return static_cast<Corner*>(grid.corners); }

FUNCTION int get_region(const CornerGrid& grid, Vec2 pixel) {
  const int side_px = TILE_SIDE_PX * grid.region_side_tiles;
  return int(pixel.y) / side_px * REGIONS_PER_SIDE + int(pixel.x) / side_px;
}

template <class T> FUNCTION int find_max_region(const T (&values)[REGION_COUNT]) {
  int best_region = 0;
  T best_value = values[0];
  for (int region = 1; region < REGION_COUNT; ++region)
    if (values[region] > best_value) best_value = values[region], best_region = region;
  return best_region;
}

// Calls visit(score, is_near) for at least the corners within spacing_px of `pixel`.
template <class F> FUNCTION void for_each_nearby_corner(const CornerGrid& grid, Vec2 pixel, F visit) {
  const float spacing_px = grid.spacing_px;
  const float radius = spacing_px + TILE_SIDE_PX / 2;  // refinement moves a corner up to half a tile out of its tile
  const auto get_tile = [](float position, int count) { return clamp(int(position) / TILE_SIDE_PX, 0, count - 1); };
  const int left = get_tile(pixel.x - radius, grid.tile_columns), right = get_tile(pixel.x + radius, grid.tile_columns);
  for (int y = get_tile(pixel.y - radius, grid.tile_rows); y <= get_tile(pixel.y + radius, grid.tile_rows); ++y)
    for (int x = left; x <= right; ++x) {
      Corner& corner = get_corners(grid)[y * grid.tile_columns + x];
      visit(corner.score, squared_norm(corner.pixel - pixel) < square(spacing_px));
    }
}

// Counts a track in its region, and suppresses the corners near it.
FUNCTION void insert_track(CornerGrid& grid, Vec2 pixel) {
  ++grid.track_counts[get_region(grid, pixel)];
  for_each_nearby_corner(grid, pixel, [](float& score, bool is_near) { score *= !is_near; });
}

FUNCTION void insert_tracks(const Arguments& arguments) {
  CornerGrid& grid = get_grid(arguments);
  for (int& count : grid.track_counts) count = 0;
  for_each_track(arguments, 1 << TRACKED, [&](const Track& track) INLINED { insert_track(grid, track.pixel); });
}

// Updates each active masked point from its nearest track, and masks the corners near it.
template <class D, class M> FUNCTION void mask_corners(const Arguments& arguments, D get_distance, M advance_point) {
  CornerGrid& grid = get_grid(arguments);
  for (MaskedPoint& point : grid.masked_points) {
    if (!point.remaining_frames) continue;
    const Track* nearest = find_min_track(arguments, 1 << TRACKED, [&](const Track& track) INLINED {
                             return evaluate_scalar(get_distance, TrackReader{track}, as_floats(point));
                           }).track;
    const Vec2 flow = nearest ? nearest->flow : Vec2{};
    advance_point(as_floats(point), as_floats(flow), as_floats(point));
    for_each_nearby_corner(grid, point.pixel,
                           [](float& score, bool is_near) { score *= is_near && score > 0 ? -1 : 1; });
  }
}

FUNCTION void unmask_corners(const Arguments& arguments) {
  const CornerGrid& grid = get_grid(arguments);
  Corner* corners = get_corners(grid);
  for (int tile = 0; tile < grid.tile_columns * grid.tile_rows; ++tile)
    corners[tile].score = __builtin_fabsf(corners[tile].score);
}

// Finds the region's best corner, and sets its priority to get_priority(score, track count).
template <class P> FUNCTION void update_region(CornerGrid& grid, int region, P get_priority) {
  const int side = grid.region_side_tiles, left = region % REGIONS_PER_SIDE * side,
            top = region / REGIONS_PER_SIDE * side;
  const int right = minimum(left + side, grid.tile_columns), bottom = minimum(top + side, grid.tile_rows);
  float best_score = 0;
  int best_tile = 0;
  for (int y = top; y < bottom; ++y)
    for (int tile = y * grid.tile_columns + left; tile < y * grid.tile_columns + right; ++tile)
      if (const float score = get_corners(grid)[tile].score; score > best_score) best_score = score, best_tile = tile;
  grid.best_tiles[region] = best_tile;
  grid.priorities[region] = evaluate_scalar(get_priority, best_score, grid.track_counts[region]);
}

// Starts a track at the best corner of the region with the highest positive priority. Returns false if there is none.
template <class P, class S> FUNCTION bool fill_slot(CornerGrid& grid, Track& slot, P get_priority, S start_track) {
  for (int region; grid.priorities[region = find_max_region(grid.priorities)] > 0;) {
    // A track that started in an adjacent region may have suppressed this corner.
    const Corner corner = get_corners(grid)[grid.best_tiles[region]];
    if (corner.score > 0) insert_track(grid, corner.pixel);
    update_region(grid, region, get_priority);
    if (corner.score > 0) {
      update_track(slot, start_track, grid.next_id++, as_floats(corner.pixel), corner.score);
      return true;
    }
  }
  return false;
}

// Starts a track in each slot that has none in this frame. `is_successful` is false if the corners run out.
template <class P, class S> FUNCTION void fill_slots(const Arguments& arguments, P get_priority, S start_track) {
  CornerGrid& grid = get_grid(arguments);
  for (int region = 0; region < REGION_COUNT; ++region) update_region(grid, region, get_priority);
  grid.is_successful = true;
  for_each_track(arguments, ~(1 << TRACKED), [&](Track& slot) INLINED {
    grid.is_successful = grid.is_successful && fill_slot(grid, slot, get_priority, start_track);
  });
}

// Tries to move one slot from the region with the most tracks to the region with the highest priority.
// `is_successful` is false if a policy function declines, or if no corner is left.
template <class U, class K, class E, class P, class S>
FUNCTION void reassign_slot(const Arguments& arguments, U is_unbalanced, K get_eviction_key, E evict_track,
                            P get_priority, S start_track) {
  CornerGrid& grid = get_grid(arguments);
  const int source = find_max_region(grid.track_counts), target = find_max_region(grid.priorities);
  grid.is_successful = false;
  if (!evaluate_scalar(is_unbalanced, grid.track_counts[source], grid.track_counts[target])) return;
  Track* candidate = find_min_track(arguments, 1 << TRACKED, [&](const Track& track) INLINED {
                       const bool is_in_source = get_region(grid, track.pixel) == source;
                       return is_in_source ? evaluate_scalar(get_eviction_key, TrackReader{track}) : INF;
                     }).track;
  if (!candidate) return;
  update_track(*candidate, evict_track, grid.track_counts[source], grid.priorities[target]);
  if (candidate->state != FREE) return;
  --grid.track_counts[source];
  grid.is_successful = fill_slot(grid, *candidate, get_priority, start_track);
}

// The image kernel. Each launch runs one stage. A track and its template are accessed by one subgroup only.
#include "tracker/vectors.h"
#include "tracker/geometry.h"
#include "tracker/pyramid.h"
#include "tracker/patch.h"
#include "tracker/corners.h"
#include "tracker/flow.h"
#include "tracker/template.h"
#include "tracker/track.h"
#include "tracker/stereo.h"

struct Scratch {
  Track tracks[Team::SUBGROUP_COUNT];
  Corner corners[Team::SUBGROUP_COUNT];
};

// Tracks are in mapped host memory. A subgroup transfers one in a single coalesced access.
FUNCTION void copy_track(Track& destination, const Track& source) {
  if constexpr (Subgroup::SIZE == 1) destination = source;
  else {
    Subgroup::sync();
    for (int k = Subgroup::rank(); k < sizeof(Track) / 4; k += Subgroup::SIZE)
      reinterpret_cast<volatile int*>(&destination)[k] = reinterpret_cast<const volatile int*>(&source)[k];
    Subgroup::sync();
  }
}

template <class F>
FUNCTION void for_each_track(const Arguments& arguments, Scratch& scratch, const Grid& grid, int state, F visit) {
  Track *tracks = static_cast<Track*>(arguments.tracks), &staging = scratch.tracks[Team::subgroup()];
  for (int slot = Team::subgroup() * grid.blocks + grid.block; slot < arguments.slot_count;
       slot += Team::SUBGROUP_COUNT * grid.blocks) {
    copy_track(staging, tracks[slot]);
    Track track = staging;
    if (track.state != state) continue;
    visit(track, static_cast<Template*>(arguments.templates)[slot]);
    Subgroup::sync();
    if (Subgroup::rank() == 0) staging = track;
    copy_track(tracks[slot], staging);
  }
}

// Builds a pyramid. The left image's corner detection runs between the barriers of the coarse levels.
FUNCTION void preprocess_image(const Arguments& arguments, Scratch& scratch, const Grid& grid, bool is_left) {
  const CameraBuffers& camera = is_left ? arguments.left : arguments.right;
  smooth_image(camera, grid);
  for (int level = 1; level < (is_left ? MAX_LEVELS : camera.level_count); ++level) {
    grid.sync();
    if (level < camera.level_count) downsample_level(camera, level, grid);
    if (is_left && level == 2) sum_gradient_products(arguments, grid);
    if (is_left && level == 3) score_corners(arguments, grid);
    if (is_left && level == 4) detect_corners(arguments, scratch.corners, grid);
  }
}

FUNCTION void run(const Arguments& arguments, Scratch& scratch, int block, int block_count) {
  const Grid grid = {block, block_count, static_cast<unsigned*>(arguments.barrier), nullptr, 0};
  if (arguments.stage == MATCH_LEFT) {
    for_each_track(arguments, scratch, grid, PENDING,
                   [&](Track& track, Template& patch) INLINED { match_left(arguments, track, patch); });
  } else if (arguments.stage == UPDATE_TEMPLATES_AND_MATCH_RIGHT) {
    for_each_track(arguments, scratch, grid, TRACKED, [&](Track& track, Template& patch) INLINED {
      update_template(arguments.left, track, patch);
      if (arguments.right.image) match_right(arguments, track, patch);
    });
  } else {
    preprocess_image(arguments, scratch, grid, arguments.stage == PREPROCESS_LEFT);
  }
}

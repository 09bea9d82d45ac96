// Host loops between the tracks and a frame's buffers. `arguments.context` is a FrameBuffers.

// A square window of an image, indexed in row-major order.
struct WindowReader {
  const float* origin;
  int stride;
  FUNCTION double operator[](int index) const {
    return origin[index / DEPTH_WINDOW_SIDE * stride + index % DEPTH_WINDOW_SIDE];
  }
};

// Updates each track with function(track, window, fraction). The window's four central pixels surround the track,
// and `fraction` is its position between them. Tracks are far enough from the border for the window to fit.
template <class F> FUNCTION void sample_depth_image(const Arguments& arguments, unsigned states, F function) {
  constexpr int MARGIN = DEPTH_WINDOW_SIDE / 2 - 1;
  const FrameBuffers& frame = *static_cast<FrameBuffers*>(arguments.context);
  const auto get_window = [&](Vec2 pixel) INLINED {
    const int offset = (int(pixel.y) - MARGIN) * frame.width + int(pixel.x) - MARGIN;
    return WindowReader{static_cast<const float*>(frame.depth_image) + offset, frame.width};
  };
  // The image is not in the cache. A separate pass overlaps the cache misses of different tracks.
  for_each_track(arguments, states, [&](const Track& track) INLINED {
    const float* center_column = get_window(track.pixel).origin + MARGIN;
    UNROLL for (int row = 0; row < DEPTH_WINDOW_SIDE; ++row)
        __builtin_prefetch(center_column + row * frame.width, 0, 2);
  });
  for_each_track(arguments, states, [&](Track& track) INLINED {
    const double fraction[] = {track.pixel.x - int(track.pixel.x), track.pixel.y - int(track.pixel.y)};
    update_track(track, function, get_window(track.pixel), fraction);
  });
}

// Copies the selected tracks to consecutive rows of the output arrays.
FUNCTION void gather_matches(const Arguments& arguments, unsigned states) {
  FrameBuffers& frame = *static_cast<FrameBuffers*>(arguments.context);
  int count = 0;
  for_each_track(arguments, states, [&](const Track& track) INLINED {
    static_cast<long long*>(frame.ids)[count] = track.id;
    static_cast<Vec2*>(frame.pixels)[count] = track.pixel;
    static_cast<Vec2*>(frame.right_pixels)[count] = track.right_pixel;
    static_cast<float*>(frame.depths)[count++] = track.depth;
  });
  frame.match_count = count;
}

// Image pyramids. Level 0 is the smoothed image. Pixels are floats, which preserves low-contrast texture.

struct Level {
  float* pixels;
  int width, height, stride;
};

FUNCTION Level get_level(const CameraBuffers& camera, void* pyramid, int level) {
  float* pixels = static_cast<float*>(pyramid) + camera.offsets[level];
  return {pixels, camera.width >> level, camera.height >> level, camera.strides[level]};
}

// Converts coordinates from level 0. Pixel centers have integer coordinates on every level.
FUNCTION Vec2 to_level(Vec2 pixel, int level) {
  return (pixel + Vec2{0.5f, 0.5f}) * (1.f / (1 << level)) - Vec2{0.5f, 0.5f};
}

// Sets each pixel to filter(x, y, left, right), where left and right are 0 at that image border and 1 elsewhere.
template <class F> FUNCTION void fill_level(Level level, const Grid& grid, F filter) {
  for_each_pixel(1, 0, level.width - 1, level.height, grid,
                 [=](int x, int y) INLINED { level.pixels[y * level.stride + x] = filter(x, y, 1, 1); });
  for_each_pixel(0, 0, 2, level.height, grid, [=](int side, int y) INLINED {
    const int x = side * (level.width - 1);
    level.pixels[y * level.stride + x] = filter(x, y, side, 1 - side);
  });
}

// A GPU first copies the image to device memory: the filter would read each pixel nine times over the bus.
FUNCTION const unsigned char* upload_image(const CameraBuffers& camera, const Grid& grid) {
  struct alignas(16) Chunk {
    unsigned words[4];
  };
  if (!camera.device_image) return static_cast<const unsigned char*>(camera.image);
  for_each_pixel(0, 0, (camera.width * camera.height + 15) / 16, 1, grid, [&](int k, int) INLINED {
    static_cast<Chunk*>(camera.device_image)[k] = static_cast<const Chunk*>(camera.image)[k];
  });
  grid.sync();
  return static_cast<const unsigned char*>(camera.device_image);
}

// Bilinear sampling of a sharp image biases matches toward integer coordinates. Smoothing removes most of that bias.
FUNCTION void smooth_image(const CameraBuffers& camera, const Grid& grid) {
  const unsigned char* image = upload_image(camera, grid);
  const int width = camera.width, last_row = camera.height - 1;
  fill_level(get_level(camera, camera.pyramid, 0), grid, [=](int x, int y, int left, int right) INLINED {
    const auto filter_row = [=](int row) INLINED {
      const unsigned char* p = image + row * width + x;
      return short(p[-left] + 2 * p[0] + p[right]);
    };
    return short(filter_row(maximum(y - 1, 0)) + 2 * filter_row(y) + filter_row(minimum(y + 1, last_row))) * (1.f / 16);
  });
}

FUNCTION void downsample_level(const CameraBuffers& camera, int level, const Grid& grid) {
  const Level fine = get_level(camera, camera.pyramid, level - 1);
  const Level coarse = get_level(camera, camera.pyramid, level);
  // Level 0 is already smoothed, so a 2 x 2 mean equals the binomial filter of the other levels.
  if (level == 1) {
    return for_each_pixel(0, 0, coarse.width, coarse.height, grid, [=](int x, int y) INLINED {
      const float *p = fine.pixels + 2 * (y * fine.stride + x), *q = p + fine.stride;
      coarse.pixels[y * coarse.stride + x] = ((p[0] + q[0]) + (p[1] + q[1])) / 4;
    });
  }
  fill_level(coarse, grid, [=](int x, int y, int left, int right) INLINED {
    const auto filter_row = [=](int row) INLINED {
      const float* p = fine.pixels + row * fine.stride + 2 * x;
      return p[-left] + 3 * (p[0] + p[1]) + p[1 + right];
    };
    const float outer_rows = filter_row(maximum(2 * y - 1, 0)) + filter_row(minimum(2 * y + 2, fine.height - 1));
    return (outer_rows + 3 * (filter_row(2 * y) + filter_row(2 * y + 1))) * (1.f / 64);
  });
}

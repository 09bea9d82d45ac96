// Projection through a camera's lookup table of unit rays, so that one kernel serves every camera model.

FUNCTION RayJacobian unproject(const CameraBuffers& camera, Vec2 pixel) {
  const Vec2 node = pixel * (1.f / RAY_TABLE_STEP_PX);
  const int column = clamp(node.x, 0.f, camera.ray_columns - 2.f), row = clamp(node.y, 0.f, camera.ray_rows - 2.f);
  const float* top = static_cast<const float*>(camera.rays) + 3 * (row * camera.ray_columns + column);
  const float fraction[] = {node.x - column, node.y - row};
  RayJacobian result;
  traced::interpolate_ray(top, top + 3 * camera.ray_columns, fraction, as_floats(result));
  return result;
}

// The least-squares step in pixels that changes the ray by `ray_step`.
FUNCTION Vec2 solve_pixel_step(const RayJacobian& jacobian, Vec3 ray_step) {
  const float xy = dot(jacobian.grad_x, jacobian.grad_y);
  return inverse({squared_norm(jacobian.grad_x), xy, xy, squared_norm(jacobian.grad_y)}) *
         Vec2{dot(jacobian.grad_x, ray_step), dot(jacobian.grad_y, ray_step)};
}

// The pixel whose ray has `direction`, by Newton's method from the initial guess `pixel`.
FUNCTION Vec2 project(const CameraBuffers& camera, Vec3 direction, Vec2 pixel, int max_iterations = 3) {
  constexpr float TOLERANCE_PX = 2;  // of the last step; the remaining error is far smaller
  direction = normalize(direction);
  for (int iteration = 0; iteration < max_iterations; ++iteration) {
    const RayJacobian jacobian = unproject(camera, pixel);
    const Vec2 step = solve_pixel_step(jacobian, direction - jacobian.ray);
    pixel = pixel + step;
    if (squared_norm(step) < square(TOLERANCE_PX)) break;
  }
  return pixel;
}

FUNCTION bool is_inside(const CameraBuffers& camera, Vec2 pixel, float margin) {
  const Vec2 last = {camera.width - 1 - margin, camera.height - 1 - margin};
  return pixel.x >= margin && pixel.y >= margin && pixel.x <= last.x && pixel.y <= last.y;
}

// The entry point. The host reads scratch_bytes to size the launch's shared memory.
#ifndef LAUNCH_BOUNDS
#define LAUNCH_BOUNDS THREADS
#endif

extern "C" {
__device__ int scratch_bytes = sizeof(Scratch);

__global__ void __launch_bounds__(LAUNCH_BOUNDS) launch(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(16) unsigned char memory[];
  run(arguments, *reinterpret_cast<Scratch*>(memory), blockIdx.x, gridDim.x);
}
}

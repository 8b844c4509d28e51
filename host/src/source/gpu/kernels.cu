// The kernels of GPU capture. `.ci/kernels` compiles them to kernels.ptx, which is committed, so
// that building Spanloom needs no CUDA toolkit. kernels.rs has a twin of each struct that crosses.

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

constexpr u32 THREADS = 512;
constexpr u32 BLOCKS_PER_MULTIPROCESSOR = 2;
constexpr u32 WARP = 32;
// The widest load, in bytes, and how many of them a thread has in flight.
constexpr u32 CHUNK = 16;
constexpr u32 LOADS = 4;
constexpr u32 MAX_DIMENSIONS = 8;
// Sums are scaled by this, so that 2^40 of the largest doubles do not overflow one.
constexpr double SUM_SCALE = 0x1p-44;

// The innermost comes first. Strides are in bytes.
struct Dimensions {
  u64 sizes[MAX_DIMENSIONS];
  i64 strides[MAX_DIMENSIONS];
  u64 count;
};

// A tensor as rows of adjacent elements. A contiguous tensor is one row, and in one that has no
// unit stride each element is a row. Each row is cut at every address that CHUNK divides.
struct Rows {
  u64 start;
  u64 row_bytes;
  // That of the row which has the most. In other rows the last may be empty.
  u64 chunks_per_row;
  u64 chunks;
  Dimensions dimensions;
};

// Min, max and sum are over the finite elements.
struct Summary {
  u64 nans, infinities;
  double min, max, scaled_sum;
};

// Device memory that belongs to one launch at a time.
struct Scratch {
  // Zero between launches.
  u32 finished_blocks;
  Summary of_block[1];
};

struct Range {
  u64 start;
  u32 bytes;
};

struct Bool { u8 bits; };
struct Fp16 { u16 bits; };
struct Bf16 { u16 bits; };

// Each element becomes the cheapest number that is exact and can hold the sum of a group. Most
// GPUs are very slow with doubles.
__device__ i32 widen(Bool x) { return x.bits != 0; }
__device__ i32 widen(u8 x) { return x; }
__device__ i32 widen(i8 x) { return x; }
__device__ i32 widen(u16 x) { return x; }
__device__ i32 widen(i16 x) { return x; }
__device__ i64 widen(u32 x) { return x; }
__device__ i64 widen(i32 x) { return x; }
// These two round as the host does.
__device__ double widen(u64 x) { return x; }
__device__ double widen(i64 x) { return x; }
__device__ float widen(Bf16 x) { return __uint_as_float(u32(x.bits) << 16); }
__device__ float widen(float x) { return x; }
__device__ double widen(double x) { return x; }
__device__ float widen(Fp16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

// Calls `work` with a value of the type that has this position in `DataType`.
template <class Work> __device__ void with_type(u32 type, Work work) {
  switch (type) {
    case 0: return work(Bool());
    case 1: return work(u8());
    case 2: return work(u16());
    case 3: return work(u32());
    case 4: return work(u64());
    case 5: return work(i8());
    case 6: return work(i16());
    case 7: return work(i32());
    case 8: return work(i64());
    case 9: return work(Fp16());
    case 10: return work(Bf16());
    case 11: return work(float());
    case 12: return work(double());
  }
}

__device__ double infinity() { return __longlong_as_double(0x7ff0000000000000); }

__device__ Summary empty_summary() { return {0, 0, infinity(), -infinity(), 0}; }

__device__ void merge(Summary& into, const Summary& other) {
  into.nans += other.nans;
  into.infinities += other.infinities;
  into.min = fmin(into.min, other.min);
  into.max = fmax(into.max, other.max);
  into.scaled_sum += other.scaled_sum;
}

// A group is what one thread loads at once: up to 64 elements.
template <class Number, bool FLOATING = (Number(0.5) > 0)> struct Group;

template <class Number> struct Group<Number, false> {
  static constexpr Number LARGEST = ~(Number(1) << (8 * sizeof(Number) - 1));
  Number low = LARGEST, high = -LARGEST, sum = 0;

  __device__ void add(Number x) {
    low = min(low, x);
    high = max(high, x);
    sum += x;
  }

  __device__ Summary summary() const { return {0, 0, double(low), double(high), sum * SUM_SCALE}; }
};

template <class Number> struct Group<Number, true> {
  // Keeps the group's own sum from overflowing.
  static constexpr Number SCALE = 0x1p-6;
  Number low = infinity(), high = -infinity(), sum = 0;
  u32 nans = 0, non_finite = 0;

  __device__ void add(Number x) {
    // This is x, or else NaN, which min and max pass over.
    Number finite = fma(x, Number(0), x);
    low = min(low, finite);
    high = max(high, finite);
    sum = finite == finite ? fma(x, SCALE, sum) : sum;
    non_finite += finite != finite;
    nans += x != x;
  }

  __device__ Summary summary() const {
    return {nans, non_finite - nans, low, high, sum * (SUM_SCALE / SCALE)};
  }
};

__device__ i64 offset_of(const Dimensions& dimensions, u64 index) {
  i64 offset = 0;
#pragma unroll 1
  for (u32 axis = 0; axis < u32(dimensions.count); axis++) {
    u64 outer = axis + 1 < u32(dimensions.count) ? index / dimensions.sizes[axis] : 0;
    offset += (index - outer * dimensions.sizes[axis]) * dimensions.strides[axis];
    index = outer;
  }
  return offset;
}

__device__ Range locate(const Rows& rows, u64 chunk) {
  if (chunk >= rows.chunks) return {0, 0};
  u64 row_start = rows.start;
  if (rows.dimensions.count > 0) {
    u64 row = rows.chunks_per_row == 1 ? chunk : chunk / rows.chunks_per_row;
    chunk -= row * rows.chunks_per_row;
    row_start += offset_of(rows.dimensions, row);
  }
  u64 aligned = (row_start / CHUNK + chunk) * CHUNK;
  u64 start = max(aligned, row_start), end = min(aligned + CHUNK, row_start + rows.row_bytes);
  return {start, start < end ? u32(end - start) : 0};
}

template <class T> __device__ T load(u64 address) { return *reinterpret_cast<const T*>(address); }

// The loads come first, so that all are in flight together.
__device__ void add_chunks(Summary& summary, u32 type, const Range (&ranges)[LOADS]) {
  uint4 chunks[LOADS];
#pragma unroll
  for (u32 i = 0; i < LOADS; i++) chunks[i] = __ldg(reinterpret_cast<const uint4*>(ranges[i].start));
  with_type(type, [&](auto element) {
    Group<decltype(widen(element))> group;
#pragma unroll
    for (u32 i = 0; i < LOADS; i++) {
      decltype(element) elements[CHUNK / sizeof(element)];
      memcpy(elements, &chunks[i], CHUNK);
#pragma unroll
      for (u32 at = 0; at < CHUNK / sizeof(element); at++) group.add(widen(elements[at]));
    }
    merge(summary, group.summary());
  });
}

// For the ends of rows, where a whole chunk would reach outside the tensor.
__device__ void add_elements(Summary& summary, u32 type, const Range (&ranges)[LOADS], u32 longest) {
  with_type(type, [&](auto element) {
    Group<decltype(widen(element))> group;
#pragma unroll 1
    for (u32 at = 0; at < longest; at += sizeof(element)) {
      decltype(element) elements[LOADS] = {};
#pragma unroll
      for (u32 i = 0; i < LOADS; i++) {
        if (at < ranges[i].bytes) elements[i] = load<decltype(element)>(ranges[i].start + at);
      }
#pragma unroll
      for (u32 i = 0; i < LOADS; i++) {
        if (at < ranges[i].bytes) group.add(widen(elements[i]));
      }
    }
    merge(summary, group.summary());
  });
}

// The first lane gets the summary of its warp.
__device__ void reduce_warp(Summary& summary) {
#pragma unroll 1
  for (u32 distance = WARP / 2; distance > 0; distance /= 2) {
    auto down = [&](auto value) { return __shfl_down_sync(~0u, value, distance); };
    merge(summary, {down(summary.nans), down(summary.infinities), down(summary.min),
                    down(summary.max), down(summary.scaled_sum)});
  }
}

// The first thread gets the summary of its block.
__device__ void reduce_block(Summary& summary) {
  __shared__ Summary of_warp[THREADS / WARP];
  reduce_warp(summary);
  if (threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP] = summary;
  __syncthreads();
  if (threadIdx.x < WARP) {
    summary = threadIdx.x < THREADS / WARP ? of_warp[threadIdx.x] : empty_summary();
    reduce_warp(summary);
  }
}

// Summarises a tensor in one pass. Whichever block finishes last merges the blocks' summaries, in
// their order, so the result is the same on every run. `result` is in pinned host memory.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_MULTIPROCESSOR)
    spanloom_reduce(const __grid_constant__ Rows rows, u32 type, Scratch* scratch, Summary* result) {
  constexpr u64 TILE = THREADS * LOADS;
  Summary summary = empty_summary();
  for (u64 first = blockIdx.x * TILE + threadIdx.x; first < rows.chunks; first += gridDim.x * TILE) {
    Range ranges[LOADS];
    u32 shortest = CHUNK, longest = 0;
#pragma unroll
    for (u32 i = 0; i < LOADS; i++) {
      ranges[i] = locate(rows, first + i * THREADS);
      shortest = min(shortest, ranges[i].bytes);
      longest = max(longest, ranges[i].bytes);
    }
    if (shortest == CHUNK) {
      add_chunks(summary, type, ranges);
    } else if (longest > 0) {
      add_elements(summary, type, ranges, longest);
    }
  }
  reduce_block(summary);

  if (gridDim.x > 1) {
    __shared__ bool is_last;
    if (threadIdx.x == 0) {
      scratch->of_block[blockIdx.x] = summary;
      __threadfence();
      is_last = atomicInc(&scratch->finished_blocks, gridDim.x - 1) == gridDim.x - 1;
      __threadfence();
    }
    __syncthreads();
    if (!is_last) return;
    summary = empty_summary();
#pragma unroll 1
    for (u32 block = threadIdx.x; block < gridDim.x; block += THREADS) {
      const volatile Summary& other = scratch->of_block[block];
      merge(summary, {other.nans, other.infinities, other.min, other.max, other.scaled_sum});
    }
    reduce_block(summary);
  }
  if (threadIdx.x == 0) *result = summary;
}

// Copies a strided tensor to `to` in row-major order, in words of 1, 2, 4, 8 or 16 bytes.
extern "C" __global__ void __launch_bounds__(THREADS)
    spanloom_gather(const __grid_constant__ Dimensions dimensions, u64 from, void* to, u64 words, u32 word_bytes) {
  for (u64 word = blockIdx.x * THREADS + threadIdx.x; word < words; word += gridDim.x * THREADS) {
    u64 source = from + offset_of(dimensions, word);
    auto copy = [&](auto type) { static_cast<decltype(type)*>(to)[word] = load<decltype(type)>(source); };
    switch (word_bytes) {
      case 1: copy(u8()); break;
      case 2: copy(u16()); break;
      case 4: copy(u32()); break;
      case 8: copy(u64()); break;
      default: copy(uint4());
    }
  }
}

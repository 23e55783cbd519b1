// The part of WGSL that our kernels use, as C++, for fast_math_device.py.
#include <pthread.h>

#ifndef SUBGROUP
#define SUBGROUP 1
#endif
#define INLINE static inline __attribute__((always_inline))

typedef _Float16 f16;
typedef float f32;
typedef int i32;
typedef unsigned u32;
template <class T> using atomic = T;

template <class T> struct vec2 {
  T x, y;
  T& operator[](u32 i) { return (&x)[i]; }
  vec2 operator+(vec2 other) { return {x + other.x, y + other.y}; }
  vec2 operator&(vec2 other) { return {x & other.x, y & other.y}; }
  vec2 operator|(vec2 other) { return {x | other.x, y | other.y}; }
  vec2 operator^(vec2 other) { return {x ^ other.x, y ^ other.y}; }
};
template <class T> struct vec3 { T x, y, z; };
template <class T> struct vec4 {
  T x, y, z, w;
  vec4() = default;
  vec4(T all) : x(all), y(all), z(all), w(all) {}
  vec4(T x, T y, T z, T w) : x(x), y(y), z(z), w(w) {}
  T& operator[](u32 i) { return (&x)[i]; }
};
INLINE vec4<f32> operator*(f32 a, vec4<f32> b) { return {a * b.x, a * b.y, a * b.z, a * b.w}; }
INLINE vec4<f32> operator+(vec4<f32> a, vec4<f32> b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
INLINE vec4<u32> operator&(vec4<u32> a, vec4<u32> b) { return {a.x & b.x, a.y & b.y, a.z & b.z, a.w & b.w}; }

template <class To, class From> INLINE To bitcast(From x) { return __builtin_bit_cast(To, x); }
template <class T> INLINE T select(T otherwise, T then, bool condition) { return condition ? then : otherwise; }
template <class T> INLINE T max(T a, T b) { return a > b ? a : b; }
template <class T> INLINE T min(T a, T b) { return a < b ? a : b; }
INLINE u32 countLeadingZeros(u32 x) { return x ? __builtin_clz(x) : 32; }
INLINE i32 abs(i32 x) { return x < 0 ? -x : x; }
INLINE f32 abs(f32 x) { return __builtin_fabsf(x); }
INLINE f32 max(f32 a, f32 b) { return __builtin_fmaxf(a, b); }
INLINE f32 min(f32 a, f32 b) { return __builtin_fminf(a, b); }
INLINE f32 clamp(f32 x, f32 low, f32 high) { return min(max(x, low), high); }
INLINE f32 floor(f32 x) { return __builtin_floorf(x); }
INLINE f32 round(f32 x) { return __builtin_rintf(x); }
INLINE f32 exp(f32 x) { return __builtin_exp2f(x * 1.44269504f); }
INLINE f32 log(f32 x) { return __builtin_log2f(x) * 0.69314718f; }
INLINE f32 sqrt(f32 x) { return __builtin_sqrtf(x); }
INLINE f32 fma(f32 a, f32 b, f32 c) { return __builtin_fmaf(a, b, c); }
INLINE vec4<f32> fma(vec4<f32> a, vec4<f32> b, vec4<f32> c) {
  return {fma(a.x, b.x, c.x), fma(a.y, b.y, c.y), fma(a.z, b.z, c.z), fma(a.w, b.w, c.w)};
}
INLINE f32 widened(unsigned short bits) { return (f32)bitcast<_Float16>(bits); }
INLINE vec2<f32> unpack2x16float(u32 word) { return {widened(word), widened(word >> 16)}; }

// One instruction on a GPU. Here fast math would make it an estimate and a Newton step, which is NaN at 0.
INLINE f32 inverseSqrt(f32 x) {
  volatile f32 root = sqrt(x);
  return 1.0f / root;
}

INLINE u32 atomicLoad(u32* word) { return __atomic_load_n(word, __ATOMIC_RELAXED); }
INLINE void atomicStore(u32* word, u32 x) { __atomic_store_n(word, x, __ATOMIC_RELAXED); }
INLINE void atomicAnd(u32* word, u32 x) { __atomic_fetch_and(word, x, __ATOMIC_RELAXED); }
INLINE void atomicOr(u32* word, u32 x) { __atomic_fetch_or(word, x, __ATOMIC_RELAXED); }

static pthread_barrier_t barrier;
static volatile u32 third_axis;
INLINE void workgroupBarrier() { pthread_barrier_wait(&barrier); }
INLINE u32 workgroupUniformLoad(u32* word) {
  workgroupBarrier();
  u32 x = atomicLoad(word);
  workgroupBarrier();
  return x;
}

// A subgroup is SUBGROUP neighbouring threads, and all of them must come to each shuffle.
static pthread_barrier_t subgroup_barriers[1024 / SUBGROUP];
static volatile u32 offered[1024];
static thread_local u32 own_thread;

template <class T> T subgroupShuffleXor(T x, u32 distance) {
  pthread_barrier_t* ours = &subgroup_barriers[own_thread / SUBGROUP];
  if (distance >= SUBGROUP) __builtin_trap();
  offered[own_thread] = bitcast<u32>(x);
  pthread_barrier_wait(ours);
  u32 received = offered[own_thread ^ distance];
  pthread_barrier_wait(ours);
  return bitcast<T>(received);
}

// The first thread of a subgroup holds the whole of each matrix, and does all the work on it.
#define subgroup_number (own_thread / SUBGROUP)
#define APART static __attribute__((noinline))
enum Order { row_major, col_major };
template <class T, u32 columns, u32 rows, int role> struct Matrix { T at[rows][columns]; };
template <class T, u32 columns, u32 rows> using subgroup_matrix_left = Matrix<T, columns, rows, 0>;
template <class T, u32 columns, u32 rows> using subgroup_matrix_right = Matrix<T, columns, rows, 1>;
template <class T, u32 columns, u32 rows> using subgroup_matrix_result = Matrix<T, columns, rows, 2>;

template <Order order, bool stores, class T, u32 columns, u32 rows, int role, u32 size>
APART void transfer(Matrix<T, columns, rows, role>& matrix, vec4<u32> (*array)[size], u32 start, u32 stride) {
  for (u32 i = 0; i < rows * columns && own_thread % SUBGROUP == 0; i++) {
    u32 row = i / columns, column = i % columns;
    u32 line = order == row_major ? row : column, within = order == row_major ? column : row;
    u32 byte = 16 * (start + line * stride) + sizeof(T) * within;
    if (byte >= 16 * size) __builtin_trap();
    void *held = &matrix.at[row][column], *shared = (char*)array + byte;
    __builtin_memcpy(stores ? shared : held, stores ? held : shared, sizeof(T));
  }
}
template <class M, Order order> INLINE M subgroupMatrixLoad(auto array, u32 start, u32 stride) {
  M matrix;
  transfer<order, false>(matrix, array, start, stride);
  return matrix;
}
template <Order order> INLINE void subgroupMatrixStore(auto array, u32 start, auto matrix, u32 stride) {
  transfer<order, true>(matrix, array, start, stride);
}
template <u32 m, u32 n, u32 k>
APART auto subgroupMatrixMultiplyAccumulate(Matrix<f16, k, m, 0>& a, Matrix<f16, n, k, 1>& b, Matrix<f32, n, m, 2> c) {
  for (u32 i = 0; i < m * n * k && own_thread % SUBGROUP == 0; i++) {
    c.at[i / k / n][i / k % n] += (f32)a.at[i / k / n][i % k] * (f32)b.at[i % k][i / k % n];
  }
  return c;
}

// Workgroups run one after another. A kernel whose threads meet gets a host thread for each of its own.
static u32 width, height;  // of the grid, which differs between launches of one kernel
template <auto kernel, u32 threads, bool threads_meet> void launch(u32 x, u32 y) {
  width = x, height = y;
  constexpr u32 workers = threads_meet ? threads : 1;
  auto work = [](void* first) -> void* {
    own_thread = (long)first;
    for (u32 group = 0; group < width * height; group++) {
      for (u32 thread = (long)first; thread < threads; thread += workers) {
        kernel({group % width, group / width, third_axis}, thread);
      }
      workgroupBarrier();
    }
    return nullptr;
  };
  pthread_t started[workers];
  pthread_barrier_init(&barrier, nullptr, workers);
  for (auto& each : subgroup_barriers) pthread_barrier_init(&each, nullptr, min<u32>(SUBGROUP, threads));
  for (long i = 0; i < workers; i++) pthread_create(&started[i], nullptr, work, (void*)i);
  for (pthread_t each : started) pthread_join(each, nullptr);
}

"""CUDA source of the candidate kernels. `gpu_launch.py` supplies the macros and arguments.

Arrays are read in place through their strides, which are zero along an axis that is shared.
The source includes no header, since NVRTC has none, and uses no atomics, so sums repeat exactly.
"""

_ROWS = r"""
typedef long long Index;
#define STRIDED(type, a) const type* a, Index a##_member, Index a##_row, Index a##_column
#define AT(a, m, r, c) ((double)a[(m) * a##_member + (r) * a##_row + (c) * a##_column])

// X has P columns and Y has K. Y and the weights are not read when K or WEIGHTED is zero.
#define ROWS                                                                   \
  STRIDED(X_TYPE, X), STRIDED(Y_TYPE, Y), STRIDED(WEIGHT_TYPE, weights),       \
  STRIDED(double, x_shift), STRIDED(double, y_shift), double constant, Index n
#define WIDTH (1 + P + K)
#define WEIGHT(m, r) (WEIGHTED ? AT(weights, m, r, 0) : 1.0)
// Column c of [constant, X - x_shift, Y - y_shift].
#define ENTRY(m, r, c)                                            \
  ((c) == 0   ? constant                                          \
   : (c) <= P ? AT(X, m, r, (c) - 1) - AT(x_shift, m, 0, (c) - 1) \
              : AT(Y, m, r, (c) - 1 - P) - AT(y_shift, m, 0, (c) - 1 - P))
"""

_TILED_GRAM = r"""
// A block takes `height` rows of one member, a tile at a time. Each thread sums one 4 x 4 patch of
// the upper triangle. Threads to spare form further groups, which share out a tile's rows.
#define SIDE ((WIDTH + 3) / 4)
#define PATCHES (SIDE * (SIDE + 1) / 2)
#define GROUPS (THREADS / PATCHES)

extern "C" __global__ void __launch_bounds__(THREADS, 1)
tiled_gram(ROWS, Index height, Index parts, double* out) {  // (members, parts, WIDTH, WIDTH)
  __shared__ double tile[TILE][4 * SIDE + 1];  // an odd stride spreads rows over the banks
  __shared__ double roots[TILE];
  __shared__ double partial[THREADS];
  const int thread = threadIdx.x, group = thread / PATCHES;
  const Index member = blockIdx.x / parts, start = blockIdx.x % parts * height;
  const Index stop = start + height < n ? start + height : n;
  const bool by_rows = X_column <= X_row;
  int down = 0, across = thread % PATCHES;
  while (across >= SIDE) across -= SIDE - ++down;

  // A patch's rows and columns lie SIDE apart, so that neighbouring threads read neighbours.
  double sums[4][4] = {};
  for (Index top = start; top < stop; top += TILE) {
    for (int r = thread; r < TILE; r += THREADS)
      roots[r] = top + r < stop ? sqrt(WEIGHT(member, top + r)) : 0.0;
    __syncthreads();
    for (int cell = thread; cell < TILE * 4 * SIDE; cell += THREADS) {
      const int r = by_rows ? cell / (4 * SIDE) : cell % TILE;
      const int c = by_rows ? cell % (4 * SIDE) : cell / TILE;
      tile[r][c] = c < WIDTH && roots[r] != 0 ? roots[r] * ENTRY(member, top + r, c) : 0.0;
    }
    __syncthreads();
    for (int r = group < GROUPS ? group : TILE; r < TILE; r += GROUPS) {
#pragma unroll
      for (int cell = 0; cell < 16; ++cell)
        sums[cell / 4][cell % 4] +=
            tile[r][down + cell / 4 * SIDE] * tile[r][across + cell % 4 * SIDE];
    }
  }

  out += (Index)blockIdx.x * WIDTH * WIDTH;
#pragma unroll
  for (int cell = 0; cell < 16; ++cell) {
    partial[thread] = sums[cell / 4][cell % 4];
    __syncthreads();
    const int i = down + cell / 4 * SIDE, j = across + cell % 4 * SIDE;
    if (group == 0 && i < WIDTH && j < WIDTH) {
      double total = 0;
      for (int other = 0; other < GROUPS; ++other) total += partial[thread + other * PATCHES];
      out[i * WIDTH + j] = out[j * WIDTH + i] = total;
    }
    __syncthreads();
  }
}
"""

_TINY_GRAM = r"""
// A thread makes one row of one member's matrix. A member's threads meet in the cache.
extern "C" __global__ void __launch_bounds__(THREADS)
tiny_gram(ROWS, Index members, double* out) {  // (members, WIDTH, WIDTH)
  const Index thread = (Index)blockIdx.x * THREADS + threadIdx.x, member = thread / WIDTH;
  if (member >= members) return;
  const int i = thread % WIDTH;
  double sums[WIDTH] = {};
  for (Index r = 0; r < n; ++r) {
    const double root = sqrt(WEIGHT(member, r));
    if (root == 0) continue;
    const double own = root * ENTRY(member, r, i);
#pragma unroll
    for (int j = 0; j < WIDTH; ++j) sums[j] += own * (root * ENTRY(member, r, j));
  }
#pragma unroll
  for (int j = 0; j < WIDTH; ++j) out[thread * WIDTH + j] = sums[j];
}
"""

_GRADIENT = r"""
// A team of LANES threads holds a row in registers, where it serves the residual and then the
// gradient. Each team takes every `parts`-th row of one member, for one target.
#define EACH ((P + LANES - 1) / LANES)
#define OWN_COLUMNS(e, c) \
  _Pragma("unroll") for (int e = 0, c = lane; e < EACH; ++e, c += LANES) if (c < P)

extern "C" __global__ void __launch_bounds__(THREADS)
gradient(ROWS, STRIDED(double, theta), Index members, Index parts, Index targets,
         double* out) {  // (members, parts, targets, P + 2): the gradient, then the squares
  const Index team = ((Index)blockIdx.x * THREADS + threadIdx.x) / LANES;
  const Index target = team % targets, part = team / targets % parts;
  // Teams past the end go through the motions, since a whole warp must join each shuffle.
  const bool spare = team / targets / parts >= members;
  const Index member = spare ? 0 : team / targets / parts;
  const int lane = threadIdx.x % LANES;
  const double level = constant * AT(theta, member, 0, target);
  double shifts[EACH] = {}, slopes[EACH] = {}, sums[EACH] = {}, total = 0, squares = 0;
  OWN_COLUMNS(e, c) {
    shifts[e] = AT(x_shift, member, 0, c);
    slopes[e] = AT(theta, member, 1 + c, target);
  }
  for (Index top = 0; top < n; top += parts) {
    const Index r = top + part;
    const double weight = r < n && !spare ? WEIGHT(member, r) : 0.0;
    double row[EACH] = {}, fitted = 0;
    if (weight != 0) {
      OWN_COLUMNS(e, c) {
        row[e] = AT(X, member, r, c) - shifts[e];
        fitted += row[e] * slopes[e];
      }
    }
    for (int distance = LANES / 2; distance > 0; distance /= 2)
      fitted += __shfl_xor_sync(0xffffffff, fitted, distance);
    if (weight != 0) {
      const double y = K ? AT(Y, member, r, target) - AT(y_shift, member, 0, target) : 0.0;
      const double residual = y - (fitted + level), weighted = weight * residual;
      total += weighted;
      squares += weighted * residual;
      OWN_COLUMNS(e, c) sums[e] += weighted * row[e];
    }
  }
  if (spare) return;
  out += team * (P + 2);
  OWN_COLUMNS(e, c) out[1 + c] = sums[e];
  if (lane == 0) {
    out[0] = constant * total;
    out[1 + P] = squares;
  }
}
"""

_INVERSE_CHOLESKY = r"""
// A thread factors one matrix in its registers, and inverts the factor in place.
#define FOR(i, start, stop) _Pragma("unroll") for (int i = start; i < stop; ++i)

extern "C" __global__ void __launch_bounds__(THREADS)
inverse_cholesky(STRIDED(double, matrix), Index members, double* out) {
  const Index member = (Index)blockIdx.x * THREADS + threadIdx.x;
  if (member >= members) return;
  double upper[ORDER][ORDER] = {};  // holds reciprocals on its diagonal throughout
  double poison = 0;                // NaN once a pivot is not positive and finite
  FOR(i, 0, ORDER) FOR(j, i, ORDER) {
    double value = AT(matrix, member, i, j);
    FOR(m, 0, i) value -= upper[m][i] * upper[m][j];
    upper[i][j] = j == i ? 1 / sqrt(value) : value * upper[i][i];
    if (j == i) poison += 0 * (value * upper[i][i]);
  }
  FOR(j, 0, ORDER) FOR(i, 0, j) {
    double value = 0;
    FOR(m, i, j) value += upper[i][m] * upper[m][j];
    upper[i][j] = -value * upper[j][j];
  }
  FOR(i, 0, ORDER) FOR(j, 0, ORDER) out[(member * ORDER + i) * ORDER + j] = upper[i][j] + poison;
}
"""

SOURCES = {
    "tiled_gram": _ROWS + _TILED_GRAM,
    "tiny_gram": _ROWS + _TINY_GRAM,
    "gradient": _ROWS + _GRADIENT,
    "inverse_cholesky": _ROWS + _INVERSE_CHOLESKY,
}

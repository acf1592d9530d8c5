// Runs a CUDA kernel on the CPU, one block at a time, with each thread as a coroutine.
//
// A thread runs until its next barrier, and alternate blocks take their threads in opposite
// orders, so a missing barrier gives a wrong answer every time. Argument types are checked, which
// CuPy does not do. A shuffle is treated as a barrier of the whole block.
#include <math.h>
#include <ucontext.h>

#include <memory>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(...)
#define EXPORT(kernel)                                                                      \
  extern "C" const char* run(int blocks, int threads, void** arguments, const char* kinds) { \
    return cpu::launch(kernel, blocks, threads, arguments, kinds);                          \
  }

static struct { unsigned x; } threadIdx, blockIdx, blockDim, gridDim;

namespace cpu {
constexpr size_t STACK_BYTES = 1 << 15;
static ucontext_t scheduler, contexts[1024];
static int finished;
static void** cells;
static void (*body)();

template <class T>
constexpr char kind() {
  if (std::is_pointer_v<T>) return 'p';
  if (std::is_same_v<T, double>) return 'd';
  if (std::is_same_v<T, long long>) return 'l';
  return '?';
}

template <class... Types, size_t... Places>
void call(void (*kernel)(Types...), std::index_sequence<Places...>) {
  kernel(*static_cast<Types*>(cells[Places])...);
}

template <class... Types>
const char* launch(void (*kernel)(Types...), int blocks, int threads, void** arguments,
                   const char* kinds) {
  if (std::string{kind<Types>()...} != kinds) return "the arguments do not match the parameters";
  static void (*chosen)(Types...);
  chosen = kernel, cells = arguments, gridDim.x = blocks, blockDim.x = threads;
  body = [] { call(chosen, std::index_sequence_for<Types...>{}), ++finished; };
  std::unique_ptr<char[]> stacks(new char[threads * STACK_BYTES]);
  for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
    for (int thread = 0; thread < threads; ++thread) {
      getcontext(&contexts[thread]);
      contexts[thread].uc_stack = {&stacks[thread * STACK_BYTES], 0, STACK_BYTES};
      contexts[thread].uc_link = &scheduler;
      makecontext(&contexts[thread], body, 0);
    }
    for (finished = 0; finished == 0;) {
      for (int turn = 0; turn < threads; ++turn) {
        threadIdx.x = blockIdx.x % 2 ? threads - 1 - turn : turn;
        swapcontext(&scheduler, &contexts[threadIdx.x]);
      }
    }
    if (finished != threads) return "some threads left while others waited at a barrier";
  }
  return nullptr;
}
}  // namespace cpu

static void __syncthreads() { swapcontext(&cpu::contexts[threadIdx.x], &cpu::scheduler); }

static double __shfl_xor_sync(unsigned, double value, int distance) {
  static double offered[1024];
  offered[threadIdx.x] = value;
  __syncthreads();
  value = offered[threadIdx.x ^ distance];
  __syncthreads();
  return value;
}

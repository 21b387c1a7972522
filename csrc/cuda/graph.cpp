// Capture and replay of CUDA graphs, and the repair that libtorch needs after a failed capture.

#include <ATen/core/CachingHostAllocator.h>
#include <ATen/cuda/CUDAGraph.h>
#include <c10/util/ScopeExit.h>

#include "../handle.hpp"
#include "marks.hpp"
#include "runtime.hpp"

namespace flodl {

struct Graph : at::cuda::CUDAGraph {
  Graph() : CUDAGraph(/*keep_graph=*/true) {}

  // `replay` is the only way to have libtorch hand over the generators' state.
  void replay_as(cudaGraphExec_t twin) {
    const cudaGraphExec_t own = std::exchange(graph_exec_, twin);
    const auto back = c10::make_scope_exit([&] { graph_exec_ = own; });
    replay();
  }
};

}  // namespace flodl

struct flodl_graph {
  std::vector<at::Generator> generators;
  c10::DeviceIndex device = c10::cuda::current_device();
  // Chosen here because libtorch will not tell which pool a failed capture used.
  c10::MempoolId_t pool = at::cuda::graph_pool_handle();
  flodl::Graph graph;
  flodl::Marks marks;
  bool is_trial = false;
};

namespace flodl {
namespace {

// Later versions of libtorch register a generator at its first use, and lack this method.
template <typename Graph>
void register_generator(Graph& graph, const at::Generator& generator) {
  if constexpr (requires { graph.register_generator_state(generator); }) {
    graph.register_generator_state(generator);
  }
}

// If this throws, the graph is leaked: destroying one that is half registered ends the process.
std::unique_ptr<flodl_graph> begin_capture(std::vector<at::Generator> generators, bool is_trial) {
  auto* capture = new flodl_graph;
  capture->generators = std::move(generators);
  capture->is_trial = is_trial;
  for (const auto& generator : capture->generators) register_generator(capture->graph, generator);
  // In the global mode, any other thread that pins memory or queries an event breaks the capture.
  capture->graph.capture_begin(
      capture->pool, is_trial ? cudaStreamCaptureModeRelaxed : cudaStreamCaptureModeThreadLocal);
  return std::unique_ptr<flodl_graph>(capture);
}

// libtorch warns of a graph with no node, so one that is idle gets a node that does nothing.
void end_capture(flodl_graph& capture) {
  cudaStreamCaptureStatus status;
  cudaGraph_t graph = nullptr;
  size_t nodes = 0;
  const bool is_idle = cudaStreamGetCaptureInfo(c10::cuda::getCurrentCUDAStream(), &status, nullptr,
                                                &graph) == cudaSuccess &&
                       status == cudaStreamCaptureStatusActive &&
                       cudaGraphGetNodes(graph, nullptr, &nodes) == cudaSuccess && nodes == 0;
  cudaGraphNode_t node = nullptr;
  if (is_idle) cudaGraphAddEmptyNode(&node, graph, nullptr, 0);
  capture.graph.capture_end();
}

// A few operators, such as `_chunk_cat`, upload their arguments from pinned memory that they then
// free. A replay would read whatever has come to lie there.
void refuse_uploads(cudaGraph_t graph) {
  size_t count = 0;
  check(cudaGraphGetNodes(graph, nullptr, &count));
  if (count == 0) return;
  std::vector<cudaGraphNode_t> nodes(count);
  check(cudaGraphGetNodes(graph, nodes.data(), &count));
  for (const cudaGraphNode_t node : nodes) {
    cudaGraphNodeType type;
    check(cudaGraphNodeGetType(node, &type));
    if (type != cudaGraphNodeTypeMemcpy) continue;
    cudaMemcpy3DParms copy{};
    cudaPointerAttributes source{};
    check(cudaGraphMemcpyNodeGetParams(node, &copy));
    check(cudaPointerGetAttributes(&source, copy.srcPtr.ptr));
    TORCH_CHECK(source.type != cudaMemoryTypeHost, "the operator copies from the host's memory");
  }
}

// Where pinned memory comes from in a trial. Without such a pool, the host allocator would record
// an event in the capture, and fail on it ever after.
c10::MempoolId_t trial_pool() {
  static const c10::MempoolId_t pool = at::cuda::graph_pool_handle();
  return pool;
}

void close_pools(const flodl_graph& failed) {
  try {
    c10::cuda::CUDACachingAllocator::endAllocateToPool(failed.device, failed.pool);
  } catch (const c10::Error&) {
    return;  // Later versions of libtorch have closed them already.
  }
  c10::cuda::CUDACachingAllocator::releasePool(failed.device, failed.pool);
  at::getHostAllocator(c10::kCUDA)->end_allocate_to_pool(failed.pool);
  at::getHostAllocator(c10::kCUDA)->release_pool(failed.pool);
}

// The generators refuse all draws until they have seen a capture end well.
void release_generators(const flodl_graph& failed) {
  end_capture(*begin_capture(failed.generators, /*is_trial=*/true));
}

}  // namespace
}  // namespace flodl

flodl_error* flodl_cuda_graph_begin(flodl_generator* const* generators, size_t count, bool is_trial,
                                    flodl_graph** out) {
  return flodl::guarded([&] {
    std::vector<at::Generator> used;
    for (size_t i = 0; i < count; ++i) used.push_back(flodl::share(generators[i]));
    // libtorch takes any generator that it is given for one of this GPU's.
    const c10::Device gpu(c10::kCUDA, c10::cuda::current_device());
    std::erase_if(used, [&](const at::Generator& generator) { return generator.device() != gpu; });
    *out = flodl::begin_capture(std::move(used), is_trial).release();
  });
}

flodl_error* flodl_cuda_graph_end(flodl_graph* graph) {
  return flodl::guarded([&] {
    try {
      flodl::end_capture(*graph);
    } catch (const c10::Error&) {
      flodl::clear_last_error();
      flodl::close_pools(*graph);
      flodl::release_generators(*graph);
      throw;
    }
    if (graph->is_trial) flodl::refuse_uploads(graph->graph.raw_cuda_graph());
  });
}

flodl_error* flodl_cuda_graph_instantiate(flodl_graph* graph) {
  return flodl::guarded([&] {
    const c10::cuda::CUDAGuard on_device(graph->device);
    graph->marks.move_to_twin(graph->graph.raw_cuda_graph());
    graph->graph.instantiate();
  });
}

flodl_error* flodl_cuda_graph_mark(flodl_graph* graph) {
  return flodl::guarded([&] { graph->marks.add(c10::cuda::getCurrentCUDAStream()); });
}

flodl_error* flodl_cuda_graph_replay(flodl_graph* graph, bool is_random,
                                     flodl_event* const* events) {
  return flodl::guarded([&] {
    const c10::cuda::CUDAGuard on_device(graph->device);
    const cudaGraphExec_t executable =
        events ? graph->marks.recording(events) : graph->graph.raw_cuda_graph_exec();
    // libtorch's replay launches two more kernels, to hand the generators' state to the graph.
    if (is_random) return graph->graph.replay_as(executable);
    flodl::check(cudaGraphLaunch(executable, c10::cuda::getCurrentCUDAStream()));
  });
}

void flodl_cuda_graph_free(flodl_graph* graph) {
  flodl::ignore(flodl::on_device(graph->device, [&] { delete graph; }));
}

flodl_error* flodl_cuda_trial_begin(void) {
  return flodl::guarded([] {
    const auto stream = c10::cuda::getCurrentCUDAStream();
    flodl::check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
    at::getHostAllocator(c10::kCUDA)
        ->begin_allocate_to_pool(flodl::trial_pool(), [own = stream.unwrap()](c10::Stream other) {
          return other == own;
        });
  });
}

flodl_error* flodl_cuda_trial_end(void) {
  return flodl::guarded([] {
    cudaGraph_t graph = nullptr;
    at::getHostAllocator(c10::kCUDA)->end_allocate_to_pool(flodl::trial_pool());
    flodl::check(cudaStreamEndCapture(c10::cuda::getCurrentCUDAStream(), &graph));
    const auto destroy = c10::make_scope_exit([&] { cudaGraphDestroy(graph); });
    flodl::refuse_uploads(graph);
  });
}

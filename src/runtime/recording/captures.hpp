// Graphs that a caller captures on a stream of its own, as torch.cuda.graph does.
//
// The caller's graph holds the work. All that is left to us is its memory, so each capture has a
// GraphState that only pins, and which lasts until the driver says that the graph is gone.
#pragma once

#include "smalt/queue.hpp"

namespace smalt::detail {

class GraphState;

// That of the capture in progress on the queue, or null.
GraphState* capture_on(const Queue& queue);

// Gives back the memory of graphs that are gone. The driver brings that news on a thread which may
// not call it, so later calls do the freeing.
void release_dead_captures() noexcept;

}  // namespace smalt::detail

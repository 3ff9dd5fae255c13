// What a back end may implement to make networks faster. It may decline any call, having launched
// nothing, and the portable kernels then do the work.
#pragma once

#include <memory>
#include <optional>
#include <span>

#include "kernels/nn/encodings.hpp"
#include "kernels/nn/grid_cell.hpp"
#include "kernels/nn/mlp_jets.hpp"
#include "smalt/backend/workspace.hpp"

namespace smalt::nn {

// Sums over parts of the rows; see MlpShape::partial_stride.
struct Partials {
  View<float> values;
  int count = 0;
};

// One MLP on one device. Any thread may call it. Passes have 1 to 2^30 rows, and parameters that
// are aligned to 16 bytes.
class FusedMlp {
 public:
  virtual ~FusedMlp() = default;
  virtual bool forward(Workspace& workspace, const MlpPass& pass) = 0;
  // Takes the partials from the workspace, if `sum_gradients`.
  virtual std::optional<Partials> backward(Workspace& workspace, MlpPass pass,
                                           bool sum_gradients) = 0;
  // Whether a pass may have an MlpPass::overflow.
  virtual bool reads_overflow() const { return false; }
};

// The same for jets and ensembles, and for plain values that FusedMlp has declined. Parameters have
// any alignment. Every value has float32's range, whatever the precision.
class FusedJets {
 public:
  virtual ~FusedJets() = default;
  // The other two are called only if this holds.
  virtual bool serves(JetForm form, Loss loss) = 0;
  virtual void forward(Workspace& workspace, const JetPass& pass) = 0;
  virtual Partials backward(Workspace& workspace, JetPass pass, bool sum_gradients) = 0;
};

// One network that goes through memory layer by layer, on values or on jets. Since its activations
// are written anyway, a call can leave them on a Tape for later ones. It has FusedJets' terms.
class StreamedMlp {
 public:
  virtual ~StreamedMlp() = default;
  // Whether it is faster than the two above. The others are called only if this holds.
  virtual bool serves(JetForm form) const = 0;
  virtual i64 most_rows(int components) const = 0;  // In one pass.
  virtual i64 tape_bytes(i64 rows, int segment) const = 0;
  virtual void forward(Workspace& workspace, const JetPass& pass, Tape tape) = 0;
  // `pass.partials` may be the gradient's own place, with no room for a loss. A pass that has one
  // partial sum may then fill and return that, which saves a copy.
  virtual Partials backward(Workspace& workspace, JetPass pass, bool sum_gradients, Tape tape) = 0;

  // The same for a Jet whose parameters vary too, whatever serves() says. These may decline.
  virtual bool forward_varying(Workspace& /*workspace*/, const JetPass& /*pass*/,
                               const ParameterPlanes& /*parameters*/) {
    return false;
  }
  virtual std::optional<Partials> backward_varying(Workspace& /*workspace*/,
                                                   const JetPass& /*pass*/,
                                                   const ParameterPlanes& /*parameters*/,
                                                   bool /*sum_gradients*/) {
    return std::nullopt;
  }
};

enum class GridTask : u8 { forward, input_gradient, table_gradient };

class TunedNetworks {
 public:
  static constexpr const char* kName = "smalt::nn::TunedNetworks";

  virtual ~TunedNetworks() = default;

  // Any of these may return null.
  virtual std::unique_ptr<FusedMlp> plan_mlp(Device device, const MlpShape& shape) = 0;
  virtual std::unique_ptr<FusedJets> plan_jets(Device /*device*/, const MlpShape& /*shape*/) {
    return nullptr;
  }
  virtual std::unique_ptr<StreamedMlp> plan_streamed(Device /*device*/, const MlpShape& /*shape*/) {
    return nullptr;
  }

  // The table's gradient may be summed in any order, unless the device's groups have one member.
  // `levels` is the host's copy of all the grid's, of which the pass may use only the first few.
  virtual bool run_grid(Workspace& /*workspace*/, GridTask /*task*/, const GridPass& /*pass*/,
                        int /*order*/, std::span<const GridLevel> /*levels*/) {
    return false;
  }

  // The portable kernel suits a column-major result, and this one a row-major.
  virtual bool encodes_rows(const ScalarFeatures& /*features*/) const { return false; }
  virtual void encode_rows(Workspace& /*workspace*/, const Encode<ScalarFeatures, 0>& /*task*/) {}
};

}  // namespace smalt::nn

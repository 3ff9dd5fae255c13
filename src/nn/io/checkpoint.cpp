// Model files. docs/networks.md describes the format; tests/data keeps a file of each version.
// Tensors pass between a file and the device in pieces, so neither is ever copied whole.
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>
#include <cstdio>
#include <cstring>
#include <functional>
#include <locale>

#include "nn/io/safetensors.hpp"
#include "nn/trainer.hpp"
#include "smalt/error.hpp"
#include "smalt/frontend/files.hpp"

namespace smalt {
namespace {

using nn::Safetensors;

constexpr std::string_view kFormat = "smalt.Model";
constexpr int kFormatVersion = 3;
constexpr i64 kChecksumDigits = 16;  // At most.
constexpr i64 kControlDigits = 26;   // The same, for max_level and learning_rate together.
constexpr const char* kGradientName = "gradient";

// The shortest text that reads back as the same value, in any locale.
std::string digits_of(float value) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), value).ptr};
}

// Whether Model::backward has added a sum that no step has taken. A signal's handler may ask in
// the middle of a pass, when the sum is of no use.
bool has_gradient(nn::Trainer& trainer) {
  const std::scoped_lock lock(trainer.mutex);
  i32 flag = 0;
  if (trainer.sum && !trainer.sum->is_open()) {
    trainer.home.download(&flag, trainer.sum->has_gradient().data(), sizeof flag);
  }
  return flag != 0;
}

// Bytes that can be read from any offset.
struct Source {
  i64 size;
  std::function<void(i64 offset, std::span<char> to)> read;

  // Calls use(piece, its offset from `first`). Every piece but the last is of whole words.
  template <class Use>
  void in_pieces(i64 first, i64 count, const Use& use) const {
    constexpr i64 kPieceBytes = 2 << 20;
    std::string piece;
    for (i64 done = 0; done < count; done += kPieceBytes) {
      piece.resize(std::min(kPieceBytes, count - done));
      read(first + done, piece);
      use(std::string_view(piece), done);
    }
  }
};

// It keeps the file open, so a save over the same path cannot change what it reads.
Source open_file(const std::filesystem::path& path) {
  if (path.native().find('\0') != std::string::npos) {
    throw std::invalid_argument("the model file's path has a null byte");
  }
  const auto failure = [path](int code) {
    return std::filesystem::filesystem_error("cannot read", path, {code, std::generic_category()});
  };
  // This refuses a pipe, which opening would wait for.
  static_cast<void>(std::filesystem::file_size(path));
  std::FILE* opened = std::fopen(path.c_str(), "rbe");
  if (opened == nullptr) throw failure(errno);
  const std::shared_ptr<std::FILE> file(opened, [](std::FILE* held) { std::fclose(held); });
  struct stat facts{};
  if (fstat(fileno(opened), &facts) != 0) throw failure(errno);
  return {facts.st_size, [file, failure](i64 offset, std::span<char> to) {
            while (!to.empty()) {
              const ssize_t count = pread(fileno(file.get()), to.data(), to.size(), offset);
              if (count < 0 && errno == EINTR) continue;
              if (count <= 0) throw failure(count < 0 ? errno : EIO);
              to = to.subspan(count);
              offset += count;
            }
          }};
}

// FNV-1a over 32-bit words, of the other metadata and then the tensors, each in name order.
// stream(name, add) must give `add` that tensor's bytes.
template <class Stream>
std::string checksum(const Safetensors& file, const Stream& stream) {
  u64 total = 0xcbf29ce484222325U;
  const auto add = [&](std::string_view bytes, i64 /*offset*/ = 0) {
    u64 hash = total;
    for (std::size_t at = 0; at < bytes.size(); at += sizeof(u32)) {
      u32 word = 0;
      if (bytes.size() - at >= sizeof word) {
        std::memcpy(&word, bytes.data() + at, sizeof word);
      } else {
        std::memcpy(&word, bytes.data() + at, bytes.size() - at);
      }
      hash = (hash ^ word) * 0x100000001b3U;
    }
    total = hash;
  };
  for (const auto& [key, value] : file.metadata) {
    if (key != "checksum") add(value);
  }
  for (const auto& [name, tensor] : file.tensors) stream(name, add);
  return concat(std::hex, total);
}

class Writer {
 public:
  explicit Writer(nn::Trainer& trainer, SavedState saved = SavedState::all)
      : trainer_(trainer),
        saved_(saved),
        file_{{{"format", std::string(kFormat)},
               {"format_version", concat(kFormatVersion)},
               {"n_input_dims", concat(trainer.network.inputs())},
               {"n_output_dims", concat(trainer.network.outputs())},
               {"precision", concat(trainer.precision)},
               {"deterministic", trainer.deterministic ? "1" : "0"},
               {"weights_only", saved == SavedState::weights_only ? "1" : "0"},
               {"has_gradient", "0"},
               {"config", trainer.config}}} {
    if (saved == SavedState::weights_only) {
      add("params", DType::float32, trainer.inference_parameters().as<const u8>());
      return;
    }
    for (const nn::State::Array& array : trainer.state.arrays()) {
      add(array.name, array.dtype, array.bytes.view());
    }
  }

  void add_gradient() {
    add(kGradientName, DType::float32, trainer_.sum->gradient().as<const u8>());
  }

  i64 size() { return std::ssize(header("")) + tensor_bytes_; }

  // The checksum comes first in the file, so the state is read twice.
  template <class Write>
  void write_to(const Write& write) {
    const auto stream = [&](const std::string& name, const auto& use) {
      const u8* address = addresses_.at(name);
      const Source tensor{file_.tensors.at(name).bytes, [&](i64 offset, std::span<char> to) {
                            trainer_.home.download(to.data(), address + offset, std::ssize(to));
                          }};
      tensor.in_pieces(0, tensor.size, use);
    };
    const std::scoped_lock lock(trainer_.mutex);
    const std::optional<int> max_level = trainer_.controls->max_level();
    file_.metadata["max_level"] = max_level ? concat(*max_level) : "all";
    file_.metadata["learning_rate"] =
        digits_of(saved_ == SavedState::all ? trainer_.controls->learning_rate()
                                            : trainer_.optimizer->learning_rate());
    file_.metadata["has_gradient"] =
        file_.tensors.contains(kGradientName) && has_gradient(trainer_) ? "1" : "0";
    write(header(checksum(file_, stream)));
    for (const std::string& name : file_.file_order()) {
      stream(name, [&](std::string_view piece, i64 /*offset*/) { write(piece); });
    }
  }

 private:
  void add(const std::string& name, DType dtype, View<const u8> bytes) {
    file_.tensors[name] = {dtype, bytes.size()};
    addresses_[name] = bytes.data();
    tensor_bytes_ += bytes.size();
  }

  // Its length depends on neither the checksum nor the controls, which another thread may change
  // between size() and write_to().
  std::string header(const std::string& digits) {
    file_.metadata["checksum"] = digits;
    const i64 controls =
        std::ssize(file_.metadata["max_level"]) + std::ssize(file_.metadata["learning_rate"]);
    std::string text =
        file_.header(kChecksumDigits - std::ssize(digits) + kControlDigits - controls);
    if (std::ssize(text) > Safetensors::kHeaderSpan) {
      throw std::invalid_argument(concat("the model's file would have a header of ", text.size(),
                                         " bytes; the limit is ", Safetensors::kMaxHeaderBytes));
    }
    return text;
  }

  nn::Trainer& trainer_;
  SavedState saved_;
  Safetensors file_;
  std::map<std::string, const u8*> addresses_;
  i64 tensor_bytes_ = 0;
};

// For the model as it is now.
Writer writer_of(nn::Trainer& trainer, SavedState saved = SavedState::all) {
  Writer writer(trainer, saved);
  if (saved == SavedState::all && has_gradient(trainer)) writer.add_gradient();
  return writer;
}

class Reader {
 public:
  // The wrong file may be huge, so its header is judged before the rest is read.
  Reader(Source source, std::string what) : source_(std::move(source)), what_(std::move(what)) {
    std::string start(std::min(source_.size, Safetensors::kHeaderSpan), '\0');
    source_.read(0, start);
    file_ = Safetensors::parse(start, source_.size, what_);
    if (!file_.metadata.contains("format") || text("format") != kFormat) {
      throw std::invalid_argument(concat(what_, " is a safetensors file, but not a Smalt model"));
    }
    if (const int version = number("format_version"); version > kFormatVersion) {
      throw std::invalid_argument(concat(what_, " has format version ", version,
                                         ", and this Smalt reads up to ", kFormatVersion,
                                         "; upgrade Smalt"));
    }
    if (file_.metadata.contains("checksum")) verify_checksum();
  }

  std::unique_ptr<nn::Trainer> load(const std::string& device, std::optional<DType> wanted) const {
    const int version = number("format_version");
    const bool weights_only = version >= 2 && number("weights_only") != 0;
    auto trainer = std::make_unique<nn::Trainer>(
        number("n_input_dims"), number("n_output_dims"),
        nn::Config::parse(text("config"), "", Safetensors::kMaxHeaderBytes),
        ModelOptions{.device = device,
                     .precision = wanted.value_or(precision()),
                     .deterministic = number("deterministic") != 0},
        nn::Trainer::File{source_.size, weights_only ? SavedState::weights_only : SavedState::all});
    const Queue& queue = trainer->home;
    std::optional<int> max_level;
    if (version >= 2 && text("max_level") != "all") {
      max_level = nn::checked_max_level(trainer->network.encoding(), number("max_level"));
    }
    const float rate = version >= 3 ? nn::checked_learning_rate(number<float>("learning_rate"))
                                    : trainer->optimizer->learning_rate();
    trainer->controls = std::make_shared<nn::Controls>(queue, rate, max_level);
    for (const nn::State::Array& array : trainer->state.arrays()) {
      if (weights_only && array.name != "params") continue;
      read(queue, array.name, array.dtype, array.bytes.view());
    }
    if (version >= 3 && number("has_gradient") != 0) {
      read_gradient(*trainer);
    } else {  // A signal's handler may have saved the verdict of half a pass.
      queue.fill(trainer->status.data() + nn::kStepRejected, 0, sizeof(i64));
    }
    if (weights_only) trainer->optimizer->restart_from(queue, trainer->parameters);
    i64 steps = 0;
    queue.download(&steps, trainer->status.data() + nn::kStepsDone, sizeof steps);
    if (steps < 0) corrupt("its count of steps is negative");
    trainer->optimizer->mend(queue, trainer->parameters);
    return trainer;
  }

 private:
  void read(const Queue& queue, const std::string& name, DType dtype, View<u8> to) const {
    const auto found = file_.tensors.find(name);
    if (found == file_.tensors.end() || found->second.dtype != dtype ||
        found->second.bytes != to.size()) {
      corrupt(concat("its config needs a tensor ", name, " of ", to.size() / size_of(dtype), " ",
                     dtype, " values"));
    }
    source_.in_pieces(found->second.offset, to.size(), [&](std::string_view piece, i64 offset) {
      queue.upload(to.data() + offset, piece.data(), std::ssize(piece));
    });
  }

  void read_gradient(nn::Trainer& trainer) const {
    const Queue& queue = trainer.home;
    nn::GradientSum& sum = trainer.reserve_for_step();
    const i64 count = sum.gradient().size();
    sum.add(queue, {count, count},
            [&] { read(queue, kGradientName, DType::float32, sum.gradient().as<u8>()); });
    const i32 flag = 1;
    queue.upload(sum.has_gradient().data(), &flag, sizeof flag);
    const i64 rejected = 1;
    if (!nn::all_finite(queue, sum.gradient())) {
      queue.upload(trainer.status.data() + nn::kStepRejected, &rejected, sizeof rejected);
    }
  }

  void verify_checksum() const {
    const std::string actual = checksum(file_, [&](const std::string& name, const auto& add) {
      const Safetensors::Tensor& tensor = file_.tensors.at(name);
      source_.in_pieces(tensor.offset, tensor.bytes, add);
    });
    // Some files have the digits in groups, as their writer's locale put them.
    std::string stated = text("checksum");
    std::erase_if(stated, [](char c) { return !std::isxdigit(c, std::locale::classic()); });
    if (stated != actual) corrupt("its checksum does not match");
  }

  const std::string& text(const std::string& key) const {
    const auto found = file_.metadata.find(key);
    if (found == file_.metadata.end()) corrupt("it has no " + key);
    return found->second;
  }

  template <class T = int>
  T number(const std::string& key) const {
    const std::string& digits = text(key);
    T value = 0;
    const char* end = digits.data() + digits.size();
    const auto [stop, error] = std::from_chars(digits.data(), end, value);
    if (error != std::errc{} || stop != end) corrupt(concat("its ", key, " is not a number"));
    return value;
  }

  DType precision() const {
    for (const DType dtype : {DType::float16, DType::bfloat16, DType::float32}) {
      if (text("precision") == name_of(dtype)) return dtype;
    }
    corrupt("its precision is unknown");
  }

  [[noreturn]] void corrupt(const std::string& reason) const {
    throw std::invalid_argument(concat(what_, " is corrupt: ", reason));
  }

  Source source_;
  std::string what_;
  Safetensors file_;
};

}  // namespace

void nn::check_fits_a_file(const std::string& config, const State& state) {
  // Bounds on what the header spends besides the config and the tensors' names.
  constexpr i64 kForMetadata = 704;
  constexpr i64 kForEachTensor = 96;
  i64 bytes = kForMetadata + std::ssize(config) + std::ranges::count(config, '"');
  for (const State::Array& array : state.arrays()) bytes += std::ssize(array.name) + kForEachTensor;
  if (bytes > Safetensors::kMaxHeaderBytes) {
    throw std::invalid_argument(
        concat("with its defaults filled in, the config needs a file header of about ", bytes,
               " bytes; the limit is ", Safetensors::kMaxHeaderBytes, ". Give it fewer entries"));
  }
}

i64 Model::file_size() const { return writer_of(*trainer_).size(); }

void Model::to_bytes(std::span<char> bytes) const {
  // Another thread may have begun or ended a sum since file_size(). The file is right either way,
  // since a model without its sum is the model as the last step left it.
  const std::scoped_lock lock(trainer_->mutex);
  Writer writer(*trainer_);
  if (trainer_->sum && std::ssize(bytes) != writer.size()) writer.add_gradient();
  if (std::ssize(bytes) != writer.size()) {
    throw std::invalid_argument(
        concat("there is room for ", bytes.size(), " bytes; the model has ", file_size()));
  }
  writer.write_to([&](std::string_view piece) {
    bytes = bytes.subspan(piece.copy(bytes.data(), piece.size()));
  });
}

std::string Model::to_bytes() const {
  std::string bytes(file_size(), '\0');
  to_bytes(bytes);
  return bytes;
}

Model Model::from_bytes(std::string_view bytes, const std::string& device,
                        std::optional<DType> precision, std::string_view what) {
  const Source source{std::ssize(bytes), [bytes](i64 offset, std::span<char> to) {
                        bytes.copy(to.data(), to.size(), offset);
                      }};
  return Model(Reader(source, std::string(what)).load(device, precision));
}

void Model::save(const std::filesystem::path& path, SavedState saved) const {
  detail::replace_file(
      path, [&](const detail::WriteBytes& write) { writer_of(*trainer_, saved).write_to(write); });
}

Model Model::load(const std::filesystem::path& path, const std::string& device,
                  std::optional<DType> precision) {
  return Model(Reader(open_file(path), path.native()).load(device, precision));
}

}  // namespace smalt

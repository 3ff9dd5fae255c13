// Model files. docs/networks.md describes the format; tests/data keeps a file of each version.
#include <charconv>
#include <cstring>
#include <deque>

#include "nn/safetensors.hpp"
#include "nn/trainer.hpp"
#include "runtime/files.hpp"
#include "smalt/error.hpp"

namespace smalt {
namespace {

constexpr std::string_view kFormat = "smalt.Model";
constexpr int kFormatVersion = 1;

// FNV-1a over 32-bit words, of the other metadata and then the tensors, each in name order.
std::string checksum(const nn::Safetensors& file) {
  u64 hash = 0xcbf29ce484222325U;
  const auto add = [&](std::string_view bytes) {
    for (std::size_t at = 0; at < bytes.size(); at += sizeof(u32)) {
      u32 word = 0;
      std::memcpy(&word, bytes.data() + at, std::min(sizeof word, bytes.size() - at));
      hash = (hash ^ word) * 0x100000001b3U;
    }
  };
  for (const auto& [key, value] : file.metadata) {
    if (key != "checksum") add(value);
  }
  for (const auto& [name, tensor] : file.tensors) add(tensor.bytes);
  return concat(std::hex, hash);
}

class Reader {
 public:
  using Extent = nn::Safetensors::Extent;

  Reader(std::string_view bytes, std::string_view what, Extent extent = Extent::whole)
      : file_(nn::Safetensors::parse(bytes, what, extent)), what_(what) {
    if (!file_.metadata.contains("format") || text("format") != kFormat) {
      throw std::invalid_argument(concat(what, " is a safetensors file, but not a Smalt model"));
    }
    if (const int version = number("format_version"); version > kFormatVersion) {
      throw std::invalid_argument(concat(what, " has format version ", version,
                                         ", and this Smalt reads up to ", kFormatVersion,
                                         "; upgrade Smalt"));
    }
    if (extent == Extent::whole && file_.metadata.contains("checksum") &&
        text("checksum") != checksum(file_)) {
      corrupt("its checksum does not match");
    }
  }

  const std::string& text(const std::string& key) const {
    const auto found = file_.metadata.find(key);
    if (found == file_.metadata.end()) corrupt("it has no " + key);
    return found->second;
  }

  int number(const std::string& key) const {
    const std::string& digits = text(key);
    int value = 0;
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

  std::string_view bytes_for(const nn::State::Array& array) const {
    const auto found = file_.tensors.find(array.name);
    if (found == file_.tensors.end() || found->second.dtype != array.dtype ||
        std::ssize(found->second.bytes) != array.bytes.size()) {
      corrupt(concat("its config needs a tensor ", array.name, " of ",
                     array.bytes.size() / size_of(array.dtype), " ", array.dtype, " values"));
    }
    return found->second.bytes;
  }

  [[noreturn]] void corrupt(const std::string& reason) const {
    throw std::invalid_argument(concat(what_, " is corrupt: ", reason));
  }

 private:
  nn::Safetensors file_;
  std::string_view what_;
};

}  // namespace

std::string Model::to_bytes() const {
  nn::Safetensors file{{{"format", std::string(kFormat)},
                        {"format_version", std::to_string(kFormatVersion)},
                        {"n_input_dims", std::to_string(n_input_dims())},
                        {"n_output_dims", std::to_string(n_output_dims())},
                        {"precision", std::string(name_of(precision()))},
                        {"deterministic", trainer_->deterministic ? "1" : "0"},
                        {"config", config()}}};
  std::deque<std::vector<u8>> copies;
  const std::scoped_lock lock(trainer_->mutex);
  for (const nn::State::Array& array : trainer_->state.arrays()) {
    const std::vector<u8>& copy = copies.emplace_back(array.bytes.to_host());
    file.tensors[array.name] = {array.dtype,
                                {reinterpret_cast<const char*>(copy.data()), copy.size()}};
  }
  file.metadata["checksum"] = checksum(file);
  return file.serialize();
}

Model Model::from_bytes(std::string_view bytes, const std::string& device,
                        std::optional<DType> precision, std::string_view what) {
  const Reader file(bytes, what);
  auto trainer = std::make_unique<nn::Trainer>(
      file.number("n_input_dims"), file.number("n_output_dims"),
      nn::Config::parse(file.text("config")),
      ModelOptions{.device = device,
                   .precision = precision.value_or(file.precision()),
                   .deterministic = file.number("deterministic") != 0},
      static_cast<i64>(bytes.size()));
  for (const nn::State::Array& array : trainer->state.arrays()) {
    trainer->home.upload(array.bytes.data(), file.bytes_for(array).data(), array.bytes.size());
  }
  Model model(std::move(trainer));
  if (model.steps() < 0) file.corrupt("its count of steps is negative");
  return model;
}

void Model::save(const std::filesystem::path& path) const {
  detail::replace_file(path, [&](const detail::WriteBytes& write) { write(to_bytes()); });
}

Model Model::load(const std::filesystem::path& path, const std::string& device,
                  std::optional<DType> precision) {
  // The wrong file may be huge, so its header is judged before the rest is read.
  const Reader header(detail::read_file(path, nn::Safetensors::kHeaderSpan), path.native(),
                      Reader::Extent::header);
  return from_bytes(detail::read_file(path), device, precision, path.string());
}

}  // namespace smalt
